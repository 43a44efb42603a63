#include "transforms/vmap/fresh.h"

#include <numeric>

#include "transforms/ops/step.h"

namespace torchext {
namespace {

// One copy per example, each laid out as `value` is.
Tensor replicate(const Tensor& value, const SymInt& count) {
  const auto strides = value.sym_strides();
  at::DimVector order(value.dim() + 1), inverse(value.dim() + 1);
  std::iota(order.begin(), order.end(), 0);
  if (!value.is_contiguous()) {
    std::stable_sort(order.begin() + 1, order.end(),
                     [&](int64_t a, int64_t b) { return strides[a - 1] > strides[b - 1]; });
  }
  const Tensor expanded = with_batch_dimension(value, count);
  if (std::is_sorted(order.begin(), order.end())) {
    return expanded.clone(at::MemoryFormat::Contiguous);
  }
  for (size_t i = 0; i < order.size(); ++i) {
    inverse[order[i]] = i;
  }
  return expanded.permute(order).clone(at::MemoryFormat::Contiguous).permute(inverse);
}

Tensor replay(const Lineage& view, const Tensor& parent, Frame& frame) {
  c10::AutoGradMode mode(view.grad_mode);
  Stack stack{wrap(frame.level, parent, /*batched=*/true)};
  stack.insert(stack.end(), view.arguments.begin(), view.arguments.end());
  frame.level->back(Step(*view.op, stack, frame));
  const IValue& result = stack[0].isList() ? stack[0].toListRef()[view.index] : stack[0];
  return Wrapper::of(result.toTensor())->value();
}

Lineage* root_of(Wrapper& wrapper) {
  Lineage* root = wrapper.level()->lineage_of(wrapper).get();
  while (root && root->parent) {
    root = root->parent.get();
  }
  return root;
}

void spread(Lineage& root, Tensor batched_value, Frame& frame) {
  root.batched_value = std::move(batched_value);
  root.value.reset();
  std::vector<LineagePtr> waiting{LineagePtr::reclaim_copy(&root)};
  while (!waiting.empty()) {
    const LineagePtr parent = std::move(waiting.back());
    waiting.pop_back();
    for (Lineage* child : std::vector(parent->children)) {
      waiting.push_back(LineagePtr::reclaim_copy(child));
      child->batched_value = replay(*child, parent->batched_value, frame);
    }
  }
}

}  // namespace

void pin_lineage(Wrapper& wrapper) {
  // Only the root's mark counts. The others spare the next call the walk.
  Lineage* at = wrapper.level()->lineage_of(wrapper).get();
  for (; at && !at->pinned; at = at->parent.get()) {
    at->pinned = true;
  }
}

bool is_borrowed(const Tensor& tensor) {
  // torch can resize any memory of its own.
  const Tensor plain = innermost(tensor);
  return !plain.key_set().has(DispatchKey::Python) && !plain._is_zerotensor() &&
         plain.has_storage() && !plain.storage().resizable();
}

bool gain_batch_dimension(Wrapper& wrapper, Frame& frame, const SymInt& batch_size) {
  const auto root = LineagePtr::reclaim_copy(root_of(wrapper));
  if (root->pinned || is_borrowed(root->value)) {
    return false;
  }
  c10::AutoFwGradMode keep_tangents(true);
  Tensor copies;
  {
    // The write may be under `no_grad`, but the history so far must survive it.
    c10::AutoGradMode recording(true);
    Descend below(frame);
    copies = replicate(root->value, batch_size);
  }
  spread(*root, std::move(copies), frame);
  return true;
}

}  // namespace torchext
