#include "transforms/value/memory.h"

#include "transforms/value/wrapper.h"

namespace torchext {
namespace {

// Under `functionalize` this is the functional tensor, since aliases share only its storage.
const Tensor& owner_of(const Tensor& tensor) {
  const Wrapper* wrapper = Wrapper::of(tensor);
  return wrapper ? owner_of(wrapper->value()) : tensor;
}

bool has_known_strides(const Tensor& tensor) {
  return tensor.layout() == at::kStrided && !tensor.is_nested() &&
         !tensor.unsafeGetTensorImpl()->has_symbolic_sizes_strides();
}

// In bytes, from the start of the storage.
std::pair<int64_t, int64_t> span_of(const Tensor& tensor) {
  int64_t last = tensor.storage_offset();
  for (int64_t dim = 0; dim < tensor.dim(); ++dim) {
    last += (tensor.size(dim) - 1) * tensor.stride(dim);
  }
  return {tensor.storage_offset() * tensor.element_size(), (last + 1) * tensor.element_size()};
}

}  // namespace

const void* memory_identity(const Tensor& tensor) {
  const c10::TensorImpl* impl = owner_of(tensor).unsafeGetTensorImpl();
  const void* storage = impl->unsafe_storage().unsafeGetStorageImpl();
  return storage ? storage : impl;
}

bool may_overlap_itself(const Tensor& tensor) {
  const Tensor& owner = owner_of(tensor);
  if (owner.layout() != at::kStrided || owner.is_nested()) {
    return false;
  }
  if (owner._is_zerotensor()) {
    return true;
  }
  if (!has_known_strides(owner)) {
    return std::ranges::any_of(owner.sym_strides(),
                               [](const SymInt& stride) { return stride.maybe_as_int() == 0; });
  }
  if (owner.is_non_overlapping_and_dense() || owner.numel() == 0) {
    return false;
  }
  // Each dimension must step over all that the smaller strides reach.
  c10::SmallVector<std::pair<int64_t, int64_t>, 6> steps;
  for (int64_t dim = 0; dim < owner.dim(); ++dim) {
    steps.emplace_back(owner.stride(dim), owner.size(dim));
  }
  std::sort(steps.begin(), steps.end());
  int64_t reach = 0;
  for (const auto& [stride, size] : steps) {
    if (size > 1 && stride <= reach) {
      return true;
    }
    reach += stride * (size - 1);
  }
  return false;
}

bool may_overlap(const Tensor& one, const Tensor& other) {
  if (memory_identity(one) != memory_identity(other)) {
    return false;
  }
  const Tensor &a = owner_of(one), &b = owner_of(other);
  if (!has_known_strides(a) || !has_known_strides(b)) {
    return true;
  }
  const auto [a_begin, a_end] = span_of(a);
  const auto [b_begin, b_end] = span_of(b);
  return a.numel() && b.numel() && a_begin < b_end && b_begin < a_end;
}

}  // namespace torchext
