#pragma once

#include "transforms/ops/operator.h"
#include "transforms/value/wrapper.h"

namespace torchext {

// One call of an operator, at one level.
struct Step {
  Step(const OperatorHandle& op, const Operator& known, Stack& stack, Frame& frame)
      : op(op),
        schema(known.schema),
        rules(known.rules),
        stack(stack),
        frame(frame),
        level(*frame.level) {}
  Step(const OperatorHandle& op, Stack& stack, Frame& frame)
      : Step(op, Operator::of(op), stack, frame) {}

  // The top of the stack, before the call and after it.
  Values arguments() const { return last(stack, schema.arity); }
  Values results() const { return last(stack, schema.result_count); }

  // Null unless `tensor` is a wrapper of this level.
  Wrapper* ours(const Tensor& tensor) const { return Wrapper::of(tensor, level); }

  // Calls `visit(tensor, position)` for each argument that this call writes to.
  template <class Visitor>
  void for_each_written(Visitor&& visit) const {
    if (schema.training < 0 || arguments()[schema.training].toBool()) {
      for (const int i : schema.written) {
        for_each_tensor(arguments()[i], [&](const Tensor& tensor) { visit(tensor, i); });
      }
    }
  }

  template <class... Results>
  void returns(Results... results) const {
    torch::jit::drop(stack, schema.arity);
    torch::jit::push(stack, std::move(results)...);
  }

  const OperatorHandle& op;
  const Schema& schema;
  const Rules& rules;
  Stack& stack;
  Frame& frame;
  Level& level;
};

}  // namespace torchext
