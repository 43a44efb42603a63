// What the backs of all levels have in common.
#pragma once

#include "transforms/ops/step.h"

namespace torchext {

// Made while the arguments are still on the stack, to wrap the results that replace them.
class Back {
 public:
  explicit Back(const Step& step);

  // The argument that the results are views of, if any.
  const Tensor& viewed() const { return viewed_; }
  bool views_outsider() const { return viewed_.defined() && !step_.ours(viewed_); }

  // Takes the level off the arguments, and has the levels below compute the results.
  void pass_down() const;

  // Calls `edit(i, tensor)` for each new tensor in result `i`. A result that is a written argument
  // becomes that argument again.
  template <class Edit>
  void edit_results(Edit&& edit) {
    const Values values = step_.results();
    for (size_t i = 0; i < values.size(); ++i) {
      if (step_.schema.returned[i] >= 0) {
        values[i] = std::move(returned_[i]);
      } else {
        edit_tensors(values[i], [&](Tensor& result) { edit(i, result); });
      }
    }
  }

  // Null if `result` stays outside the level, as a nested tensor and a view of an outsider do.
  Wrapper* wrap(Tensor& result, bool batched = false) const;

 private:
  const Step& step_;
  c10::SmallVector<IValue, 3> returned_;
  Tensor viewed_;
};

// `t_()` and the like must not reshape a value, which the caller may hold. This points the wrapper
// at a view of it. Returns false, with nothing done, for any other call, `resize_` included.
bool reshape_by_viewing(const Step& step);

}  // namespace torchext
