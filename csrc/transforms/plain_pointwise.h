// The short way for the commonest call under vmap: a pointwise operator on per-example constants of
// one rank. It has kernels of its own on the front key, because boxing a tensor that Python holds
// takes the GIL twice, which costs more than all the rest of batching it.
#pragma once

#include "core/prelude.h"

namespace torchext {

// `front` gets every call that the short way does not fit.
void install_plain_pointwise(c10::KernelFunction front);

}  // namespace torchext
