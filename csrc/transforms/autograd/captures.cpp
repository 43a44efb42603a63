#include "transforms/autograd/captures.h"

#include <ATen/SequenceNumber.h>
#include <c10/util/ScopeExit.h>

#include "core/keys.h"

namespace torchext {
namespace {

std::vector<Tensor> tensors_in(Values values) {
  std::vector<Tensor> found;
  for_each_tensor(values, [&](const Tensor& tensor) { found.push_back(tensor); });
  return found;
}

bool passes_gradients(const OperatorHandle& op, const Schema& schema) {
  const std::string& name = op.operator_name().name;
  return schema.known != Schema::Known::kDetach &&
         !(schema.aten && (name.ends_with("_like") || name.starts_with("aten::new_")));
}

// No tangent shows while autograd is off. A view's is made from its base's when it is asked for.
bool may_have_derivative(const Tensor& tensor) {
  const auto is_dual = [](const Tensor& each) {
    const auto* meta = torch::autograd::impl::get_autograd_meta(each);
    return meta && meta->fw_grad_;
  };
  const auto* view = torch::autograd::impl::get_view_autograd_meta(tensor);
  return tensor.requires_grad() || is_dual(tensor) ||
         (view && view->has_fw_view() && is_dual(view->get_forward_view().base_));
}

}  // namespace

void OperatorWatch::watch(const OperatorHandle& op, const Schema& schema, Stack& stack,
                          c10::function_ref<void()> call) {
  c10::SmallVector<OperatorWatch*, 2> watching;
  for (OperatorWatch* each = innermost_; each && !each->in_operator_; each = each->outer_) {
    each->in_operator_ = true;
    watching.push_back(each);
  }
  if (watching.empty()) {
    return call();
  }
  const auto end = c10::make_scope_exit([&] {
    for (OperatorWatch* each : watching) {
      each->in_operator_ = false;
    }
  });
  for (OperatorWatch* each : watching) {
    each->before(tensors_in(arguments_of(op, stack)));
  }
  call();
  const std::vector<Tensor> results = tensors_in(results_of(op, stack));
  const bool follows =
      passes_gradients(op, schema) && std::ranges::any_of(results, is_differentiable);
  for (OperatorWatch* each : watching) {
    each->after(results, follows);
  }
}

void OperatorWatch::note_use(const Tensor& tensor) {
  for (OperatorWatch* each = innermost_; each && !each->in_operator_; each = each->outer_) {
    each->saw_escape(tensor);
  }
}

ForwardWatch::ForwardWatch(const std::vector<Tensor>& inputs)
    : since_(at::sequence_number::peek()) {
  after(inputs, /*follows=*/false);
}

void ForwardWatch::before(const std::vector<Tensor>& arguments) {
  pending_.clear();
  for (const Tensor& argument : arguments) {
    for_each_layer(argument, [&](const Tensor& layer) {
      const auto* meta = torch::autograd::impl::get_autograd_meta(layer);
      // The join of a branch makes tensors by no operator.
      const bool is_older = meta && (!meta->grad_fn_ || meta->grad_fn_->sequence_nr() < since_);
      if (is_older && may_have_derivative(layer) && !known_.contains(layer)) {
        pending_.push_back(layer);
      }
    });
  }
}

void ForwardWatch::after(const std::vector<Tensor>& results, bool follows) {
  for (const Tensor& layer : std::exchange(pending_, {})) {
    if (follows && known_.insert(layer)) {
      captured.push_back(layer);
    }
  }
  for (const Tensor& result : results) {
    for_each_layer(result, [&](const Tensor& layer) { known_.insert(layer); });
  }
}

void ForwardWatch::saw_escape(const Tensor& tensor) {
  before({tensor});
  after({}, /*follows=*/true);
}

BackwardWatch::~BackwardWatch() {
  if (has_included_key_) {
    c10::impl::tls_set_dispatch_key_included(keys::kFront, false);
  }
}

bool BackwardWatch::depends_on_level(const Tensor& tensor) const {
  return any_layer(tensor, [&](const Tensor& layer) {
    return dependents_.contains(layer) || (Wrapper::of(layer, level_) && layer.requires_grad());
  });
}

void BackwardWatch::before(const std::vector<Tensor>& arguments) {
  const auto depends = [&](const Tensor& tensor) { return depends_on_level(tensor); };
  has_dependent_argument_ = c10::GradMode::is_enabled() && std::ranges::any_of(arguments, depends);
}

void BackwardWatch::after(const std::vector<Tensor>& results, bool follows) {
  if (!follows || !has_dependent_argument_) {
    return;
  }
  for (const Tensor& result : results) {
    // A write through a view changes its base too.
    for (const Tensor& tensor : {result, base_of(result)}) {
      dependents_.insert(tensor);
    }
  }
  // Outside every level the results are plain, and operators on them would pass us by.
  if (!c10::impl::tls_is_dispatch_key_included(keys::kFront) && !current_frame()) {
    c10::impl::tls_set_dispatch_key_included(keys::kFront, has_included_key_ = true);
  }
}

void BackwardWatch::saw_escape(const Tensor& tensor) {
  is_lost_ = is_lost_ || (c10::GradMode::is_enabled() && depends_on_level(tensor));
}

void BackwardWatch::will_accumulate(const std::vector<Tensor>& roots) const {
  const auto depends = [&](const Tensor& tensor) { return depends_on_level(tensor); };
  TORCH_CHECK(!is_lost_ && std::ranges::none_of(roots, depends), "torchext: ", function_,
              " calls backward() for a tensor that is being differentiated, and does not return "
              "that gradient, so it would be lost. Pass the tensor to apply and recompute from a "
              "detach() of it, or use torch.utils.checkpoint.");
}

}  // namespace torchext
