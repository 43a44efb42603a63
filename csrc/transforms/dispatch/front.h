// The first kernel that every operator meets inside a transform.
#pragma once

#include "core/keys.h"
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

// Keeps what such an operator calls from coming to the front. A transform that it starts, as a
// custom operator's kernel may, includes the key again, which excluding it would prevent.
class PastFront {
 public:
  PastFront() { keys_.set_included(keys_.included().remove(keys::kFront)); }
  PastFront(const PastFront&) = delete;
  ~PastFront() { keys_.set_included(keys_.included() | own_); }

  static DispatchKeySet rest(DispatchKeySet ks) {
    return ks & DispatchKeySet(DispatchKeySet::FULL_AFTER, keys::kFront);
  }

 private:
  c10::impl::PODLocalDispatchKeySet& keys_ = c10::impl::raw_local_dispatch_key_set;
  const DispatchKeySet own_ = keys_.included() & DispatchKeySet(keys::kFront);
};

void front_kernel(const OperatorHandle& op, DispatchKeySet ks, Stack* stack);

}  // namespace torchext
