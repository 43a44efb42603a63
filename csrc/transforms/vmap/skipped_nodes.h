// Note [Skipped nodes]
// A value that is computed before a fork, and used on only one side, gets zeros as its gradient for
// the other examples. A loop would not run its node for those at all, and the node may make
// something of the zeros, as `sqrt`'s makes NaN at 0. A backward pass after the vmap is too late to
// regroup. So before the run ends, each such node of the physical graph is dealt with:
//
// - One of torch's formulas is tried on zeros, and so is its own derivative. A NaN splits the
// batch.
// - A Function's backward or a hook is *watched*: it is told which examples to leave out.
// - Any other node that would run the user's code splits the batch.
#pragma once

#include <map>

#include "transforms/vmap/split.h"

namespace torchext {

class SkippedNodes {
 public:
  // A node that passes on the gradients of only some examples. It takes rows from one subset to
  // another, or else picks between its two inputs by `mask`.
  struct Gate {
    SubsetPtr from, to;
    SymInt from_size;
    Tensor mask;
  };

  // The layers of a physical value that have a graph, one for each derivative around the vmap.
  static std::vector<Tensor> tracked_layers(const Tensor& value);

  // `result` is physical. There is no gate if an outer vmap's examples differ in the rows, and then
  // any node may be skipped.
  void add(const Tensor& result, std::optional<Gate> gate);

  // Nodes go by their sequence numbers. `is_own` is false if only a hook on it is watched.
  void watch(uint64_t node, bool is_own) { watched_[node] |= is_own; }
  // The rows are bools, or undefined if no example skips it.
  Keys skipping(uint64_t node) const;
  // The nodes from `first` up to `end` save their tensors through hooks.
  void note_hooked(uint64_t first, uint64_t end);

  // For a later run of the level, which has no say in the nodes so far.
  void restart() {
    first_ = at::sequence_number::peek();
    watched_.clear();
    may_skip_any_ = false;
  }

  // How to split, if a pass from the outputs' `values` would be spoiled. `are_all` says that the
  // function has no others. The caller is below the level.
  std::optional<Split> check(const std::vector<Tensor>& values, bool are_all);

 private:
  using Node = torch::autograd::Node;
  // By sequence number: a node, and the examples that skip it from each output that reaches it.
  using Found = std::map<uint64_t, std::pair<Node*, std::vector<Keys>>>;

  void collect(c10::ArrayRef<torch::autograd::Edge> outputs, Found& found) const;
  bool is_hooked(uint64_t node) const;

  std::map<uint64_t, Gate> gates_;
  std::unordered_set<uint64_t> tried_;
  std::unordered_map<uint64_t, bool> watched_;
  std::unordered_map<uint64_t, Keys> skipping_;
  // From each key up to its value.
  std::map<uint64_t, uint64_t> hooked_;
  bool may_skip_any_ = false;
  uint64_t first_ = at::sequence_number::peek();
};

}  // namespace torchext
