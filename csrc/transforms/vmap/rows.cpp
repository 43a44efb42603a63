#include "transforms/vmap/rows.h"

#include <ATen/EmptyTensor.h>

#include "transforms/value/operand.h"
#include "transforms/vmap/subset.h"

namespace torchext {
namespace {

bool is_tracked(const Tensor& tensor) {
  return may_need_gradient(tensor) || has_tangent(tensor);
}

template <bool scatters>
void copy_rows(const Tensor& to, const Tensor& index, const Tensor& from) {
  const size_t bytes = from.nbytes() / from.size(0);
  const int64_t* rows = index.const_data_ptr<int64_t>();
  auto* target = static_cast<char*>(to.mutable_data_ptr());
  const auto* source = static_cast<const char*>(from.const_data_ptr());
  for (int64_t i = 0; bytes > 0 && i < index.numel(); ++i) {
    std::memcpy(target + (scatters ? rows[i] : i) * bytes,
                source + (scatters ? i : rows[i]) * bytes, bytes);
  }
}

}  // namespace

bool is_plain_memory(const Tensor& value) {
  return !Wrapper::of(value) && !is_tracked(value) && has_values(value) && value.has_storage() &&
         value.is_cpu() && value.is_contiguous() && !value.is_conj() && !value.is_neg() &&
         !value._is_zerotensor() && !value.key_set().has(DispatchKey::Functionalize);
}

bool is_plain_rows(const Tensor& tensor, const Level& level) {
  return !is_tracked(tensor) && is_plain_memory(operand_of(tensor, level).value);
}

Tensor gather_rows(const Tensor& from, const Tensor& index) {
  at::DimVector shape(from.sizes());
  shape[0] = index.numel();
  const Tensor rows = at::detail::empty_cpu(shape, from.scalar_type());
  copy_rows</*scatters=*/false>(rows, index, from);
  return rows;
}

void scatter_rows(const Tensor& to, const Tensor& index, const Tensor& from) {
  torch::autograd::impl::bump_version(to);
  copy_rows</*scatters=*/true>(to, index, from);
}

}  // namespace torchext
