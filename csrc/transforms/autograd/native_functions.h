// A C++ `torch::autograd::Function` that is called directly is no operator, and no hook sees it. It
// gives history to the outermost layer of its result, and the values below get none. So a level
// looks out for such nodes, and gives those values a history that raises.
#pragma once

#include <map>
#include <set>

#include "transforms/ops/step.h"

namespace torchext {

// Whether it is the node of a custom Function, in C++ or in Python.
bool is_native_function(const torch::autograd::Node& node);
bool is_python_function(const torch::autograd::Node& node);

class NativeFunctions {
 public:
  // Around the recording of an operator. Its kernel runs at every level, and so loses nothing.
  void record(const Step& step, c10::function_ref<void()> body);
  // Before `wrapper` is used or dies, and as the run ends.
  void guard(const Wrapper& wrapper);
  void guard_arguments(const Step& step);

 private:
  // The sequence numbers of the nodes that operators made, from each key up to its value.
  std::map<uint64_t, uint64_t> of_operators_;
  // Sequence numbers and outputs.
  std::set<std::pair<uint64_t, uint32_t>> guarded_;
};

}  // namespace torchext
