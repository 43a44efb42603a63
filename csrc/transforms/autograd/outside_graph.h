// Questions about the part of an autograd graph that lies behind a tensor.
#pragma once

#include "core/prelude.h"

namespace torchext {

std::vector<Tensor> leaves_behind(const std::vector<Tensor>& roots);

// The leaves behind `tensor`, if one pass with a sum of gradients gives them the same as one pass
// with each. That is so when every node is torch's own, and none has a hook.
std::optional<std::vector<Tensor>> leaves_if_linear(const Tensor& tensor);

}  // namespace torchext
