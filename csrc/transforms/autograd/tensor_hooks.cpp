#include "transforms/autograd/tensor_hooks.h"

#include <ATen/ops/empty_like.h>

#include "transforms/value/host.h"
#include "transforms/value/run.h"

namespace torchext {
namespace {

using torch::autograd::Edge;
using torch::autograd::FunctionPreHook;
using torch::autograd::variable_list;

using Hooks = std::vector<std::unique_ptr<FunctionPreHook>>;

void refuse_node_hooks(bool found, const char* transform) {
  TORCH_CHECK(!found, transform,
              ": a hook on an autograd node, such as a module's full backward hook, was "
              "registered inside the transform, and cannot run in a backward pass outside it. "
              "Use Tensor.register_hook, or take the gradient inside the transform.");
}

// Stands for the hooks of a derivative's node, which the nodes of its values hold too.
struct SharedHooks : FunctionPreHook {
  variable_list operator()(const variable_list& grads) override {
    variable_list changed = grads;
    for (const auto& hook : *hooks) {
      changed = (*hook)(changed);
    }
    return changed;
  }

  std::shared_ptr<Hooks> hooks = std::make_shared<Hooks>();
  // The node's outputs whose values have them.
  std::unordered_set<uint32_t> shared;
};

// Runs them on the gradient of one value.
struct BorrowedHooks : FunctionPreHook {
  variable_list operator()(const variable_list& grads) override {
    variable_list changed = grads;
    if (grads[outer_index].defined()) {
      refuse_node_hooks(unsupported, transform);
      variable_list inner(inner_count);
      inner[inner_index] = grads[outer_index];
      changed[outer_index] = hooks(inner)[inner_index];
    }
    return changed;
  }

  SharedHooks hooks;
  const char* transform;
  size_t inner_index, inner_count, outer_index;
  bool unsupported;
};

// Runs a wrapper's hooks, inside its level again, on the gradient of its value.
struct ReplayedHooks : FunctionPreHook {
  variable_list operator()(const variable_list& grads) override {
    refuse_node_hooks(unsupported, level->name);
    variable_list changed = grads;
    if (!grads[outer_index].defined()) {
      return changed;
    }
    TORCH_CHECK(batched || !level->examples(),
                "vmap: a hook was registered on a tensor that all examples share, so a backward "
                "pass outside the vmap has only their summed gradient for it. Register the hook "
                "outside the mapped function, or take the gradient inside it.");
    variable_list logical(inner_count);
    logical[inner_index] = wrap_outsider(level, grads[outer_index], batched);
    Wrapper::of(logical[inner_index])->subset = subset;
    const Tensor given = logical[inner_index];
    host().eagerly([&] {
      run_in_level(level, [&] {
        for (const auto& hook : *hooks) {
          logical = (*hook)(logical);
        }
        if (subset) {
          // An operator brings the hook's result onto the examples of its gradient.
          logical[inner_index] = at::empty_like(given).copy_(logical[inner_index]);
        }
      });
    });
    changed[outer_index] = for_every_example(logical[inner_index], *level);
    return changed;
  }

  LevelPtr level;
  std::shared_ptr<Hooks> hooks;
  size_t inner_index, inner_count, outer_index;
  bool batched, unsupported;
  SubsetPtr subset;
};

bool has_node_hooks(torch::autograd::Node& node) {
  return !node.pre_hooks().empty() || !node.post_hooks().empty();
}

void share_hooks(const char* transform, const Edge& inner, const Edge& outer) {
  torch::autograd::Node& node = *inner.function;
  Hooks& own = node.tensor_pre_hooks();
  if (own.empty() || !dynamic_cast<SharedHooks*>(own.front().get())) {
    own.insert(own.begin(), std::make_unique<SharedHooks>());
  }
  auto& shared = static_cast<SharedHooks&>(*own.front());
  std::move(own.begin() + 1, own.end(), std::back_inserter(*shared.hooks));
  own.resize(1);
  if (shared.shared.insert(inner.input_nr).second) {
    auto borrowed = std::make_unique<BorrowedHooks>();
    borrowed->hooks.hooks = shared.hooks;
    borrowed->transform = transform;
    borrowed->inner_index = inner.input_nr;
    borrowed->inner_count = node.num_inputs();
    borrowed->outer_index = outer.input_nr;
    borrowed->unsupported = has_node_hooks(node);
    outer.function->add_tensor_pre_hook(std::move(borrowed));
  }
}

}  // namespace

std::optional<Hooked> find_hooks(const Wrapper& wrapper) {
  const auto* meta = static_cast<const torch::autograd::AutogradMeta*>(wrapper.autograd_meta());
  if (!meta || !meta->grad_fn_ ||
      (meta->grad_fn_->tensor_pre_hooks().empty() && !has_node_hooks(*meta->grad_fn_))) {
    return std::nullopt;
  }
  const Tensor value = wrapper.inner();
  if (!value.requires_grad() || !value.grad_fn()) {
    return std::nullopt;
  }
  Hooked hooked{Edge(meta->grad_fn_, meta->output_nr_), torch::autograd::impl::gradient_edge(value),
                wrapper.batched(), wrapper.subset};
  for (const Wrapper* at = Wrapper::of(value);
       at && !at->level()->is_transparent() && at->inner().grad_fn();
       at = Wrapper::of(at->inner())) {
    hooked.below.emplace_back(at->level()->name, torch::autograd::impl::gradient_edge(at->inner()));
  }
  return hooked;
}

void move_hooks_to_values(const LevelPtr& level, const std::vector<Hooked>& hooked) {
  std::unordered_map<torch::autograd::Node*, std::shared_ptr<Hooks>> moved;
  std::unordered_set<Edge> done;
  for (const auto& [inner, outer, batched, subset, below] : hooked) {
    if (!done.insert(inner).second) {
      continue;
    }
    auto& hooks = moved[inner.function.get()];
    if (!hooks) {
      // Moved out: holding the level's node would keep its whole graph alive.
      hooks = std::make_shared<Hooks>(std::exchange(inner.function->tensor_pre_hooks(), {}));
    }
    auto replay = std::make_unique<ReplayedHooks>();
    replay->level = level;
    replay->hooks = hooks;
    replay->inner_index = inner.input_nr;
    replay->inner_count = inner.function->num_inputs();
    replay->outer_index = outer.input_nr;
    replay->batched = batched;
    replay->subset = subset;
    replay->unsupported = has_node_hooks(*inner.function);
    outer.function->add_tensor_pre_hook(std::move(replay));
    // The value may have died already, with no hooks to share.
    for (Edge above = outer; const auto& [transform, edge] : below) {
      share_hooks(transform, std::exchange(above, edge), edge);
    }
  }
}

void share_hooks_with_value(const Wrapper& wrapper) {
  if (const std::optional<Hooked> hooked = find_hooks(wrapper)) {
    share_hooks(wrapper.level()->name, hooked->inner, hooked->outer);
  }
}

}  // namespace torchext
