#include "transforms/autograd/captures.h"

#include <ATen/SequenceNumber.h>
#include <c10/util/ScopeExit.h>

namespace torchext {

Captures::Captures(const std::vector<Tensor>& inputs, Callback before_accumulating)
    : since_(at::sequence_number::peek()), before_accumulating_(std::move(before_accumulating)) {
  for (const Tensor& input : inputs) {
    add_known(input);
  }
}

void Captures::add_known(const Tensor& tensor) {
  for_each_layer(tensor, [&](const Tensor& layer) { known_.insert(layer.unsafeGetTensorImpl()); });
}

void Captures::add_used(const Tensor& tensor) {
  if (before_accumulating_ && !c10::GradMode::is_enabled()) {
    return;
  }
  for_each_layer(tensor, [&](const Tensor& layer) {
    const auto* meta = torch::autograd::impl::get_autograd_meta(layer);
    // The join of a branch makes tensors by no operator.
    const bool is_older = meta && (!meta->grad_fn_ || meta->grad_fn_->sequence_nr() < since_);
    if (is_older && known_.insert(layer.unsafeGetTensorImpl()).second) {
      found.push_back(layer);
    }
  });
}

void Captures::watch(const OperatorHandle& op, const Schema& schema, Stack& stack,
                     c10::function_ref<void()> call) {
  c10::SmallVector<Captures*, 2> watching;
  for (Captures* each = innermost_; each && !each->in_operator_; each = each->outer_) {
    each->in_operator_ = true;
    watching.push_back(each);
  }
  const auto end = c10::make_scope_exit([&] {
    for (Captures* each : watching) {
      each->in_operator_ = false;
    }
  });
  for (Captures* each : watching) {
    if (schema.known != Schema::Known::kDetach) {
      for_each_tensor(arguments_of(op, stack), [&](const Tensor& t) { each->add_used(t); });
    }
  }
  call();
  for (Captures* each : watching) {
    for_each_tensor(results_of(op, stack), [&](const Tensor& t) { each->add_known(t); });
  }
}

void Captures::note_use(const Tensor& tensor) {
  for (Captures* each = innermost_; each && !each->in_operator_; each = each->outer_) {
    each->add_used(tensor);
  }
}

void Captures::will_accumulate() {
  if (innermost_ && innermost_->before_accumulating_) {
    innermost_->before_accumulating_(innermost_->found);
  }
}

}  // namespace torchext
