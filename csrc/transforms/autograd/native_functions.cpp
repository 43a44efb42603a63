#include "transforms/autograd/native_functions.h"

#include <ATen/SequenceNumber.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>
#include <torch/csrc/autograd/functions/basic_ops.h>
#include <torch/csrc/autograd/functions/utils.h>

namespace torchext {
namespace {

namespace autograd = torch::autograd;
using autograd::Node;

// What the Function's inputs may have come from: the leaves behind it, and the level's outsiders.
std::vector<Tensor> possible_sources(Node& start, const Level& level) {
  std::vector<Tensor> found;
  std::vector<Node*> waiting{&start};
  for (std::unordered_set<Node*> seen; !waiting.empty();) {
    Node* node = waiting.back();
    waiting.pop_back();
    if (node && seen.insert(node).second) {
      if (const auto* accumulator = dynamic_cast<autograd::AccumulateGrad*>(node)) {
        found.push_back(operand_of(accumulator->variable, level).value);
      }
      for (const autograd::Edge& edge : node->next_edges()) {
        waiting.push_back(edge.function.get());
      }
    }
  }
  for (const Wrapper* wrapper = level.wrappers; wrapper; wrapper = wrapper->next()) {
    if (!wrapper->fresh) {
      found.push_back(wrapper->inner());
    }
  }
  return found;
}

// Null for plain autograd.
const Level* graph_of(const Tensor& layer) {
  const Wrapper* wrapper = Wrapper::of(layer);
  return wrapper ? wrapper->level().get() : nullptr;
}

void make_backward_raise(const Wrapper& wrapper, Node& function) {
  const Level& level = *wrapper.level();
  // With edges to these, a pass that wants the gradient of only some tensors comes by too.
  std::unordered_map<const Level*, autograd::variable_list> sources;
  for (const Tensor& source : possible_sources(function, level)) {
    for_each_layer(source, [&](const Tensor& layer) {
      if (layer.requires_grad()) {
        sources[graph_of(layer)].push_back(layer);
      }
    });
  }
  const std::string message =
      c10::str(level.name, ": ", function.name(),
               " is a C++ autograd Function that was called directly, so no derivative outside "
               "the transform can see it. Register it as the autograd kernel of an operator.");
  for_each_layer(wrapper.inner(), [&](const Tensor& layer) {
    if (const auto found = sources.find(graph_of(layer)); found != sources.end()) {
      autograd::set_history(
          layer, make_node<autograd::Error>(message, autograd::collect_next_edges(found->second)));
    }
  });
}

}  // namespace

// `CppNode` is a template with no base class of its own, so only the type's name tells.
bool is_native_function(const Node& node) {
  return std::string_view(typeid(node).name()).starts_with("N5torch8autograd7CppNode");
}

// `PyNode` is not exported.
bool is_python_function(const Node& node) {
  return std::string_view(typeid(node).name()) == "N5torch8autograd6PyNodeE";
}

void NativeFunctions::record(const Step& step, c10::function_ref<void()> body) {
  if (step.schema.aten) {
    return body();
  }
  const uint64_t first = at::sequence_number::peek();
  {
    std::lock_guard lock(step.level.mutex);
    of_operators_[first] = std::numeric_limits<uint64_t>::max();
  }
  const auto close = c10::make_scope_exit([&] {
    std::lock_guard lock(step.level.mutex);
    // This range covers those of any operators inside.
    of_operators_.erase(of_operators_.upper_bound(first), of_operators_.end());
    of_operators_[first] = at::sequence_number::peek();
  });
  body();
}

void NativeFunctions::guard(const Wrapper& wrapper) {
  const auto* meta = static_cast<const autograd::AutogradMeta*>(wrapper.autograd_meta());
  if (C10_LIKELY(!meta || !meta->grad_fn_ || !is_native_function(*meta->grad_fn_))) {
    return;
  }
  std::lock_guard lock(wrapper.level()->mutex);
  const uint64_t number = meta->grad_fn_->sequence_nr();
  const auto after = of_operators_.upper_bound(number);
  const bool of_operator = after != of_operators_.begin() && number < std::prev(after)->second;
  const Frame* frame = frame_of(*wrapper.level());
  if (!of_operator && wrapper.fresh && (!frame || frame->grad_mode) &&
      guarded_.emplace(number, meta->output_nr_).second) {
    make_backward_raise(wrapper, *meta->grad_fn_);
  }
}

void NativeFunctions::guard_arguments(const Step& step) {
  for_each_tensor(step.arguments(), [&](const Tensor& tensor) {
    if (const Wrapper* wrapper = step.ours(tensor)) {
      guard(*wrapper);
    }
  });
}

}  // namespace torchext
