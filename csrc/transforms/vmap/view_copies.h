// Note [Copies for views]
// Some views of one example are no view of the batch: `matrix[i]` picks another row in each. They
// are handed out as copies. That is exact until the copy, its source or another copy of that source
// is written to. Such a write splits the batch, into groups for which a real view will do.
#pragma once

#include "transforms/value/level.h"

namespace torchext {

class ViewCopies {
 public:
  // `keys` groups the examples for which a real view would do.
  void add(const Tensor& copy, const Tensor& source, Tensor keys);

  // If a write to `target` would tell some copy from its view: that copy's keys.
  std::optional<Tensor> disturbed_by(const Tensor& target);

 private:
  struct Entry {
    c10::weak_intrusive_ptr<c10::StorageImpl> source, copy;
    Tensor keys;
  };

  SpinLock mutex_;
  std::vector<Entry> entries_;
};

}  // namespace torchext
