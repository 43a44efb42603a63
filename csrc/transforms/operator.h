// What the transforms know about an operator, and the registry of batching rules.
#pragma once

#include <functional>

#include "core/arguments.h"
#include "transforms/call.h"

namespace torchext {

// Computes an operator from other operators, at the level that it was called at.
using Decomposition = std::function<void(const OperatorHandle&, Stack&)>;

// The same, but it may return false and leave the call to the operator itself.
using Substitute = std::function<bool(const OperatorHandle&, Stack&)>;

// A rule that may return false and leave the call to the usual one.
using OptionalRule = std::function<bool(Call&)>;

// Handles a call at the front, and returns false to let it go on as usual. `frame` may be null.
using Intercept = bool (*)(const OperatorHandle& op, Stack& stack, Frame* frame);

// Which derivatives of an operator torch lacks or gets wrong.
enum class Faulty { kNone, kForward, kAll };

// What Python has for an operator.
struct Recipes {
  // Replaces any rule written in C++.
  Rule rule;
  // Used where there is none.
  Rule default_rule;
  OptionalRule deferring_rule;
  Decomposition decomposition;
  Faulty faulty = Faulty::kNone;
  Substitute differentiable_form;
};

struct Operator {
  explicit Operator(const OperatorHandle& op);

  static const Operator& of(const OperatorHandle& op);
  static void forget(const OperatorHandle& op);

  bool is_view() const { return viewed >= 0; }

  size_t arity;
  size_t result_count;
  bool aten;
  // Made of other operators, with no kernel of its own.
  bool composite;
  bool random;
  // Changes the shape of its first argument, and not its memory.
  bool reshapes_in_place;
  // Has the pointwise rule, and nothing else special about it.
  bool plain_pointwise = false;
  // Has one of our C++ rules, and neither writes nor returns a view.
  bool pure_rule;
  // Is `aten::linear`. See `linear.h`.
  bool linear;
  // Is `aten::detach`.
  bool detaches;
  // Attaches or removes a forward-mode tangent.
  bool moves_tangent;
  // The argument that the results are views of, or -1.
  int viewed = -1;
  c10::SmallVector<int, 2> written;
  // A flag without which nothing is written, or -1.
  int training = -1;
  // The written arguments that count as results, which running statistics do not.
  c10::SmallVector<int, 2> targets;
  // For each result, the written argument that it is, or -1.
  c10::SmallVector<int, 3> returned;

  Intercept intercept = nullptr;
  Rule rule;
  OptionalRule deferring_rule;
  Decomposition decomposition;
  Faulty faulty;
  Substitute differentiable_form;
};

void register_intercept(const char* name, Intercept intercept);

// The aten operators that were given a rule by name, for the audit.
std::vector<std::string> names_with_rules();

}  // namespace torchext
