#pragma once

#include "core/prelude.h"

namespace torchext {

// Claims the keys and registers the kernels. Throws, with none claimed, if a key is taken. A level
// runs `autograd_fallback` for an operator that has no autograd kernel.
void install_transforms(torch::CppFunction autograd_fallback);

}  // namespace torchext
