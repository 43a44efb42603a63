#include "transforms/ops/back.h"

namespace torchext {

Back::Back(const Step& step) : step_(step) {
  const Schema& schema = step.schema;
  const Values arguments = step.arguments();
  for (const int i : schema.returned) {
    returned_.push_back(i < 0 ? IValue() : arguments[i]);
  }
  if (schema.is_view() && arguments[schema.viewed].isTensor()) {
    viewed_ = arguments[schema.viewed].toTensor();
  }
  if (!schema.aten ||
      std::ranges::any_of(schema.written, [&](int i) { return arguments[i].isList(); })) {
    // A custom operator may have no kernel that counts its writes, and `_foreach_add_` has none.
    step.for_each_written([&](const Tensor& target, int) {
      if (Wrapper* wrapper = step.ours(target)) {
        wrapper->bump_version();
      }
    });
  }
}

void Back::pass_down() const {
  edit_tensors(step_.arguments(), [&](Tensor& tensor) {
    if (const Wrapper* wrapper = step_.ours(tensor)) {
      tensor = wrapper->inner();
    }
  });
  Descend below(step_.frame);
  step_.op.callBoxed(&step_.stack);
}

Wrapper* Back::wrap(Tensor& result, bool batched) const {
  if (!batched && (result.is_nested() || views_outsider())) {
    return nullptr;
  }
  result = wrap_fresh(step_.frame.level, std::move(result), batched);
  auto* wrapper = static_cast<Wrapper*>(result.unsafeGetTensorImpl());
  if (viewed_.defined()) {
    wrapper->fresh = !views_outsider() && step_.ours(viewed_)->fresh;
  }
  return wrapper;
}

bool reshape_by_viewing(const Step& step) {
  if (!step.schema.reshapes_in_place) {
    return false;
  }
  const auto& [name, overload] = step.op.operator_name();
  const auto twin = c10::Dispatcher::singleton().findSchema(
      {name.substr(0, name.size() - 1), name == "aten::transpose_" ? "int" : overload});
  const Tensor self = step.arguments()[0].toTensor();
  Wrapper* wrapper = step.ours(self);
  if (!wrapper || !twin || !Operator::of(*twin).schema.is_view()) {
    return false;
  }
  // Its copy may stand for this very tensor. See Note [Copies for views].
  for (const Frame* frame = &step.frame; frame; frame = frame->parent.get()) {
    frame->level->written_above(self);
  }
  step.level.back(Step(*twin, step.stack, step.frame));
  const Wrapper& view = *step.ours(step.stack.back().toTensor());
  wrapper->rebind(view.value(), view.batched());
  wrapper->lineage = view.lineage;
  step.stack.back() = self;
  return true;
}

}  // namespace torchext
