// A write through a NumPy array is no operator. So rows that `table[i]` has copied from borrowed
// memory are compared with it whenever they are used. See Note [Copies for views].
#pragma once

#include "core/prelude.h"

namespace torchext {

// All its tensors are plain, and on the CPU.
class BorrowedRows {
 public:
  // `copy` has the values of `table[picks]`.
  BorrowedRows(Tensor table, c10::List<std::optional<Tensor>> picks, const Tensor& copy);

  // As far as `used` can tell, which is any tensor that stands for the rows, or undefined.
  bool have_changed(const Tensor& used) const;

 private:
  // The bytes of each row that `used` spans, as a start and a count.
  std::optional<std::pair<size_t, size_t>> span_of(const Tensor& used) const;

  const Tensor table_;
  const c10::List<std::optional<Tensor>> picks_;
  const Tensor rows_;
  // Null unless the copy has one contiguous row of the table for each example.
  c10::weak_intrusive_ptr<c10::StorageImpl> copy_{c10::intrusive_ptr<c10::StorageImpl>()};
};

}  // namespace torchext
