// To replay a view of a view, torch gives it a deep copy of all its parent's steps. A chain of n
// views then costs n squared, and is replayed and freed by recursion. We make the steps a list
// whose links the views share.
#pragma once

#include "core/prelude.h"

namespace torchext {

// For a `view` that torch has just made of `parent`.
void share_view_steps(const Tensor& view, const Tensor& parent);

}  // namespace torchext
