#include "transforms/shortcuts.h"

#include <ATen/ExpandUtils.h>
#include <ATen/ops/_efficientzerotensor.h>

#include "core/keys.h"
#include "transforms/wrapper.h"

namespace torchext {
namespace {

bool is_ordinary(DispatchKeySet ks) {
  constexpr DispatchKeySet ordinary =
      DispatchKeySet({DispatchKey::Dense, DispatchKey::BackendSelect, DispatchKey::ADInplaceOrView,
                      DispatchKey::AutogradFunctionality, keys::kFront, keys::kAutocast,
                      keys::kFallback}) |
      DispatchKeySet(DispatchKeySet::RAW, c10::full_backend_mask) | c10::autocast_dispatch_keyset;
  return (ks | ordinary) == ordinary;
}

}  // namespace

bool is_unobserved(const Frame& frame) {
  return !frame.parent && is_ordinary(c10::impl::tls_local_dispatch_key_set().included_);
}

bool is_unobserved(const Tensor& value) {
  return is_ordinary(value.key_set()) && !has_tangent(value) &&
         !(value.requires_grad() && c10::GradMode::is_enabled());
}

bool is_unobserved(Values arguments, const Frame& frame) {
  return is_unobserved(frame) && !any_tensor(arguments, [](const Tensor& tensor) {
           const Wrapper* wrapper = Wrapper::of(tensor);
           return !is_unobserved(wrapper ? wrapper->value() : tensor);
         });
}

bool skip_lazy_zeros(const OperatorHandle& op, Stack& stack) {
  static const OperatorHandle add = find_operator("add.Tensor"), mul = find_operator("mul.Tensor"),
                              mm = find_operator("mm"), bmm = find_operator("bmm");
  if (op != add && op != mul && op != mm && op != bmm) {
    return false;
  }
  const Values arguments = arguments_of(op, stack);
  const Tensor &a = arguments[0].toTensor(), &b = arguments[1].toTensor();
  const Tensor &zero = a._is_zerotensor() ? a : b, &other = a._is_zerotensor() ? b : a;
  const bool number = other.unsafeGetTensorImpl()->is_wrapped_number();
  const auto varies = [](const Tensor& t) { return t.requires_grad() || has_tangent(t); };
  const bool same_kind = number ? zero.is_floating_point() && !other.is_complex()
                                : a.dtype() == b.dtype() && a.device() == b.device();
  if (!same_kind || any_layer(zero, varies) || (op == add && number) ||
      (op == add && !arguments[2].toScalar().equal(1))) {
    return false;
  }
  at::SymDimVector shape(a.sym_sizes());
  if (op == add || op == mul) {
    shape = at::infer_size_symdimvector(shape, b.sym_sizes());
  } else {
    shape.back() = b.sym_size(-1);
  }
  const Tensor result =
      op == add && !other._is_zerotensor()
          ? (other.sym_sizes() == SymIntArrayRef(shape) ? other : other.expand_symint(shape))
                .clone()
          : at::_efficientzerotensor_symint(shape, zero.options());
  torch::jit::drop(stack, arguments.size());
  stack.emplace_back(result);
  return true;
}

}  // namespace torchext
