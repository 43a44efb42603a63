// Random operators under the three randomness modes.
#pragma once

#include <ATen/core/Generator.h>

#include "transforms/ops/step.h"

namespace torchext {

// Where each generator stood when a mapped function first drew from it. Under
// `randomness="same"` the chunks and reruns of one call share this, and start from there.
class Seeds {
 public:
  void remember(at::Generator generator);
  // Before each run, and not at its first draw: a checkpoint may save the state in between.
  void rewind() const;

 private:
  std::vector<std::pair<at::Generator, Tensor>> states_;
};

// Whether this call of an operator that may draw random numbers does draw any.
bool draws(const OperatorHandle& op, Values arguments);

// Raises under `randomness="error"`. If there are `seeds`, adds the call's generator to them.
void prepare_to_draw(const Step& step, Randomness randomness, Seeds* seeds);

// Gives every example the same random numbers, though their arguments differ.
void draw_same(const Step& step, Call& call);

}  // namespace torchext
