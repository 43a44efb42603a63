// The short way for the commonest call under vmap: a pointwise operator on per-example constants of
// one rank. It has kernels of its own on the front key, because boxing a tensor that Python holds
// takes the GIL twice, which costs more than all the rest of batching it. See Note [Shortcuts].
#pragma once

namespace torchext {

void install_plain_pointwise();

}  // namespace torchext
