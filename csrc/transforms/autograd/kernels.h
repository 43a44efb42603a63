// Note [Autograd on wrappers]
// A level records an operator by running torch's own autograd kernel on the wrappers. It
// redispatches with just two keys: one that the `Autograd` alias fills, and the back key, which is
// where that kernel redispatches to in turn. The kernel changes the thread's modes and keys on the
// way, as if nothing were below it. So the back first puts the caller's in force again, and the
// levels below can record the same operator in their own graphs.
#pragma once

#include "transforms/ops/step.h"

namespace torchext {

// Whose derivatives a level's wrappers carry. Only a graph of its own has tangents.
enum class Graph { kOwn, kCallers };

// An operator on its way from a level's front, through torch's autograd kernels, to its back.
class AutogradCall : public VisitScope<AutogradCall> {
 public:
  // The ways from a front to its back. For both, all that the results alias must be the level's.
  static void record(const Step& step, Graph graph, DispatchKeySet ks);
  static void skip_recording(const Step& step, Graph graph, DispatchKeySet ks);

  // The kernel of the back key.
  static void back_kernel(const OperatorHandle& op, DispatchKeySet ks, Stack* stack);

  // Some autograd kernels go on with a new call, where most redispatch. That call is the back's.
  // Returns whether this was it.
  bool resume(const OperatorHandle& op, Stack& stack);

  // Calls `body` with no level recording, as the forward of an `autograd.Function` must run.
  static void run_without_autograd(c10::function_ref<void()> body);

 private:
  struct Modes {
    static Modes current();
    void set() const;

    bool grad, forward, view_replay;
  };

  AutogradCall(const Step& step, Graph graph);
  void run(DispatchKeySet kernels);
  void go_to_back(const OperatorHandle& op, Stack& stack);

  const Step& step_;
  const Graph graph_;
  // The caller's.
  const c10::impl::LocalDispatchKeySet keys_;
  Modes modes_;
  bool reached_back_ = false, has_computed_ = false;
};

// A level runs only the autograd kernels that serve every backend.
bool has_kernel_for_levels(const OperatorHandle& op);

// Whether every tensor that the results alias belongs to the level.
bool aliases_only_ours(const Step& step);

// Runs a composite operator's parts, which alone tell which results are views. Returns false if
// the operator is no composite, or is better kept whole.
bool expand_composite(const Step& step, DispatchKeySet ks, bool recording);

}  // namespace torchext
