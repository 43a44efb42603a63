// The few operators that are about tensors rather than their values, and so need the wrappers.
#pragma once

#include "transforms/level.h"
#include "transforms/operator.h"

namespace torchext {

void register_intercepts();

// Returns whether the call has been dealt with.
bool intercept(const OperatorHandle& op, const Operator& facts, Stack& stack, Frame* frame);

}  // namespace torchext
