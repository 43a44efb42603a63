// Calls that need less than the whole front and back.
#pragma once

#include "transforms/level.h"
#include "transforms/operator.h"

namespace torchext {

// Whether a rule's physical operators may skip torch's autograd kernels: no derivative, tracer or
// subclass below `frame` looks at these arguments.
bool is_unobserved(Values arguments, const Frame& frame);
// Its two halves: for the thread, and for one physical value.
bool is_unobserved(const Frame& frame);
bool is_unobserved(const Tensor& value);

// Forward mode stands in a lazy zero for the tangent of a constant. torch's kernels would fill it
// in and multiply by it, or work out the result's shape in Python. Returns whether it has
// dealt with the call.
bool skip_lazy_zeros(const OperatorHandle& op, Stack& stack);

}  // namespace torchext
