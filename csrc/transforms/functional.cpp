#include "transforms/functional.h"

#include <ATen/FunctionalTensorWrapper.h>

#include "core/keys.h"

namespace torchext {

namespace pass = at::functionalization::impl;

Tensor make_functional(const Tensor& tensor) {
  return pass::isFunctionalTensor(tensor) ? tensor : pass::to_functional_tensor(tensor);
}

Tensor functional_contents(const Wrapper& wrapper) {
  auto* functional = pass::unsafeGetFunctionalWrapper(wrapper.value());
  if (!functional->is_up_to_date()) {
    // Catching up replays views and writes, which are work for the levels below.
    const Frame* frame = frame_of(*wrapper.level());
    std::optional<Descend> below;
    if (frame) {
      below.emplace(*frame);
    }
    c10::impl::IncludeDispatchKeyGuard front(keys::kFront);
    pass::FunctionalizationReapplyViewsGuard views(wrapper.level()->keep_views);
    functional->sync_();
  }
  return functional->value();
}

void run_functional(const OperatorHandle& op, Stack& stack, const Level& level) {
  pass::FunctionalizationReapplyViewsGuard views(level.keep_views);
  // The front also mends the derivatives of what the pass emits.
  c10::impl::IncludeDispatchKeyGuard front(keys::kFront);
  // Straight to the pass: autograd belongs to the operators that it emits.
  op.redispatchBoxed(DispatchKeySet(DispatchKey::Functionalize), &stack);
}

bool has_changed(const Wrapper& wrapper, const Tensor& input) {
  auto* functional = pass::unsafeGetFunctionalWrapper(wrapper.value());
  return functional->has_data_mutation() || functional->was_storage_changed() ||
         functional->has_metadata_mutation() || functional->sym_sizes() != input.sym_sizes();
}

void write_back(const Wrapper& wrapper, const Tensor& input) {
  auto* functional = pass::unsafeGetFunctionalWrapper(wrapper.value());
  const Tensor contents = functional_contents(wrapper);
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
  for (const Reshape& reshape : wrapper.level()->reshapes) {
    if (reshape.wrapper == &wrapper) {
      Stack stack{input};
      stack.insert(stack.end(), reshape.arguments.begin(), reshape.arguments.end());
      reshape.op.callBoxed(&stack);
    }
  }
}

}  // namespace torchext
