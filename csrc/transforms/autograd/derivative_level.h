// `grad` and `jvp`. A wrapper has autograd metadata like any tensor, so `grad` is a level whose
// inputs require grad, plus a backward pass, and `jvp` a level whose inputs are dual tensors.
#pragma once

#include "transforms/autograd/native_functions.h"
#include "transforms/ops/step.h"

namespace torchext {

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

 private:
  // With autograd switched on, and `frame` current.
  virtual void run_function(const Frame& frame, c10::function_ref<void()> body) = 0;

  NativeFunctions native_functions_;
  const void* outer_tracer_ = nullptr;
};

class GradLevel final : public DerivativeLevel {
 public:
  GradLevel() : DerivativeLevel("grad") {}

  Tensor wrap_input(const Tensor& value, bool batched) override;

 private:
  void run_function(const Frame& frame, c10::function_ref<void()> body) override;
};

class JvpLevel final : public DerivativeLevel {
 public:
  JvpLevel() : DerivativeLevel("jvp") {}

  Tensor wrap_input(const Tensor& value, bool batched) override;

 private:
  void run_function(const Frame& frame, c10::function_ref<void()> body) override;
};

}  // namespace torchext
