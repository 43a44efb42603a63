#include "transforms/vmap/subscript.h"

#include "core/compat.h"
#include "transforms/vmap/examples.h"
#include "transforms/vmap/fresh.h"

namespace torchext {
namespace {

// Null unless the examples share `source`, and its memory is borrowed.
ViewCopies::BorrowedPtr borrowed_rows(const Tensor& copy, const Tensor& source, Picks picks) {
  if (any_layer(source, is_batched) || !source.is_cpu() || !is_borrowed(source) ||
      !has_values(source)) {
    return nullptr;
  }
  std::vector<Tensor> indices;
  for (const std::optional<Tensor>& pick : picks) {
    pick ? indices.push_back(*pick) : void();
  }
  const Examples examples(indices);
  Descend below_all;
  for (size_t i = 0; std::optional<Tensor>& pick : picks) {
    pick = pick ? std::optional(examples.values(i++).clone()) : pick;
  }
  return std::make_shared<BorrowedRows>(innermost(source).detach(),
                                        c10::List<std::optional<Tensor>>(picks), innermost(copy));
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
  const Tensor copy = source.index(c10::List<std::optional<Tensor>>(picks));
  const ViewCopies::BorrowedPtr borrowed = borrowed_rows(copy, source, picks);
  // The last pick's keys are enough: a group that agrees on it splits again on another.
  for_each_layer(picks.back().value(), [&](const Tensor& layer) {
    if (const Wrapper* wrapper = Wrapper::of(layer); is_batched(layer)) {
      VmapLevel& level = *VmapLevel::of(*wrapper->level());
      level.view_copies.add(copy, source, {wrapper->value(), wrapper->subset}, borrowed);
    }
  });
  return copy;
}

}  // namespace torchext
