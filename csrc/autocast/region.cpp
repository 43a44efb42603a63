#include "autocast/region.h"

#include "autocast/cache.h"
#include "autocast/switches.h"
#include "core/carried.h"
#include "core/keys.h"

namespace torchext::autocast {
namespace {

const Carried<Region> carried_region("torchext.amp");

std::atomic<int> overflow_detectors{0};

// Not carried: on autograd's worker threads torch's count starts from zero too.
thread_local Entrance entrance;

Entrance here() {
  at::autocast::increment_nesting();
  return {torch::autograd::get_current_graph_task_id(), at::autocast::decrement_nesting()};
}

}  // namespace

const Region* current_region() {
  return carried_region.get();
}

std::optional<Region> exchange_region(std::optional<Region> region) {
  const Region next = region.value_or(Region());
  c10::impl::tls_set_dispatch_key_included(keys::kAutocast, region.has_value());
  c10::impl::tls_set_dispatch_key_excluded(keys::kAutocast, !region.has_value());
  const Entrance left =
      std::exchange(entrance, region ? next.entrance.value_or(here()) : Entrance());
  if (region) {
    region->entrance.reset();
  }
  std::optional<Region> saved = carried_region.exchange(std::move(region));
  if (saved) {
    saved->entrance = left;
  }
  const Region previous = saved.value_or(Region());
  overflow_detectors += next.detects_overflow - previous.detects_overflow;
  // On entry too: another thread's casts may predate writes that this one made unwatched.
  if (next.keeps_cache != previous.keeps_cache) {
    cache().clear();
  }
  return saved;
}

void note_nesting() {
  if (entrance.backward_pass < 0) {
    return;
  }
  const Entrance now = here();
  if (now.backward_pass != entrance.backward_pass) {
    const bool is_new = std::exchange(entrance.inner_pass, now.backward_pass) != now.backward_pass;
    entrance.inner_nesting = is_new ? now.nesting : std::min(entrance.inner_nesting, now.nesting);
  }
}

std::string running_formula() {
  const int pass = torch::autograd::get_current_graph_task_id();
  const int outer_blocks = pass == entrance.inner_pass ? entrance.inner_nesting : entrance.nesting;
  if (pass < 0 || pass == entrance.backward_pass || here().nesting > outer_blocks) {
    return {};
  }
  const auto node = torch::autograd::get_current_node();
  if (!node) {
    return {};
  }
  // The user's own Functions choose for themselves, with `custom_bwd`.
  std::string name = node->name();
  const bool built_in = dynamic_cast<torch::autograd::TraceableFunction*>(node.get()) ||
                        name.ends_with("::CopySlices");
  return built_in ? name : std::string();
}

bool anyone_detects_overflow() {
  return overflow_detectors.load(std::memory_order_relaxed) > 0;
}

}  // namespace torchext::autocast
