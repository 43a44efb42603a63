// A thread's autocast state. Whether a device casts, and to what, stays in torch's own switches.
#pragma once

#include <array>

#include "autocast/policy.h"

namespace torchext::autocast {

inline constexpr std::array kDevices{at::kCUDA, at::kXPU, at::kMPS, at::kCPU};

// Where a thread stood when it entered a region.
struct Entrance {
  int backward_pass = -1;
  // torch's count of open autocast blocks.
  int nesting = 0;
  // The latest backward pass to run within `backward_pass`.
  int inner_pass = -1;
  // The least count seen in that pass, which is the one that it began with.
  int inner_nesting = 0;
};

struct Region {
  // In the order of `kDevices`. A device with none is left to torch.
  std::array<std::shared_ptr<const Policy>, kDevices.size()> policies;
  // The cache lives only as long as an enabled region, since only there does it see writes.
  bool keeps_cache = false;
  // torch's own flag says so too, but does not follow a backward pass to a device's thread.
  bool cache_enabled = true;
  bool detects_overflow = false;
  // Set only on what `exchange_region` returns, so that going back is not taken for entering.
  std::optional<Entrance> entrance;
};

// Null outside every region.
const Region* current_region();

// Puts `region` in force on this thread, with our key, and returns what was in force.
std::optional<Region> exchange_region(std::optional<Region> region);

// Called for every operator in a region, so that `running_formula` can tell the autocast blocks
// that were open when an inner backward pass began, as under `custom_bwd`, from those opened in it.
void note_nesting();

// The name of the built-in backward node whose formula is running; otherwise empty. A formula must
// compute in the dtypes that its forward used. Code that switches autocast on anew during backward,
// as a checkpoint does, is no part of the formula.
std::string running_formula();

// Whether any thread is looking for overflow.
bool anyone_detects_overflow();

}  // namespace torchext::autocast
