#include "transforms/front.h"

#include <c10/util/ScopeExit.h>

#include "core/keys.h"
#include "transforms/adapted_hooks.h"
#include "transforms/back.h"
#include "transforms/host.h"
#include "transforms/inner_autograd.h"
#include "transforms/intercepts.h"
#include "transforms/lazy_zeros.h"
#include "transforms/level_autograd.h"
#include "transforms/linear.h"
#include "transforms/plain_pointwise.h"
#include "transforms/wrapper.h"

namespace torchext {
namespace {

constexpr DispatchKeySet kAutogradKernel(keys::kLevelAutograd);
constexpr DispatchKeySet kAliasKernel(DispatchKey::ADInplaceOrView);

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
      const Values results = last(stack_, facts_.result_count);
      for_each_tensor(results, fill_lazy_tangent);
      // A custom operator's autograd kernel may ignore tangents without a word.
      if (facts_.aten || !has_kernel_for_levels(op_) || any_tensor(results, has_tangent) ||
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
  if (!frame->level->differentiates()) {
    watch_accumulation(op, arguments, *frame);
  }
  if (C10_UNLIKELY(ks.has(DispatchKey::ZeroTensor)) && skip_lazy_zeros(op, *stack)) {
    return;
  }
  AdaptedHooks hooks(thread, *frame);
  Front(op, facts, ks, *stack, *frame).run();
}

}  // namespace

void install_transforms(torch::CppFunction autograd_fallback) {
  for (const DispatchKey key : {keys::kFront, keys::kLevelAutograd, keys::kBack}) {
    keys::check_free(key, "transforms");
  }
  register_intercepts();
  keys::install(keys::kFront, torch::CppFunction::makeFromBoxedFunction<&front_kernel>());
  keys::install(keys::kLevelAutograd, std::move(autograd_fallback));
  keys::install(keys::kBack, torch::CppFunction::makeFromBoxedFunction<&back_kernel>());
  install_plain_pointwise(c10::KernelFunction::makeFromBoxedFunction<&front_kernel>());
}

}  // namespace torchext
