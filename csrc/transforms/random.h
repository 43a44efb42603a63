// Random operators under the three randomness modes.
#pragma once

#include "transforms/level.h"
#include "transforms/operator.h"

namespace torchext {

// Whether this call of an operator that may draw random numbers does draw any.
bool draws(const OperatorHandle& op, Values arguments);

// Raises under `randomness="error"`. Under "same", notes where the generator stands.
void prepare_to_draw(const OperatorHandle& op, Values arguments, Level& level);

// Before each run, and not at its first draw: a checkpoint may save the state in between.
void rewind(const Seeds& seeds);

// Gives every example the same random numbers, though their arguments differ.
void draw_same(Call& call, const Operator& facts);

}  // namespace torchext
