// torch's autocast state, declared here because its own header includes all of ATen.
#pragma once

#include "core/prelude.h"

namespace at::autocast {
TORCH_API bool is_autocast_enabled(DeviceType device_type);
TORCH_API ScalarType get_autocast_dtype(DeviceType device_type);
TORCH_API bool is_autocast_cache_enabled();
TORCH_API void set_autocast_cache_enabled(bool enabled);
TORCH_API int increment_nesting();
TORCH_API int decrement_nesting();
}  // namespace at::autocast
