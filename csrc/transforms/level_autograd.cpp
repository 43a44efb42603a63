#include "transforms/level_autograd.h"

#include <c10/util/ScopeExit.h>

#include "core/keys.h"
#include "transforms/back.h"
#include "transforms/wrapper.h"

namespace torchext {
namespace {

bool requires_grad(const Tensor& tensor) {
  return tensor.requires_grad();
}

bool is_differentiated_below(Values values, const Level& level) {
  return any_tensor(values, [&](const Tensor& tensor) {
    IValue below(operand_of(tensor, level).value);
    return is_differentiated({&below, 1});
  });
}

// For an operator with no derivative: calls its backend kernel on the wrappers, so that the level
// sees any torch operators in it. Returns false, with nothing done, if the kernel needs the memory
// of a batched tensor.
bool run_kernel_on_wrappers(const OperatorHandle& op, Stack& stack) {
  const Values arguments = arguments_of(op, stack);
  const auto is_tracked = [](const Tensor& t) { return t.requires_grad() || has_tangent(t); };
  if (!any_tensor(arguments, is_tracked)) {
    return false;
  }
  DispatchKeySet backend;
  for_each_tensor(arguments, [&](const Tensor& t) { backend = backend | t.key_set(); });
  // Tracers and subclasses are below this, so they see the kernel's parts and not the operator.
  Stack original(stack);
  try {
    op.redispatchBoxed(backend & c10::backend_functionality_keys, &stack);
    return true;
  } catch (const std::exception& error) {
    if (op.schema().is_mutable() || !std::strstr(error.what(), kNoMemory)) {
      throw;
    }
  }
  stack = std::move(original);
  return false;
}

}  // namespace

bool has_kernel_for_levels(const OperatorHandle& op) {
  return op.hasKernelForDispatchKey(DispatchKey::Autograd) ||
         op.hasKernelForDispatchKey(DispatchKey::CompositeImplicitAutograd);
}

bool is_differentiated(Values values) {
  return (c10::GradMode::is_enabled() && any_layer_of_any(values, requires_grad)) ||
         any_layer_of_any(values, has_tangent);
}

void through_autograd(const OperatorHandle& op, Stack& stack, Frame& frame,
                      DispatchKeySet kernels) {
  auto& autograd = c10::AutogradState::get_tls_state();
  const Operator& facts = Operator::of(op);
  Pending pending{op,
                  facts,
                  frame,
                  c10::impl::tls_local_dispatch_key_set(),
                  autograd.get_grad_mode(),
                  autograd.get_fw_grad_mode(),
                  autograd.get_view_replay_enabled()};
  ThreadState& thread = thread_state();
  const auto restore = c10::make_scope_exit([&, outer = std::exchange(thread.pending, &pending)] {
    thread.pending = outer;
    autograd.set_fw_grad_mode(pending.fw_grad_mode);
    autograd.set_view_replay_enabled(pending.view_replay);
  });
  const bool custom = !facts.aten && op.hasKernelForDispatchKey(DispatchKey::Autograd);
  const bool needed_below =
      custom && is_differentiated_below(last(stack, facts.arity), *frame.level);
  // Strides mean little on a wrapper, so views are replayed and not rebuilt with `as_strided`.
  autograd.set_view_replay_enabled(true);
  autograd.set_fw_grad_mode(pending.fw_grad_mode && (frame.level->differentiates() || custom));
  op.redispatchBoxed(kernels | DispatchKeySet(keys::kBack), &stack);

  const Values results = last(stack, facts.result_count);
  TORCH_CHECK(!needed_below || pending.descended || !any_tensor(results, requires_grad) ||
                  is_differentiated_below(results, *frame.level),
              frame.level->name(), ": the autograd kernel of ", name_of(op),
              " hides its work from the enclosing derivative, which would be lost. Have its "
              "forward call the operator itself below autograd.");
}

void back_kernel(const OperatorHandle& op, DispatchKeySet, Stack* stack) {
  Pending* pending = thread_state().pending;
  TORCH_CHECK(pending, "torchext: ", name_of(op),
              " was redispatched with the keys of a call that has returned.");
  pending->descended = true;

  auto& autograd = c10::AutogradState::get_tls_state();
  const auto restore = c10::make_scope_exit([&autograd, grad = autograd.get_grad_mode(),
                                             fw = autograd.get_fw_grad_mode(),
                                             replay = autograd.get_view_replay_enabled()] {
    autograd.set_grad_mode(grad);
    autograd.set_fw_grad_mode(fw);
    autograd.set_view_replay_enabled(replay);
  });
  autograd.set_grad_mode(pending->grad_mode);
  autograd.set_fw_grad_mode(pending->fw_grad_mode);
  autograd.set_view_replay_enabled(pending->view_replay);
  // The caller's keys and not the defaults, or tracers would lose the operator.
  c10::impl::ForceDispatchKeyGuard keys(pending->keys);

  const Operator& facts = op == pending->op ? pending->facts : Operator::of(op);
  if (!facts.aten && !has_kernel_for_levels(op)) {
    // A derivative below this level needs to see the operator itself, if only to report it.
    const Level& level = *pending->frame.level;
    const bool ours_alone =
        level.differentiates() || !is_differentiated_below(last(*stack, facts.arity), level);
    if (ours_alone && run_kernel_on_wrappers(op, *stack)) {
      return;
    }
  }
  back(op, facts, *stack, pending->frame);
}

bool resume_pending(const Pending& pending, const OperatorHandle& op, Stack& stack) {
  if (pending.descended || (op != pending.op && !pending.facts.moves_tangent)) {
    return false;
  }
  // `_make_dual` and `_fw_primal` call `alias`. That is all that the levels below a derivative
  // should see, but any other level has no tangent of its own to remove.
  if (pending.facts.moves_tangent && !pending.frame.level->differentiates()) {
    stack.emplace_back(/*level=*/0);
    back_kernel(pending.op, {}, &stack);
  } else {
    back_kernel(op, {}, &stack);
  }
  return true;
}

void run_without_autograd(c10::function_ref<void()> body) {
  c10::AutoGradMode no_history(false);
  c10::AutoFwGradMode no_tangents(false);
  // The Function may be a custom operator's autograd kernel, whose forward goes on to the back.
  Pending* pending = thread_state().pending;
  if (!pending) {
    return body();
  }
  const auto restore =
      c10::make_scope_exit([pending, grad = std::exchange(pending->grad_mode, false),
                            fw = std::exchange(pending->fw_grad_mode, false)] {
        pending->grad_mode = grad;
        pending->fw_grad_mode = fw;
      });
  body();
}

}  // namespace torchext
