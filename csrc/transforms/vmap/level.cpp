#include "transforms/vmap/level.h"

#include <c10/util/ScopeExit.h>

#include "transforms/value/host.h"
#include "transforms/vmap/fresh.h"

namespace torchext {

VmapLevel::VmapLevel(SymInt batch_size, Randomness randomness, std::shared_ptr<Seeds> seeds)
    : TransparentLevel("vmap"),
      batch_size(std::move(batch_size)),
      randomness(randomness),
      seeds(std::move(seeds)) {
  if (this->seeds) {
    this->seeds->rewind();
  }
}

void VmapLevel::run(Frame& frame, c10::function_ref<void()> body) {
  if (!splitter.can_split() || runs > 1) {
    return TransparentLevel::run(frame, body);
  }
  TransparentLevel::run(frame, [&] {
    const auto close = c10::make_scope_exit([&] { splitter.close(); });
    body();
    splitter.check_nothing_was_caught();
  });
}

LineagePtr VmapLevel::lineage_of(Wrapper& wrapper) const {
  if (!wrapper.batched() && !wrapper.lineage && wrapper.fresh) {
    auto root = c10::make_intrusive<Lineage>();
    root->value = wrapper.value();
    wrapper.lineage = std::move(root);
  }
  return wrapper.lineage;
}

bool VmapLevel::hides_memory(const Wrapper& wrapper) {
  const bool several = wrapper.batched() && batch_size != 1;
  refused_memory |= several;
  return several;
}

void VmapLevel::will_lend_memory(Wrapper& wrapper) {
  // Whoever holds the memory can write to it, so examples that merely agree cannot share it.
  if (wrapper.batched() && batch_size != 1) {
    splitter.split(Tensor(), "its memory was read directly, as by numpy()");
  }
  pin_lineage(wrapper);
}

void VmapLevel::check_view_copies(const Tensor& target) {
  if (std::optional<Tensor> keys = view_copies.disturbed_by(target)) {
    splitter.split(std::move(*keys),
                   "a tensor is written while a per-example view of it is in use");
  }
}

void VmapLevel::note_thrown() {
  if (splitter.can_split() && batch_size > 1 && !host().is_handling_signal()) {
    splitter.note_error();
  }
}

Tensor agreed_value(Tensor tensor) {
  const char* reason = "the examples differ in a value that is read";
  drop_ended_levels(tensor, current_frame());
  while (const Wrapper* wrapper = Wrapper::of(tensor)) {
    if (!wrapper->batched()) {
      tensor = wrapper->inner();
      continue;
    }
    VmapLevel& level = *VmapLevel::of(*wrapper->level());
    if (level.is_empty()) {
      level.splitter.split(Tensor(), reason);
    }
    Descend below(*frame_of(level));
    level.splitter.require_agreement(wrapper->value(), wrapper->drawn, reason);
    tensor = wrapper->value().select(0, 0);
  }
  return tensor;
}

}  // namespace torchext
