// Copies that were handed out where a loop would give a view. See `ViewCopy`.
#pragma once

#include "transforms/level.h"

namespace torchext {

// `copy` was returned in place of a view of `source`. `keys` groups the examples for which a real
// view would do.
void note_view_copy(Level& level, const Tensor& copy, const Tensor& source, Tensor keys);

// Splits the batch if a write to `target` would tell a copy from the view that it stands for.
void check_view_copies(Level& level, const Tensor& target);

}  // namespace torchext
