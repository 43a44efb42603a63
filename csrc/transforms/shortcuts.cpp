#include "transforms/shortcuts.h"

#include <ATen/ExpandUtils.h>
#include <ATen/SavedTensorHooks.h>
#include <ATen/ops/_efficientzerotensor.h>

#include "core/keys.h"
#include "transforms/split.h"

namespace torchext {

bool is_unobserved(Values arguments, const Frame& frame) {
  constexpr DispatchKeySet ordinary =
      DispatchKeySet({DispatchKey::Dense, DispatchKey::BackendSelect, DispatchKey::ADInplaceOrView,
                      DispatchKey::AutogradFunctionality, keys::kFront, keys::kAutocast,
                      keys::kFallback}) |
      DispatchKeySet(DispatchKeySet::RAW, c10::full_backend_mask) | c10::autocast_dispatch_keyset;
  const auto is_ordinary = [=](DispatchKeySet ks) { return (ks | ordinary) == ordinary; };
  if (frame.parent || !is_ordinary(c10::impl::tls_local_dispatch_key_set().included_)) {
    return false;
  }
  return !any_tensor(arguments, [&](const Tensor& tensor) {
    const Wrapper* wrapper = Wrapper::of(tensor);
    const Tensor& value = wrapper ? wrapper->value() : tensor;
    return !is_ordinary(value.key_set()) || has_tangent(value) ||
           (value.requires_grad() && c10::GradMode::is_enabled());
  });
}

bool run_plain_pointwise(const OperatorHandle& op, const Operator& facts, Stack& stack,
                         Frame& frame) {
  Level& level = *frame.level;
  if (!level.is_vmap() || level.has_drawn || level.deferral == Deferral::kAll ||
      level.batch_size == 0) {
    return false;
  }
  const Values arguments = last(stack, facts.arity);
  int64_t rank = -1;
  for (const IValue& argument : arguments) {
    if (!argument.isTensor()) {
      continue;
    }
    const Tensor& tensor = argument.toTensor();
    const Wrapper* wrapper = Wrapper::of(tensor, level);
    if (!wrapper) {
      if (!tensor.defined() || !tensor.unsafeGetTensorImpl()->is_wrapped_number()) {
        return false;
      }
      continue;
    }
    // A scalar example would promote differently once it is a vector.
    const int64_t own = wrapper->value().dim();
    if (wrapper->requires_grad() || !wrapper->batched() || own < 2 || (rank >= 0 && own != rank)) {
      return false;
    }
    rank = own;
  }
  if (rank < 0 || !at::SavedTensorDefaultHooks::get_tls_state().stack.empty()) {
    return false;
  }
  const bool unobserved = is_unobserved(arguments, frame);
  for (IValue& argument : arguments) {
    if (const Wrapper* wrapper = argument.isTensor() ? Wrapper::of(argument.toTensor()) : nullptr) {
      argument.toTensor() = Tensor(wrapper->value());
    }
  }
  try {
    Descend below(frame);
    // Autocast has had its say.
    below.exclude(unobserved ? kTorchAutocast | kTorchAutograd : kTorchAutocast);
    op.callBoxed(&stack);
  } catch (const std::exception& error) {
    note_failure(level, error);
    throw;
  }
  Tensor& result = stack.back().toTensor();
  result = wrap_fresh(frame.level, std::move(result), /*batched=*/true);
  return true;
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
