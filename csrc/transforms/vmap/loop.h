#pragma once

#include "transforms/ops/step.h"

namespace torchext {

// The fallback for an operator with no batching rule: one call per example, then a stack.
class Loop {
 public:
  Loop(const Step& step, Call& call) : step_(step), call_(call) {}

  // As `loop_fallback` allows. `before_each` runs ahead of every example.
  void run(const std::function<void()>& before_each = {});

  // For an empty batch. One made-up example gives the shapes of the results.
  void run_on_nothing();

 private:
  Stack run_example(int64_t index);
  IValue gather(c10::ArrayRef<IValue> column) const;

  const Step& step_;
  Call& call_;
  // For each batched tensor that is only read, in order of appearance: its examples.
  std::vector<std::vector<Tensor>> examples_;
};

}  // namespace torchext
