// The first kernel that every operator meets inside a transform. It handles the innermost level.
#include "transforms/front.h"

#include <c10/util/ScopeExit.h>

#include "core/keys.h"
#include "transforms/adapted_hooks.h"
#include "transforms/back.h"
#include "transforms/host.h"
#include "transforms/inner_autograd.h"
#include "transforms/intercepts.h"
#include "transforms/linear.h"
#include "transforms/plain_pointwise.h"
#include "transforms/shortcuts.h"
#include "transforms/wrapper.h"

namespace torchext {
namespace {

constexpr DispatchKeySet kAutogradKernel(keys::kLevelAutograd);
constexpr DispatchKeySet kAliasKernel(DispatchKey::ADInplaceOrView);

bool requires_grad(const Tensor& tensor) {
  return tensor.requires_grad();
}

bool has_autograd_kernel(const OperatorHandle& op) {
  return op.hasKernelForDispatchKey(DispatchKey::Autograd) ||
         op.hasKernelForDispatchKey(DispatchKey::CompositeImplicitAutograd);
}

template <class Test>
bool any_layer_of_any(Values values, Test&& test) {
  return any_tensor(values, [&](const Tensor& tensor) { return any_layer(tensor, test); });
}

bool is_differentiated(Values values) {
  return (c10::GradMode::is_enabled() && any_layer_of_any(values, requires_grad)) ||
         any_layer_of_any(values, has_tangent);
}

bool is_differentiated_below(Values values, const Level& level) {
  return any_tensor(values, [&](const Tensor& tensor) {
    const Wrapper* wrapper = Wrapper::of(tensor, level);
    IValue below(wrapper ? wrapper->inner() : tensor);
    return is_differentiated({&below, 1});
  });
}

// Computes the operator another way if any level would use a formula that torch gets wrong.
bool avoid_faulty_derivative(const OperatorHandle& op, const Operator& facts, Stack& stack) {
  if (C10_LIKELY(facts.faulty == Faulty::kNone)) {
    return false;
  }
  const Values arguments = last(stack, facts.arity);
  const bool met = facts.faulty == Faulty::kAll ? is_differentiated(arguments)
                                                : any_layer_of_any(arguments, has_tangent);
  return met && facts.differentiable_form(op, stack);
}

// One operator's way through the front of one level.
class Front {
 public:
  Front(const OperatorHandle& op, const Operator& facts, DispatchKeySet ks, Stack& stack,
        Frame& frame)
      : op_(op), facts_(facts), ks_(ks), stack_(stack), frame_(frame), level_(*frame.level) {}

  void run() {
    if (avoid_faulty_derivative(op_, facts_, stack_)) {
      return;
    }
    find_derivatives();
    if (facts_.linear && level_.differentiates() && run_linear()) {
      return;
    }
    if (facts_.composite && expand_composite()) {
      return;
    }
    const bool ours = aliases_only_ours();
    if (!ours && (reverse_ || forward_) && level_.differentiates() && !facts_.is_view()) {
      refuse_outside_write();
    }
    if (ours && (reverse_ || forward_)) {
      return differentiate();
    }
    if (ours && ks_.has_any(kAliasKernel) &&
        (!facts_.written.empty() || (facts_.is_view() && !is_scratch()))) {
      // Even a tensor with no history yet must know its views, and count its writes.
      return through_autograd(op_, stack_, frame_, kAliasKernel);
    }
    back(op_, facts_, stack_, frame_);
  }

 private:
  Values arguments() { return last(stack_, facts_.arity); }
  bool is_ours(const Tensor& tensor) const { return Wrapper::of(tensor, level_); }

  // A level that does not differentiate records for any tensor that requires grad, so that ordinary
  // autograd works inside it. It leaves tangents to the levels below.
  void find_derivatives() {
    if (!ks_.has(DispatchKey::AutogradFunctionality)) {
      return;
    }
    const bool own_graph = level_.differentiates();
    for_each_tensor(arguments(), [&](const Tensor& tensor) {
      if (tensor.unsafeGetTensorImpl()->autograd_meta() && (!own_graph || is_ours(tensor))) {
        reverse_ = reverse_ || tensor.requires_grad();
        forward_ = forward_ || (own_graph && has_tangent(tensor));
      }
    });
    reverse_ = reverse_ && c10::GradMode::is_enabled();
  }

  bool run_linear() {
    if ((reverse_ && forward_) || !is_usual_linear(arguments())) {
      return false;
    }
    if (reverse_ || forward_) {
      wrap_constants();
      (reverse_ ? linear_with_history : linear_with_tangent)(op_, stack_, frame_);
    } else {
      back(op_, facts_, stack_, frame_);
    }
    return true;
  }

  // Only the parts of a composite tell which results are views.
  bool expand_composite() {
    const bool recording = reverse_ || forward_;
    if ((facts_.rule || facts_.decomposition) && any_layer_of_any(arguments(), is_batched)) {
      if (facts_.decomposition) {
        facts_.decomposition(op_, stack_);
        return true;
      }
      if (!recording) {
        return false;
      }
    }
    if (ks_.has(DispatchKey::NestedTensor) && !recording) {
      return false;
    }
    op_.callBoxedForDispatchKey(DispatchKey::CompositeImplicitAutograd, stack_);
    return true;
  }

  // What a derivative formula makes when its pass is not recorded never gains any history.
  bool is_scratch() const {
    return level_.is_vmap() && !c10::GradMode::is_enabled() &&
           torch::autograd::get_current_graph_task_id() >= 0;
  }

  // Whether every tensor that the results alias belongs to this level.
  bool aliases_only_ours() {
    const auto foreign = [&](int i) {
      return any_tensor(arguments()[i], [&](const Tensor& tensor) { return !is_ours(tensor); });
    };
    return !(facts_.is_view() && foreign(facts_.viewed)) &&
           std::ranges::none_of(facts_.targets, foreign);
  }

  void refuse_outside_write() {
    const bool loses = std::ranges::any_of(
        facts_.targets, [&](int i) { return any_tensor(arguments()[i], is_differentiable); });
    TORCH_CHECK(!loses, level_.name(), ": ", name_of(op_),
                " would write a value that is being differentiated into a tensor from outside the "
                "function, which cannot carry its derivative. Create that tensor inside the "
                "function, or write a .detach()ed value.");
  }

  // What the levels below differentiate is a constant here.
  void wrap_constants() {
    edit_tensors(arguments(), [&](Tensor& tensor) {
      if (!is_ours(tensor) && !tensor.unsafeGetTensorImpl()->is_wrapped_number() &&
          (forward_ || tensor.requires_grad() || has_tangent(tensor))) {
        tensor = wrap_outsider(frame_.level, tensor);
      }
    });
  }

  void differentiate() {
    if (level_.differentiates()) {
      wrap_constants();
    } else {
      for_each_tensor(arguments(), [&](const Tensor& tensor) { connect_leaf(tensor, level_); });
      for (const int i : facts_.targets) {
        for_each_tensor(arguments()[i], [](const Tensor& t) { note_hooks(*Wrapper::of(t)); });
      }
    }
    const DispatchKeySet kernels = kAutogradKernel | (ks_ & kAliasKernel);
    if (forward_ && facts_.written.empty() && !facts_.is_view()) {
      return differentiate_forward(kernels);
    }
    through_autograd(op_, stack_, frame_, kernels);
  }

  // Where torch has no forward-mode formula, the backward one implies it.
  void differentiate_forward(DispatchKeySet kernels) {
    const Stack original(stack_);
    try {
      through_autograd(op_, stack_, frame_, kernels);
      // A custom operator's autograd kernel may ignore tangents without a word.
      const Values results = last(stack_, facts_.result_count);
      if (facts_.aten || !has_autograd_kernel(op_) || any_tensor(results, has_tangent) ||
          !any_tensor(results, is_differentiable)) {
        return;
      }
    } catch (const c10::NotImplementedError& error) {
      if (error.msg().find("forward AD") == std::string::npos) {
        throw;
      }
    }
    stack_ = original;
    host().tangent_from_backward(op_, stack_);
  }

  const OperatorHandle& op_;
  const Operator& facts_;
  const DispatchKeySet ks_;
  Stack& stack_;
  Frame& frame_;
  Level& level_;
  bool reverse_ = false;
  bool forward_ = false;
};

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
  if (!facts.aten && !has_autograd_kernel(op)) {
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

// Some autograd kernels go on with a new call, where most redispatch. That call is the back's.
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

void front_kernel(const OperatorHandle& op, DispatchKeySet ks, Stack* stack) {
  ThreadState& thread = thread_state();
  Frame* frame = current_frame();
  const Operator& facts = Operator::of(op);
  const Values arguments = last(*stack, facts.arity);

  if (C10_UNLIKELY(is_printing())) {
    edit_tensors(arguments, [](Tensor& tensor) { tensor = innermost(tensor); });
    frame = nullptr;
  } else if (C10_UNLIKELY(facts.intercept || thread.index_deferred) &&
             intercept(op, facts, *stack, frame)) {
    return;
  }
  const auto has_ended = [&](const Tensor& tensor) {
    const Wrapper* wrapper = Wrapper::of(tensor);
    return wrapper && !(frame && frame->find(*wrapper->level()));
  };
  for (IValue& argument : arguments) {
    if (any_tensor(argument, has_ended)) {
      edit_tensors(argument, [&](Tensor& tensor) { drop_ended_levels(tensor, frame); });
    }
  }
  if (!frame) {
    // The backward pass of a level that has ended comes here, and may be differentiated too.
    if (!is_printing() && avoid_faulty_derivative(op, facts, *stack)) {
      return;
    }
    Descend below_all;
    return op.callBoxed(stack);
  }

  if (thread.pending && !ks.has(DispatchKey::AutogradFunctionality) &&
      resume_pending(*thread.pending, op, *stack)) {
    return;
  }
  // Autocast sits below the front, but must see `linear` before it is taken apart. It comes back.
  if (const auto autocast = ks & c10::autocast_dispatch_keyset;
      !autocast.empty() && std::exchange(thread.offered, nullptr) != &facts) {
    thread.offered = &facts;
    const auto withdraw = c10::make_scope_exit([&] { thread.offered = nullptr; });
    return op.redispatchBoxed(autocast, stack);
  }
  if (!frame->level->differentiates() && is_accumulating()) {
    watch_accumulation(op, arguments, *frame);
  }
  if (C10_UNLIKELY(ks.has(DispatchKey::ZeroTensor)) && skip_lazy_zeros(op, *stack)) {
    return;
  }
  AdaptedHooks hooks(thread, *frame);
  Front(op, facts, ks, *stack, *frame).run();
}

}  // namespace

void drop_ended_levels(Tensor& tensor, Frame* frame) {
  while (const Wrapper* wrapper = Wrapper::of(tensor)) {
    const Level& level = *wrapper->level();
    if (frame && frame->find(level)) {
      return;
    }
    TORCH_CHECK(!wrapper->batched() || level.running(),
                "vmap: a per-example tensor was used after its vmap had ended. It escaped through "
                "an attribute, a global or a closure. Return it from the mapped function instead.");
    TORCH_CHECK(!level.running() || !(wrapper->batched() || tensor.requires_grad()), level.name(),
                ": a tensor of this transform was used where the transform does not apply, such "
                "as inside a batching rule or an operator's kernel. Pass it as an argument.");
    tensor = wrapper->inner();
  }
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

void run_with_adapted_hooks(c10::function_ref<void()> body) {
  AdaptedHooks hooks(thread_state(), *current_frame());
  body();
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

void install_transforms() {
  keys::check_free(keys::kFront, "transforms");
  keys::check_free(keys::kBack, "transforms");
  register_intercepts();
  keys::install(keys::kFront, torch::CppFunction::makeFromBoxedFunction<&front_kernel>());
  keys::install(keys::kBack, torch::CppFunction::makeFromBoxedFunction<&back_kernel>());
  install_plain_pointwise(c10::KernelFunction::makeFromBoxedFunction<&front_kernel>());
}

}  // namespace torchext
