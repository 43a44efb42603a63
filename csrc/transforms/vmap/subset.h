// Note [Subsets]
// Where examples take different branches, each branch runs once, on its own examples. It opens a
// *subset* of a vmap level's batch, and every wrapper made there is tagged with that. Subsets nest,
// so they form a tree, with the whole batch as its null root.
//
// - An operator runs on one subset. That is the open one; in a backward pass, which outlives its
//   branches, it is the narrowest among the arguments'.
// - Wider arguments are narrowed on the way in, by a gather that each level records. Its backward
//   widens with zeros, so no example's gradient is touched by a branch that it did not take.
// - A view is taken of the wider tensor itself, and so stays a view.
// - A write to a wider tensor is a gather, the write, and a scatter.
// - A value stays in its subset until it is merged or used. Any later subset may use it, if it has
//   all of that one's examples. If not, it has escaped from its branch, and the batch splits.
//
// Under an outer vmap, each outer example has its own number of inner ones in a branch. The subset
// is then padded to the largest, with copies of a live example, which are dropped on the way out.
#pragma once

#include "transforms/value/wrapper.h"

namespace torchext {

// Where the examples of a subset lie in a wider one. Both are values of the levels below.
struct Rows {
  Tensor index;
  // False for padding. Undefined if there is none.
  Tensor real;
};

struct Subset {
  // `rows` are those in `parent`.
  Subset(SubsetPtr parent, int64_t size, Rows rows);
  // The rows where the plain vector `mask` equals `side`. They are found when first needed.
  Subset(SubsetPtr parent, int64_t size, Tensor mask, bool side);
  ~Subset();

  // The caller is below the level.
  Rows rows_in(const Subset* ancestor);
  // Its examples' places in the whole batch. Undefined if an outer vmap's examples differ in them.
  Tensor places();

  // A wider tensor, narrowed while this subset was open.
  struct Narrowed {
    Tensor source, result;
    // Besides the source's identity, all that the result depends on.
    std::tuple<int64_t, int64_t, bool> circumstances;
  };
  std::unordered_map<const c10::TensorImpl*, Narrowed> narrowed;

  // The ids of subsets, other than its ancestors, that are known to have all of its examples.
  std::vector<int64_t> covered_by;

  const int64_t id = next_id_++;
  SubsetPtr parent;
  const int depth;
  const SymInt size;
  // Whether it or an ancestor has rows that are values of an outer vmap.
  const bool padded;

 private:
  static inline std::atomic<int64_t> next_id_{0};
  std::mutex mutex_;
  Tensor mask_;
  bool side_ = true;
  std::vector<std::pair<const Subset*, Rows>> known_rows_;
};

inline int depth_of(const Subset* subset) {
  return subset ? subset->depth : 0;
}

// Whether `inner` is `outer`, or a part of it.
bool is_within(const Subset* inner, const Subset* outer);

SubsetPtr common_ancestor(SubsetPtr a, SubsetPtr b);

// The layer of `tensor` that belongs to `level`; null if there is none.
Wrapper* layer_at(const Tensor& tensor, const Level& level);

// Whether `tensor` can be read on the host, as it cannot under a tracer or on the meta device.
bool has_values(const Tensor& tensor);

inline SubsetPtr subset_of(const Tensor& tensor, const Level& level) {
  const Wrapper* layer = layer_at(tensor, level);
  return layer ? layer->subset : nullptr;
}

}  // namespace torchext
