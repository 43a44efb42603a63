#include "transforms/vmap/borrowed_rows.h"

#include <ATen/EmptyTensor.h>

#include "transforms/value/frame.h"

namespace torchext {

BorrowedRows::BorrowedRows(Tensor table, c10::List<std::optional<Tensor>> picks, const Tensor& copy)
    : table_(std::move(table)), picks_(std::move(picks)), rows_(table_.index(picks_).contiguous()) {
  if (picks_.size() == 1 && picks_.get(0)->dim() == 1 && table_.is_contiguous() &&
      !table_.is_conj() && !table_.is_neg() && copy.is_contiguous() && copy.numel() > 0) {
    copy_ = copy.storage().getWeakStorageImpl();
  }
}

std::optional<std::pair<size_t, size_t>> BorrowedRows::span_of(const Tensor& used) const {
  if (!used.has_storage() || used.storage().unsafeGetStorageImpl() != copy_._unsafe_get_target() ||
      used.dim() == 0 || used.stride(0) * used.itemsize() != rows_.nbytes() / rows_.size(0)) {
    return std::nullopt;
  }
  const size_t start = used.storage_offset() * used.itemsize();
  const size_t count = at::detail::computeStorageNbytes(used.sizes().slice(1),
                                                        used.strides().slice(1), used.itemsize());
  const bool fits = start + count <= rows_.nbytes() / rows_.size(0);
  return fits ? std::optional(std::pair(start, count)) : std::nullopt;
}

bool BorrowedRows::have_changed(const Tensor& used) const {
  const auto* before = static_cast<const char*>(rows_.const_data_ptr());
  // A loop over the pieces of long rows must not compare them whole for each piece.
  if (const auto span = span_of(used)) {
    const auto* now = static_cast<const char*>(table_.const_data_ptr());
    const Tensor pick = picks_.get(0).value();
    const auto index = pick.accessor<int64_t, 1>();
    const size_t width = rows_.nbytes() / rows_.size(0);
    for (int64_t i = 0; i < index.size(0); ++i) {
      const int64_t row = index[i] < 0 ? index[i] + table_.size(0) : index[i];
      if (std::memcmp(now + row * width + span->first, before + i * width + span->first,
                      span->second)) {
        return true;
      }
    }
    return false;
  }
  Descend below_all;
  const Tensor now = table_.index(picks_).contiguous();
  return now.numel() > 0 && std::memcmp(now.const_data_ptr(), before, now.nbytes());
}

}  // namespace torchext
