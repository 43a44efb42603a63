#include "transforms/vmap/subscript.h"

#include "core/compat.h"
#include "transforms/vmap/examples.h"

namespace torchext {
namespace {

Tensor standing_for_view(Tensor copy, const Tensor& source, const Tensor& index) {
  for_each_layer(index, [&](const Tensor& layer) {
    if (const Wrapper* wrapper = Wrapper::of(layer); is_batched(layer)) {
      VmapLevel& level = *VmapLevel::of(*wrapper->level());
      level.view_copies.add(copy, source, {wrapper->value(), wrapper->subset});
    }
  });
  return copy;
}

}  // namespace

bool is_per_example_integer(const Tensor& index) {
  // A byte is a mask.
  return Wrapper::of(index) && index.dim() == 0 &&
         at::isIntegralType(index.scalar_type(), /*includeBool=*/false) &&
         index.scalar_type() != at::kByte && any_layer(index, is_batched);
}

std::optional<int64_t> agreed_integer(const Tensor& index) {
  // A trace or a graph must serve other values too, and draws must not agree by chance.
  const auto is_drawn = [](const Tensor& t) { return Wrapper::of(t) && Wrapper::of(t)->drawn; };
  if (!has_values(index) || may_be_captured(index.device()) || any_layer(index, is_drawn)) {
    return std::nullopt;
  }
  const Tensor values = Examples({index}).values(0);
  Descend below_all;
  if (values.numel() == 0) {
    return std::nullopt;
  }
  const Tensor least = values.min();
  return least.equal(values.max()) ? std::optional(least.item<int64_t>()) : std::nullopt;
}

Tensor gather_for_view(const Tensor& source, const Picks& picks) {
  // The last pick's keys are enough: a group that agrees on it splits again on another.
  return standing_for_view(source.index(c10::List<std::optional<Tensor>>(picks)), source,
                           picks.back().value());
}

}  // namespace torchext
