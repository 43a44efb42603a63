#include "transforms/vmap/undo.h"

#include <algorithm>

namespace torchext {
namespace {

std::vector<int64_t> memory_shown_by(const Tensor& plain) {
  std::vector<int64_t> key{reinterpret_cast<intptr_t>(plain.storage().unsafeGetStorageImpl()),
                           plain.storage_offset(), plain.element_size()};
  key.insert(key.end(), plain.sizes().begin(), plain.sizes().end());
  key.insert(key.end(), plain.strides().begin(), plain.strides().end());
  return key;
}

}  // namespace

void UndoLog::save(const OperatorHandle& op, const Tensor& value, bool differentiated, bool shared,
                   const Frame& frame) {
  const Tensor plain = innermost(value);
  // A trace would record the copy. Only plain autograd's history can be put back.
  if (!has_values(plain) || !plain.has_storage() || plain.is_nested() ||
      (differentiated && (frame.parent || has_tangent(plain)))) {
    return give_up(op);
  }
  if (!irreversible_.empty() || !covered_.insert(memory_shown_by(plain)).second) {
    return;
  }
  const Tensor base = base_of(value);
  Descend below(frame);
  c10::AutoGradMode no_history(false);
  c10::AutoFwGradMode no_tangents(false);
  saved_.push_back({value,
                    value.clone(),
                    {base.grad_fn(), static_cast<uint32_t>(base.output_nr())},
                    shared && !differentiated});
}

void UndoLog::give_up(const OperatorHandle& op) {
  if (irreversible_.empty()) {
    irreversible_ = name_of(op);
  }
}

std::vector<Tensor> UndoLog::targets() const {
  return c10::fmap(saved_, [](const Saved& each) { return each.value; });
}

bool UndoLog::revoke(const std::vector<Tensor>& tensors) {
  for (Saved& own : saved_) {
    own.may_stand &= std::ranges::none_of(tensors, [&](const Tensor& other) {
      return innermost(own.value).is_alias_of(innermost(other));
    });
  }
  return !std::ranges::all_of(saved_, &Saved::may_stand);
}

void UndoLog::undo(bool keeps_shared) {
  c10::AutoGradMode no_history(false);
  c10::AutoFwGradMode no_tangents(false);
  const auto is_undone = [&](const Saved& each) { return !(keeps_shared && each.may_stand); };
  for (auto each = saved_.rbegin(); each != saved_.rend(); ++each) {
    if (!is_undone(*each)) {
      continue;
    }
    const auto& [value, old, history, _] = *each;
    value.detach().copy_(old);
    if (const Tensor base = base_of(value); base.grad_fn() != history.function) {
      torch::autograd::impl::set_gradient_edge(base, history);
    }
  }
  std::erase_if(saved_, is_undone);
  covered_.clear();
}

}  // namespace torchext
