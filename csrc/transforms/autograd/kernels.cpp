#include "transforms/autograd/kernels.h"

#include <c10/util/ScopeExit.h>

#include "core/keys.h"
#include "fallback/guard.h"
#include "transforms/autograd/view_chains.h"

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
bool run_kernel_on_wrappers(const Step& step) {
  const Values arguments = step.arguments();
  const auto is_tracked = [](const Tensor& t) { return t.requires_grad() || has_tangent(t); };
  if (!any_tensor(arguments, is_tracked)) {
    return false;
  }
  DispatchKeySet backend;
  for_each_tensor(arguments, [&](const Tensor& t) { backend = backend | t.key_set(); });
  // Tracers and subclasses are below this, so they see the kernel's parts and not the operator.
  Stack original(step.stack);
  const int refusals = step.level.memory_refusals;
  try {
    step.op.redispatchBoxed(backend & c10::backend_functionality_keys, &step.stack);
    return true;
  } catch (const std::exception&) {
    if (step.op.schema().is_mutable() || step.level.memory_refusals == refusals) {
      throw;
    }
  }
  step.stack = std::move(original);
  return false;
}

// Only the ADInplaceOrView kernel, which tracks views and counts writes.
constexpr DispatchKeySet kAliasKernel(DispatchKey::ADInplaceOrView);

}  // namespace

AutogradCall::Modes AutogradCall::Modes::current() {
  const auto& autograd = c10::AutogradState::get_tls_state();
  return {autograd.get_grad_mode(), autograd.get_fw_grad_mode(),
          autograd.get_view_replay_enabled()};
}

void AutogradCall::Modes::set() const {
  auto& autograd = c10::AutogradState::get_tls_state();
  autograd.set_grad_mode(grad);
  autograd.set_fw_grad_mode(forward);
  autograd.set_view_replay_enabled(view_replay);
}

AutogradCall::AutogradCall(const Step& step, Graph graph)
    : step_(step),
      graph_(graph),
      keys_(c10::impl::tls_local_dispatch_key_set()),
      modes_(Modes::current()) {}

void AutogradCall::record(const Step& step, Graph graph, DispatchKeySet ks) {
  AutogradCall(step, graph).run(DispatchKeySet(keys::kLevelAutograd) | (ks & kAliasKernel));
}

void AutogradCall::skip_recording(const Step& step, Graph graph, DispatchKeySet ks) {
  // Even a tensor with no history yet must know its views, and count its writes.
  if (ks.has_any(kAliasKernel) && (!step.schema.written.empty() || step.schema.is_view())) {
    return AutogradCall(step, graph).run(kAliasKernel);
  }
  step.level.back(step);
}

void AutogradCall::run(DispatchKeySet kernels) {
  const OperatorHandle& op = step_.op;
  const bool custom = !step_.schema.aten && op.hasKernelForDispatchKey(DispatchKey::Autograd);
  const bool needed_below = custom && is_differentiated_below(step_.arguments(), step_.level);
  const auto restore = c10::make_scope_exit([outer = modes_] { outer.set(); });
  // Strides mean little on a wrapper, so views are replayed and not rebuilt with `as_strided`.
  Modes{modes_.grad, modes_.forward && (graph_ == Graph::kOwn || custom), true}.set();
  std::optional<InViewKernel> in_view;
  Tensor parent;
  if (step_.schema.is_view()) {
    in_view.emplace();
    if (const IValue& viewed = step_.arguments()[step_.schema.viewed]; viewed.isTensor()) {
      parent = viewed.toTensor();
    }
  }
  // A tangent's formula computes in the dtypes of its operator. The back restores the keys.
  const c10::impl::ExcludeDispatchKeyGuard uncast(step_.schema.aten ? kTorchAutocast
                                                                    : DispatchKeySet());
  const std::optional<fallback::Mode> mode = custom ? fallback::current_mode() : std::nullopt;
  const bool guards = custom && fallback::may_hide_a_write(op) && mode != fallback::Mode::kNothing;
  // Its autograd kernel switches recording off, so that the graphs below would not see the write.
  const bool bypasses = guards && graph_ == Graph::kCallers && kernels.has(keys::kLevelAutograd);
  const auto go = [&] {
    op.redispatchBoxed((bypasses ? kernels & kAliasKernel : kernels) | DispatchKeySet(keys::kBack),
                       &step_.stack);
  };
  try {
    if (bypasses || (guards && graph_ == Graph::kOwn)) {
      using enum fallback::Recording;
      fallback::guard(op, step_.stack, mode, bypasses ? kOrdinary : kWritesOnly, go);
    } else {
      go();
    }
  } catch (const c10::Error& error) {
    // The operator has run, so this is about its derivative. A missing formula can be derived.
    if (graph_ == Graph::kOwn && !step_.schema.aten && has_computed_ &&
        !dynamic_cast<const c10::NotImplementedError*>(&error)) {
      step_.level.note_refusal(error.what_without_backtrace());
    }
    throw;
  }

  const Values results = step_.results();
  if (parent.defined()) {
    for_each_tensor(results, [&](const Tensor& view) { share_view_steps(view, parent); });
  }
  TORCHEXT_REFUSE_UNLESS(
      step_.level,
      !needed_below || reached_back_ || !any_tensor(results, requires_grad) ||
          is_differentiated_below(results, step_.level),
      step_.level.name, ": the autograd kernel of ", name_of(op),
      " hides its work from the enclosing derivative, which would be lost. Have its "
      "forward call the operator itself below autograd.");
}

void AutogradCall::go_to_back(const OperatorHandle& op, Stack& stack) {
  reached_back_ = true;
  has_computed_ = false;
  const auto restore = c10::make_scope_exit([inner = Modes::current()] { inner.set(); });
  modes_.set();
  // The caller's keys and not the defaults, or tracers would lose the operator.
  c10::impl::ForceDispatchKeyGuard keys(keys_);

  const Step step = op == step_.op && &stack == &step_.stack ? step_ : Step(op, stack, step_.frame);
  if (!step.schema.aten && !has_kernel_for_levels(op)) {
    // A derivative below this level needs to see the operator itself, if only to report it.
    const bool ours_alone =
        graph_ == Graph::kOwn || !is_differentiated_below(step.arguments(), step.level);
    has_computed_ = ours_alone && run_kernel_on_wrappers(step);
  }
  if (!has_computed_) {
    step.level.back(step);
  }
  has_computed_ = true;
}

void AutogradCall::back_kernel(const OperatorHandle& op, DispatchKeySet, Stack* stack) {
  AutogradCall* call = current();
  TORCH_CHECK(call, "torchext: ", name_of(op),
              " was redispatched with the keys of a call that has returned.");
  call->go_to_back(op, *stack);
}

bool AutogradCall::resume(const OperatorHandle& op, Stack& stack) {
  using enum Schema::Known;
  const bool moves_tangent = step_.schema.known == kMakeDual || step_.schema.known == kPrimal;
  if (reached_back_ || (op != step_.op && !moves_tangent)) {
    return false;
  }
  // `_make_dual` and `_fw_primal` call `alias`. That is all that the levels below a derivative
  // should see, but any other level has no tangent of its own to remove.
  if (moves_tangent && graph_ == Graph::kCallers) {
    stack.emplace_back(/*level=*/0);
    go_to_back(step_.op, stack);
  } else {
    go_to_back(op, stack);
  }
  return true;
}

void AutogradCall::run_without_autograd(c10::function_ref<void()> body) {
  c10::AutoGradMode no_history(false);
  c10::AutoFwGradMode no_tangents(false);
  // The Function may be a custom operator's autograd kernel, whose forward goes on to the back.
  AutogradCall* call = current();
  if (!call) {
    return body();
  }
  const auto restore = c10::make_scope_exit([call, outer = call->modes_] { call->modes_ = outer; });
  call->modes_.grad = call->modes_.forward = false;
  body();
}

bool has_kernel_for_levels(const OperatorHandle& op) {
  return op.hasKernelForDispatchKey(DispatchKey::Autograd) ||
         op.hasKernelForDispatchKey(DispatchKey::CompositeImplicitAutograd);
}

bool aliases_only_ours(const Step& step) {
  const auto foreign = [&](int i) {
    return any_tensor(step.arguments()[i], [&](const Tensor& t) { return !step.ours(t); });
  };
  return !(step.schema.is_view() && foreign(step.schema.viewed)) &&
         std::ranges::none_of(step.schema.targets, foreign);
}

bool expand_composite(const Step& step, DispatchKeySet ks, bool recording) {
  if (!step.schema.composite) {
    return false;
  }
  const Rules& rules = step.rules;
  if ((rules.rule || rules.decomposition) && any_layer_of_any(step.arguments(), is_batched)) {
    if (rules.decomposition) {
      rules.decomposition(step.op, step.stack);
      return true;
    }
    if (!recording) {
      return false;
    }
  }
  if (ks.has(DispatchKey::NestedTensor) && !recording) {
    return false;
  }
  step.op.callBoxedForDispatchKey(DispatchKey::CompositeImplicitAutograd, step.stack);
  return true;
}

}  // namespace torchext
