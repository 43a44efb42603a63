#pragma once

#include "fallback/mode.h"

namespace torchext::fallback {

enum class Recording {
  // Autograd is switched off.
  kOff,
  kOrdinary,
  // Its autograd kernel answers for the results, and may ignore what it writes.
  kWritesOnly,
};

// Calls `run`, which runs the kernel of an operator that has no derivative, and arranges for any
// derivative taken through it to be reported.
//
// With no mode, as under a transform where none was set, it raises for a result that the kernel
// left without history, and warns for the others.
void guard(const OperatorHandle& op, Stack& stack, std::optional<Mode> mode, Recording recording,
           c10::function_ref<void()> run);

// Whether the operator's autograd kernel may leave a tensor that it writes with its old history.
bool may_hide_a_write(const OperatorHandle& op);

}  // namespace torchext::fallback
