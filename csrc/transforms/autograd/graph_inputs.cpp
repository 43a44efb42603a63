#include "transforms/autograd/graph_inputs.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>
#include <ATen/record_function.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>

#include "core/compat.h"

namespace torchext {
namespace {

using torch::autograd::AccumulateGrad;
using torch::autograd::Edge;
using torch::autograd::Node;
using torch::autograd::variable_list;
using torch::autograd::impl::gradient_edge;

struct Cut : Node {
  using Node::Node;

  std::string name() const override { return "CutBackward"; }
  variable_list apply(variable_list&& grads) override { return std::move(grads); }
};

Tensor stand_in(const Edge& edge) {
  const auto& like = edge.function->input_metadata(edge.input_nr);
  Tensor tensor;
  if (like.is_nested_tensor()) {
    tensor = at::empty({0}, like.dtype());
  } else if (like.layout() == at::kStrided) {
    const SymIntArrayRef shape = like.shape_as_dim_vector();
    tensor = at::empty_strided_symint(shape, std::vector<SymInt>(shape.size(), 0), like.options());
  } else {
    tensor = like.zeros_like();
  }
  torch::autograd::impl::set_gradient_edge(tensor, edge);
  return tensor;
}

// `follows(edge)` says whether to go on to that edge's node. It may replace an inner edge.
void walk(const std::vector<Tensor>& roots, c10::function_ref<bool(Edge&)> follows) {
  std::vector<Node*> waiting;
  std::unordered_set<Node*> seen;
  const auto visit = [&](Edge& edge) {
    if (edge.is_valid() && follows(edge) && seen.insert(edge.function.get()).second) {
      waiting.push_back(edge.function.get());
    }
  };
  for (const Tensor& root : roots) {
    Edge edge = gradient_edge(root);
    visit(edge);
  }
  while (!waiting.empty()) {
    Node* node = waiting.back();
    waiting.pop_back();
    std::ranges::for_each(node->next_edges(), visit);
  }
}

}  // namespace

std::vector<Tensor> graph_inputs(const std::vector<Tensor>& roots, uint64_t since) {
  const uint64_t thread = at::RecordFunction::currentThreadId();
  std::vector<Tensor> inputs;
  std::unordered_set<Edge> found;
  walk(roots, [&](Edge& edge) {
    const Node& node = *edge.function;
    const auto* leaf = dynamic_cast<const AccumulateGrad*>(&node);
    const bool is_recent = !leaf && node.thread_id() == thread && node.sequence_nr() >= since;
    if (!is_recent && found.insert(edge).second) {
      inputs.push_back(leaf ? leaf->variable : stand_in(edge));
    }
    return is_recent;
  });
  return inputs;
}

std::optional<std::vector<Tensor>> cut_at_inputs(const std::vector<Tensor>& roots,
                                                 const std::vector<Tensor>& inputs) {
  std::unordered_map<Edge, Edge> cuts;
  std::vector<Tensor> ends;
  for (const Tensor& input : inputs) {
    const auto cut = make_node<Cut>(torch::autograd::edge_list{gradient_edge(input)});
    const Edge end(cut, cut->add_input_metadata(input));
    cuts.emplace(gradient_edge(input), end);
    ends.push_back(stand_in(end));
  }
  bool complete = true;
  walk(roots, [&](Edge& edge) {
    if (const auto known = cuts.find(edge); known != cuts.end()) {
      edge = known->second;
      return false;
    }
    complete = complete && !dynamic_cast<AccumulateGrad*>(edge.function.get());
    return true;
  });
  return complete ? std::optional(std::move(ends)) : std::nullopt;
}

}  // namespace torchext
