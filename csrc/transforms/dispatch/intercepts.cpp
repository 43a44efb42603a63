#include "transforms/dispatch/intercepts.h"

#include "core/keys.h"
#include "core/operators.h"
#include "transforms/ops/operator.h"
#include "transforms/value/wrapper.h"

namespace torchext {
namespace {

bool answer_yes(const OperatorHandle& op, Stack& stack) {
  torch::jit::drop(stack, op.schema().arguments().size());
  stack.emplace_back(true);
  return true;
}

bool is_tracked(const Tensor& tensor) {
  return tensor.requires_grad() || has_tangent(tensor);
}

// A copy may stand for this very tensor. See Note [Copies for views].
void will_rebind(const Tensor& tensor) {
  for (const Frame* frame = current_frame(); frame; frame = frame->parent.get()) {
    frame->level->written_above(tensor);
  }
}

// `a.data = b` copies b's fields into a, which is sound only between wrappers of one level.
bool can_take_data(const OperatorHandle& op, Stack& stack) {
  const Values pair = arguments_of(op, stack);
  const Wrapper* to = Wrapper::of(pair[0].toTensor());
  Wrapper* from = Wrapper::of(pair[1].toTensor());
  // A lazy module gives its parameters their first values this way.
  while (!to && from && !from->lineage && from->leave_level()) {
    from = Wrapper::of(pair[1].toTensor());
  }
  if (!to && !from) {
    return false;
  }
  TORCHEXT_REFUSE_UNLESS(*(to ? to : from)->level(), to && from && to->level() == from->level(),
                         "torchext: `.data =` cannot move a tensor into or out of a transform. Use "
                         "functional_call to swap parameters, or copy_() to change their values.");
  to->level()->will_replace_data(*to);
  // torch keeps a's history. At the levels below, it would be replaced by b's.
  TORCHEXT_REFUSE_UNLESS(
      *to->level(), !any_layer(to->inner(), is_tracked) && !any_layer(from->inner(), is_tracked),
      "torchext: `.data =` would change the derivatives taken outside this transform. Use "
      "`.data.copy_()`, or assign a new tensor to the variable.");
  will_rebind(pair[0].toTensor());
  return answer_yes(op, stack);
}

// Forward mode compares storages only to prepare for `as_strided`, and we replay views instead.
bool same_storage_size(const OperatorHandle& op, Stack& stack) {
  return any_tensor(arguments_of(op, stack), [](const Tensor& t) { return Wrapper::of(t); }) &&
         answer_yes(op, stack);
}

bool detach_in_place(const OperatorHandle& op, Stack& stack) {
  drop_ended_levels(stack.back().toTensor(), current_frame());
  const Tensor self = stack.back().toTensor();
  Wrapper* wrapper = Wrapper::of(self);
  if (!wrapper) {
    return false;
  }
  if (any_layer(self, is_tracked)) {
    will_rebind(self);
  }
  // torch's kernel only edits this level's metadata.
  op.redispatchBoxed(DispatchKeySet(keys::kLevelAutograd), &stack);
  if (!any_layer(self, is_tracked)) {
    return true;  // As for every `torch.tensor()`, which must not become a view.
  }
  const Tensor detached = self.detach();
  if (const Wrapper* view = Wrapper::of(detached, *wrapper->level())) {
    wrapper->rebind(view->value(), view->batched());
    wrapper->lineage = view->lineage;
  }
  return true;
}

// These composites call no operator, and would leave wrappers inside a plain sparse tensor.
template <c10::Layout... layout>
bool make_compressed(const OperatorHandle& op, Stack& stack) {
  static const OperatorHandle checked =
      find_operator("sparse_compressed_tensor.comp_plain_value_size");
  const Values arguments = arguments_of(op, stack);
  if (!any_tensor(arguments, [](const Tensor& t) { return Wrapper::of(t); })) {
    return false;
  }
  ((arguments[*op.schema().argumentIndexWithName("layout")] = layout), ...);
  checked.callBoxed(&stack);
  return true;
}

}  // namespace

void register_intercepts() {
  register_intercept("_has_compatible_shallow_copy_type", can_take_data);
  register_intercept("_has_same_storage_numel", same_storage_size);
  register_intercept("detach_", detach_in_place);
  register_intercept("_sparse_compressed_tensor_unsafe", make_compressed<>);
  register_intercept("_sparse_csr_tensor_unsafe", make_compressed<at::kSparseCsr>);
  register_intercept("_sparse_csc_tensor_unsafe", make_compressed<at::kSparseCsc>);
  register_intercept("_sparse_bsr_tensor_unsafe", make_compressed<at::kSparseBsr>);
  register_intercept("_sparse_bsc_tensor_unsafe", make_compressed<at::kSparseBsc>);
}

}  // namespace torchext
