#include "transforms/autograd/outside_graph.h"

#include <torch/csrc/autograd/functions/accumulate_grad.h>
#include <torch/csrc/autograd/functions/tensor.h>

namespace torchext {

namespace autograd = torch::autograd;

std::optional<std::vector<Tensor>> leaves_if_linear(const Tensor& tensor) {
  std::vector<Tensor> leaves;
  std::vector<autograd::Node*> waiting{tensor.grad_fn().get()};
  std::unordered_set<autograd::Node*> seen;
  while (!waiting.empty()) {
    autograd::Node* node = waiting.back();
    waiting.pop_back();
    if (!node || !seen.insert(node).second) {
      continue;
    }
    if (!node->pre_hooks().empty() || !node->post_hooks().empty() ||
        !node->tensor_pre_hooks().empty() || !node->retains_grad_hooks().empty()) {
      return std::nullopt;
    }
    if (const auto* accumulator = dynamic_cast<autograd::AccumulateGrad*>(node)) {
      leaves.push_back(accumulator->variable);
    } else if (!dynamic_cast<autograd::TraceableFunction*>(node) &&
               !dynamic_cast<autograd::CopyBackwards*>(node)) {
      return std::nullopt;
    }
    for (const autograd::Edge& edge : node->next_edges()) {
      waiting.push_back(edge.function.get());
    }
  }
  return leaves;
}

}  // namespace torchext
