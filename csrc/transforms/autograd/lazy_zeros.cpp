#include "transforms/autograd/lazy_zeros.h"

#include <ATen/ExpandUtils.h>
#include <ATen/ops/_efficientzerotensor.h>

#include "core/operators.h"
#include "transforms/value/wrapper.h"

namespace torchext {
namespace {

bool can_multiply(const Tensor& a, const Tensor& b, int64_t rank) {
  return a.dim() == rank && b.dim() == rank && a.sym_size(-1) == b.sym_size(-2) &&
         (rank == 2 || a.sym_size(0) == b.sym_size(0));
}

}  // namespace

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
  } else if (can_multiply(a, b, op == mm ? 2 : 3)) {
    shape.back() = b.sym_size(-1);
  } else {
    return false;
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

void fill_lazy_tangent(const Tensor& result) {
  if (const Tensor tangent = result._fw_grad(/*level=*/0);
      tangent.defined() && tangent._is_zerotensor()) {
    torch::autograd::impl::get_autograd_meta(result)->fw_grad_->reset(/*level=*/0);
    result._set_fw_grad(tangent.clone(), /*level=*/0, /*is_inplace_op=*/false);
  }
}

}  // namespace torchext
