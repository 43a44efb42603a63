#pragma once

#include "transforms/ops/schema.h"
#include "transforms/value/frame.h"
#include "transforms/vmap/random.h"

namespace torchext {

// One example of a mapped function, running on plain tensors with no level. It is watched for the
// two things that would tell it from an example in a batch: a draw that is not allowed, and a
// `.grad` that the examples before it have added to.
class ExampleAlone {
 public:
  // If all the examples are to draw the same numbers, `seeds` has where those start.
  static void run(bool may_draw, Seeds* seeds, c10::function_ref<void()> body);

  // Has the random operators come to the front while an example runs alone, and also these. So does
  // all of a pass that adds to `.grad`.
  static void install(const std::vector<std::string>& names);
  // Shows an operator to the examples that this thread is running alone.
  static void watch(const OperatorHandle& op, const Schema& schema, Values arguments);
  // On any thread.
  static bool is_any_running();

 private:
  void set_old_grad_aside(Values arguments);

  Frame* frame_ = current_frame();
  bool may_draw_;
  Seeds* seeds_;
  // See `Level::refuse`.
  std::string refusal_;
  ExampleAlone* outer_;
  std::mutex mutex_;
  // Outside leaves, each with the `.grad` that it had.
  std::vector<std::pair<Tensor, Tensor>> old_grads_;
};

}  // namespace torchext
