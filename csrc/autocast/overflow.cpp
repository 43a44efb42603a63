#include "autocast/overflow.h"

#include <c10/util/ScopeExit.h>

#include "core/arguments.h"
#include "core/call_site.h"
#include "core/keys.h"

namespace torchext::autocast {
namespace {

thread_local bool inside_checked_operator = false;

// Wrappers and subclasses are checked when their contents come by.
bool is_readable(const Tensor& tensor) {
  return !tensor.key_set().has(DispatchKey::Python) && !tensor.is_meta() &&
         tensor.layout() == at::kStrided && !tensor.is_nested();
}

bool has_nonfinite(const Tensor& tensor) {
  c10::impl::ExcludeDispatchKeyGuard plain(DispatchKeySet({keys::kFront, keys::kAutocast}));
  return tensor.is_floating_point() && !tensor.detach().isfinite().all().item<bool>();
}

bool has_finite_inputs(Values arguments) {
  const auto is_infinite = [](const IValue& v) {
    return v.isDouble() && !std::isfinite(v.toDouble());
  };
  return std::ranges::none_of(arguments, is_infinite) &&
         !any_tensor(arguments,
                     [](const Tensor& t) { return !is_readable(t) || has_nonfinite(t); });
}

bool leaves_memory_unset(const OperatorHandle& op) {
  const std::string& name = op.operator_name().name;
  return name.find("empty") != name.npos || name.find("resize") != name.npos ||
         name == "aten::set_" || name == "aten::view";
}

}  // namespace

void run_checking_overflow(const OperatorHandle& op, Stack& stack, bool as_a_whole,
                           c10::function_ref<void()> run) {
  if (inside_checked_operator || leaves_memory_unset(op) ||
      !has_finite_inputs(arguments_of(op, stack))) {
    return run();
  }
  {
    // A kernel's scratch work is not the user's concern, unless it is all there is to the operator.
    inside_checked_operator =
        as_a_whole || !op.hasKernelForDispatchKey(DispatchKey::CompositeImplicitAutograd);
    const auto leave = c10::make_scope_exit([] { inside_checked_operator = false; });
    run();
  }
  for_each_tensor(results_of(op, stack), [&](const Tensor& result) {
    const bool low = result.scalar_type() == at::kHalf || result.scalar_type() == at::kBFloat16;
    if (!low || !is_readable(result) || !has_nonfinite(result)) {
      return;
    }
    const std::string& name = op.operator_name().name;
    const bool movable = !op.schema().is_mutable() && name != "aten::_to_copy";
    TORCH_CHECK(false, "autocast: ", name_of(op), " at ", find_call_site().str(),
                " turned finite inputs into inf or NaN in ",
                result.scalar_type() == at::kHalf ? "float16" : "bfloat16", ". ",
                movable ? c10::str("Run it in float32 with policy=torchext.amp.Policy().move(\"",
                                   name, "\", \"float32\").")
                        : "Keep this step in float32: it writes to or makes a low-precision "
                          "tensor, so no policy applies to it.");
  });
}

}  // namespace torchext::autocast
