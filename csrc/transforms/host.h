// What the transforms need from Python. The bindings fill this in.
#pragma once

#include "transforms/level.h"
#include "transforms/operator.h"

namespace torchext {

struct SubscriptSite {
  // Whether it is assigned to.
  bool store = false;
  // Python's frame and instruction.
  uint64_t frame = 0, instruction = 0;

  bool operator==(const SubscriptSite&) const = default;
};

struct Host {
  // Called with the GIL, before the first level is made.
  std::function<void()> start;
  std::function<Recipes(const OperatorHandle&)> find_recipes;
  // Warns or raises, as `loop_fallback` says, and then calls `loop`.
  std::function<void(const OperatorHandle&, const std::function<void()>& loop)> run_loop;
  // Throws the signal that only `vmap` catches.
  std::function<void()> abandon_run;
  // The `tensor[index]` that torch is evaluating for Python code, if any.
  std::function<std::optional<SubscriptSite>()> running_subscript;
  // Computes an operator with no forward-mode formula, with tangents taken from its backward.
  Decomposition tangent_from_backward;
  // Runs a backward pass, which must not hold the GIL.
  std::function<void(const std::function<void()>&)> without_gil;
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
