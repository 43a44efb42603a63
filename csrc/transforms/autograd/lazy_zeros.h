#pragma once

#include "core/prelude.h"

namespace torchext {

// Forward mode stands in a lazy zero for the tangent of a constant. torch's kernels would fill it
// in and multiply by it, or work out the result's shape in Python. Returns whether it has
// dealt with the call.
bool skip_lazy_zeros(const OperatorHandle& op, Stack& stack);

// A lazy zero cannot be written to, and a write to `result` would write its tangent.
void fill_lazy_tangent(const Tensor& result);

}  // namespace torchext
