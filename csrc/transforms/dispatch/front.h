// The first kernel that every operator meets inside a transform.
#pragma once

#include "core/prelude.h"

namespace torchext {

// What must be seen to before a call goes to the front of the innermost level.
struct Detours {
  explicit Detours(DispatchKeySet ks);

  bool any() const { return from_autograd || autocast || lazy_zeros || saved_tensor_hooks; }

  // It may come from an autograd kernel that calls where others redispatch.
  const bool from_autograd;
  const bool autocast;
  const bool lazy_zeros;
  const bool saved_tensor_hooks;
};

void front_kernel(const OperatorHandle& op, DispatchKeySet ks, Stack* stack);

}  // namespace torchext
