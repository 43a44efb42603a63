#include "transforms/autograd/outside_graph.h"

#include <torch/csrc/autograd/functions/accumulate_grad.h>
#include <torch/csrc/autograd/functions/tensor.h>

namespace torchext {
namespace {

namespace autograd = torch::autograd;

// The node of a view has no base class to tell it by.
bool is_generated(const autograd::Node& node) {
  return std::string_view(typeid(node).name()).starts_with("N5torch8autograd9generated");
}

// Calls `visit` once with each node behind the tensors, and returns the leaves.
std::vector<Tensor> walk(c10::ArrayRef<Tensor> roots,
                         c10::function_ref<void(autograd::Node&)> visit) {
  std::vector<Tensor> leaves;
  std::vector<autograd::Edge> edges;
  std::vector<autograd::Node*> waiting;
  for (const Tensor& root : roots) {
    // A leaf's node lives only as long as an edge to it.
    waiting.push_back(edges.emplace_back(autograd::impl::gradient_edge(root)).function.get());
  }
  for (std::unordered_set<autograd::Node*> seen; !waiting.empty();) {
    autograd::Node* node = waiting.back();
    waiting.pop_back();
    if (!node || !seen.insert(node).second) {
      continue;
    }
    visit(*node);
    if (const auto* accumulator = dynamic_cast<autograd::AccumulateGrad*>(node)) {
      leaves.push_back(accumulator->variable);
    }
    for (const autograd::Edge& edge : node->next_edges()) {
      waiting.push_back(edge.function.get());
    }
  }
  return leaves;
}

}  // namespace

std::vector<Tensor> leaves_behind(const std::vector<Tensor>& roots) {
  return walk(roots, [](autograd::Node&) {});
}

std::optional<std::vector<Tensor>> leaves_if_linear(const Tensor& tensor) {
  bool is_linear = true;
  std::vector<Tensor> leaves = walk(tensor, [&](autograd::Node& node) {
    is_linear &= node.pre_hooks().empty() && node.post_hooks().empty() &&
                 node.tensor_pre_hooks().empty() && node.retains_grad_hooks().empty() &&
                 (dynamic_cast<autograd::AccumulateGrad*>(&node) ||
                  dynamic_cast<autograd::TraceableFunction*>(&node) || is_generated(node) ||
                  dynamic_cast<autograd::CopyBackwards*>(&node));
  });
  return is_linear ? std::optional(std::move(leaves)) : std::nullopt;
}

}  // namespace torchext
