// Note [Captured tensors]
// An `autograd.Function` may use tensors that it is not given. A reentrant checkpoint reaches its
// parameters that way, and sends them gradients by a `backward()` of its own, which no level would
// find. So its forward and its backward each run under a `Captures`, which tells what they use.
#pragma once

#include <unordered_set>

#include "transforms/ops/schema.h"
#include "transforms/value/wrapper.h"

namespace torchext {

class Captures {
 public:
  using Callback = std::function<void(const std::vector<Tensor>& found)>;

  // With a callback, as for a backward, only the uses that autograd records count.
  Captures(const std::vector<Tensor>& inputs, Callback before_accumulating);
  Captures(const Captures&) = delete;
  ~Captures() { innermost_ = outer_; }

  static bool any() { return innermost_; }
  // Runs an operator by `call`, and notes its arguments and results.
  static void watch(const OperatorHandle& op, const Schema& schema, Stack& stack,
                    c10::function_ref<void()> call);
  // For a use by something that is no operator.
  static void note_use(const Tensor& tensor);
  // A backward pass is about to add to the `.grad` of every leaf that it reaches.
  static void will_accumulate();

  // The layers that are older than this object, may have derivatives, and are not the inputs'.
  std::vector<Tensor> found;

 private:
  void add_known(const Tensor& tensor);
  void add_used(const Tensor& tensor);

  static inline thread_local Captures* innermost_ = nullptr;
  Captures* const outer_ = std::exchange(innermost_, this);
  const uint64_t since_;
  const Callback before_accumulating_;
  // An address is reused only by a newer tensor, so none needs to be kept alive.
  std::unordered_set<const c10::TensorImpl*> known_;
  // The parts of an operator, and its way through the levels, are no uses of their own.
  bool in_operator_ = false;
};

}  // namespace torchext
