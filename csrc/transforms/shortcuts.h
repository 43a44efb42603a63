// Calls that need less than the whole front and back.
#pragma once

#include "transforms/level.h"
#include "transforms/operator.h"

namespace torchext {

// Whether a rule's physical operators may skip torch's autograd kernels: no derivative, tracer or
// subclass below `frame` looks at these arguments.
bool is_unobserved(Values arguments, const Frame& frame);

// The next two return whether they have dealt with the call.

// The commonest call under vmap: a pointwise operator on constants of one rank.
bool run_plain_pointwise(const OperatorHandle& op, const Operator& facts, Stack& stack,
                         Frame& frame);

// Forward mode stands in a lazy zero for the tangent of a constant. torch's kernels would fill it
// in and multiply by it, or work out the result's shape in Python.
bool skip_lazy_zeros(const OperatorHandle& op, Stack& stack);

}  // namespace torchext
