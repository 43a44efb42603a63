// Reading a per-example value. If the examples agree the function carries on, vectorized. If not,
// its run is abandoned, and `vmap` repeats it on groups of examples that do agree.
#pragma once

#include "transforms/wrapper.h"

namespace torchext {

// Abandons the run. Examples with equal rows of `keys` stay together; with no keys, none do.
[[noreturn]] void split_batch(Level& level, Tensor keys, const std::string& reason);

// `keys` is physical, and the caller is below `level`.
void require_agreement(Level& level, const Tensor& keys, const char* reason);

// For a batched wrapper, from anywhere.
void require_same_values(const Wrapper& wrapper);

// A batched operator is raising `error`. If the function catches it, every example reruns alone.
void note_failure(Level& level, const std::exception& error);

}  // namespace torchext
