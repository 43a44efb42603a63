// Note [Reading draws]
// If a run that has read its random numbers were abandoned and drew anew, only the draws that let a
// run finish would be kept, and they are biased. So every example must meet its own numbers again.
// For a rerun of the same batch it is enough to rewind the generators. Before the batch is parted,
// it is run once more, to put its draws on a tape. Each example then runs alone, and is played its
// share of them.
#pragma once

#include "transforms/vmap/subset.h"

namespace torchext {

class Tape {
 public:
  // From now on it plays, from the start, the draws of example `place`.
  void play(int64_t place) {
    place_ = place;
    next_ = 0;
  }

  // `values` are the physical results of a draw for `subset`, which this keeps or overwrites. The
  // caller is below the level.
  void pass(const OperatorHandle& op, c10::ArrayRef<Tensor> values, const SubsetPtr& subset);

 private:
  struct Draw {
    OperatorHandle op;
    std::vector<Tensor> values;
    // Sorted; empty for the whole batch.
    std::vector<int64_t> places;
  };

  void record(const OperatorHandle& op, c10::ArrayRef<Tensor> values, const SubsetPtr& subset);

  std::vector<Draw> draws_;
  std::optional<int64_t> place_;
  size_t next_ = 0;
};

}  // namespace torchext
