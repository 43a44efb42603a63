#include "transforms/operator.h"

#include "core/operator_table.h"
#include "core/operators.h"
#include "transforms/host.h"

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

bool is_composite(const OperatorHandle& op) {
  return op.hasKernelForDispatchKey(DispatchKey::CompositeImplicitAutograd) &&
         !op.hasKernelForDispatchKey(DispatchKey::CPU) &&
         !op.hasKernelForDispatchKey(DispatchKey::CUDA);
}

// torch tags some in-place operators only on their out-of-place twin.
bool is_pointwise(const OperatorHandle& op) {
  const auto& [name, overload] = op.operator_name();
  if (op.hasTag(at::Tag::pointwise)) {
    return true;
  }
  const auto twin =
      name.ends_with('_')
          ? c10::Dispatcher::singleton().findSchema({name.substr(0, name.size() - 1), overload})
          : std::nullopt;
  return twin && twin->hasTag(at::Tag::pointwise);
}

}  // namespace

Operator::Operator(const OperatorHandle& op)
    : arity(op.schema().arguments().size()),
      result_count(op.schema().returns().size()),
      aten(is_aten(op)),
      composite(is_composite(op)),
      random(op.hasTag(at::Tag::nondeterministic_seeded)),
      reshapes_in_place(op.hasTag(at::Tag::inplace_view)) {
  const std::string name = name_of(op);
  moves_tangent = name == "aten::_make_dual" || name == "aten::_fw_primal";
  detaches = name == "aten::detach";
  linear = name == "aten::linear";
  const auto& arguments = op.schema().arguments();
  bool has_out = false;
  for (size_t i = 0; i < arity; ++i) {
    has_out |= arguments[i].is_out();
    if (is_written(arguments[i])) {
      written.push_back(i);
    } else if (arguments[i].alias_info() && viewed < 0 && result_count > 0 &&
               op.schema().returns()[0].alias_info()) {
      viewed = i;
    }
  }
  for (const c10::Argument& result : op.schema().returns()) {
    const auto same = std::find_if(written.begin(), written.end(), [&](int i) {
      return result.alias_info() && *result.alias_info() == *arguments[i].alias_info();
    });
    returned.push_back(same == written.end() ? -1 : *same);
    if (same != written.end()) {
      targets.push_back(*same);
    }
  }
  if (result_count == 0) {
    targets = written;
  }
  if (aten && name.find("batch_norm") != name.npos) {
    training = op.schema().argumentIndexWithName("training").value_or(-1);
    // These schemas do not admit to updating the running statistics.
    if (name == "aten::native_batch_norm" || name == "aten::cudnn_batch_norm" ||
        name == "aten::miopen_batch_norm" || name == "aten::batch_norm_update_stats") {
      const int mean = *op.schema().argumentIndexWithName("running_mean");
      written = {mean, mean + 1};
    }
  }
  // `torch.tensor()` announces its result with this view of a tensor that nobody else holds.
  if (name == "aten::lift_fresh") {
    viewed = -1;
  }

  Recipes recipes = host().find_recipes(op);
  intercept = registered<Intercept>(name);
  const bool from_python = bool(recipes.rule);
  rule = from_python ? std::move(recipes.rule) : registered<Rule>(name);
  decomposition = std::move(recipes.decomposition);
  if (!rule && !decomposition && aten && !composite && !has_out && !random && is_pointwise(op)) {
    rule = rules::pointwise;
    plain_pointwise = recipes.faulty == Faulty::kNone && !intercept;
  }
  pure_rule = aten && rule && !from_python && written.empty() && !is_view();
  if (!rule) {
    rule = std::move(recipes.default_rule);
  }
  deferring_rule = std::move(recipes.deferring_rule);
  faulty = recipes.faulty;
  differentiable_form = std::move(recipes.differentiable_form);
}

const Operator& Operator::of(const OperatorHandle& op) {
  return OperatorTable<Operator>::lookup(op);
}

void Operator::forget(const OperatorHandle& op) {
  OperatorTable<Operator>::forget(op);
}

RegisterRules::RegisterRules(std::initializer_list<Family> families) {
  for (const auto& [names, rule] : families) {
    for (const char* name : names) {
      registry<Rule>()[qualified(name)] = rule;
      // Another library may register a rule after the operator has been used.
      if (const auto op = host().find_recipes ? try_find_operator(qualified(name)) : std::nullopt) {
        Operator::forget(*op);
      }
    }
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
  return names;
}

}  // namespace torchext
