// `grad` and `jvp`. A wrapper has autograd metadata like any tensor, so `grad` is a level whose
// inputs require grad, plus a backward pass, and `jvp` a level whose inputs are dual tensors.
#pragma once

#include "transforms/autograd/adoption.h"
#include "transforms/autograd/native_functions.h"
#include "transforms/ops/step.h"

namespace torchext {

// Whether its tangent follows a path that `no_grad` would have cut in reverse mode.
bool has_crossed_no_grad(const Tensor& tensor);

class DerivativeLevel : public Level {
 public:
  using Level::Level;

  void run(Frame& frame, c10::function_ref<void()> body) final;
  void front(const Step& step, DispatchKeySet ks) final;
  void back(const Step& step) final;
  bool prepare_to_record(const Tensor& input) const final {
    return Wrapper::of(input, *this) && input.requires_grad() && c10::GradMode::is_enabled();
  }
  void wrapper_died(const Wrapper& wrapper) final;

  // For every derivative on `frame`'s stack. Returns whether any had adopted `tensor`. See
  // Note [Adopted tensors].
  static bool replace_if_adopted(Tensor& tensor, const Frame* frame);
  // Null if there are none. They hold the level, so its caller keeps them from here on.
  std::shared_ptr<Adopted> take_adopted() { return std::move(untaken_); }

  // With its frame current, for the `outputs` of an `autograd.Function`. `inherits` is whether
  // their tangents come from one that has crossed `no_grad`.
  void note_function(const std::vector<Tensor>& outputs, bool inherits);

 private:
  void mark_crossed(const Tensor& tensor);
  void differentiate(const Step& step, DispatchKeySet ks);
  // Returns false if none of the targets could hold a derivative.
  bool adopt_targets(const Step& step);

  // With autograd switched on, and its frame current.
  virtual void run_function(c10::function_ref<void()> body) = 0;

  NativeFunctions native_functions_;
  const void* outer_tracer_ = nullptr;
  bool has_crossed_no_grad_ = false;
  std::weak_ptr<Adopted> adopted_;
  std::shared_ptr<Adopted> untaken_;
};

class GradLevel final : public DerivativeLevel {
 public:
  GradLevel() : DerivativeLevel("grad") {}

  Tensor wrap_input(const Tensor& value, bool batched) override;

 private:
  void run_function(c10::function_ref<void()> body) override;
};

class JvpLevel final : public DerivativeLevel {
 public:
  JvpLevel() : DerivativeLevel("jvp") {}

  Tensor wrap_input(const Tensor& value, bool batched) override;

 private:
  void run_function(c10::function_ref<void()> body) override;
};

}  // namespace torchext
