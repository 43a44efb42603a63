// A thread's autocast state. Whether a device casts, and to what, stays in torch's own switches.
#pragma once

#include <array>

#include "autocast/policy.h"

namespace torchext::autocast {

inline constexpr std::array kDevices{at::kCUDA, at::kXPU, at::kCPU};

struct Region {
  // In the order of `kDevices`. A device with none is left to torch.
  std::array<std::shared_ptr<const Policy>, kDevices.size()> policies;
  // The cache lives only as long as an enabled region, since only there does it see writes.
  bool keeps_cache = false;
  bool detects_overflow = false;
};

// Null outside every region.
const Region* current_region();

// Puts `region` in force on this thread, with our key, and returns what was in force.
std::optional<Region> exchange_region(std::optional<Region> region);

// Whether any thread is looking for overflow.
bool anyone_detects_overflow();

// Claims the key and registers the kernel. Throws if the key is taken.
void install();

}  // namespace torchext::autocast
