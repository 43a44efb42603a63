// Walking the tensors in boxed arguments and results.
#pragma once

#include <span>

#include "core/prelude.h"

namespace torchext {

using Values = std::span<IValue>;

inline Values last(Stack& stack, size_t count) {
  return {stack.data() + stack.size() - count, count};
}

inline Values arguments_of(const OperatorHandle& op, Stack& stack) {
  return last(stack, op.schema().arguments().size());
}

inline Values results_of(const OperatorHandle& op, Stack& stack) {
  return last(stack, op.schema().returns().size());
}

inline bool is_list_of_tensors(const IValue& value) {
  if (!value.isList()) {
    return false;
  }
  const auto items = value.toListRef();
  return !items.empty() && (items[0].isTensor() || items[0].isNone());
}

// Calls `visit` on each defined tensor in `value`, which may be a tensor or a list.
template <class Visit>
void for_each_tensor(const IValue& value, Visit&& visit) {
  const auto items = is_list_of_tensors(value) ? value.toListRef() : c10::ArrayRef<IValue>(value);
  for (const IValue& item : items) {
    if (item.isTensor() && item.toTensor().defined()) {
      visit(item.toTensor());
    }
  }
}

template <class Visit>
void for_each_tensor(Values values, Visit&& visit) {
  for (const IValue& value : values) {
    for_each_tensor(value, visit);
  }
}

template <class Where, class Test>
bool any_tensor(Where&& where, Test&& test) {
  bool found = false;
  for_each_tensor(where, [&](const Tensor& tensor) { found = found || test(tensor); });
  return found;
}

// Calls `edit` with a mutable reference to each defined tensor in `value`. A list is copied first,
// because its owner shares it with us.
template <class Edit>
void edit_tensors(IValue& value, Edit&& edit) {
  if (value.isTensor()) {
    if (value.toTensor().defined()) {
      edit(value.toTensor());
    }
  } else if (is_list_of_tensors(value)) {
    c10::impl::GenericList list(value.toList().elementType());
    list.reserve(value.toListRef().size());
    for (IValue item : value.toListRef()) {
      if (item.isTensor() && item.toTensor().defined()) {
        edit(item.toTensor());
      }
      list.push_back(std::move(item));
    }
    value = std::move(list);
  }
}

template <class Edit>
void edit_tensors(Values values, Edit&& edit) {
  for (IValue& value : values) {
    edit_tensors(value, edit);
  }
}

inline bool is_written(const c10::Argument& argument) {
  const c10::AliasInfo* alias = argument.alias_info();
  return alias && (alias->isWrite() ||
                   (!alias->containedTypes().empty() && alias->containedTypes().front().isWrite()));
}

inline bool is_aten(const OperatorHandle& op) {
  return op.operator_name().name.starts_with("aten::");
}

// "aten::add.Tensor"
inline std::string name_of(const OperatorHandle& op) {
  return c10::toString(op.operator_name());
}

inline bool is_differentiable(const Tensor& tensor) {
  return tensor.is_floating_point() || tensor.is_complex();
}

inline bool has_tangent(const Tensor& tensor) {
  return tensor.unsafeGetTensorImpl()->autograd_meta() && tensor._fw_grad(/*level=*/0).defined();
}

// An inference tensor counts no writes.
inline int64_t version_of(const Tensor& tensor) {
  return tensor.is_inference() ? 0 : tensor._version();
}

inline Tensor base_of(const Tensor& tensor) {
  return tensor.is_view() ? Tensor(tensor._base()) : tensor;
}

}  // namespace torchext
