// `tensor[i]` with a per-example integer. torch reads the integer with `item()` and then calls
// `select`, which would split the batch. So `item()` answers 0 and the `select` becomes a gather.
#pragma once

#include "transforms/level.h"
#include "transforms/operator.h"

namespace torchext {

// The intercept of `item`.
bool defer_index(const OperatorHandle& op, Stack& stack, Frame* frame);

// Sees every operator until the subscript is done. Returns whether it dealt with the call.
bool resume_subscript(const OperatorHandle& op, const Operator& facts, Stack& stack);

}  // namespace torchext
