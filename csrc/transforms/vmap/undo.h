#pragma once

#include <set>

#include "transforms/vmap/subset.h"

namespace torchext {

// What a run's writes to its arguments and to outside tensors replaced, in case it is abandoned.
class UndoLog {
 public:
  // Before `op` writes to `value`, which is a value of the levels below `frame`. It is `shared` if
  // it has no rows for the examples.
  void save(const OperatorHandle& op, const Tensor& value, bool differentiated, bool shared,
            const Frame& frame);
  // For a write that no copy of the data could take back.
  void give_up(const OperatorHandle& op);

  bool empty() const { return saved_.empty() && irreversible_.empty(); }
  // The first operator whose write cannot be undone; empty if there is none.
  const std::string& irreversible() const { return irreversible_; }

  // Called after the run, where it was started. With `keeps_shared`, writes to shared tensors
  // stand, and stay in the log. See Note [Following the first example].
  void undo(bool keeps_shared);
  // Has the next `undo` take back the writes that stand, if they are to the memory of any of these.
  // Returns whether there are any.
  bool revoke(const std::vector<Tensor>& tensors);
  std::vector<Tensor> targets() const;

 private:
  struct Saved {
    Tensor value, old;
    // Of the value's base.
    torch::autograd::Edge history;
    bool may_stand;
  };

  std::vector<Saved> saved_;
  // The memory that each of `saved_` covers.
  std::set<std::vector<int64_t>> covered_;
  std::string irreversible_;
};

}  // namespace torchext
