// Random operators under the three randomness modes.
#pragma once

#include <ATen/core/Generator.h>

#include "transforms/ops/step.h"

namespace torchext {

// A function may make a generator for each draw, so the records of them keep none alive.
using WeakGenerator = c10::weak_intrusive_ptr<c10::GeneratorImpl>;

// Where each generator stood when a mapped function first drew from it. An abandoned run puts them
// back there. Under `randomness="same"` the chunks and groups of one call share this.
class Seeds {
 public:
  void remember(at::Generator generator);
  // Before each run, and not at its first draw: a checkpoint may save the state in between.
  void rewind() const;
  // False if some generator would not tell its state, as during the capture of a CUDA graph.
  bool complete() const { return complete_; }

 private:
  std::vector<std::pair<WeakGenerator, Tensor>> states_;
  bool complete_ = true;
};

// Whether this call of an operator that may draw random numbers does draw any.
bool draws(const OperatorHandle& op, Values arguments);

// The generator that a random operator draws from.
at::Generator generator_of(Values arguments);

// The message for a draw under `randomness="error"`.
std::string refusal_to_draw(std::string_view what);

// Gives every example the same random numbers, though their arguments differ.
void draw_same(const Step& step, Call& call);

}  // namespace torchext
