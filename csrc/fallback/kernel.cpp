#include <c10/util/ScopeExit.h>

#include "core/arguments.h"
#include "core/carried.h"
#include "core/keys.h"
#include "core/operators.h"
#include "fallback/guard.h"

namespace torchext::fallback {
namespace {

const Carried<Mode> carried_mode("torchext.mode");

// Asked on every call, because an operator can gain a kernel at any time.
bool has_autograd_kernel(const OperatorHandle& op, DispatchKeySet ks) {
  const auto has = [&](DispatchKey key) { return op.hasKernelForDispatchKey(key); };
  const DispatchKey key = c10::getAutogradKeyFromBackend(ks.highestBackendKey());
  if (has(DispatchKey::Autograd) || has(key)) {
    return true;
  }
  if (ks.has(DispatchKey::AutogradNestedTensor) &&
      (has(DispatchKey::AutogradNestedTensor) ||
       has(DispatchKey::CompositeImplicitAutogradNestedTensor))) {
    return true;
  }
  // A composite counts only where no kernel of the backend's own hides it.
  return has(DispatchKey::CompositeImplicitAutograd) &&
         !has(DispatchKey::CompositeExplicitAutograd) &&
         !op.hasKernelForAnyDispatchKey(c10::getBackendKeySetFromAutograd(key));
}

// The arguments of the call being guarded, which autocast may send past us a second time.
thread_local const Stack* guarded = nullptr;

void kernel(const OperatorHandle& op, DispatchKeySet ks, Stack* stack) {
  const DispatchKeySet rest = ks & DispatchKeySet(DispatchKeySet::FULL_AFTER, keys::kFallback);
  const Mode* mode = carried_mode.get();
  // Transforms and torch's autocast kernels call the operator anew, and we see it then.
  constexpr DispatchKeySet recall = DispatchKeySet(
      {keys::kFront, DispatchKey::FuncTorchDynamicLayerFrontMode, DispatchKey::AutocastCPU,
       DispatchKey::AutocastCUDA, DispatchKey::AutocastXPU, DispatchKey::AutocastMPS});
  if (!mode || rest.has_any(recall)) {
    return op.redispatchBoxed(rest, stack);
  }
  const bool has_kernel = has_autograd_kernel(op, ks),
             records = ks.has_any(c10::autograd_dispatch_keyset);
  if (has_kernel && !(records && may_hide_a_write(op))) {
    return op.redispatchBoxed(rest, stack);
  }
  // Past torch's fallback, but with autograd left on for any operators in the kernel.
  const auto run = [&] {
    op.redispatchBoxed(has_kernel ? rest : rest - c10::autograd_dispatch_keyset, stack);
  };
  if (*mode == Mode::kNothing || guarded == stack) {
    return run();
  }
  const auto restore =
      c10::make_scope_exit([outer = std::exchange(guarded, stack)] { guarded = outer; });
  guard(op, *stack, *mode,
        has_kernel ? Recording::kWritesOnly
        : records  ? Recording::kOrdinary
                   : Recording::kOff,
        run);
}

void level_kernel(const OperatorHandle& op, DispatchKeySet ks, Stack* stack) {
  const auto run = [&] { op.redispatchBoxed(ks & c10::after_autograd_keyset, stack); };
  const std::optional<Mode> mode = current_mode();
  mode == Mode::kNothing ? run() : guard(op, *stack, mode, Recording::kOrdinary, run);
}

// Lets aten operators skip our key without being boxed.
void exempt_aten() {
  for (const OperatorHandle& op : aten_operators()) {
    if (has_autograd_kernel(op, DispatchKeySet(DispatchKey::CPU))) {
      keys::install(keys::kFallback, op, c10::KernelFunction::makeFallthrough());
    }
  }
}

}  // namespace

std::optional<Mode> current_mode() {
  // A guard that restores the key sets ends a mode that was set under it.
  const Mode* mode =
      c10::impl::tls_is_dispatch_key_included(keys::kFallback) ? carried_mode.get() : nullptr;
  return mode ? std::optional(*mode) : std::nullopt;
}

void set_mode(std::optional<Mode> mode) {
  if (mode) {
    static std::once_flag exempted;
    std::call_once(exempted, exempt_aten);
  }
  carried_mode.set(mode);
  c10::impl::tls_set_dispatch_key_included(keys::kFallback, mode.has_value());
}

void install() {
  keys::check_free(keys::kFallback, "autograd fallback");
  keys::install(keys::kFallback, torch::CppFunction::makeFromBoxedFunction<&kernel>());
}

torch::CppFunction kernel_for_levels() {
  return torch::CppFunction::makeFromBoxedFunction<&level_kernel>();
}

}  // namespace torchext::fallback
