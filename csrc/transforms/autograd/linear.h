// `linear` is the layer of every network. Taken apart, it is a transpose, a product and up to two
// views, each with a node and a tangent at every level. So we keep it whole, with formulas of our
// own. See Note [Shortcuts].
#pragma once

#include "transforms/ops/step.h"

namespace torchext {

// Whether these arguments of `linear` are of the usual kind, which the functions below handle.
bool is_usual_linear(Values arguments);

// Each runs `linear` at a level that differentiates, where that level wants only the one mode.
void linear_with_history(const Step& step);
void linear_with_tangent(const Step& step);

}  // namespace torchext
