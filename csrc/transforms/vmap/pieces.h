#pragma once

#include "transforms/ops/step.h"

namespace torchext {

// Applies the operator's rule to as many examples at a time as its kernel takes, and joins the
// results. Returns false, with nothing done, if it takes them all. See Note [Limits].
bool run_in_pieces(const Step& step, Call& call);

}  // namespace torchext
