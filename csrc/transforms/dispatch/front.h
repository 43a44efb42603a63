// The first kernel that every operator meets inside a transform.
#pragma once

#include "transforms/ops/operator.h"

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

// With no level and no wrapper: whether the front has nothing to do for this operator.
bool is_passed_on(const Operator& known);

void front_kernel(const OperatorHandle& op, DispatchKeySet ks, Stack* stack);

}  // namespace torchext
