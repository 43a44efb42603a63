// Note [Copies for views]
// Some aliases of one example are no alias of the batch: `matrix[i]` picks another row in each, and
// a merged variable is another tensor in each. They are handed out as copies. That is exact until
// one of two live tensors is written to that a loop might have in the same memory: a copy and its
// source, or two copies of one source, at any remove. Such a write splits the batch.
#pragma once

#include <unordered_set>

#include "transforms/vmap/borrowed_rows.h"
#include "transforms/vmap/split.h"

namespace torchext {

class ViewCopies {
 public:
  using BorrowedPtr = std::shared_ptr<const BorrowedRows>;

  // `keys` groups the examples for which a real alias would do. A copy may have several sources.
  void add(const Tensor& copy, const Tensor& source, Keys keys, BorrowedPtr borrowed = nullptr);

  // If a write to `target` would tell some copy from what it stands for: how to split.
  std::optional<Keys> disturbed_by(const Tensor& target);

  bool has_borrowed() const { return has_borrowed_; }
  // Whether borrowed memory that `used` stands for has changed. Undefined stands for all in use.
  bool has_missed_write(const Tensor& used);

 private:
  using Memory = c10::weak_intrusive_ptr<c10::StorageImpl>;

  struct Node {
    // Also keeps its address, which is the node's key, from being reused.
    Memory memory;
    std::unordered_set<Node*> sources, copies;
    Keys keys;
    std::unordered_set<BorrowedPtr> borrowed;
  };

  Node& node_of(Memory memory);
  void sweep();

  SpinLock mutex_;
  std::unordered_map<const c10::StorageImpl*, Node> nodes_;
  size_t count_after_sweep_ = 0;
  bool has_borrowed_ = false;
};

}  // namespace torchext
