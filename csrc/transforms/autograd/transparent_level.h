// Note [Two graphs]
// `vmap` and `functionalize` take no derivative, but ordinary autograd must work both inside and
// around them. So such a level records every operator twice:
//
// - The *physical* graph, between values, serves a `backward()` after the transform. It never
//   builds the per-example gradients of a shared weight.
// - The level's own graph, between wrappers, serves a `backward()` inside. Its gradients are per
//   example, and it ends with the level.
//
// What the second graph leaves for the world outside is held until the level ends. It is then
// handed over, or dropped if the function raised, so that a run can be abandoned and repeated.
#pragma once

#include "transforms/autograd/native_functions.h"
#include "transforms/autograd/tensor_hooks.h"
#include "transforms/ops/step.h"

namespace torchext {

class TransparentLevel : public Level {
 public:
  using Level::Level;

  void run(Frame& frame, c10::function_ref<void()> body) override;
  bool is_transparent() const override { return true; }
  void stopped() override;
  void front(const Step& step, DispatchKeySet ks) override;
  bool prepare_to_record(const Tensor& input) const override;
  Tensor wrap_input(const Tensor& value, bool batched) override;
  void wrapper_died(const Wrapper& wrapper) override;

  // Whether an operator on `tensor` goes into the level's graph. An outsider counts too.
  static bool records(const Tensor& tensor) {
    return tensor.requires_grad() && c10::GradMode::is_enabled();
  }

  // When the level ends, `input` is to get `grad` in the physical graph.
  void send_at_end(Tensor input, Tensor grad);
  // The same for a mapped input that has history, if that can be done with one pass through it.
  bool send_sum_at_end(const Tensor& input, const Tensor& grad);
  // `leaf.grad` is about to be read or replaced, and must hold each example's own gradient.
  static void will_use_grad(const Tensor& leaf);

 protected:
  // Whether a backward pass inside has left gradients for the world outside.
  bool holds_gradients() const {
    return !held_.old_grads.empty() || !held_.input_grads.empty() || !held_.summed.empty();
  }

 private:
  // A gradient for the rows of `input`, and what the leaves behind it get from all rows together.
  struct Summed {
    Tensor input, grad;
    std::vector<Tensor> leaves, sums;
  };

  struct Held {
    // Outside leaves whose `.grad` is per example for now, each with the `.grad` that it had.
    std::vector<std::pair<Tensor, Tensor>> old_grads;
    // Mapped leaves, each with the gradient that a `backward()` inside sent it.
    std::vector<std::pair<Tensor, Tensor>> input_grads;
    std::vector<Summed> summed;
    // Hooks that a `backward()` after the level must run too.
    std::vector<Hooked> hooks;
  };

  // A backward pass is filling `.grad` of a leaf. If that is from outside, each example must see
  // its own gradient there.
  static void set_old_grad_aside(const Step& step);
  // Before `wrapper` dies, or its history is rewritten.
  void note_hooks(const Wrapper& wrapper);
  Held take_held();
  void hand_over();

  Held held_;
  NativeFunctions native_functions_;
  const void* outer_tracer_ = nullptr;
};

// Whether a backward pass on this thread is adding to a leaf's `.grad`.
bool is_accumulating();

}  // namespace torchext
