// `tensor[i]` with a per-example integer. `subscripts.py` takes the subscript apart, and uses
// these.
#pragma once

#include "core/prelude.h"

namespace torchext {

// An index for each leading dimension, or none where the dimension stays.
using Picks = std::vector<std::optional<Tensor>>;

// Whether torch would read `index` as a number, and the examples may differ in it.
bool is_per_example_integer(const Tensor& index);

// Empty if the examples differ, or if that cannot be known.
std::optional<int64_t> agreed_integer(const Tensor& index);

// Selects with every pick at once. The result is a copy: see Note [Copies for views].
Tensor gather_for_view(const Tensor& source, const Picks& picks);

}  // namespace torchext
