#include "transforms/vmap/fork.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/where.h>

#include <list>

#include "transforms/value/shortcuts.h"
#include "transforms/vmap/narrowing.h"
#include "transforms/vmap/rows.h"

namespace torchext {

std::variant<bool, Fork> Fork::on(const Tensor& condition) {
  // torch's own reading says what is wrong with any other tensor.
  if (!any_layer(condition, is_batched) || condition.sym_numel() != 1 ||
      !VmapLevel::rules_accept(condition) || !has_values(condition) ||
      innermost(condition).numel() == 0) {
    return condition.is_nonzero();
  }
  Examples examples({condition});
  examples.will_be_read();
  Tensor values;
  int64_t count = 0;
  {
    Descend below_all;
    below_all.exclude(kTorchAutograd);
    // A copy, which the function cannot write to.
    values = examples.values(0).to(at::kBool, /*non_blocking=*/false, /*copy=*/true,
                                   at::MemoryFormat::Contiguous);
    values = condition.dim() ? values.reshape(examples.sizes) : values;
    const bool* on_host = values.is_cpu() ? values.const_data_ptr<bool>() : nullptr;
    count = on_host ? std::count(on_host, on_host + values.numel(), true)
                    : values.count_nonzero().item<int64_t>();
  }
  if (count == 0 || count == values.numel()) {
    return count > 0;
  }
  return Fork(std::move(examples), std::move(values), count);
}

Fork::Fork(Examples examples, Tensor values, int64_t count)
    : examples_(std::move(examples)),
      values_(std::move(values)),
      count_(count),
      mask_(examples_.wrap(values_)) {}

const std::vector<SubsetPtr>& Fork::subsets_of(bool side) {
  std::vector<SubsetPtr>& subsets = subsets_[side];
  if (subsets.empty() && examples_.axes.size() == 1) {
    const int64_t size = side ? count_ : values_.numel() - count_;
    subsets = {std::make_shared<Subset>(examples_.axes[0].subset, size, values_, side)};
  } else if (subsets.empty()) {
    Descend below_all;
    subsets = nested_subsets(side ? values_ : values_.logical_not());
  }
  return subsets;
}

// An example of one axis is live if any of the examples inside it is.
std::vector<SubsetPtr> Fork::nested_subsets(Tensor live) const {
  std::vector<Examples::Axis> done;
  std::vector<SubsetPtr> subsets;
  for (int64_t axis = 0; axis < live.dim(); ++axis) {
    const auto& [level, parent] = examples_.axes[axis];
    const Tensor own = live.unsqueeze(-1).flatten(axis + 1).any(-1);
    const Tensor counts = own.sum(-1, /*keepdim=*/true);
    const int64_t size = counts.max().item<int64_t>();
    const Tensor real = at::arange(size, counts.options()).lt(counts);
    const Tensor order = own.logical_not().argsort(/*stable=*/true, -1);
    const Tensor index = at::where(real, order.narrow(-1, 0, size), order.narrow(-1, 0, 1));
    subsets.push_back(axis == 0 ? std::make_shared<Subset>(parent, size, own, /*side=*/true)
                                : std::make_shared<Subset>(parent, size,
                                                           Rows{wrap_along(done, index, false),
                                                                wrap_along(done, real, false)}));
    done.push_back({level, subsets.back()});
    at::DimVector shape(index.sizes());
    shape.resize(live.dim(), 1);
    live = live.take_along_dim(index.view(shape), axis);
  }
  return subsets;
}

Tensor Fork::places(const Level& level, bool side) {
  return examples_.axes[0].level.get() == &level ? subsets_of(side)[0]->places() : Tensor();
}

void Fork::open(bool side) {
  TORCH_CHECK(outer_.empty(), "torchext: a side of this fork is open already");
  const std::vector<SubsetPtr>& subsets = subsets_of(side);
  for (size_t i = 0; i < subsets.size(); ++i) {
    outer_.push_back(examples_.axes[i].level->open(subsets[i]));
  }
}

void Fork::close() {
  forget_narrowed();
  for (size_t i = 0; i < outer_.size(); ++i) {
    examples_.axes[i].level->go_back_to(std::move(outer_[i]));
  }
  outer_.clear();
}

void Fork::forget_narrowed() {
  for (const std::vector<SubsetPtr>& side : subsets_) {
    for (const SubsetPtr& subset : side) {
      subset->narrowed.clear();
    }
  }
}

Tensor Fork::widen(const Tensor& tensor) {
  // The join may be under `no_grad`, but what the tensor was made from still counts.
  c10::AutoGradMode recording(true);
  return extend(tensor, /*constants_too=*/true);
}

// On the CPU, with no derivative to record and no other level, the rows can simply be copied.
Tensor Fork::merge_rows(const Tensor& if_true, const Tensor& if_false) {
  const auto& [level, parent] = examples_.axes[0];
  Frame* frame = current_frame();
  if (!takes(Shortcut::kCopiedRows) || frame->level != level || frame->parent ||
      !values_.is_cpu() || !is_plain_rows(if_true, *level) || !is_plain_rows(if_false, *level)) {
    return {};
  }
  Descend below(*frame);
  const int64_t bytes = if_true.numel() * if_true.element_size();
  // A source has one row, or one for each example of its side, or one for each of both sides.
  struct Source {
    Tensor value;
    bool batched, is_whole;
    int64_t used = 0;
  } sources[2];
  bool drawn = Wrapper::of(mask_)->drawn;
  for (const bool side : {false, true}) {
    const Tensor& tensor = side ? if_true : if_false;
    auto [value, batched] = operand_of(tensor, *level);
    const SubsetPtr own = subset_of(tensor, *level);
    if (batched && own != parent && own != subsets_of(side)[0]) {
      if (!is_within(subsets_of(side)[0].get(), own.get())) {
        return {};
      }
      value = gather_rows(value, subsets_of(side)[0]->rows_in(own.get()).index.cpu());
    }
    sources[side] = {value, batched, own == parent};
    drawn |= batched && Wrapper::of(tensor)->drawn;
  }
  at::DimVector shape(if_true.sizes());
  shape.insert(shape.begin(), values_.numel());
  const Tensor merged = at::detail::empty_cpu(shape, if_true.scalar_type());
  const bool* sides = values_.const_data_ptr<bool>();
  for (int64_t i = 0; bytes > 0 && i < shape[0]; ++i) {
    Source& from = sources[sides[i]];
    const int64_t row = !from.batched ? 0 : from.is_whole ? i : from.used++;
    std::memcpy(static_cast<char*>(merged.mutable_data_ptr()) + i * bytes,
                static_cast<const char*>(from.value.const_data_ptr()) + row * bytes, bytes);
  }
  Tensor result = wrap_fresh(level, merged, /*batched=*/true);
  Wrapper::of(result)->subset = parent;
  Wrapper::of(result)->drawn = drawn;
  return result;
}

Tensor Fork::select(const Tensor& if_true, const Tensor& if_false) {
  c10::AutoGradMode recording(true);
  const Tensor merged = merge_rows(if_true, if_false);
  return merged.defined() ? merged : merge_by_mask(if_true, if_false);
}

Tensor Fork::merge(const Tensor& if_true, const Tensor& if_false) {
  Tensor merged = select(if_true, if_false);
  examples_.axes[0].level->has_merged_history |= merged.requires_grad();
  for (const Tensor* source : {&if_true, &if_false}) {
    examples_.axes[0].level->view_copies.add(merged, *source, keys());
  }
  return merged;
}

Tensor Fork::merge_by_mask(const Tensor& if_true, const Tensor& if_false) const {
  // In a backward pass an operator goes by its arguments, and a side's constant would narrow these.
  std::list<VmapLevel::Reopened> both_sides;
  for (const auto& [level, parent] : examples_.axes) {
    both_sides.emplace_back(*level, parent);
  }
  // If either source is contiguous the result is, so that `reshape` aliases it wherever it would.
  const Tensor first = extend(if_true, /*constants_too=*/false);
  const Tensor merged =
      at::where(mask_.to(if_true.device()), if_false.is_contiguous() ? first.contiguous() : first,
                extend(if_false, /*constants_too=*/false));
  for (const auto& [level, parent] : examples_.axes) {
    const Tensor& value = layer_at(merged, *level)->value();
    if (level->splitter.can_split()) {
      const SkippedNodes::Gate gate{parent, parent, values_.size(0), values_};
      level->skipped_nodes.add(value, values_.dim() == 1 ? std::optional(gate) : std::nullopt);
    }
  }
  return merged;
}

Keys Fork::keys() const {
  return {values_, examples_.axes[0].subset};
}

void Fork::split(const std::string& reason, const std::string& advice) const {
  // With several axes, outer examples that agree on every inner one stay together, and split again.
  const bool alike = examples_.axes.size() > 1 && [&] {
    Descend below_all;
    return values_.equal(values_.narrow(0, 0, 1).expand_as(values_));
  }();
  if (alike) {
    examples_.axes.back().level->splitter.split(reason, advice);
  }
  examples_.axes[0].level->splitter.split(reason, advice, keys());
}

}  // namespace torchext
