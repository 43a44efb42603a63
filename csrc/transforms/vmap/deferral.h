// When a backward pass leaves the per-example gradient of a shared weight as a product of factors.
// `deferred.py` has that value, and `gradients/rules.py` the rules that make it.
#pragma once

#include "transforms/ops/step.h"

namespace torchext {

enum class Deferral { kNone, kWhereLarge, kAll };

// Allows the vmap that is the innermost level to defer during `body`, on autograd's threads too.
void run_deferring(Deferral deferral, c10::function_ref<void()> body);

// What is allowed to an operator at `frame`.
Deferral deferral_at(const Frame& frame);

// Runs the operator's deferring rule if that is allowed and pays. Returns whether it gave a result.
bool try_to_defer(const Step& step, Call& call);

}  // namespace torchext
