#include "transforms/vmap/narrowing.h"

#include <ATen/SavedTensorHooks.h>
#include <ATen/TensorIterator.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/where.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/functions/utils.h>

#include <algorithm>
#include <list>
#include <numeric>

#include "transforms/value/shortcuts.h"
#include "transforms/vmap/fresh.h"
#include "transforms/vmap/rows.h"

namespace torchext {
namespace {

using torch::autograd::variable_list;

[[noreturn]] void refuse_escaped(VmapLevel& level) {
  level.splitter.split("a tensor from one branch is used where other examples are",
                       "Keep it in a variable, an attribute or a container");
}

// The batch dimension, and then the others from the longest stride to the shortest.
at::DimVector memory_order(const Operand& operand) {
  const Tensor& value = operand.value;
  at::DimVector order(value.dim());
  std::iota(order.begin(), order.end(), 0);
  if (operand.batched && order.size() > 2 && value.layout() == at::kStrided &&
      !value.is_contiguous()) {
    const c10::SymIntArrayRef strides = value.sym_strides();
    if (std::ranges::none_of(strides.slice(1), [](const SymInt& stride) { return stride == 0; })) {
      std::stable_sort(order.begin() + 1, order.end(),
                       [&](int64_t a, int64_t b) { return strides[a] > strides[b]; });
    }
  }
  return order;
}

// For large tensors, torch's kernels have threads.
bool copies_rows(const Tensor& value, const Tensor& index) {
  return !current_frame() && is_plain_memory(value) && is_plain_memory(index) &&
         takes(Shortcut::kCopiedRows, value.numel() <= at::internal::GRAIN_SIZE);
}

// From one subset to another, of which one is within the other.
struct Move {
  bool narrows() const { return depth_of(to.get()) > depth_of(from.get()); }

  Tensor operator()(const Tensor& tensor) const {
    return narrows() ? narrow(tensor, *level, to) : widen(tensor, *level, from, to);
  }

  // The caller is below the level.
  Operand physical(const Operand& operand) const {
    const at::DimVector order = memory_order(operand);
    if (std::ranges::is_sorted(order)) {
      return rows_of(operand);
    }
    // The order of the strides decides what later aliases, and which kernels run.
    at::DimVector back(order.size());
    for (size_t i = 0; i < order.size(); ++i) {
      back[order[i]] = i;
    }
    return {rows_of({operand.value.permute(order), true}).value.permute(back), true};
  }

  Operand rows_of(const Operand& operand) const {
    const auto on_its_device = [&](const Tensor& t) { return t.to(operand.value.device()); };
    if (narrows() && !operand.batched) {
      return operand;
    }
    if (narrows()) {
      const Tensor index = on_its_device(to->rows_in(from.get()).index);
      if (copies_rows(operand.value, index)) {
        return {gather_rows(operand.value, index), true};
      }
      // With rows for each outer example, `index_select` would save the value, and forbid writes.
      return noted(Wrapper::of(index)
                       ? operand.value.index(c10::List<std::optional<Tensor>>({index}))
                       : operand.value.index_select(0, index));
    }
    const Rows rows = from->rows_in(to.get());
    const Tensor value =
        operand.batched ? operand.value : with_batch_dimension(operand.value, from->size);
    const SymInt& size = level->size_of(to);
    Shape shape(value.sym_sizes());
    // Padding goes to a spare row.
    const bool spare = rows.real.defined();
    shape[0] = size + spare;
    const Tensor index = spare ? at::where(rows.real, rows.index, size.expect_int()) : rows.index;
    const Tensor zeros = value.new_zeros_symint(shape);
    if (!spare && copies_rows(value, index)) {
      scatter_rows(zeros, index, value);
      return {zeros, true};
    }
    // `index_copy` saves the value for its backward, which would forbid later writes to it.
    // In place only below every level, where that cannot lose a batch dimension or a derivative.
    const Tensor wide =
        any_layer(value, std::mem_fn(&Tensor::requires_grad))
            ? zeros.index_put(c10::List<std::optional<Tensor>>({on_its_device(index)}), value)
        : current_frame() ? zeros.index_copy(0, on_its_device(index), value)
                          : zeros.index_copy_(0, on_its_device(index), value);
    return noted(spare ? wide.narrow_symint(0, 0, size) : wide);
  }

  Operand noted(const Tensor& moved) const {
    if (level->splitter.can_split()) {
      const SkippedNodes::Gate gate{from, to, level->size_of(from), {}};
      const bool is_padded = (narrows() ? to : from)->padded;
      level->skipped_nodes.add(moved, is_padded ? std::nullopt : std::optional(gate));
    }
    return {moved, true};
  }

  std::shared_ptr<VmapLevel> level;
  SubsetPtr from, to;
};

// Narrowing and widening are each other's transposes.
struct MoveBackward : torch::autograd::Node {
  MoveBackward(const Tensor& input, const Move& move)
      : Node(torch::autograd::collect_next_edges(input)), back{move.level, move.to, move.from} {}

  std::string name() const override { return back.narrows() ? "WidenBackward" : "NarrowBackward"; }

  variable_list apply(variable_list&& grads) override {
    if (!grads[0].defined()) {
      return grads;
    }
    TORCH_CHECK(frame_of(*back.level),
                "vmap: backward() was called on a tensor that escaped from its vmap.");
    drop_ended_levels(grads[0], current_frame());
    return {back(grads[0])};
  }

  const Move back;
};

// An operator's way through the levels in small: each takes its layer off, and records the move.
Tensor move_at(Frame& frame, const Tensor& tensor, const Move& move) {
  const Level& level = *frame.level;
  const bool last = &level == move.level.get();
  const Wrapper* source = Wrapper::of(tensor, level);
  const bool records = level.prepare_to_record(tensor);
  const Operand before = operand_of(tensor, level);
  Operand after = before;
  {
    Descend below(frame);
    after = last ? move.physical(before)
                 : Operand{move_at(*frame.parent, before.value, move), before.batched};
  }
  Tensor result = wrap_fresh(frame.level, after.value, after.batched);
  Wrapper& wrapper = *Wrapper::of(result);
  wrapper.drawn = source && source->drawn;
  wrapper.subset = last ? move.to : source ? source->subset : nullptr;
  if (const auto& version = tensor.unsafeGetTensorImpl()->version_counter();
      version.enabled() && innermost(after.value).is_same(innermost(before.value))) {
    wrapper.set_version_counter(version);
  }
  if (records) {
    torch::autograd::set_history(result, make_node<MoveBackward>(tensor, move));
  }
  if (source && has_tangent(tensor)) {
    Tensor tangent = move(tensor._fw_grad(/*level=*/0));
    // torch may copy the tangent, which must not narrow it, or a result that does not have it yet.
    const VmapLevel::Reopened own(*move.level, move.to);
    result._set_fw_grad(tangent, /*level=*/0, /*is_inplace_op=*/false);
  }
  return result;
}

Tensor move(const Tensor& tensor, VmapLevel& level, SubsetPtr from, SubsetPtr to) {
  if (!VmapLevel::rules_accept(tensor) || tensor.is_nested() || tensor.is_quantized()) {
    level.splitter.split("a branch uses a sparse, nested or quantized tensor", kDoOutsideBranch);
  }
  c10::impl::ExcludeDispatchKeyGuard no_casts(kTorchAutocast);
  // A checkpoint counts what is saved, and need not narrow the same tensors when it recomputes.
  const auto restore_hooks =
      c10::make_scope_exit([hidden = at::SavedTensorDefaultHooks::set_tracing(true)] {
        at::SavedTensorDefaultHooks::set_tracing(hidden);
      });
  return move_at(*current_frame(), tensor, {level.shared(), std::move(from), std::move(to)});
}

// By way of their common ancestor, with zeros for any example that `tensor` lacks.
Tensor carry(const Tensor& tensor, VmapLevel& level, const SubsetPtr& to) {
  const SubsetPtr own = subset_of(tensor, level), common = common_ancestor(own, to);
  const Tensor wide = own == common ? tensor : move(tensor, level, own, common);
  return to == common ? wide : move(wide, level, common, to);
}

// Whether `outer` has all the examples of `inner`, though it need not be an ancestor.
bool covers(VmapLevel& level, const SubsetPtr& outer, const SubsetPtr& inner) {
  if (is_within(inner.get(), outer.get())) {
    return true;
  }
  // What a padded subset has depends on the outer vmap's open subset.
  if (outer->padded || (inner && inner->padded)) {
    Tensor ones = wrap_fresh(
        level.shared(),
        [] {
          Descend below_all;
          return at::ones({}, at::kBool);
        }(),
        /*batched=*/false);
    Wrapper::of(ones)->subset = outer;
    const Tensor covered = innermost(carry(ones, level, inner));
    Descend below_all;
    return covered.all().item<bool>();
  }
  if (!inner) {
    return outer->size == level.batch_size;
  }
  if (std::ranges::find(inner->covered_by, outer->id) != inner->covered_by.end()) {
    return true;
  }
  Descend below_all;
  const Tensor all = outer->places().cpu(), some = inner->places().cpu();
  const bool covered =
      std::ranges::includes(c10::IntArrayRef(all.const_data_ptr<int64_t>(), all.numel()),
                            c10::IntArrayRef(some.const_data_ptr<int64_t>(), some.numel()));
  if (covered) {
    inner->covered_by.push_back(outer->id);
  }
  return covered;
}

// Splits the batch if `tensor` lacks any example of `subset`. But a constant that a branch made,
// and something such as a cache kept, serves any example.
void check_has_examples(const Tensor& tensor, VmapLevel& level, const SubsetPtr& subset) {
  Wrapper* layer = layer_at(tensor, level);
  if (!layer || is_within(subset.get(), layer->subset.get())) {
    return;
  }
  const bool is_constant =
      !layer->batched() && !any_layer(tensor, std::mem_fn(&Tensor::requires_grad));
  // The rows of a padded subset are valid only in the outer one that a constant may have left.
  if (!(is_constant && layer->subset->padded) && covers(level, layer->subset, subset)) {
    return;
  }
  if (!is_constant) {
    refuse_escaped(level);
  }
  pin_lineage(*layer);
  layer->subset.reset();
}

// Loops and branches use the same wider tensors again and again.
Tensor narrow_once(const Tensor& tensor, VmapLevel& level, const SubsetPtr& subset, Frame& frame) {
  if (!subset || !level.is_open(subset)) {
    return carry(tensor, level, subset);
  }
  const std::tuple now(frame.level->id, level.wide_writes, may_need_gradient(tensor));
  const auto known = subset->narrowed.find(tensor.unsafeGetTensorImpl());
  if (known != subset->narrowed.end() && known->second.circumstances == now) {
    return known->second.result;
  }
  Tensor result = carry(tensor, level, subset);
  // Where tangents are switched off, the result has none.
  if (c10::AutogradState::get_tls_state().get_fw_grad_mode()) {
    subset->narrowed.insert_or_assign(tensor.unsafeGetTensorImpl(),
                                      Subset::Narrowed{tensor, result, now});
  }
  return result;
}

void narrow_all(Values values, VmapLevel& level, const SubsetPtr& subset, Frame& frame) {
  const auto differs = [&](const Tensor& tensor) { return subset_of(tensor, level) != subset; };
  for (IValue& value : values) {
    if (!any_tensor(value, differs)) {
      continue;
    }
    edit_tensors(value, [&](Tensor& tensor) {
      check_has_examples(tensor, level, subset);
      level.will_read(tensor);
      const Wrapper* layer = layer_at(tensor, level);
      if (differs(tensor) && ((layer && layer->batched()) || may_need_gradient(tensor))) {
        tensor = narrow_once(tensor, level, subset, frame);
      }
    });
  }
}

// The vmap levels at or below `frame` that have had a subset, outermost first.
c10::SmallVector<VmapLevel*, 2> levels_with_subsets(const Frame* frame) {
  c10::SmallVector<VmapLevel*, 2> levels;
  for (; frame; frame = frame->parent.get()) {
    if (frame->level->narrowed) {
      levels.insert(levels.begin(), VmapLevel::of(*frame->level));
    }
  }
  return levels;
}

// Reopens the subsets that made a tensor, so that an operator on it narrows nothing.
class SubsetsOf {
 public:
  SubsetsOf(const Tensor& tensor, const Frame& frame) {
    for (VmapLevel* level : levels_with_subsets(&frame)) {
      subsets_.emplace_back(*level, subset_of(tensor, *level));
    }
  }

 private:
  std::list<VmapLevel::Reopened> subsets_;
};

// With no derivative to record and no other level, the rows can simply be copied.
bool copy_back(const Tensor& target, const Tensor& part, VmapLevel& level, const SubsetPtr& subset,
               Frame& frame) {
  const Wrapper *to = Wrapper::of(target, level), *from = Wrapper::of(part, level);
  if (!takes(Shortcut::kCopiedRows) || frame.parent || !to || !from || !to->batched() ||
      !to->fresh || from->drawn || !is_within(subset.get(), to->subset.get()) ||
      !is_plain_rows(target, level) || !is_plain_rows(part, level)) {
    return false;
  }
  level.check_view_copies(target);
  torch::autograd::impl::bump_version(target);
  Descend below(frame);
  scatter_rows(to->value(), subset->rows_in(to->subset.get()).index.cpu(), from->value());
  return true;
}

void scatter_back(const Tensor& target, const Tensor& part, VmapLevel& level,
                  const SubsetPtr& subset, Frame& frame) {
  if (!copy_back(target, part, level, subset, frame)) {
    const SubsetsOf subsets(target, frame);
    const SubsetPtr whole = subset_of(target, level);
    const Tensor chosen =
        widen(at::ones({}, target.options().dtype(at::kBool)), level, subset, whole);
    target.copy_(at::where(chosen, widen(part, level, subset, whole), target));
    level.has_merged_history |= target.requires_grad();
  }
  ++level.wide_writes;
}

// Returns false, with nothing done, if the call writes to no tensor wider than `subset`.
bool write_to_wider(const Step& step, VmapLevel& level, const SubsetPtr& subset) {
  std::vector<std::pair<Tensor, Tensor>> parts;
  const auto part_of = [&](const Tensor& target) {
    return std::ranges::find_if(parts, [&](auto& pair) { return pair.first.is_same(target); });
  };
  step.for_each_written([&](const Tensor& target, int) {
    const SubsetPtr own = subset_of(target, level);
    // The Functionalize pass tries each write on meta tensors first.
    if (own == subset || target.is_meta() || part_of(target) != parts.end()) {
      return;
    }
    if (!covers(level, own, subset)) {
      refuse_escaped(level);
    }
    const Wrapper* layer = layer_at(target, level);
    if (!layer || !(layer->fresh || layer->batched())) {
      // As in a loop, no other example is running. See Note [Following the first example].
      if ((level.follows_first() || level.runs_singly) && !may_need_gradient(target)) {
        return;
      }
      level.splitter.split("a branch writes to a tensor that all examples share", kWriteToClone);
    }
    Tensor part = carry(target, level, subset);
    if (!layer_at(part, level)->batched()) {
      const SubsetsOf subsets(part, step.frame);
      part = part.clone();
    }
    parts.emplace_back(target, part);
  });
  if (parts.empty()) {
    return false;
  }
  constexpr const char* kReshaped = "a branch changes the shape of a tensor from before it";
  if (step.schema.reshapes_in_place) {
    level.splitter.split(kReshaped, kDoOutsideBranch);
  }
  const Stack originals(step.arguments().begin(), step.arguments().end());
  edit_tensors(step.arguments(), [&](Tensor& tensor) {
    tensor = part_of(tensor) == parts.end() ? tensor : part_of(tensor)->second;
  });
  step.op.callBoxed(&step.stack);
  for (const auto& [target, part] : parts) {
    if (part.sym_sizes() != target.sym_sizes()) {
      level.splitter.split(kReshaped, kDoOutsideBranch);
    }
    scatter_back(target, part, level, subset, step.frame);
  }
  for (size_t i = 0; i < step.schema.result_count; ++i) {
    if (step.schema.returned[i] >= 0) {
      step.results()[i] = originals[step.schema.returned[i]];
    }
  }
  return true;
}

}  // namespace

Tensor narrow(const Tensor& tensor, VmapLevel& level, const SubsetPtr& subset) {
  // A backward pass that was started inside a subset has gradients for its examples alone.
  const bool is_narrower = is_within(subset_of(tensor, level).get(), subset.get());
  return is_narrower ? tensor : carry(tensor, level, subset);
}

Tensor widen(const Tensor& tensor, VmapLevel& level, SubsetPtr from, const SubsetPtr& to) {
  return carry(narrow(tensor, level, from), level, to);
}

Tensor extend(Tensor tensor, bool constants_too) {
  drop_ended_levels(tensor, current_frame());
  // Innermost first, since its rows are values of the outer subsets.
  for (Frame* frame = current_frame(); frame; frame = frame->parent.get()) {
    const Wrapper* layer = layer_at(tensor, *frame->level);
    if (!layer || !layer->subset) {
      continue;
    }
    VmapLevel& level = *VmapLevel::of(*frame->level);
    const SubsetPtr common = common_ancestor(layer->subset, level.open_subset());
    if (common != layer->subset && (constants_too || layer->batched() ||
                                    may_need_gradient(tensor) || any_layer(tensor, has_tangent))) {
      std::optional<SubsetsOf> outer;
      if (frame->parent) {
        outer.emplace(tensor, *frame->parent);
      }
      tensor = carry(tensor, level, common);
    }
  }
  return tensor;
}

Tensor places_widened_by(const torch::autograd::Node& node, const Level& level) {
  const auto* moved = dynamic_cast<const MoveBackward*>(&node);
  const bool widens = moved && moved->back.level.get() == &level && moved->back.narrows();
  return widens ? moved->back.to->places() : Tensor();
}

bool has_subsets(const Frame* frame) {
  while (frame && !frame->level->narrowed) {
    frame = frame->parent.get();
  }
  return frame;
}

void narrow_together(Values values, Frame& frame) {
  for (VmapLevel* level : levels_with_subsets(&frame)) {
    narrow_all(values, *level, level->subset_for(values), frame);
  }
}

bool narrow_arguments(const Step& step) {
  const Schema& schema = step.schema;
  // A composite may return a view or its argument, and its parts come here anyway.
  const bool aliases = (schema.is_view() && schema.known != Schema::Known::kMakeDual) ||
                       (schema.composite && !step.rules.rule);
  if (aliases) {
    return false;
  }
  for (VmapLevel* level : levels_with_subsets(&step.frame)) {
    const SubsetPtr subset = level->subset_for(step.arguments());
    if (write_to_wider(step, *level, subset)) {
      return true;
    }
    narrow_all(step.arguments(), *level, subset, step.frame);
  }
  return false;
}

}  // namespace torchext
