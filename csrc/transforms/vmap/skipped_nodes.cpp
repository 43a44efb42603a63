#include "transforms/vmap/skipped_nodes.h"

#include <ATen/ops/ones.h>
#include <ATen/ops/zeros.h>
#include <torch/csrc/autograd/functions/tensor.h>

#include "transforms/autograd/native_functions.h"

namespace torchext {
namespace {

// A pass may start from only some of the outputs, so each has a walk of its own. Beyond both of
// these, it is cheaper to assume that any node may be skipped.
constexpr size_t kMaxWalks = 32, kMaxSteps = 1 << 20;

// The examples that skip a node are `Keys` whose rows are bools, or are undefined if none does.
Keys unless_empty(Keys skipping) {
  return skipping.rows.defined() && skipping.rows.any().item<bool>() ? skipping : Keys();
}

// A node that all examples share may be reached from two subsets, and is skipped by none.
Keys skipping_both(const Keys& a, const Keys& b) {
  if (!a.rows.defined() || !b.rows.defined() || a.subset != b.subset) {
    return {};
  }
  return a.rows.is_same(b.rows) ? a : unless_empty({a.rows.logical_and(b.rows), a.subset});
}

Keys skipping_edge(const SkippedNodes::Gate& gate, const Keys& skipping, size_t edge) {
  const auto& [from, to, from_size, mask] = gate;
  const Tensor own = skipping.subset == to ? skipping.rows : Tensor();
  if (mask.defined()) {
    const Tensor others = edge == 0 ? mask.cpu().logical_not() : mask.cpu();
    return {own.defined() ? own.logical_or(others) : others, to};
  }
  if (is_within(from.get(), to.get())) {
    const auto narrowed = [&] {
      return own.index_select(0, gate.from->rows_in(gate.to.get()).index.cpu());
    };
    return own.defined() ? unless_empty({narrowed(), from}) : Keys();
  }
  const Tensor index = to->rows_in(from.get()).index.cpu();
  const auto bools = index.options().dtype(at::kBool);
  const Tensor taken = own.defined() ? own : at::zeros(index.sizes(), bools);
  return unless_empty({at::ones_symint({from_size}, bools).index_copy_(0, index, taken), from});
}

bool are_same(const Keys& a, const Keys& b) {
  return a.rows.defined() && b.rows.defined() && a.subset == b.subset && a.rows.equal(b.rows);
}

// For a write to a view, the node of the operator that wrote.
const torch::autograd::Node& formula_of(const torch::autograd::Node& node) {
  const auto* write = dynamic_cast<const torch::autograd::CopySlices*>(&node);
  return write && write->fn ? *write->fn : node;
}

// The sum of what `node` makes of zeros. Undefined if a real pass would not get through it either.
Tensor sum_from_zeros(torch::autograd::Node& node) {
  torch::autograd::variable_list zeros;
  for (size_t i = 0; i < node.num_inputs(); ++i) {
    zeros.push_back(node.input_metadata(i).zeros_like());
  }
  Tensor total;
  try {
    for (const Tensor& gradient : node(std::move(zeros))) {
      if (gradient.defined()) {
        total = total.defined() ? total + gradient.sum() : gradient.sum();
      }
    }
  } catch (const c10::Error&) {
    return {};
  }
  return total;
}

}  // namespace

void SkippedNodes::add(const Tensor& result, std::optional<Gate> gate) {
  if (result.grad_fn()) {
    may_skip_any_ |= !gate;
    gates_.emplace(result.grad_fn()->sequence_nr(), std::move(gate).value_or(Gate()));
  }
}

Keys SkippedNodes::skipping(uint64_t node) const {
  const auto found = skipping_.find(node);
  return found == skipping_.end() ? Keys() : found->second;
}

void SkippedNodes::note_hooked(uint64_t first, uint64_t end) {
  // This range may cover the latest ones, or carry on from them.
  hooked_.erase(hooked_.lower_bound(first), hooked_.end());
  hooked_[!hooked_.empty() && hooked_.rbegin()->second >= first ? hooked_.rbegin()->first : first] =
      end;
}

bool SkippedNodes::is_hooked(uint64_t node) const {
  const auto after = hooked_.upper_bound(node);
  return after != hooked_.begin() && node < std::prev(after)->second;
}

void SkippedNodes::collect(c10::ArrayRef<Tensor> outputs, Found& found) const {
  // The latest first, so that a node comes after all that use it. Each of its results has its own
  // examples, since a formula may treat a gradient of zeros otherwise than none.
  std::map<uint64_t, std::pair<Node*, std::map<uint32_t, Keys>>, std::greater<>> waiting;
  int64_t skipped = 0;
  const auto reach = [&](const torch::autograd::Edge& edge, const Keys& skipping, uint64_t from) {
    const uint64_t number = edge.function ? edge.function->sequence_nr() : from;
    if (number >= first_ && number < from) {
      waiting[number].first = edge.function.get();
      const auto [entry, is_new] = waiting[number].second.try_emplace(edge.input_nr, skipping);
      Keys& keys = entry->second;
      skipped -= !is_new && keys.rows.defined();
      keys = is_new ? keys : skipping_both(keys, skipping);
      skipped += keys.rows.defined();
    }
  };
  for (const Tensor& output : outputs) {
    reach(torch::autograd::impl::gradient_edge(output), {}, std::numeric_limits<uint64_t>::max());
  }
  while (!waiting.empty() && (may_skip_any_ || skipped || !watched_.empty() ||
                              waiting.begin()->first >= gates_.begin()->first)) {
    const auto [node, results] = waiting.extract(waiting.begin()).mapped();
    const uint64_t number = node->sequence_nr();
    const auto gate = may_skip_any_ ? gates_.end() : gates_.find(number);
    Keys skipping = results.begin()->second;
    for (const auto& [_, keys] : results) {
      skipped -= keys.rows.defined();
      skipping = skipping_both(skipping, keys);
      const bool is_suspect = gate == gates_.end() && (may_skip_any_ || keys.rows.defined());
      if ((is_suspect || watched_.contains(number)) && !tried_.contains(number)) {
        found[number].first = node;
        found[number].second.push_back(keys);
      }
    }
    for (size_t i = 0; i < node->num_outputs() && !tried_.contains(number); ++i) {
      if (node->next_edge(i).is_valid()) {
        reach(node->next_edge(i),
              gate == gates_.end() ? skipping : skipping_edge(gate->second, skipping, i), number);
      }
    }
  }
}

std::optional<Split> SkippedNodes::check(const std::vector<Tensor>& outputs, bool are_all) {
  if (gates_.empty()) {
    return std::nullopt;
  }
  Found found;
  may_skip_any_ |= outputs.size() > kMaxWalks &&
                   outputs.size() * (at::sequence_number::peek() - first_) > kMaxSteps;
  for (size_t i = 0, width = may_skip_any_ ? outputs.size() : 1; i < outputs.size(); i += width) {
    Descend below_all;
    collect(c10::ArrayRef(outputs).slice(i, width), found);
  }
  gates_.clear();
  const auto split = [](const char* what, Keys keys) {
    return Split{std::move(keys), c10::str("a value that a branch may leave unused ", what),
                 "Compute that value inside the branch"};
  };
  std::vector<std::pair<Tensor, Keys>> sums;
  const c10::AutoGradMode not_recording(false);
  for (const auto& [number, entry] : found) {
    const auto& [node, each] = entry;
    const auto some = std::ranges::find_if(each, [](const Keys& x) { return x.rows.defined(); });
    if (some == each.end() && !may_skip_any_) {
      continue;
    }
    const Keys keys = some == each.end() ? Keys() : *some;
    const Node& formula = formula_of(*node);
    // Only torch's own formulas are sure to have no effects. A checkpoint's would recompute.
    const bool is_formula = dynamic_cast<const torch::autograd::TraceableFunction*>(&formula);
    const bool is_custom = is_native_function(formula) || is_python_function(formula);
    const auto watch = watched_.find(number);
    bool is_opaque =
        is_formula ? is_hooked(number) : is_custom && (watch == watched_.end() || !watch->second);
    if (watch != watched_.end()) {
      Descend below_all;
      const auto agrees = [&](const Keys& other) { return are_same(keys, other); };
      is_opaque |= !are_all || !std::ranges::all_of(each, agrees);
      skipping_[number] = keys;
    }
    if (is_opaque) {
      return split("comes from a checkpoint, a hook or a custom backward", keys);
    }
    tried_.insert(number);
    if (const Tensor sum = is_formula ? sum_from_zeros(*node) : Tensor(); sum.defined()) {
      sums.emplace_back(innermost(sum), keys);
    }
  }
  Descend below_all;
  for (const auto& [sum, keys] : sums) {
    if (has_values(sum) && sum.isnan().any().item<bool>()) {
      return split("has a gradient of NaN", keys);
    }
  }
  return std::nullopt;
}

}  // namespace torchext
