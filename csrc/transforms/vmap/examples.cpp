#include "transforms/vmap/examples.h"

#include "transforms/vmap/narrowing.h"

namespace torchext {

Examples::Examples(const std::vector<Tensor>& tensors) {
  Frame* top = current_frame();
  Stack stack(tensors.begin(), tensors.end());
  edit_tensors(Values(stack), [&](Tensor& tensor) { drop_ended_levels(tensor, top); });
  if (has_subsets(top)) {
    narrow_together(stack, *top);
  }
  const auto batched_at = [](const IValue& value, const Level& level) {
    const Wrapper* layer = layer_at(value.toTensor(), level);
    return layer && layer->batched() ? layer : nullptr;
  };
  for (const Frame* frame = top; frame; frame = frame->parent.get()) {
    for (const IValue& value : stack) {
      const Wrapper* layer = batched_at(value, *frame->level);
      drawn_ |= layer && layer->drawn;
      if (layer && (axes.empty() || axes.front().level != frame->level)) {
        axes.insert(axes.begin(), {VmapLevel::of(*frame->level)->shared(), layer->subset});
      }
    }
  }
  for (const auto& [level, subset] : axes) {
    sizes.push_back(level->size_of(subset).guard_int(__FILE__, __LINE__));
  }
  for (const IValue& value : stack) {
    Tensor plain = innermost(value.toTensor());
    Descend below_all;
    for (size_t i = 0; i < axes.size(); ++i) {
      axes[i].level->will_read(value.toTensor());
      if (!batched_at(value, *axes[i].level)) {
        at::DimVector shape(plain.dim() + 1, -1);
        shape[i] = sizes[i];
        plain = plain.unsqueeze(i).expand(shape);
      }
    }
    values_.push_back(std::move(plain));
  }
}

Tensor Examples::wrap(const Tensor& values) const {
  return wrap_along(axes, values, drawn_);
}

void Examples::will_be_read() const {
  for (const auto& [level, _] : axes) {
    level->has_read = true;
    if (drawn_) {
      level->read_draws();
    }
  }
}

void Examples::note_error() const {
  for (const auto& [level, _] : axes) {
    level->note_error();
  }
}

bool Examples::padded() const {
  return std::ranges::any_of(axes, [](const Axis& a) { return a.subset && a.subset->padded; });
}

Tensor agreed_value(const Tensor& tensor) {
  const char* reason = "the examples differ in a value that is read";
  const Examples examples({tensor});
  examples.will_be_read();
  Descend below_all;
  Tensor values = examples.values(0);
  for (const auto& [level, subset] : examples.axes) {
    if (level->is_empty()) {
      level->splitter.split(reason, kComputeWithOperators);
    }
    level->require_agreement({values, subset}, reason, kComputeWithOperators);
    values = values.select(0, 0);
  }
  return values;
}

Tensor wrap_along(c10::ArrayRef<Examples::Axis> axes, Tensor values, bool drawn) {
  for (const auto& [level, subset] : axes) {
    values = wrap_fresh(level, std::move(values), /*batched=*/true);
    Wrapper::of(values)->subset = subset;
    Wrapper::of(values)->drawn = drawn && level->has_drawn;
  }
  return values;
}

}  // namespace torchext
