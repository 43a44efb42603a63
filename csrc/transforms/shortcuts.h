// Calls that need less than the whole front and back. Each returns whether it has dealt with one.
#pragma once

#include "transforms/level.h"
#include "transforms/operator.h"

namespace torchext {

// The commonest call under vmap: a pointwise operator on constants of one rank.
bool run_plain_pointwise(const OperatorHandle& op, const Operator& facts, Stack& stack,
                         Frame& frame);

// Forward mode stands in a lazy zero for the tangent of a constant. torch's kernels would fill it
// in and multiply by it, or work out the result's shape in Python.
bool skip_lazy_zeros(const OperatorHandle& op, Stack& stack);

}  // namespace torchext
