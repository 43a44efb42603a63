#include "transforms/ops/schema.h"

namespace torchext {
namespace {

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

Schema::Known recognize(const std::string& name) {
  using enum Schema::Known;
  constexpr std::pair<std::string_view, Schema::Known> names[] = {
      {"aten::linear", kLinear},           {"aten::detach", kDetach},
      {"aten::_make_dual", kMakeDual},     {"aten::_fw_primal", kPrimal},
      {"aten::_unpack_dual", kUnpackDual},
  };
  const auto found = std::ranges::find_if(names, [&](auto& entry) { return entry.first == name; });
  return found == std::end(names) ? kOther : found->second;
}

}  // namespace

Schema::Schema(const OperatorHandle& op)
    : arity(op.schema().arguments().size()),
      result_count(op.schema().returns().size()),
      aten(is_aten(op)),
      composite(is_composite(op)),
      pointwise(is_pointwise(op)),
      random(op.hasTag(at::Tag::nondeterministic_seeded)),
      reshapes_in_place(op.hasTag(at::Tag::inplace_view)) {
  const std::string name = name_of(op);
  known = recognize(name);
  const auto& arguments = op.schema().arguments();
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
}

}  // namespace torchext
