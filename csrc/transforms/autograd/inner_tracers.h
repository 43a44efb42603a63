// Tracers sit below every level, and see physical tensors. One that starts inside a transform is
// given wrappers as its inputs, never meets them again, and records their values as constants.
#pragma once

#include <c10/core/impl/TorchDispatchModeTLS.h>

#include "transforms/ops/step.h"

namespace torchext {

// The running `make_fx`, as something to compare; null if there is none.
inline const void* current_tracer() {
  if (C10_LIKELY(!c10::impl::TorchDispatchModeTLS::any_modes_set())) {
    return nullptr;
  }
  const auto mode =
      c10::impl::TorchDispatchModeTLS::get_mode(c10::impl::TorchDispatchModeKey::PROXY);
  return mode ? (*mode)->ptr(&(*mode)->pyinterpreter()) : nullptr;
}

// `outer` is the tracer that the level was started under.
inline void refuse_inner_tracer(const Step& step, const void* outer) {
  const void* tracer = current_tracer();
  TORCHEXT_REFUSE_UNLESS(
      step.level, !tracer || tracer == outer, step.level.name,
      ": a function cannot be traced inside a transform, as make_fx and "
      "torch.func.linearize do. Trace the transformed function from outside, or use "
      "torchext.jvp in place of linearize.");
}

}  // namespace torchext
