#include "transforms/vmap/skipped_nodes.h"

#include <ATen/ops/ones.h>
#include <ATen/ops/zeros.h>

#include <ranges>

namespace torchext {
namespace {

// A pass may start from only some of the outputs, so each has a walk of its own, up to this many.
constexpr size_t kMaxWalks = 8;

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

void SkippedNodes::collect(c10::ArrayRef<Tensor> outputs,
                           std::unordered_map<Node*, Keys>& found) const {
  // The latest first, so that a node comes after all that use it.
  std::map<uint64_t, std::pair<Node*, Keys>, std::greater<>> waiting;
  int64_t skipped = 0;
  const auto reach = [&](Node* node, const Keys& skipping, uint64_t from) {
    if (node && node->sequence_nr() >= first_ && node->sequence_nr() < from) {
      const auto [entry, is_new] = waiting.try_emplace(node->sequence_nr(), node, skipping);
      Keys& keys = entry->second.second;
      skipped -= !is_new && keys.rows.defined();
      keys = is_new ? keys : skipping_both(keys, skipping);
      skipped += keys.rows.defined();
    }
  };
  for (const Tensor& output : outputs) {
    reach(output.grad_fn().get(), {}, std::numeric_limits<uint64_t>::max());
  }
  while (!waiting.empty() &&
         (may_skip_any_ || skipped || waiting.begin()->first >= gates_.begin()->first)) {
    const auto [node, skipping] = waiting.extract(waiting.begin()).mapped();
    const uint64_t number = node->sequence_nr();
    skipped -= skipping.rows.defined();
    if (tried_.contains(number)) {
      continue;
    }
    const auto gate = may_skip_any_ ? gates_.end() : gates_.find(number);
    if (gate == gates_.end() && (may_skip_any_ || skipping.rows.defined())) {
      found.emplace(node, skipping);
    }
    for (size_t i = 0; i < node->num_outputs(); ++i) {
      if (Node* next = node->next_edge(i).function.get()) {
        reach(next, gate == gates_.end() ? skipping : skipping_edge(gate->second, skipping, i),
              number);
      }
    }
  }
}

std::optional<Keys> SkippedNodes::find_nan(const std::vector<Tensor>& outputs) {
  std::unordered_map<Node*, Keys> found;
  const size_t width = (outputs.size() + kMaxWalks - 1) / kMaxWalks;
  for (size_t i = 0; i < outputs.size() && !gates_.empty(); i += width) {
    Descend below_all;
    collect(c10::ArrayRef(outputs).slice(i, std::min(width, outputs.size() - i)), found);
  }
  gates_.clear();
  // By sequence number, so that the groups are the same at each call.
  std::map<uint64_t, std::pair<Tensor, Keys>> sums;
  const c10::AutoGradMode not_recording(false);
  for (const auto& [node, skipping] : found) {
    tried_.insert(node->sequence_nr());
    // Only torch's own formulas are sure to have no effects.
    const bool is_formula = dynamic_cast<torch::autograd::TraceableFunction*>(node);
    if (const Tensor sum = is_formula ? sum_from_zeros(*node) : Tensor(); sum.defined()) {
      sums.try_emplace(node->sequence_nr(), innermost(sum), skipping);
    }
  }
  Descend below_all;
  for (const auto& [sum, skipping] : sums | std::views::values) {
    if (has_values(sum) && sum.isnan().any().item<bool>()) {
      return skipping;
    }
  }
  return std::nullopt;
}

}  // namespace torchext
