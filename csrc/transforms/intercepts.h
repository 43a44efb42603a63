// The few operators that are about tensors rather than their values, and so need the wrappers.
#pragma once

#include "transforms/level.h"
#include "transforms/operator.h"

namespace torchext {

void register_intercepts();

// Returns whether the call has been dealt with.
bool intercept(const OperatorHandle& op, const Operator& facts, Stack& stack, Frame* frame);

// For an operator with no derivative: calls its backend kernel on the wrappers, so that the level
// sees any torch operators in it. Returns false, with nothing done, if the kernel needs the memory
// of a batched tensor.
bool run_kernel_on_wrappers(const OperatorHandle& op, Stack& stack);

}  // namespace torchext
