#pragma once

#include "transforms/level.h"
#include "transforms/operator.h"

namespace torchext {

// Takes `frame`'s level off the arguments, has the levels below compute the results, and wraps
// those.
void back(const OperatorHandle& op, const Operator& facts, Stack& stack, Frame& frame);

}  // namespace torchext
