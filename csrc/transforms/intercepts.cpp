#include "transforms/intercepts.h"

#include <ATen/ops/_make_dual.h>
#include <ATen/ops/_unpack_dual.h>

#include "core/keys.h"
#include "transforms/fresh.h"
#include "transforms/level_autograd.h"
#include "transforms/subscript.h"

namespace torchext {
namespace {

constexpr DispatchKeySet kBothKernels({keys::kLevelAutograd, DispatchKey::ADInplaceOrView});

Tensor argument(const OperatorHandle& op, Stack& stack, size_t i, Frame* frame) {
  Tensor& tensor = arguments_of(op, stack)[i].toTensor();
  drop_ended_levels(tensor, frame);
  return tensor;
}

template <class... Results>
bool finish(const OperatorHandle& op, Stack& stack, Results... results) {
  torch::jit::drop(stack, op.schema().arguments().size());
  torch::jit::push(stack, std::move(results)...);
  return true;
}

// `a.data = b` copies b's fields into a, which is sound only between wrappers of one level.
bool can_take_data(const OperatorHandle& op, Stack& stack, Frame*) {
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
  TORCH_CHECK(to && from && to->level() == from->level(),
              "torchext: `.data =` cannot move a tensor into or out of a transform. Use "
              "functional_call to swap parameters, or copy_() to change their values.");
  TORCH_CHECK(to->fresh || to->level()->kind != Transform::kFunctionalize,
              "functionalize: `.data =` on an argument cannot be repeated on the caller's tensor. "
              "Use copy_().");
  return finish(op, stack, true);
}

// Forward mode compares storages only to prepare for `as_strided`, and we replay views instead.
bool same_storage_size(const OperatorHandle& op, Stack& stack, Frame*) {
  return any_tensor(arguments_of(op, stack), [](const Tensor& t) { return Wrapper::of(t); }) &&
         finish(op, stack, true);
}

// The last operator that `tolist()` and `numpy()` call before they take a pointer.
bool resolve_neg(const OperatorHandle& op, Stack& stack, Frame* frame) {
  const Tensor self = argument(op, stack, 0, frame);
  if (!any_layer(self, is_batched)) {
    return false;
  }
  const Tensor result = self.is_neg() ? self.clone() : self.alias();
  for_each_layer(result, [](const Tensor& layer) {
    if (Wrapper* wrapper = Wrapper::of(layer)) {
      wrapper->being_read = true;
    }
  });
  return finish(op, stack, result);
}

bool detach_in_place(const OperatorHandle& op, Stack& stack, Frame* frame) {
  const Tensor self = argument(op, stack, 0, frame);
  Wrapper* wrapper = Wrapper::of(self);
  if (!wrapper) {
    return false;
  }
  // torch's kernel only edits this level's metadata.
  op.redispatchBoxed(DispatchKeySet(keys::kLevelAutograd), &stack);
  const Tensor detached = self.detach();
  if (const Wrapper* view = Wrapper::of(detached, *wrapper->level())) {
    wrapper->rebind(view->value(), view->batched());
    wrapper->lineage = view->lineage;
  }
  return true;
}

// A tangent lives at the innermost level that differentiates, and is invisible to those below.

bool make_dual(const OperatorHandle& op, Stack& stack, Frame* frame) {
  Tensor primal = argument(op, stack, 0, frame), tangent = argument(op, stack, 1, frame);
  if (!frame) {
    return false;
  }
  const LevelPtr& level = frame->level;
  const int64_t dual_level = stack.back().toInt();
  const Wrapper *p = Wrapper::of(primal, *level), *t = Wrapper::of(tangent, *level);
  if (level->differentiates()) {
    const Values pair = arguments_of(op, stack);
    pair[0] = p ? primal : wrap_outsider(level, primal);
    pair[1] = t ? tangent : wrap_outsider(level, tangent);
    through_autograd(op, stack, *frame, kBothKernels);
    return true;
  }
  const bool batched = (p && p->batched()) || (t && t->batched());
  Tensor dual;
  {
    Descend below(*frame);
    const auto physical = [&](const Tensor& tensor, const Wrapper* wrapper) {
      const Tensor value = wrapper ? wrapper->inner() : tensor;
      return batched && !(wrapper && wrapper->batched())
                 ? with_batch_dimension(value, level->batch_size).contiguous()
                 : value;
    };
    dual = at::_make_dual(physical(primal, p), physical(tangent, t), dual_level);
  }
  return finish(op, stack, wrap_outsider(level, dual, batched));
}

bool unpack_dual(const OperatorHandle& op, Stack& stack, Frame* frame) {
  const Tensor dual = argument(op, stack, 0, frame);
  if (!frame || frame->level->differentiates()) {
    return false;
  }
  const int64_t dual_level = stack.back().toInt();
  const Wrapper* wrapper = Wrapper::of(dual, *frame->level);
  Tensor tangent;
  {
    Descend below(*frame);
    tangent = std::get<1>(at::_unpack_dual(wrapper ? wrapper->inner() : dual, dual_level));
  }
  if (wrapper && tangent.defined()) {
    tangent = wrap_outsider(frame->level, tangent, wrapper->batched());
  }
  return finish(op, stack, dual._fw_primal(dual_level), tangent);
}

bool primal_of(const OperatorHandle& op, Stack& stack, Frame* frame) {
  const Tensor self = argument(op, stack, 0, frame);
  if (!frame || !frame->level->differentiates()) {
    return false;
  }
  if (!Wrapper::of(self, *frame->level) || !has_tangent(self)) {
    return finish(op, stack, self);
  }
  through_autograd(op, stack, *frame, kBothKernels);
  return true;
}

}  // namespace

void register_intercepts() {
  register_intercept("_has_compatible_shallow_copy_type", can_take_data);
  register_intercept("_has_same_storage_numel", same_storage_size);
  register_intercept("resolve_neg", resolve_neg);
  register_intercept("detach_", detach_in_place);
  register_intercept("_make_dual", make_dual);
  register_intercept("_unpack_dual", unpack_dual);
  register_intercept("_fw_primal", primal_of);
  register_intercept("item", defer_index);
}

bool intercept(const OperatorHandle& op, const Operator& facts, Stack& stack, Frame* frame) {
  if (thread_state().index_deferred && resume_subscript(op, facts, stack)) {
    return true;
  }
  return facts.intercept && facts.intercept(op, stack, frame);
}

}  // namespace torchext
