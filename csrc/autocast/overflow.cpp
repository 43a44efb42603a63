#include "autocast/overflow.h"

#include <c10/util/ScopeExit.h>

#include "autocast/region.h"
#include "core/arguments.h"
#include "core/call_site.h"
#include "core/keys.h"

namespace torchext::autocast {
namespace {

thread_local bool inside_checked_operator = false;
// The operator being cast, where it is checked by its parts: its arguments are wrappers, or not
// finite.
thread_local const OperatorHandle* enclosing = nullptr;

// Wrappers and subclasses are checked when their contents come by.
bool is_readable(const Tensor& tensor) {
  return !tensor.key_set().has(DispatchKey::Python) && !tensor.is_meta() &&
         tensor.layout() == at::kStrided && !tensor.is_nested();
}

bool has_nonfinite(const Tensor& tensor) {
  c10::impl::ExcludeDispatchKeyGuard plain(DispatchKeySet({keys::kFront, keys::kAutocast}));
  if (!tensor.is_floating_point()) {
    return false;
  }
  // Some 8-bit types have no `isfinite`.
  const Tensor values =
      tensor.element_size() == 1 ? tensor.detach().to(at::kFloat) : tensor.detach();
  return !values.isfinite().all().item<bool>();
}

bool has_finite_inputs(const OperatorHandle& op, Values arguments) {
  const bool copies = op.operator_name().name == "aten::copy_";
  for (size_t i = 0; i < arguments.size(); ++i) {
    // A destination may hold anything beforehand.
    const bool read = !op.schema().arguments()[i].is_out() && !(copies && i == 0);
    const auto unfit = [&](const Tensor& t) {
      return !is_readable(t) || (read && has_nonfinite(t));
    };
    if ((arguments[i].isDouble() && !std::isfinite(arguments[i].toDouble())) ||
        any_tensor(arguments[i], unfit)) {
      return false;
    }
  }
  return true;
}

std::string advice(const OperatorHandle& op) {
  const std::string& name = op.operator_name().name;
  if (const std::string formula = running_formula(); !formula.empty()) {
    return c10::str("This was in ", formula,
                    ", during backward. Lower the loss scale, or move that node's forward operator "
                    "to \"float32\" with a torchext.amp.Policy.");
  }
  if (op.schema().is_mutable() || name == "aten::_to_copy") {
    return "Keep this step in float32: it writes to or makes a low-precision tensor, so no policy "
           "applies to it.";
  }
  return c10::str("Run it in float32 with policy=torchext.amp.Policy().move(\"", name,
                  "\", \"float32\").");
}

bool leaves_memory_unset(const OperatorHandle& op) {
  const std::string& name = op.operator_name().name;
  return name.find("empty") != name.npos || name.find("resize") != name.npos ||
         name == "aten::set_" || name == "aten::view";
}

}  // namespace

void run_checking_overflow(const OperatorHandle& op, Stack& stack, bool as_a_whole,
                           c10::function_ref<void()> run) {
  if (inside_checked_operator || leaves_memory_unset(op)) {
    return run();
  }
  const Values arguments = arguments_of(op, stack);
  if (!has_finite_inputs(op, arguments)) {
    const OperatorHandle* outer =
        std::exchange(enclosing, as_a_whole && !enclosing ? &op : enclosing);
    const auto leave = c10::make_scope_exit([&] { enclosing = outer; });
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
    const OperatorHandle& blamed = enclosing ? *enclosing : op;
    TORCH_CHECK(false, "autocast: ", name_of(blamed), " at ", find_call_site().str(),
                " turned finite inputs into inf or NaN in ",
                result.scalar_type() == at::kHalf ? "float16" : "bfloat16", ". ", advice(blamed));
  });
}

}  // namespace torchext::autocast
