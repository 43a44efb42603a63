#pragma once

#include "core/prelude.h"

namespace torchext::autocast {

// Calls `run`, and raises if it turns finite arguments into a low-precision inf or NaN. With
// `as_a_whole`, the operators that `run` calls are not checked on their own.
void run_checking_overflow(const OperatorHandle& op, Stack& stack, bool as_a_whole,
                           c10::function_ref<void()> run);

}  // namespace torchext::autocast
