// The few operators that are about tensors rather than their values, and so need the wrappers.
#pragma once

namespace torchext {

void register_intercepts();

}  // namespace torchext
