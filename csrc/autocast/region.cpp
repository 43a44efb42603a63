#include "autocast/region.h"

#include "autocast/cache.h"
#include "core/carried.h"
#include "core/keys.h"

namespace torchext::autocast {
namespace {

const Carried<Region> carried_region("torchext.amp");

std::atomic<int> overflow_detectors{0};

}  // namespace

const Region* current_region() {
  return carried_region.get();
}

std::optional<Region> exchange_region(std::optional<Region> region) {
  const Region next = region.value_or(Region());
  c10::impl::tls_set_dispatch_key_included(keys::kAutocast, region.has_value());
  c10::impl::tls_set_dispatch_key_excluded(keys::kAutocast, !region.has_value());
  std::optional<Region> saved = carried_region.exchange(std::move(region));
  const Region previous = saved.value_or(Region());
  overflow_detectors += next.detects_overflow - previous.detects_overflow;
  // On entry too: another thread's casts may predate writes that this one made unwatched.
  if (next.keeps_cache != previous.keeps_cache) {
    cache().clear();
  }
  return saved;
}

bool anyone_detects_overflow() {
  return overflow_detectors.load(std::memory_order_relaxed) > 0;
}

}  // namespace torchext::autocast
