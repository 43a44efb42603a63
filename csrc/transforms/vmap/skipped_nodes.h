// Note [Skipped nodes]
// A value that is computed before a fork, and used on only one side, gets zeros as its gradient for
// the other examples. A loop would not run its node for those at all, and the node's formula may
// make NaN of the zeros, as that of `sqrt` does at 0. A backward pass after the vmap is too late to
// regroup. So before the run ends, each such node of the physical graph is tried on zeros.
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

  // `result` is physical. There is no gate if an outer vmap's examples differ in the rows, and then
  // any node may be skipped.
  void add(const Tensor& result, std::optional<Gate> gate);

  // If a node behind the physical `outputs` makes NaN of its zeros: how to group the examples.
  // The caller is below the level.
  std::optional<Keys> find_nan(const std::vector<Tensor>& outputs);

 private:
  using Node = torch::autograd::Node;

  void collect(c10::ArrayRef<Tensor> outputs, std::unordered_map<Node*, Keys>& found) const;

  // By the node's sequence number.
  std::map<uint64_t, Gate> gates_;
  std::unordered_set<uint64_t> tried_;
  bool may_skip_any_ = false;
  const uint64_t first_ = at::sequence_number::peek();
};

}  // namespace torchext
