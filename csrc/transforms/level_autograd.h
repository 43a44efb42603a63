// An operator's way from the front to the back through torch's autograd kernels.
#pragma once

#include "transforms/level.h"
#include "transforms/operator.h"

namespace torchext {

// Sends a call through torch's autograd kernels for `frame`'s level, and on to the back.
void through_autograd(const OperatorHandle& op, Stack& stack, Frame& frame, DispatchKeySet kernels);

// The kernel of the back key, where those kernels redispatch to.
void back_kernel(const OperatorHandle& op, DispatchKeySet ks, Stack* stack);

// Some autograd kernels go on with a new call, where most redispatch. That call is the back's.
// Returns whether this was it.
bool resume_pending(const Pending& pending, const OperatorHandle& op, Stack& stack);

// Calls `body` with no level recording, as the forward of an `autograd.Function` must run.
void run_without_autograd(c10::function_ref<void()> body);

// A level runs only the kernels that serve every backend.
bool has_kernel_for_levels(const OperatorHandle& op);

// At any level.
bool is_differentiated(Values values);

}  // namespace torchext
