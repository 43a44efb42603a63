// Note [Adopted tensors]
// A derivative wraps only the arguments that it differentiates, so any other has no place for the
// level's history. The first write of a differentiated value into one *adopts* it: the level makes
// a wrapper for its base, and from then on operators get that wrapper, or a view of it, in place of
// the base and its views. Functions that make no such write pay nothing.
#pragma once

#include "transforms/value/wrapper.h"

namespace torchext {

class Adopted {
 public:
  Adopted() { ++count_; }
  Adopted(const Adopted&) = delete;
  ~Adopted() { --count_; }

  // In the whole process. It spares every other operator the search.
  static bool any() { return count_.load(std::memory_order_relaxed) > 0; }

  void add(const LevelPtr& level, const Tensor& outsider);
  // Returns whether `tensor` was one of these, or a view of one.
  bool replace(Tensor& tensor) const;

 private:
  static inline std::atomic<int> count_{0};
  std::vector<Tensor> wrappers_;
};

}  // namespace torchext
