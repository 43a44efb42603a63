#include "transforms/functionalize/level.h"

#include <ATen/FunctionalTensorWrapper.h>

#include "core/keys.h"
#include "transforms/ops/back.h"

namespace torchext {

namespace pass = at::functionalization::impl;

void FunctionalizeLevel::back(const Step& step) {
  if (step.schema.reshapes_in_place) {
    note_reshape(step);
  }
  // The pass cannot write to a tensor that it does not hold, so such a write stays a write.
  bool writes_outsider = false;
  step.for_each_written([&](const Tensor& target, int) {
    writes_outsider |= !step.ours(target);
    for (const Frame* below = step.frame.parent.get(); below; below = below->parent.get()) {
      below->level->written_above(target);
    }
  });
  Back back(step);
  if (writes_outsider || !any_tensor(step.arguments(), [&](auto& t) { return step.ours(t); })) {
    back.pass_down();
  } else {
    run_pass(step);
  }
  back.edit_results([&](size_t, Tensor& result) { back.wrap(result); });
}

void FunctionalizeLevel::note_reshape(const Step& step) {
  const Values arguments = step.arguments();
  const Wrapper* self = step.ours(arguments[0].toTensor());
  TORCH_CHECK(!self || arguments.size() < 2 || !arguments[1].isStorage(),
              "functionalize: cannot follow writes to a storage, as copy.deepcopy and "
              "share_memory_ make. Use clone().");
  if (self && !self->fresh && step.op.operator_name().name != "aten::set_") {
    reshapes_.push_back({self, step.op, {arguments.begin() + 1, arguments.end()}});
  }
}

void FunctionalizeLevel::run_pass(const Step& step) const {
  edit_tensors(step.arguments(), [&](Tensor& tensor) {
    if (const Wrapper* wrapper = step.ours(tensor)) {
      tensor = Tensor(wrapper->value());
    }
  });
  Descend below(step.frame);
  pass::FunctionalizationReapplyViewsGuard views(keep_views_);
  // The front also mends the derivatives of what the pass emits.
  c10::impl::IncludeDispatchKeyGuard front(keys::kFront);
  // Straight to the pass: autograd belongs to the operators that it emits.
  step.op.redispatchBoxed(DispatchKeySet(DispatchKey::Functionalize), &step.stack);
}

Tensor FunctionalizeLevel::to_held(Tensor value) const {
  return pass::isFunctionalTensor(value) ? value : pass::to_functional_tensor(value);
}

Tensor FunctionalizeLevel::unwrap(const Wrapper& wrapper) const {
  auto* functional = pass::unsafeGetFunctionalWrapper(wrapper.value());
  if (!functional->is_up_to_date()) {
    // Catching up replays views and writes, which are work for the levels below.
    const Frame* frame = frame_of(*this);
    std::optional<Descend> below;
    if (frame) {
      below.emplace(*frame);
    }
    c10::impl::IncludeDispatchKeyGuard front(keys::kFront);
    pass::FunctionalizationReapplyViewsGuard views(keep_views_);
    functional->sync_();
  }
  return functional->value();
}

void FunctionalizeLevel::will_replace_data(const Wrapper& wrapper) {
  TORCH_CHECK(wrapper.fresh,
              "functionalize: `.data =` on an argument cannot be repeated on the caller's tensor. "
              "Use copy_().");
}

const Wrapper& FunctionalizeLevel::argument(const Tensor& wrapped) const {
  const Wrapper* wrapper = Wrapper::of(wrapped, *this);
  TORCH_CHECK(wrapper && !wrapper->fresh,
              "functionalize: an argument was swapped for another tensor, which cannot be repeated "
              "on the caller's. Use copy_().");
  return *wrapper;
}

bool FunctionalizeLevel::has_changed(const Tensor& wrapped, const Tensor& input) const {
  const Wrapper& wrapper = argument(wrapped);
  auto* functional = pass::unsafeGetFunctionalWrapper(wrapper.value());
  return functional->has_data_mutation() || functional->was_storage_changed() ||
         functional->has_metadata_mutation() || functional->sym_sizes() != input.sym_sizes();
}

void FunctionalizeLevel::write_back(const Tensor& wrapped, const Tensor& input) const {
  const Wrapper& wrapper = argument(wrapped);
  auto* functional = pass::unsafeGetFunctionalWrapper(wrapper.value());
  const Tensor contents = unwrap(wrapper);
  // The data as it lies in the input's own shape, before any `t_()` or the like.
  const Tensor& data = static_cast<at::functionalization::FunctionalStorageImpl*>(
                           functional->storage().unsafeGetStorageImpl())
                           ->base();
  const bool same_memory =
      data.sym_sizes() == input.sym_sizes() && !functional->was_storage_changed();
  // A step under `no_grad` may update a leaf, and stays such a step.
  c10::AutoGradMode mode(c10::GradMode::is_enabled() &&
                         !(input.requires_grad() && input.is_leaf()));
  if (!same_memory) {
    input.resize__symint(contents.sym_sizes()).copy_(contents);
    return;
  }
  if (functional->has_data_mutation()) {
    input.copy_(data);
  }
  for (const Reshape& reshape : reshapes_) {
    if (reshape.wrapper == &wrapper) {
      Stack stack{input};
      stack.insert(stack.end(), reshape.arguments.begin(), reshape.arguments.end());
      reshape.op.callBoxed(&stack);
    }
  }
}

}  // namespace torchext
