#include "transforms/vmap/subscript.h"

#include <c10/core/impl/TorchDispatchModeTLS.h>

#include "transforms/vmap/level.h"

namespace torchext {

bool is_per_example_integer(const Tensor& index) {
  // A byte is a mask.
  return Wrapper::of(index) && index.dim() == 0 &&
         at::isIntegralType(index.scalar_type(), /*includeBool=*/false) &&
         index.scalar_type() != at::kByte && any_layer(index, is_batched);
}

std::optional<int64_t> agreed_integer(const Tensor& index) {
  const auto is_drawn = [](const Tensor& t) { return Wrapper::of(t) && Wrapper::of(t)->drawn; };
  Tensor live = index;
  drop_ended_levels(live, current_frame());
  Descend below_all;
  const Tensor values = innermost(live);
  // A trace must serve other values too, and draws must not agree by chance.
  if (c10::impl::dispatch_mode_enabled() || values.key_set().has(DispatchKey::Python) ||
      values.is_meta() || any_layer(live, is_drawn) || values.sym_numel() == 0) {
    return std::nullopt;
  }
  const Tensor least = values.min();
  return least.equal(values.max()) ? std::optional(least.item<int64_t>()) : std::nullopt;
}

Tensor gather_for_view(const Tensor& source, const Picks& picks) {
  const Tensor rows = source.index(c10::List<std::optional<Tensor>>(picks));
  c10::SmallVector<VmapLevel*, 2> told;
  for (const std::optional<Tensor>& pick : picks) {
    for_each_layer(pick.value_or(Tensor()), [&](const Tensor& layer) {
      VmapLevel* level = is_batched(layer) ? VmapLevel::of(*Wrapper::of(layer)->level()) : nullptr;
      // One pick's keys are enough: a group that agrees on it splits again on the next.
      if (level && std::ranges::find(told, level) == told.end()) {
        told.push_back(level);
        level->view_copies.add(rows, source, Wrapper::of(layer)->value());
      }
    });
  }
  return rows;
}

}  // namespace torchext
