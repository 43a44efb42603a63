#include "transforms/vmap/tape.h"

namespace torchext {
namespace {

void check_replayable(bool replayable) {
  TORCH_CHECK(replayable,
              "vmap: the function branches on its random numbers and must run again on parts of "
              "the batch, but cannot be given the same numbers again, and new ones would be "
              "biased. Draw them outside it and pass them in.");
}

}  // namespace

void Tape::record(const OperatorHandle& op, c10::ArrayRef<Tensor> values, const SubsetPtr& subset) {
  Draw draw{op};
  for (const Tensor& value : values) {
    draw.values.push_back(value.clone());
  }
  if (subset) {
    check_replayable(!subset->padded);
    Descend below_all;
    const Tensor places = subset->places().cpu().contiguous();
    draw.places.assign(places.const_data_ptr<int64_t>(),
                       places.const_data_ptr<int64_t>() + places.numel());
  }
  draws_.push_back(std::move(draw));
}

void Tape::pass(const OperatorHandle& op, c10::ArrayRef<Tensor> values, const SubsetPtr& subset) {
  c10::AutoGradMode no_history(false);
  c10::AutoFwGradMode no_tangents(false);
  if (!place_) {
    return record(op, values, subset);
  }
  // Past the end of the tape, the numbers that were just drawn stand.
  while (next_ < draws_.size()) {
    const Draw& draw = draws_[next_++];
    const auto found = std::ranges::lower_bound(draw.places, *place_);
    if (!draw.places.empty() && (found == draw.places.end() || *found != *place_)) {
      continue;
    }
    const int64_t row = draw.places.empty() ? *place_ : found - draw.places.begin();
    check_replayable(draw.op == op && draw.values.size() == values.size());
    for (size_t i = 0; i < values.size(); ++i) {
      const Tensor old = draw.values[i].narrow(0, row, 1);
      check_replayable(old.sym_sizes() == values[i].sym_sizes());
      // Unseen by autograd, which may have saved the result.
      values[i].variable_data().copy_(old);
    }
    return;
  }
}

}  // namespace torchext
