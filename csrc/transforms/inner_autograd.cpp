#include "transforms/inner_autograd.h"

#include <ATen/ops/eye.h>
#include <ATen/ops/where.h>
#include <ATen/ops/zeros_like.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>
#include <torch/csrc/autograd/functions/utils.h>

#include "transforms/host.h"
#include "transforms/run.h"

namespace torchext {
namespace {

using torch::autograd::Edge;
using torch::autograd::FunctionPreHook;
using torch::autograd::variable_list;

Tensor per_example(const Operand& operand, const Level& level) {
  return operand.batched || !level.is_vmap()
             ? operand.value
             : with_batch_dimension(operand.value, level.batch_size);
}

// The edge from an input's wrapper to the tensor that the caller passed.
struct InputBackward : torch::autograd::Node {
  InputBackward(LevelPtr level, Tensor source, bool batched)
      : Node(torch::autograd::collect_next_edges(source)),
        level(std::move(level)),
        source(std::move(source)),
        batched(batched) {}

  std::string name() const override { return "TransformInputBackward"; }

  variable_list apply(variable_list&& grads) override {
    Frame* frame = frame_of(*level);
    if (!batched || !grads[0].defined()) {
      return grads;
    }
    TORCH_CHECK(frame, "vmap: backward() was called on a tensor that escaped from its vmap.");
    Descend below(*frame);
    const Tensor grad = per_example(operand_of(grads[0], *level), *level);
    const auto* only_these = torch::autograd::get_current_graph_task_exec_info();
    if (base_of(source).is_leaf() && (!only_these || only_these->empty())) {
      std::lock_guard lock(level->mutex);
      level->debts.inputs.emplace_back(source, grad);
      return {Tensor()};
    }
    // Each example's gradient for the whole batch is zero outside its own row: B,... -> B,B,...
    Shape shape(grad.dim() + 1, 1);
    shape[0] = shape[1] = level->batch_size;
    const Tensor own = at::eye_symint(level->batch_size, grad.options().dtype(at::kBool));
    return {wrap_fresh(level, at::where(own.view_symint(shape), grad.unsqueeze(1), 0), true)};
  }

  const LevelPtr level;
  const Tensor source;
  const bool batched;
};

// The physical history of a leaf made inside, such as a parameter that a module builds at first
// use.
struct LeafBackward : torch::autograd::Node {
  explicit LeafBackward(const Tensor& leaf) : leaf(leaf.getIntrusivePtr()) {}

  std::string name() const override { return "TransformLeafBackward"; }

  variable_list apply(variable_list&& grads) override {
    const Tensor target(leaf.lock());
    if (target.defined() && target.requires_grad() && grads[0].defined()) {
      host().without_gil([&] { target.backward(grads[0]); });
    }
    return {};
  }

  // Weak, because the leaf holds this node.
  const c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl> leaf;
};

using Hooks = std::vector<std::unique_ptr<FunctionPreHook>>;

// Runs a wrapper's hooks, inside its level again, on the gradient of its value.
struct ReplayedHooks : FunctionPreHook {
  variable_list operator()(const variable_list& grads) override {
    TORCH_CHECK(!unsupported, level->name(),
                ": a hook on an autograd node, such as a module's full backward hook, was "
                "registered inside the transform, and cannot run in a backward pass outside it. "
                "Use Tensor.register_hook, or take the gradient inside the transform.");
    variable_list changed = grads;
    if (!grads[outer_index].defined()) {
      return changed;
    }
    TORCH_CHECK(batched || !level->is_vmap(),
                "vmap: a hook was registered on a tensor that all examples share, so a backward "
                "pass outside the vmap has only their summed gradient for it. Register the hook "
                "outside the mapped function, or take the gradient inside it.");
    variable_list logical(inner_count);
    logical[inner_index] = wrap_outsider(level, grads[outer_index], batched);
    run_in_level(level, [&] {
      for (const auto& hook : *hooks) {
        logical = (*hook)(logical);
      }
    });
    changed[outer_index] = per_example(operand_of(logical[inner_index], *level), *level);
    return changed;
  }

  LevelPtr level;
  std::shared_ptr<Hooks> hooks;
  size_t inner_index, inner_count, outer_index;
  bool batched, unsupported;
};

bool has_node_hooks(torch::autograd::Node& node) {
  return !node.pre_hooks().empty() || !node.post_hooks().empty();
}

void hand_over_hooks(const LevelPtr& level, const std::vector<Debts::Hooked>& hooked) {
  std::unordered_map<torch::autograd::Node*, std::shared_ptr<Hooks>> moved;
  std::unordered_set<Edge> done;
  for (const auto& [inner, outer, batched] : hooked) {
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
    replay->unsupported = has_node_hooks(*inner.function);
    outer.function->add_tensor_pre_hook(std::move(replay));
  }
}

}  // namespace

void connect_input(const Tensor& wrapped, const Tensor& value) {
  if (!value.requires_grad()) {
    return;
  }
  const Wrapper& wrapper = *Wrapper::of(wrapped);
  torch::autograd::set_history(wrapped,
                               make_node<InputBackward>(wrapper.level(), value, wrapper.batched()));
  if (value.is_leaf() || base_of(value).is_leaf()) {
    wrapped.retain_grad();
  }
}

void connect_leaf(const Tensor& tensor, const Level& level) {
  const Wrapper* wrapper = Wrapper::of(tensor, level);
  if (wrapper && wrapper->fresh && tensor.requires_grad() && tensor.is_leaf() &&
      !tensor.is_view() && level.is_vmap() && !any_layer(tensor, is_batched)) {
    const Tensor plain = innermost(tensor);
    if (!plain.requires_grad() && !plain.is_inference()) {
      torch::autograd::set_history(plain, make_node<LeafBackward>(tensor));
    }
  }
}

bool is_accumulating() {
  if (torch::autograd::get_current_graph_task_id() < 0) {
    return false;
  }
  const auto node = torch::autograd::get_current_node();
  return node && typeid(*node) == typeid(torch::autograd::AccumulateGrad);
}

void watch_accumulation(const OperatorHandle& op, Values arguments, Frame& frame) {
  if (!is_accumulating()) {
    return;
  }
  const auto node = torch::autograd::get_current_node();
  Tensor leaf = static_cast<torch::autograd::AccumulateGrad&>(*node).variable;
  if (const Wrapper* owner = Wrapper::of(leaf); owner && !frame.find(*owner->level())) {
    return;  // It belongs to a level above, which is handing us its work.
  }
  std::vector<Level*> levels;
  for (Frame* at = &frame; at && !Wrapper::of(leaf, *at->level); at = at->parent.get()) {
    const auto known = [&](const auto& entry) { return entry.first.is_same(leaf); };
    if (!at->level->differentiates() && std::ranges::none_of(at->level->debts.leaves, known)) {
      levels.push_back(at->level.get());
    }
  }
  if (levels.empty()) {
    return;
  }
  const Tensor old = leaf.grad();
  for (Level* level : levels) {
    std::lock_guard lock(level->mutex);
    level->debts.leaves.emplace_back(leaf, level == levels.back() ? old : Tensor());
  }
  if (old.defined()) {
    // This call adds to the old gradient. Give it zeros that can gain a batch dimension instead.
    leaf.mutable_grad() = at::zeros_like(old);
    edit_tensors(arguments, [&](Tensor& t) { t = t.is_same(old) ? leaf.grad() : t; });
  }
}

void note_hooks(const Wrapper& wrapper) {
  Level& level = *wrapper.level();
  const auto* meta = static_cast<const torch::autograd::AutogradMeta*>(wrapper.autograd_meta());
  if (level.differentiates() || !meta || !meta->grad_fn_ ||
      (meta->grad_fn_->tensor_pre_hooks().empty() && !has_node_hooks(*meta->grad_fn_))) {
    return;
  }
  const Tensor value = wrapper.inner();
  if (value.requires_grad() && value.grad_fn()) {
    std::lock_guard lock(level.mutex);
    level.debts.hooks.push_back({Edge(meta->grad_fn_, meta->output_nr_),
                                 torch::autograd::impl::gradient_edge(value), wrapper.batched()});
  }
}

void settle_debts(const LevelPtr& level) {
  Debts debts;
  {
    std::lock_guard lock(level->mutex);
    for (const Wrapper* wrapper = level->wrappers; wrapper; wrapper = wrapper->next()) {
      note_hooks(*wrapper);
    }
    debts = std::exchange(level->debts, {});
  }
  hand_over_hooks(level, debts.hooks);
  for (auto& [leaf, old] : debts.leaves) {
    if (leaf.grad().defined()) {
      Tensor total = per_example(operand_of(leaf.grad(), *level), *level);
      if (level->is_vmap()) {
        total = total.sum(0);
      }
      leaf.mutable_grad() = old.defined() ? old + total : total;
    }
  }
  for (const auto& [source, grad] : debts.inputs) {
    // The graph from a view to its leaf saves nothing, and others may need it again.
    host().without_gil([&] { source.backward(grad, /*retain_graph=*/true, grad.requires_grad()); });
  }
}

void cancel_debts(Level& level) {
  for (auto& [leaf, old] : level.debts.leaves) {
    leaf.mutable_grad() = old;
  }
}

}  // namespace torchext
