// Giving a fresh tensor its batch dimension. See Note [Fresh tensors].
#pragma once

#include "transforms/value/wrapper.h"

namespace torchext {

// From now on, `wrapper` and its aliases cannot move to other memory.
void pin_lineage(Wrapper& wrapper);

// Gives a fresh wrapper, and all that shares its memory, a copy of its value for each example.
// Returns false, with nothing done, if they cannot move.
bool gain_batch_dimension(Wrapper& wrapper, Frame& frame, const SymInt& batch_size);

// Whether its memory came from elsewhere, as by `from_numpy`.
bool is_borrowed(const Tensor& tensor);

}  // namespace torchext
