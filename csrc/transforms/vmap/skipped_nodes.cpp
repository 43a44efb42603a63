#include "transforms/vmap/skipped_nodes.h"

#include <ATen/SavedTensorHooks.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/zeros.h>
#include <c10/util/ScopeExit.h>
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

// Only torch's own formulas are sure to have no effects.
bool is_formula(const torch::autograd::Node& node) {
  return dynamic_cast<const torch::autograd::TraceableFunction*>(&formula_of(node));
}

// Visits `value`, and what each derivative's wrapper holds. A vmap's graph mirrors those below it.
template <class Visitor>
void for_each_derivative(Tensor value, Visitor&& visit) {
  for (visit(value); const Wrapper* wrapper = Wrapper::of(value); visit(value)) {
    if (wrapper->level()->is_transparent()) {
      return;
    }
    value = wrapper->inner();
  }
}

// The `tracked_layers` of its tangents.
std::vector<Tensor> tracked_tangents(const Tensor& value) {
  std::vector<Tensor> found;
  for_each_derivative(value, [&](const Tensor& layer) {
    if (has_tangent(layer)) {
      std::ranges::move(SkippedNodes::tracked_layers(layer._fw_grad(/*level=*/0)),
                        std::back_inserter(found));
    }
  });
  return found;
}

// Adds the plain sums of what `node` makes of zeros, and with `twice`, of what its derivative does.
void try_on_zeros(torch::autograd::Node& node, bool twice, std::vector<Tensor>& sums) {
  const uint64_t first = at::sequence_number::peek();
  const c10::AutoGradMode recording(twice);
  torch::autograd::variable_list zeros, gradients;
  for (size_t i = 0; i < node.num_inputs(); ++i) {
    zeros.push_back(node.input_metadata(i).zeros_like());
  }
  try {
    gradients = node(std::move(zeros));
  } catch (const c10::Error&) {
    return;  // A real pass would not get through it either.
  }
  std::erase_if(gradients, [](const Tensor& gradient) { return !gradient.defined(); });
  std::vector<torch::autograd::Node*> made;
  for (const Tensor& gradient : gradients) {
    for (const Tensor& layer : SkippedNodes::tracked_layers(gradient)) {
      made.push_back(layer.grad_fn().get());
    }
    const c10::AutoGradMode not_recording(false);
    for_each_derivative(gradient.sum(), [&](const Tensor& layer) {
      sums.push_back(innermost(has_tangent(layer) ? layer._fw_grad(/*level=*/0) : layer));
    });
  }
  for (std::unordered_set<torch::autograd::Node*> seen; twice && !made.empty();) {
    torch::autograd::Node* next = made.back();
    made.pop_back();
    if (next && next->sequence_nr() >= first && seen.insert(next).second) {
      for (const torch::autograd::Edge& edge : next->next_edges()) {
        made.push_back(edge.function.get());
      }
      is_formula(*next) ? try_on_zeros(*next, /*twice=*/false, sums) : void();
    }
  }
}

}  // namespace

std::vector<Tensor> SkippedNodes::tracked_layers(const Tensor& value) {
  std::vector<Tensor> found;
  for_each_derivative(
      value, [&](const Tensor& layer) { layer.requires_grad() ? found.push_back(layer) : void(); });
  return found;
}

void SkippedNodes::add(const Tensor& result, std::optional<Gate> gate) {
  // A tangent's nodes come from a formula, which may have any shape.
  const std::vector<Tensor> tangents = tracked_tangents(result);
  may_skip_any_ |= !tangents.empty();
  for (const std::vector<Tensor>& layers : {tracked_layers(result), tangents}) {
    for (const Tensor& layer : layers) {
      if (layer.grad_fn()) {
        may_skip_any_ |= !gate;
        gates_.emplace(layer.grad_fn()->sequence_nr(), gate.value_or(Gate()));
      }
    }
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

void SkippedNodes::collect(c10::ArrayRef<torch::autograd::Edge> outputs, Found& found) const {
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
  for (const torch::autograd::Edge& output : outputs) {
    reach(output, {}, std::numeric_limits<uint64_t>::max());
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

std::optional<Split> SkippedNodes::check(const std::vector<Tensor>& values, bool are_all) {
  if (gates_.empty()) {
    return std::nullopt;
  }
  // Here, since finding a view's node may run operators.
  std::vector<torch::autograd::Edge> outputs;
  for (const Tensor& value : values) {
    for (const std::vector<Tensor>& layers : {tracked_layers(value), tracked_tangents(value)}) {
      std::ranges::transform(layers, std::back_inserter(outputs),
                             torch::autograd::impl::gradient_edge);
    }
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
  std::vector<std::pair<std::vector<Tensor>, Keys>> tries;
  // A checkpoint counts what is saved.
  const auto restore_hooks =
      c10::make_scope_exit([hidden = at::SavedTensorDefaultHooks::set_tracing(true)] {
        at::SavedTensorDefaultHooks::set_tracing(hidden);
      });
  for (const auto& [number, entry] : found) {
    const auto& [node, each] = entry;
    const auto some = std::ranges::find_if(each, [](const Keys& x) { return x.rows.defined(); });
    if (some == each.end() && !may_skip_any_) {
      continue;
    }
    const Keys keys = some == each.end() ? Keys() : *some;
    const Node& formula = formula_of(*node);
    const bool is_custom = is_native_function(formula) || is_python_function(formula);
    const auto watch = watched_.find(number);
    // A checkpoint would recompute its function for a node that is tried.
    bool is_opaque = is_formula(*node) ? is_hooked(number)
                                       : is_custom && (watch == watched_.end() || !watch->second);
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
    if (is_formula(*node)) {
      try_on_zeros(*node, /*twice=*/true, tries.emplace_back(std::vector<Tensor>(), keys).first);
    }
  }
  Descend below_all;
  const auto is_nan = [](const Tensor& sum) {
    return has_values(sum) && sum.isnan().any().item<bool>();
  };
  for (const auto& [sums, keys] : tries) {
    if (std::ranges::any_of(sums, is_nan)) {
      return split("has a gradient of NaN", keys);
    }
  }
  return std::nullopt;
}

}  // namespace torchext
