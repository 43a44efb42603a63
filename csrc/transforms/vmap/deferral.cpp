#include "transforms/vmap/deferral.h"

#include <c10/core/impl/TorchDispatchModeTLS.h>
#include <c10/util/ScopeExit.h>

#include "core/carried.h"
#include "core/operators.h"

namespace torchext {
namespace {

struct Permit {
  const Frame* frame;
  Deferral deferral;
};

const Carried<Permit> permit("torchext.defer");

bool is_large(Call& call) {
  static const OperatorHandle mm = find_operator("mm"),
                              embedding = find_operator("embedding_dense_backward");
  const Operand a = call.operand(0), b = call.operand(1);
  if (call.op == embedding) {
    // If the table is tied to an output layer, its few rows then go into that gradient.
    return a.rank() > 0 && call[2].toSymInt() * a.shape().back() * call.batch_size >= 1 << 22;
  }
  // Only where the product dwarfs both its factors and the cost of a call to Python.
  if (call.op != mm || a.rank() != 2 || b.rank() != 2) {
    return false;
  }
  const SymInt n = a.shape()[0], k = a.shape()[1], m = b.shape()[1];
  return n * m * call.batch_size >= 1 << 17 && n * m >= 4 * k * (n + m);
}

}  // namespace

void run_deferring(Deferral deferral, c10::function_ref<void()> body) {
  auto outer = permit.exchange(Permit{current_frame(), deferral});
  const auto restore = c10::make_scope_exit([&] { permit.set(outer); });
  body();
}

Deferral deferral_at(const Frame& frame) {
  // A deferred value has no history, so nothing below may be looking.
  if (frame.parent || c10::GradMode::is_enabled() || c10::impl::dispatch_mode_enabled()) {
    return Deferral::kNone;
  }
  const Permit* given = permit.get();
  if (!given || given->frame != &frame || given->deferral == Deferral::kNone ||
      !takes(Shortcut::kDeferral)) {
    return Deferral::kNone;
  }
  return takes(Shortcut::kDeferral, /*pays=*/false) ? Deferral::kAll : given->deferral;
}

bool try_to_defer(const Step& step, Call& call) {
  const Deferral deferral = step.rules.deferring_rule ? deferral_at(step.frame) : Deferral::kNone;
  return (deferral == Deferral::kAll || (deferral == Deferral::kWhereLarge && is_large(call))) &&
         step.rules.deferring_rule(call);
}

}  // namespace torchext
