#include "transforms/autograd/transparent_level.h"

#include <ATen/ops/_make_dual.h>
#include <ATen/ops/_unpack_dual.h>
#include <ATen/ops/eye.h>
#include <ATen/ops/where.h>
#include <ATen/ops/zeros_like.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>
#include <torch/csrc/autograd/functions/utils.h>

#include "transforms/autograd/inner_tracers.h"
#include "transforms/autograd/kernels.h"
#include "transforms/autograd/outside_graph.h"
#include "transforms/value/host.h"

namespace torchext {
namespace {

using torch::autograd::variable_list;

// Up to this many elements, each example's gradient for the whole of a mapped input is built.
constexpr int64_t kSmallGradients = 1 << 20;

// It is zero outside the example's own row: B,... -> B,B,...
Tensor for_whole_input(const LevelPtr& level, const Tensor& rows) {
  Shape shape(rows.dim() + 1, 1);
  shape[0] = shape[1] = rows.sym_size(0);
  const Tensor own = at::eye_symint(shape[0], rows.options().dtype(at::kBool));
  return wrap_fresh(level, at::where(own.view_symint(shape), rows.unsqueeze(1), 0), true);
}

// The edge from an input's wrapper to the tensor that the caller passed.
struct InputBackward : torch::autograd::Node {
  InputBackward(TransparentLevel& level, Tensor source, bool batched)
      : Node(torch::autograd::collect_next_edges(source)),
        level(level.shared_from_this(), &level),
        source(std::move(source)),
        batched(batched) {}

  // Whether it is a leaf or a view of one, which an outer transform may have wrapped.
  static bool stands_for_leaf(const Tensor& tensor) {
    const Tensor base = base_of(tensor);
    const auto* input = dynamic_cast<const InputBackward*>(base.grad_fn().get());
    return base.is_leaf() || (input && stands_for_leaf(input->source));
  }

  std::string name() const override { return "TransformInputBackward"; }

  variable_list apply(variable_list&& grads) override {
    Frame* frame = frame_of(*level);
    if (!batched || !grads[0].defined()) {
      return grads;
    }
    TORCH_CHECK(frame, "vmap: backward() was called on a tensor that escaped from its vmap.");
    Descend below(*frame);
    const Tensor grad = for_every_example(grads[0], *level);
    const auto* only_these = torch::autograd::get_current_graph_task_exec_info();
    const bool accumulating = !only_these || only_these->empty();
    if (accumulating && stands_for_leaf(source)) {
      level->send_at_end(source, grad);
      return {Tensor()};
    }
    const bool summed = accumulating && level->send_sum_at_end(source, grad);
    return {summed ? Tensor() : for_whole_input(level, grad)};
  }

  const std::shared_ptr<TransparentLevel> level;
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

// If `tensor` is a leaf made inside a vmap, lets a backward pass after the vmap reach it.
void connect_leaf(const Tensor& tensor, const Level& level) {
  const Wrapper* wrapper = Wrapper::of(tensor, level);
  if (wrapper && wrapper->fresh && tensor.requires_grad() && tensor.is_leaf() &&
      !tensor.is_view() && !any_layer(tensor, is_batched)) {
    const Tensor plain = innermost(tensor);
    if (!plain.requires_grad() && !plain.is_inference()) {
      torch::autograd::set_history(plain, make_node<LeafBackward>(tensor));
    }
  }
}

// A tangent lives at the innermost derivative, so this level passes both halves down to it.
void make_dual_below(const Step& step) {
  const Level& level = step.level;
  const Values arguments = step.arguments();
  const Tensor &primal = arguments[0].toTensor(), &tangent = arguments[1].toTensor();
  const Operand p = operand_of(primal, level), t = operand_of(tangent, level);
  // The front has put them on the same examples, if both have any.
  const Wrapper* mapped = p.batched ? step.ours(primal) : t.batched ? step.ours(tangent) : nullptr;
  Tensor dual;
  {
    Descend below(step.frame);
    const auto physical = [&](const Operand& operand) {
      return mapped && !operand.batched
                 ? with_batch_dimension(operand.value, mapped->value().sym_size(0)).contiguous()
                 : operand.value;
    };
    dual = at::_make_dual(physical(p), physical(t), arguments[2].toInt());
  }
  dual = wrap_outsider(step.frame.level, dual, mapped);
  step.ours(dual)->subset = mapped ? mapped->subset : nullptr;
  step.returns(dual);
}

void unpack_dual_below(const Step& step) {
  const Tensor dual = step.arguments()[0].toTensor();
  const int64_t dual_level = step.arguments()[1].toInt();
  const Operand operand = operand_of(dual, step.level);
  Tensor tangent;
  {
    Descend below(step.frame);
    tangent = std::get<1>(at::_unpack_dual(operand.value, dual_level));
  }
  if (step.ours(dual) && tangent.defined()) {
    tangent = wrap_outsider(step.frame.level, tangent, operand.batched);
    step.ours(tangent)->subset = step.ours(dual)->subset;
  }
  step.returns(dual._fw_primal(dual_level), tangent);
}

// The views that one of torch's formulas makes, in a pass that is not recorded, never gain history
// and are never saved, so nothing needs to know that they are views.
bool is_scratch_view(const Step& step) {
  if (!step.schema.is_view() || !step.schema.written.empty() || c10::GradMode::is_enabled() ||
      !takes(Shortcut::kScratchViews)) {
    return false;
  }
  const int pass = torch::autograd::get_current_graph_task_id();
  return pass >= 0 && pass != step.frame.outer_pass &&
         dynamic_cast<torch::autograd::TraceableFunction*>(
             torch::autograd::get_current_node().get());
}

}  // namespace

bool is_accumulating() {
  if (torch::autograd::get_current_graph_task_id() < 0) {
    return false;
  }
  const auto node = torch::autograd::get_current_node();
  return dynamic_cast<const torch::autograd::AccumulateGrad*>(node.get()) != nullptr;
}

void TransparentLevel::run(Frame& frame, c10::function_ref<void()> body) {
  // A run inside another leaves the end to that one.
  const bool outermost = runs == 1;
  outer_tracer_ = current_tracer();
  try {
    FrameScope scope(share(&frame));
    body();
  } catch (...) {
    if (outermost) {
      for (auto& [leaf, old] : held_.old_grads) {
        leaf.mutable_grad() = old;
      }
    }
    throw;
  }
  if (outermost) {
    hand_over();
  }
}

void TransparentLevel::stopped() {
  take_held();
}

TransparentLevel::Held TransparentLevel::take_held() {
  std::lock_guard lock(mutex);
  return std::exchange(held_, {});
}

void TransparentLevel::front(const Step& step, DispatchKeySet ks) {
  refuse_inner_tracer(step, outer_tracer_);
  if (step.schema.known == Schema::Known::kMakeDual) {
    return make_dual_below(step);
  }
  if (step.schema.known == Schema::Known::kUnpackDual) {
    return unpack_dual_below(step);
  }
  if (is_accumulating()) {
    set_old_grad_aside(step);
  }
  const bool recording =
      ks.has(DispatchKey::AutogradFunctionality) && any_tensor(step.arguments(), records);
  if (recording) {
    native_functions_.guard_arguments(step);
  }
  if (expand_composite(step, ks, recording)) {
    return;
  }
  if (!aliases_only_ours(step) || is_scratch_view(step)) {
    return back(step);
  }
  if (!recording) {
    return AutogradCall::skip_recording(step, Graph::kCallers, ks);
  }
  for_each_tensor(step.arguments(), [&](const Tensor& tensor) { prepare_to_record(tensor); });
  for (const int i : step.schema.targets) {
    // The write gives these new history.
    for_each_tensor(step.arguments()[i], [&](const Tensor& t) { note_hooks(*Wrapper::of(t)); });
  }
  native_functions_.record(step, [&] { AutogradCall::record(step, Graph::kCallers, ks); });
}

bool TransparentLevel::prepare_to_record(const Tensor& input) const {
  if (records(input) && examples()) {
    connect_leaf(input, *this);
  }
  return records(input);
}

Tensor TransparentLevel::wrap_input(const Tensor& value, bool batched) {
  Tensor wrapped = wrap_outsider(shared_from_this(), value, batched);
  if (value.requires_grad()) {
    torch::autograd::set_history(wrapped, make_node<InputBackward>(*this, value, batched));
    if (value.is_leaf() || InputBackward::stands_for_leaf(value)) {
      wrapped.retain_grad();
    }
  }
  return wrapped;
}

void TransparentLevel::send_at_end(Tensor input, Tensor grad) {
  std::lock_guard lock(mutex);
  held_.input_grads.emplace_back(std::move(input), std::move(grad));
}

bool TransparentLevel::send_sum_at_end(const Tensor& input, const Tensor& grad) {
  const auto size = (grad.sym_numel() * grad.sym_size(0)).maybe_as_int();
  if (size.value_or(0) <= kSmallGradients || Wrapper::of(input)) {
    return false;
  }
  std::optional<std::vector<Tensor>> leaves = leaves_if_linear(input);
  // A leaf's hooks would run here, and again when it gets the sum.
  const auto is_hooked = [](const Tensor& t) { return !torch::autograd::impl::hooks(t).empty(); };
  if (!leaves || leaves->empty() || std::ranges::any_of(*leaves, is_hooked)) {
    return false;
  }
  // Now, since the pass that called us goes on to free that graph.
  auto sums = torch::autograd::grad({input}, *leaves, {grad}, /*retain_graph=*/true,
                                    c10::GradMode::is_enabled(), /*allow_unused=*/true);
  std::lock_guard lock(mutex);
  held_.summed.push_back({input, grad, std::move(*leaves), std::move(sums)});
  return true;
}

void TransparentLevel::will_use_grad(const Tensor& leaf) {
  const auto misses = [&](const Summed& summed) {
    return std::ranges::none_of(summed.leaves, [&](const Tensor& t) { return t.is_same(leaf); });
  };
  for (Frame* at = current_frame(); at; at = at->parent.get()) {
    auto* level = dynamic_cast<TransparentLevel*>(at->level.get());
    if (!level) {
      continue;
    }
    std::vector<Summed> due;
    {
      std::lock_guard lock(level->mutex);
      auto& all = level->held_.summed;
      const auto first = std::stable_partition(all.begin(), all.end(), misses);
      std::move(first, all.end(), std::back_inserter(due));
      all.erase(first, all.end());
    }
    for (const Summed& summed : due) {
      Tensor each;
      {
        Descend below(*at);
        each = for_whole_input(at->level, summed.grad);
      }
      FrameScope scope(share(at));
      host().without_gil(
          [&] { summed.input.backward(each, /*retain_graph=*/true, summed.grad.requires_grad()); });
    }
  }
}

void TransparentLevel::set_old_grad_aside(const Step& step) {
  const auto node = torch::autograd::get_current_node();
  Tensor leaf = static_cast<torch::autograd::AccumulateGrad&>(*node).variable;
  if (const Wrapper* owner = Wrapper::of(leaf); owner && !step.frame.find(*owner->level())) {
    return;  // It belongs to a level above, which is handing us its work.
  }
  std::vector<TransparentLevel*> levels;
  for (Frame* at = &step.frame; at && !Wrapper::of(leaf, *at->level); at = at->parent.get()) {
    const auto known = [&](const auto& entry) { return entry.first.is_same(leaf); };
    auto* level = dynamic_cast<TransparentLevel*>(at->level.get());
    if (level && std::ranges::none_of(level->held_.old_grads, known)) {
      levels.push_back(level);
    }
  }
  if (levels.empty()) {
    return;
  }
  const Tensor old = leaf.grad();
  for (TransparentLevel* level : levels) {
    std::lock_guard lock(level->mutex);
    level->held_.old_grads.emplace_back(leaf, level == levels.back() ? old : Tensor());
  }
  if (old.defined()) {
    // This call adds to the old gradient. Give it zeros that can gain a batch dimension instead.
    leaf.mutable_grad() = at::zeros_like(old);
    edit_tensors(step.arguments(), [&](Tensor& t) { t = t.is_same(old) ? leaf.grad() : t; });
  }
}

void TransparentLevel::wrapper_died(const Wrapper& wrapper) {
  note_hooks(wrapper);
  native_functions_.guard(wrapper);
}

void TransparentLevel::note_hooks(const Wrapper& wrapper) {
  if (std::optional<Hooked> hooked = find_hooks(wrapper)) {
    std::lock_guard lock(mutex);
    held_.hooks.push_back(std::move(*hooked));
  }
}

void TransparentLevel::hand_over() {
  {
    std::lock_guard lock(mutex);
    for (const Wrapper* wrapper = wrappers; wrapper; wrapper = wrapper->next()) {
      wrapper_died(*wrapper);
    }
  }
  Held held = take_held();
  move_hooks_to_values(shared_from_this(), held.hooks);
  for (auto& [leaf, old] : held.old_grads) {
    if (leaf.grad().defined()) {
      const Tensor each = for_every_example(leaf.grad(), *this);
      const Tensor total = examples() ? each.sum(0) : each;
      leaf.mutable_grad() = old.defined() ? old + total : total;
    }
  }
  for (const Summed& summed : held.summed) {
    for (size_t i = 0; i < summed.leaves.size(); ++i) {
      if (summed.sums[i].defined()) {
        held.input_grads.emplace_back(summed.leaves[i], summed.sums[i]);
      }
    }
  }
  for (const auto& sent : held.input_grads) {
    // The graph from a view to its leaf saves nothing, and others may need it again.
    host().without_gil([&] {
      sent.first.backward(sent.second, /*retain_graph=*/true, sent.second.requires_grad());
    });
  }
}

}  // namespace torchext
