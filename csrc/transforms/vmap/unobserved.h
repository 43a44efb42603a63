#pragma once

#include "core/arguments.h"
#include "transforms/value/frame.h"

namespace torchext {

// Whether a rule's physical operators may skip torch's autograd kernels: no derivative, tracer or
// subclass below `frame` looks at these arguments. See Note [Shortcuts].
bool is_unobserved(Values arguments, const Frame& frame);
// Its two halves: for the thread, and for one physical value.
bool is_unobserved(const Frame& frame);
bool is_unobserved(const Tensor& value);

}  // namespace torchext
