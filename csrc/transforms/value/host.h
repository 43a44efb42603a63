// What the transforms need from Python. The bindings fill this in.
#pragma once

#include <ATen/core/Generator.h>

#include "transforms/value/frame.h"

namespace torchext {

struct Host {
  using Body = c10::function_ref<void()>;

  // Called with the GIL, before the first level runs.
  std::function<void()> start;
  // Warns or raises, as `loop_fallback` says, and then calls `loop`.
  std::function<void(const OperatorHandle&, Body loop)> run_loop;
  // Throws the signal that only `vmap` catches.
  std::function<void()> abandon_run;
  // Has converted code keep each example's own state of a generator. False if none is running.
  std::function<bool(const at::Generator&)> track_generator;
  // Whether the exception being handled is no error, but one that steers, as a checkpoint's does.
  std::function<bool()> is_handling_signal;
  // Computes an operator with no forward-mode formula, with tangents taken from its backward.
  std::function<void(const OperatorHandle&, Stack&)> tangent_from_backward;
  // Runs a backward pass, which must not hold the GIL.
  std::function<void(Body)> without_gil;
  // Whether this thread runs autograd's engine, and no Python that the engine has called.
  std::function<bool()> is_in_engine;
  // Runs the user's code after its transform has returned, with `torch.compile` held off again.
  std::function<void(Body)> eagerly;
  // Gives a new wrapper the Python class of the subclass that it holds. See Note [Subclasses].
  std::function<void(const Tensor& wrapper)> give_class;
  // Pushes saved-tensor hooks that run the current ones on plain tensors. Those were set in
  // `owner`.
  std::function<void(FramePtr frame, FramePtr owner)> push_adapted_hooks;
};

// Leaked, so that no Python object is released after the interpreter has gone.
inline Host& host() {
  static auto* instance = new Host();
  return *instance;
}

}  // namespace torchext
