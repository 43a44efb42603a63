#include "transforms/ops/operator.h"

#include "core/operator_table.h"
#include "core/operators.h"

namespace torchext {
namespace {

// Filled by static initializers, hence made on first use.
template <class Entry>
auto& registry() {
  static auto* entries = new std::unordered_map<std::string, Entry>();
  return *entries;
}

template <class Entry>
Entry registered(const std::string& name) {
  const auto found = registry<Entry>().find(name);
  return found == registry<Entry>().end() ? Entry() : found->second;
}

template <class Entry>
void register_for(const std::vector<const char*>& names, const Entry& entry) {
  for (const char* name : names) {
    registry<Entry>()[qualified(name)] = entry;
    // Another library may register after the operator has been used.
    if (const auto op = find_recipes ? try_find_operator(qualified(name)) : std::nullopt) {
      Operator::forget(*op);
    }
  }
}

}  // namespace

Rules::Rules(const OperatorHandle& op, const Schema& schema) {
  const std::string name = name_of(op);
  Recipes recipes = find_recipes(op);
  intercept = registered<Intercept>(name);
  from_python = bool(recipes.rule);
  rule = from_python ? std::move(recipes.rule) : registered<Rule>(name);
  decomposition = std::move(recipes.decomposition);
  pointwise = !rule && !decomposition && schema.pointwise && schema.aten && !schema.composite &&
              !schema.has_out && !schema.random;
  if (pointwise) {
    rule = rules::pointwise;
  }
  pure = schema.aten && rule && !from_python && schema.written.empty() && !schema.is_view();
  if (!rule) {
    rule = std::move(recipes.default_rule);
  }
  limit = registered<Limit>(name);
  deferring_rule = std::move(recipes.deferring_rule);
  faulty = recipes.faulty;
  differentiable_form = std::move(recipes.differentiable_form);
  sparse_rule = std::move(recipes.sparse_rule);
}

const Operator& Operator::of(const OperatorHandle& op) {
  return OperatorTable<Operator>::lookup(op);
}

void Operator::forget(const OperatorHandle& op) {
  OperatorTable<Operator>::forget(op);
}

RegisterRules::RegisterRules(std::initializer_list<Family> families) {
  for (const auto& [names, rule] : families) {
    register_for(names, rule);
  }
}

RegisterLimits::RegisterLimits(
    std::initializer_list<std::pair<std::vector<const char*>, Limit>> families) {
  for (const auto& [names, limit] : families) {
    register_for(names, limit);
  }
}

void register_intercept(const char* name, Intercept intercept) {
  registry<Intercept>()[qualified(name)] = intercept;
}

std::vector<std::string> names_with_rules() {
  std::vector<std::string> names;
  for (const auto& entry : registry<Rule>()) {
    names.push_back(entry.first);
  }
  for (const auto& entry : registry<Limit>()) {
    names.push_back(entry.first);
  }
  return names;
}

}  // namespace torchext
