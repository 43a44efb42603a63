// The autograd fallback: what happens to an operator that has no autograd kernel.
#pragma once

#include "core/prelude.h"

namespace torchext::fallback {

enum class Mode { kNothing, kWarn, kError };

// Empty where none is set, and torch's own fallback applies.
std::optional<Mode> current_mode();
void set_mode(std::optional<Mode> mode);

// Claims the key and registers the kernel. Throws if the key is taken.
void install();

// For a transform's level to run where an operator has no autograd kernel.
torch::CppFunction kernel_for_levels();

}  // namespace torchext::fallback
