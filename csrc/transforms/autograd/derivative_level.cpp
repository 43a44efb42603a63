#include "transforms/autograd/derivative_level.h"

#include <c10/core/InferenceMode.h>
#include <torch/csrc/autograd/functions/basic_ops.h>
#include <torch/csrc/autograd/functions/utils.h>

#include "transforms/autograd/inner_tracers.h"
#include "transforms/autograd/kernels.h"
#include "transforms/autograd/lazy_zeros.h"
#include "transforms/autograd/linear.h"
#include "transforms/autograd/tensor_hooks.h"
#include "transforms/ops/back.h"
#include "transforms/value/host.h"

namespace torchext {
namespace {

constexpr DispatchKeySet kWithAliasKernel(DispatchKey::ADInplaceOrView);
constexpr DispatchKeySet kSparse({DispatchKey::Sparse, DispatchKey::SparseCsr});

// Which of the level's derivatives a call takes part in.
struct Modes {
  Modes(const Step& step, DispatchKeySet ks) {
    if (!ks.has(DispatchKey::AutogradFunctionality)) {
      return;
    }
    for_each_tensor(step.arguments(), [&](const Tensor& tensor) {
      if (tensor.unsafeGetTensorImpl()->autograd_meta() && step.ours(tensor)) {
        reverse = reverse || tensor.requires_grad();
        forward = forward || has_tangent(tensor);
      }
    });
    reverse = reverse && c10::GradMode::is_enabled();
  }

  bool any() const { return reverse || forward; }

  bool reverse = false;
  bool forward = false;
};

// A backward pass switches grad mode off too, and hides nothing by that.
bool is_under_no_grad(const Frame& frame) {
  return !c10::GradMode::is_enabled() &&
         torch::autograd::get_current_graph_task_id() == frame.outer_pass;
}

bool crosses_no_grad(const Step& step, DispatchKeySet ks) {
  if (!Modes(step, ks).forward) {
    return false;
  }
  const bool is_off = !step.schema.is_view() && is_under_no_grad(step.frame);
  return is_off || any_tensor(step.arguments(), [&](const Tensor& tensor) {
           return step.ours(tensor) && has_crossed_no_grad(tensor);
         });
}

// What the levels below differentiate is a constant here. With `all`, every outsider is wrapped.
void wrap_constants(const Step& step, bool all) {
  edit_tensors(step.arguments(), [&](Tensor& tensor) {
    if (!step.ours(tensor) && !tensor.unsafeGetTensorImpl()->is_wrapped_number() &&
        (all || tensor.requires_grad() || has_tangent(tensor))) {
      tensor = wrap_outsider(step.frame.level, tensor);
    }
  });
}

bool is_sparse(const Tensor& tensor) {
  return tensor.key_set().has_any(kSparse);
}

// torch's formulas for these are chosen by a key that a level does not use.
void refuse_nested(bool found, Level& level) {
  TORCHEXT_REFUSE_UNLESS(
      level, !found, level.name,
      ": a nested tensor cannot be differentiated. Compute on its values(), pad it with "
      "to_padded_tensor, or pass its components as a list.");
}

// torch would make a view, which a sparse tensor cannot have. A second wrapper does as well.
void move_sparse_tangent(const Step& step, bool attaches) {
  const Tensor self = step.arguments()[0].toTensor();
  Tensor result = wrap_outsider(step.frame.level, step.ours(self)->value());
  if (self.requires_grad() && c10::GradMode::is_enabled()) {
    auto node = make_node<torch::autograd::Identity>();
    node->set_next_edges(torch::autograd::collect_next_edges(self));
    torch::autograd::set_history(result, node);
  }
  if (attaches) {
    const Tensor& tangent = step.arguments()[1].toTensor();
    TORCH_CHECK(tangent.layout() == self.layout(), step.level.name, ": the tangent of a ",
                self.layout(), " tensor must have that layout too, and not ", tangent.layout());
    result._set_fw_grad(tangent, step.arguments()[2].toInt(), /*is_inplace_op=*/false);
  }
  step.returns(result);
}

// A tangent lives at the innermost derivative, and is invisible to the levels below.
bool move_tangent(const Step& step) {
  const bool attaches = step.schema.known == Schema::Known::kMakeDual;
  if (!attaches && step.schema.known != Schema::Known::kPrimal) {
    return false;
  }
  const Tensor self = step.arguments()[0].toTensor();
  if (attaches || (step.ours(self) && has_tangent(self))) {
    refuse_nested(self.is_nested(), step.level);
    wrap_constants(step, /*all=*/true);
    is_sparse(self) ? move_sparse_tangent(step, attaches)
                    : AutogradCall::record(step, Graph::kOwn, kWithAliasKernel);
  } else {
    step.returns(self);
  }
  return true;
}

bool run_linear_whole(const Step& step, Modes modes) {
  if (step.schema.known != Schema::Known::kLinear || (modes.reverse && modes.forward) ||
      !takes(Shortcut::kWholeLinear) || !is_usual_linear(step.arguments())) {
    return false;
  }
  if (modes.any()) {
    wrap_constants(step, modes.forward);
    (modes.reverse ? linear_with_history : linear_with_tangent)(step);
  } else {
    step.level.back(step);
  }
  return true;
}

// Where torch has no forward-mode formula, the backward one implies it.
void record_with_tangents(const Step& step, DispatchKeySet ks) {
  const Stack original(step.stack);
  try {
    AutogradCall::record(step, Graph::kOwn, ks);
    const Values results = step.results();
    for_each_tensor(results, fill_lazy_tangent);
    // A custom operator's autograd kernel may ignore tangents without a word.
    if (step.schema.aten || !has_kernel_for_levels(step.op) || any_tensor(results, has_tangent) ||
        !any_tensor(results, is_differentiable)) {
      return;
    }
  } catch (const c10::NotImplementedError&) {
    // If it is the operator itself that is missing, the call below raises this again.
  }
  step.stack = original;
  host().tangent_from_backward(step.op, step.stack);
}

// Autograd gives a view new history, after its base has been written, only when someone asks for
// it. It does so by replaying the view, which needs the level to be running.
void renew_views(Level& level) {
  std::vector<Tensor> stale;
  {
    std::lock_guard lock(level.mutex);
    for (Wrapper* wrapper = level.wrappers; wrapper; wrapper = wrapper->next()) {
      const auto* meta = static_cast<torch::autograd::AutogradMeta*>(wrapper->autograd_meta());
      const auto* view = meta && meta->is_view_
                             ? static_cast<const torch::autograd::DifferentiableViewMeta*>(meta)
                             : nullptr;
      // For the other kinds of view, asking is an error.
      if (view && view->has_bw_view() &&
          view->get_creation_meta() == torch::autograd::CreationMeta::DEFAULT &&
          view->get_attr_version() != wrapper->version_counter().current_version()) {
        stale.emplace_back(
            c10::intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>::reclaim_copy(wrapper));
      }
    }
  }
  for (const Tensor& view : stale) {
    view.grad_fn();
  }
}

}  // namespace

bool has_crossed_no_grad(const Tensor& tensor) {
  const Wrapper *wrapper = Wrapper::of(tensor), *base = Wrapper::of(base_of(tensor));
  return wrapper && (wrapper->crossed_no_grad || (base && base->crossed_no_grad)) &&
         has_tangent(tensor);
}

void DerivativeLevel::run(Frame& frame, c10::function_ref<void()> body) {
  // Whatever switched autograd off outside applies to the levels below, and not to this one.
  const auto caller = c10::impl::tls_local_dispatch_key_set();
  const bool below_autograd = caller.excluded_.has(DispatchKey::AutogradFunctionality);
  frame.grad_mode = c10::GradMode::is_enabled() && !below_autograd;
  frame.fw_grad_mode = c10::AutogradState::get_tls_state().get_fw_grad_mode() && !below_autograd;

  c10::InferenceMode autograd_on(false);
  c10::impl::tls_set_dispatch_key_excluded(DispatchKey::ADInplaceOrView, false);
  FrameScope scope(share(&frame));
  outer_tracer_ = current_tracer();
  try {
    run_function(body);
  } catch (...) {
    untaken_.reset();
    throw;
  }

  std::lock_guard lock(mutex);
  for (const Wrapper* wrapper = wrappers; wrapper; wrapper = wrapper->next()) {
    wrapper_died(*wrapper);
  }
}

void DerivativeLevel::wrapper_died(const Wrapper& wrapper) {
  share_hooks_with_value(wrapper);
  native_functions_.guard(wrapper);
}

bool DerivativeLevel::adopt_targets(const Step& step) {
  bool found = false;
  for (const int i : step.schema.targets) {
    for_each_tensor(step.arguments()[i], [&](const Tensor& target) {
      if (step.ours(target) || !is_differentiable(target)) {
        return;
      }
      std::shared_ptr<Adopted> adopted = adopted_.lock();
      if (!adopted) {
        adopted_ = untaken_ = adopted = std::make_shared<Adopted>();
      }
      adopted->add(step.frame.level, target);
      found = true;
    });
  }
  return found;
}

bool DerivativeLevel::replace_if_adopted(Tensor& tensor, const Frame* frame) {
  if (!frame || !Adopted::any()) {
    return false;
  }
  const auto* level = dynamic_cast<const DerivativeLevel*>(frame->level.get());
  const std::shared_ptr<Adopted> adopted = level ? level->adopted_.lock() : nullptr;
  const auto replace = [&] { return adopted && adopted->replace(tensor); };
  if (replace()) {
    return true;
  }
  // If a level below was first, this one has adopted that level's wrapper.
  const bool below = replace_if_adopted(tensor, frame->parent.get());
  if (below) {
    replace();
  }
  return below;
}

void DerivativeLevel::front(const Step& step, DispatchKeySet ks) {
  refuse_inner_tracer(step, outer_tracer_);
  if (C10_LIKELY(!has_crossed_no_grad_ && c10::GradMode::is_enabled()) ||
      !crosses_no_grad(step, ks)) {
    return differentiate(step, ks);
  }
  step.for_each_written([&](const Tensor& target, int) { mark_crossed(base_of(target)); });
  differentiate(step, ks);
  for_each_tensor(step.results(), [&](const Tensor& result) { mark_crossed(result); });
}

void DerivativeLevel::mark_crossed(const Tensor& tensor) {
  if (Wrapper* wrapper = Wrapper::of(tensor, *this)) {
    wrapper->crossed_no_grad = has_crossed_no_grad_ = true;
  }
}

void DerivativeLevel::note_function(const std::vector<Tensor>& outputs, bool inherits) {
  if (inherits || is_under_no_grad(*current_frame())) {
    for (const Tensor& output : outputs) {
      mark_crossed(output);
    }
  }
}

void DerivativeLevel::differentiate(const Step& step, DispatchKeySet ks) {
  if (move_tangent(step)) {
    return;
  }
  const Modes modes(step, ks);
  refuse_nested(modes.any() && ks.has(DispatchKey::NestedTensor), *this);
  if (modes.reverse) {
    native_functions_.guard_arguments(step);
  }
  if (modes.forward && step.rules.faulty == Faulty::kOwnTangent &&
      step.rules.differentiable_form(step.op, step.stack)) {
    return;
  }
  if (run_linear_whole(step, modes) || expand_composite(step, ks, modes.any())) {
    return;
  }
  if (C10_UNLIKELY(ks.has_any(kSparse)) && modes.forward && step.schema.aten &&
      step.schema.written.empty() && step.schema.known != Schema::Known::kDetach) {
    // torch's formulas assume dense tensors.
    return host().tangent_from_backward(step.op, step.stack);
  }
  if (!aliases_only_ours(step)) {
    const bool adopts = modes.any() && !step.schema.is_view() && adopt_targets(step);
    return adopts ? step.op.callBoxed(&step.stack) : back(step);
  }
  if (!modes.any()) {
    return AutogradCall::skip_recording(step, Graph::kOwn, ks);
  }
  for (const int i : step.schema.targets) {
    // The write gives these new history.
    for_each_tensor(step.arguments()[i],
                    [](const Tensor& t) { share_hooks_with_value(*Wrapper::of(t)); });
  }
  wrap_constants(step, modes.forward);
  native_functions_.record(step, [&] {
    if (modes.forward && step.schema.written.empty() && !step.schema.is_view()) {
      return record_with_tangents(step, ks);
    }
    AutogradCall::record(step, Graph::kOwn, ks);
  });
  refuse_nested(any_tensor(step.results(), std::mem_fn(&Tensor::is_nested)), *this);
}

void DerivativeLevel::back(const Step& step) {
  if (reshape_by_viewing(step)) {
    return;
  }
  Back back(step);
  back.pass_down();
  back.edit_results([&](size_t, Tensor& result) {
    // A view of an outsider is one too, but `detach()` may start a graph of this level.
    if (!back.wrap(result) && step.schema.known == Schema::Known::kDetach && !result.is_nested()) {
      result = wrap_outsider(step.frame.level, result);
      step.ours(result)->fresh = true;
    }
  });
}

Tensor GradLevel::wrap_input(const Tensor& value, bool) {
  refuse_nested(value.is_nested(), *this);
  return wrap_outsider(shared_from_this(), value).set_requires_grad(true);
}

void GradLevel::run_function(c10::function_ref<void()> body) {
  body();
  renew_views(*this);
}

Tensor JvpLevel::wrap_input(const Tensor& value, bool) {
  refuse_nested(value.is_nested(), *this);
  return wrap_outsider(shared_from_this(), value);
}

void JvpLevel::run_function(c10::function_ref<void()> body) {
  body();
}

}  // namespace torchext
