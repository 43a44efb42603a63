#pragma once

#include <variant>

#include "transforms/vmap/examples.h"

namespace torchext {

// A condition that the examples disagree on, with a subset for each side. See Note [Subsets].
class Fork {
 public:
  // The truth of `condition` if all examples agree on it, and otherwise a fork.
  static std::variant<bool, Fork> on(const Tensor& condition);

  // The condition, as a per-example bool with no dimensions.
  const Tensor& mask() const { return mask_; }

  const Examples& examples() const { return examples_; }

  // Where the examples of `side` lie in the batch of `level`. Undefined unless that level is the
  // outermost whose examples disagree.
  Tensor places(const Level& level, bool side);

  // Narrows to the examples for which the condition is `side`, until `close`.
  void open(bool side);
  void close();
  // Frees the tensors that were narrowed for the open subset.
  void forget_narrowed();

  // After `close`. A tensor that a side used, for all examples: the others' rows mean nothing.
  static Tensor widen(const Tensor& tensor);
  // Each example's own side's tensor, in new memory. See Note [Copies for views].
  Tensor merge(const Tensor& if_true, const Tensor& if_false);

  // The same, for tensors that are never written to.
  Tensor select(const Tensor& if_true, const Tensor& if_false);

  // Abandons the run, and has it repeated on groups that agree on the condition.
  [[noreturn]] void split(const std::string& reason, const std::string& advice) const;

 private:
  Fork(Examples examples, Tensor values, int64_t count);

  // For each axis: the side's subset there.
  const std::vector<SubsetPtr>& subsets_of(bool side);
  std::vector<SubsetPtr> nested_subsets(Tensor live) const;
  // Undefined if it cannot take this shortcut.
  Tensor merge_rows(const Tensor& if_true, const Tensor& if_false);
  Tensor merge_by_mask(const Tensor& if_true, const Tensor& if_false) const;
  Keys keys() const;

  Examples examples_;
  // Plain, and how many of them are true.
  Tensor values_;
  int64_t count_;
  Tensor mask_;
  std::array<std::vector<SubsetPtr>, 2> subsets_;
  // For each axis, while a side is open.
  std::vector<VmapLevel::OpenSubset> outer_;
};

}  // namespace torchext
