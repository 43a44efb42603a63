#pragma once

#include "fallback/mode.h"

namespace torchext::fallback {

enum class Recording {
  // Autograd is switched off.
  kOff,
  kOrdinary,
  // For a transform's level, whose derivatives are right or raise.
  kTransform,
};

// Calls `run`, which runs the kernel of an operator that has no derivative, and arranges for any
// derivative taken through it to be reported.
//
// With no mode, as under a transform where none was set, it raises for a result that the kernel
// left without history, and warns for the others.
void guard(const OperatorHandle& op, Stack& stack, std::optional<Mode> mode, Recording recording,
           c10::function_ref<void()> run);

}  // namespace torchext::fallback
