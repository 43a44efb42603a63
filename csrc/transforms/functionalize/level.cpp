#include "transforms/functionalize/level.h"

#include <ATen/FunctionalTensorWrapper.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>

#include "core/keys.h"
#include "core/operators.h"
#include "transforms/ops/back.h"
#include "transforms/value/memory.h"

namespace torchext {

namespace pass = at::functionalization::impl;

namespace {

using FunctionalStorage = at::functionalization::FunctionalStorageImpl;

FunctionalStorage& storage_of(const Tensor& functional) {
  return *static_cast<FunctionalStorage*>(functional.storage().unsafeGetStorageImpl());
}

// A step under `no_grad` may update a leaf, and stays such a step.
bool records_write_to(const Tensor& input) {
  return c10::GradMode::is_enabled() && !(input.requires_grad() && input.is_leaf());
}

bool has_derivative(const Tensor& tensor) {
  return any_layer(tensor, [](const Tensor& t) { return t.requires_grad() || has_tangent(t); });
}

Tensor untracked_copy(const Tensor& tensor) {
  c10::AutoGradMode no_history(false);
  c10::AutoFwGradMode no_tangents(false);
  return tensor.clone();
}

// `data` with the history of `old`, as a write that autograd does not see leaves a tensor.
Tensor with_history_of(const Tensor& old, const Tensor& data, bool keeps_own_tangent) {
  c10::AutoGradMode recording(true);
  c10::AutoFwGradMode with_tangents(true);
  if (c10::impl::dispatch_mode_enabled()) {
    // A trace must hold no write. So add zeros that have the history, where `old` is finite.
    Tensor zeros;
    {
      c10::AutoFwGradMode tangents(!keeps_own_tangent);
      zeros = old.sub(untracked_copy(old));
      zeros = zeros.masked_fill(zeros.isnan(), 0);
    }
    return zeros.add(keeps_own_tangent ? data : untracked_copy(data));
  }
  // Only the sum's shape and layers matter: `data` may be batched where `old` is not.
  const Tensor joined = old.add(data.new_zeros_symint(data.sym_sizes()));
  c10::GradMode::set_enabled(false);
  keeps_own_tangent ? joined.copy_(data) : joined.detach().copy_(data.detach());
  return joined;
}

// The pass cannot hold a nested tensor, and has nothing to change in such a call.
bool only_computes_nested(const Step& step) {
  return step.schema.written.empty() && !step.schema.is_view() &&
         (step.op.operator_name().name.starts_with("aten::_nested_") ||
          any_tensor(step.arguments(), std::mem_fn(&Tensor::is_nested)));
}

}  // namespace

void FunctionalizeLevel::back(const Step& step) {
  update_captured_aliases(step);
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
  if (writes_outsider || only_computes_nested(step) ||
      !any_tensor(step.arguments(), [&](auto& t) { return step.ours(t); })) {
    back.pass_down();
  } else {
    run_keeping_history(step);
  }
  back.edit_results([&](size_t, Tensor& result) {
    const Wrapper* wrapper = back.wrap(result);
    if (wrapper && step.schema.known == Schema::Known::kDetach) {
      note_detached(wrapper->value());
    }
  });
}

Tensor FunctionalizeLevel::wrap_input(const Tensor& value, bool batched) {
  Tensor wrapped = TransparentLevel::wrap_input(value, batched);
  inputs_[memory_identity(value)].push_back({value, Wrapper::of(wrapped)->value()});
  return wrapped;
}

void FunctionalizeLevel::stopped() {
  TransparentLevel::stopped();
  inputs_.clear();
}

// The function may reach an argument's memory by another way, and must find its writes there.
void FunctionalizeLevel::update_captured_aliases(const Step& step) {
  const auto for_each_written_input = [&](const Tensor& outsider, auto&& visit) {
    const auto found =
        step.ours(outsider) ? inputs_.end() : inputs_.find(memory_identity(outsider));
    if (found != inputs_.end()) {
      for (Input& input : found->second) {
        if (storage_of(input.functional).generation() && may_overlap(outsider, input.original)) {
          visit(input, storage_of(input.functional));
        }
      }
    }
  };
  step.for_each_written([&](const Tensor& target, int) {
    for_each_written_input(target, [&](Input&, FunctionalStorage&) {
      TORCHEXT_REFUSE_UNLESS(
          step.level, false, "functionalize: the function writes to an argument, and then ",
          name_of(step.op),
          " writes to a captured tensor that shares its memory. Make both writes through "
          "the argument, or pass a clone().");
    });
  });
  if (step.schema.is_view()) {
    return;
  }
  for_each_tensor(step.arguments(), [&](const Tensor& tensor) {
    for_each_written_input(tensor, [&](Input& input, FunctionalStorage& storage) {
      if (std::exchange(input.generation, storage.generation()) != storage.generation()) {
        Descend below(step.frame);
        c10::impl::IncludeDispatchKeyGuard front(keys::kFront);
        pass::FunctionalizationReapplyViewsGuard views(keep_views_);
        storage.apply_updates();
        c10::AutoGradMode mode(records_write_to(input.original));
        input.original.copy_(storage.base());
      }
    });
  });
}

void FunctionalizeLevel::note_detached(const Tensor& functional) const {
  detached_.try_emplace(functional.unsafeGetTensorImpl(),
                        Detached{decltype(Detached::tensor)(functional.getIntrusivePtr())});
}

FunctionalizeLevel::Detached* FunctionalizeLevel::detached_base(const Tensor& tensor) const {
  const Wrapper* base = detached_.empty() ? nullptr : Wrapper::of(base_of(tensor), *this);
  const auto found = base ? detached_.find(base->value().unsafeGetTensorImpl()) : detached_.end();
  return found == detached_.end() ? nullptr : &found->second;
}

void FunctionalizeLevel::check_history(const Tensor& tensor) const {
  const Detached* detached = detached_base(tensor);
  TORCH_CHECK(!detached || !detached->lost_history || !c10::GradMode::is_enabled(),
              "functionalize: a value that is being differentiated was written into a result of "
              "detach() or .data, which cannot carry its derivative here. Write into a "
              "detach().clone(), or write a .detach()ed value.");
}

// A write under `no_grad`, or through `detach()`, leaves the history of its memory as it was. The
// pass would give that memory the history of the new value.
void FunctionalizeLevel::run_keeping_history(const Step& step) const {
  struct Hidden {
    Tensor functional, old;
    Detached* detached;
  };
  std::vector<Hidden> hidden;
  std::vector<Tensor> targets;
  step.for_each_written([&](const Tensor& target, int) {
    targets.push_back(target);
    Detached* detached = detached_base(target);
    if ((detached || !c10::GradMode::is_enabled()) && !step.schema.reshapes_in_place) {
      unwrap(*step.ours(target));
      const Tensor& functional = step.ours(target)->value();
      hidden.push_back({functional, storage_of(functional).base(), detached});
    }
  });
  if (step.schema.known != Schema::Known::kDetach && !step.schema.is_view()) {
    for_each_tensor(step.arguments(), [&](const Tensor& tensor) {
      if (std::ranges::none_of(targets, [&](const Tensor& t) { return t.is_same(tensor); })) {
        check_history(tensor);
      }
    });
  }
  const bool differentiated = !hidden.empty() && is_differentiated(step.arguments());
  run_pass(step);
  for (const auto& [functional, old, detached] : hidden) {
    if (detached) {
      detached->lost_history |= differentiated;
    }
    FunctionalStorage& storage = storage_of(functional);
    Descend below(step.frame);
    c10::impl::IncludeDispatchKeyGuard front(keys::kFront);
    pass::FunctionalizationReapplyViewsGuard views(keep_views_);
    storage.apply_updates();
    const Tensor data = storage.base();
    if (has_derivative(old) && old.sym_sizes() == data.sym_sizes()) {
      storage.add_update(with_history_of(old, data, /*keeps_own_tangent=*/!detached), {});
    } else if (detached && differentiated) {
      storage.add_update(untracked_copy(data), {});
    }
  }
}

void FunctionalizeLevel::cut_history(Wrapper& copy) const {
  Frame* frame = frame_of(*this);
  if (frame && has_derivative(unwrap(copy))) {
    // By a view, which writes reach.
    static const OperatorHandle detach = find_operator("detach");
    Stack stack{wrap(frame->level, copy.value(), /*batched=*/false)};
    run_pass(Step(detach, stack, *frame));
    copy.rebind(stack[0].toTensor(), /*batched=*/false);
    note_detached(copy.value());
  }
}

void FunctionalizeLevel::note_reshape(const Step& step) {
  const Values arguments = step.arguments();
  const Wrapper* self = step.ours(arguments[0].toTensor());
  TORCHEXT_REFUSE_UNLESS(*this, !self || arguments.size() < 2 || !arguments[1].isStorage(),
                         "functionalize: cannot follow writes to a storage, as copy.deepcopy and "
                         "share_memory_ make. Use clone().");
  if (self && !self->fresh && step.op.operator_name().name != "aten::set_") {
    reshapes_[self].push_back({step.op, {arguments.begin() + 1, arguments.end()}});
  }
}

void FunctionalizeLevel::run_pass(const Step& step) const {
  edit_tensors(step.arguments(), [&](Tensor& tensor) {
    if (const Wrapper* wrapper = step.ours(tensor)) {
      tensor = Tensor(wrapper->value());
      // The pass asks its value for every size but `sym_numel`, for which it copies raw fields.
      const Tensor& value = pass::unsafeGetFunctionalWrapper(tensor)->value();
      if (Wrapper::of(value) && value.layout() == at::kStrided) {
        tensor.unsafeGetTensorImpl()->set_sizes_and_strides(value.sym_sizes(), value.sym_strides());
      }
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
    // The reader may be under `no_grad`, but later ones get the same value.
    c10::AutoGradMode recording(c10::GradMode::is_enabled() ||
                                has_derivative(storage_of(wrapper.value()).base()));
    functional->sync_();
  }
  return functional->value();
}

void FunctionalizeLevel::will_replace_data(const Wrapper& wrapper) {
  TORCHEXT_REFUSE_UNLESS(
      *this, wrapper.fresh,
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
  const Tensor& data = storage_of(wrapper.value()).base();
  const bool same_memory =
      data.sym_sizes() == input.sym_sizes() && !functional->was_storage_changed();
  c10::AutoGradMode mode(records_write_to(input));
  if (!same_memory) {
    input.resize__symint(contents.sym_sizes()).copy_(contents);
    return;
  }
  if (functional->has_data_mutation()) {
    input.copy_(data);
  }
  if (const auto found = reshapes_.find(&wrapper); found != reshapes_.end()) {
    for (const Reshape& reshape : found->second) {
      Stack stack{input};
      stack.insert(stack.end(), reshape.arguments.begin(), reshape.arguments.end());
      reshape.op.callBoxed(&stack);
    }
  }
}

}  // namespace torchext
