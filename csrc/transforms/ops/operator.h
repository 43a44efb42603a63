// The registry of rules, and what it has for each operator.
#pragma once

#include "transforms/call.h"
#include "transforms/ops/schema.h"

namespace torchext {

// Computes an operator from other operators, at the level that it was called at.
using Decomposition = std::function<void(const OperatorHandle&, Stack&)>;

// The same, but it may return false and leave the call to the operator itself.
using Substitute = std::function<bool(const OperatorHandle&, Stack&)>;

// A rule that may return false and leave the call to the usual one.
using OptionalRule = std::function<bool(Call&)>;

// Handles a call before any level does, or returns false to let it go on.
using Intercept = bool (*)(const OperatorHandle& op, Stack& stack);

// When torch's derivative of an operator is missing or wrong.
enum class Faulty {
  kNever,
  // At the level whose own tangent it gets.
  kOwnTangent,
  // If it gets a tangent of any level.
  kForward,
  // If any level differentiates it, in either mode.
  kAll
};

// What Python has for an operator.
struct Recipes {
  // Replaces any rule written in C++.
  Rule rule;
  // Used where there is none.
  Rule default_rule;
  OptionalRule deferring_rule;
  Decomposition decomposition;
  Faulty faulty = Faulty::kNever;
  Substitute differentiable_form;
  // For arguments that are not all strided, which no other rule gets.
  OptionalRule sparse_rule;
};

// Set by the bindings.
inline Recipes (*find_recipes)(const OperatorHandle&) = nullptr;

// How the transforms handle an operator.
struct Rules {
  Rules(const OperatorHandle& op, const Schema& schema);

  Intercept intercept;
  Rule rule;
  // `rule` is written in Python, and sees to autocast itself.
  bool from_python;
  // `rule` is that of all pointwise operators.
  bool pointwise = false;
  // `rule` is one of ours in C++, for an operator that neither writes nor returns a view.
  bool pure;
  Limit limit;
  OptionalRule deferring_rule;
  Decomposition decomposition;
  Faulty faulty;
  Substitute differentiable_form;
  OptionalRule sparse_rule;
};

struct Operator {
  explicit Operator(const OperatorHandle& op) : schema(op), rules(op, schema) {}

  // Worked out at the first call.
  static const Operator& of(const OperatorHandle& op);
  // After its rules have changed.
  static void forget(const OperatorHandle& op);

  const Schema schema;
  const Rules rules;
};

void register_intercept(const char* name, Intercept intercept);

// The operators that were given a C++ rule or a limit by name, for the audit.
std::vector<std::string> names_with_rules();

}  // namespace torchext
