#pragma once

#include "transforms/level.h"
#include "transforms/operator.h"

namespace torchext {

// An operator inside one level's autograd kernels, with the caller's state for the back to restore.
struct Pending {
  const OperatorHandle& op;
  const Operator& facts;
  Frame& frame;
  c10::impl::LocalDispatchKeySet keys;
  bool grad_mode;
  bool fw_grad_mode;
  bool view_replay;
  // Whether the levels below have been given their part.
  bool descended = false;
};

// Claims the keys and registers the kernels. Throws if a key is taken.
void install_transforms();

// Sends a call through torch's autograd kernels for `frame`'s level, and on to the back.
void through_autograd(const OperatorHandle& op, Stack& stack, Frame& frame, DispatchKeySet kernels);

// For code inside a transform that saves tensors for backward and is no operator.
void run_with_adapted_hooks(c10::function_ref<void()> body);

// Calls `body` with no level recording, as the forward of an `autograd.Function` must run.
void run_without_autograd(c10::function_ref<void()> body);

// Replaces wrappers whose level is not on `frame`'s stack with their values, or raises.
void drop_ended_levels(Tensor& tensor, Frame* frame);

}  // namespace torchext
