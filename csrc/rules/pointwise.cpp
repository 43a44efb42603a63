#include <ATen/native/TypeProperties.h>

#include "rules/support.h"

namespace torchext::rules {
namespace {

struct Placed : Operand {
  size_t position;
};
using Operands = c10::SmallVector<Placed, 4>;

Operands tensors_of(const Call& call) {
  Operands found;
  for (size_t i = 0; i < call.arity(); ++i) {
    if (call.is_tensor(i)) {
      found.push_back({call.operand(i), i});
    }
  }
  return found;
}

bool promotes(const Call& call, const Placed& operand) {
  const std::string& name = call.name_of_argument(operand.position);
  return !operand.value.unsafeGetTensorImpl()->is_wrapped_number() && name != "mask" &&
         name != "condition";
}

// A tensor of rank 0 counts for less in type promotion than the vector that a batch makes of it.
at::ScalarType promoted_dtype(const Call& call, const Operands& operands, bool with_batch) {
  at::native::ResultTypeState state;
  for (const Placed& x : operands) {
    if (promotes(call, x)) {
      auto& to = (with_batch ? x.value.dim() : x.rank()) ? state.dimResult : state.zeroResult;
      const at::ScalarType dtype = x.value.scalar_type();
      to = to == at::ScalarType::Undefined ? dtype : at::promoteTypes(to, dtype);
    }
  }
  return at::native::result_type(state);
}

void run_aligned(Call& call, Operands& operands, int64_t rank) {
  for (Placed& x : operands) {
    call[x.position] = x.batched ? pad_rank(std::move(x.value), rank) : std::move(x.value);
  }
  call.run();
}

int64_t largest_rank(const Call& call, const Operands& operands) {
  int64_t rank = 0;
  for (const Placed& x : operands) {
    rank = std::max(rank, x.rank());
  }
  TORCH_CHECK(!call.in_place() || operands[0].rank() == rank, call.op.operator_name().name,
              ": an output of shape ", operands[0].shape(), " cannot hold a result with ", rank,
              " dimensions");
  return rank;
}

void run_in_dtype(Call& call, Operands& operands, int64_t rank, at::ScalarType dtype) {
  const std::string& name = call.op.operator_name().name;
  // These scale half-precision tensors by the scalar as it was given.
  const bool scales = at::isReducedFloatingType(dtype) && operands.back().rank() == 0 &&
                      (name.starts_with("aten::mul") || name.starts_with("aten::div"));
  if (scales) {
    run_aligned(call, operands, rank);
    call.result() = call.result().to(dtype);
    return;
  }
  if (at::isIntegralType(dtype, /*includeBool=*/true) && !call.in_place()) {
    // An operator that turns integers into floats does so before it narrows any.
    Stack trial(&call[0], &call[0] + call.arity());
    for (const Placed& x : operands) {
      trial[x.position] = aligned(x, rank);
    }
    call.op.callBoxed(&trial);
    if (trial[0].toTensor().is_floating_point()) {
      return call.returns_all(std::move(trial));
    }
  }
  for (Placed& x : operands) {
    if (x.rank() == 0 && promotes(call, x) && !(call.in_place() && x.position == 0)) {
      x.value = x.value.to(dtype);
    }
  }
  run_aligned(call, operands, rank);
}

// A scalar on the CPU may join tensors on any device; a vector of them may not.
void gather_on_one_device(const Call& call, Operands& operands) {
  const auto away = std::ranges::find_if(operands, [](auto& x) { return !x.value.is_cpu(); });
  for (Placed& x : operands) {
    if (away != operands.end() && x.batched && x.rank() == 0 && x.value.is_cpu() &&
        !(call.in_place() && x.position == 0)) {
      x.value = x.value.to(away->value.device());
    }
  }
}

// For kernels that refuse mixed dtypes, whatever the ranks. A cast would get past their check.
void same_dtypes(Call& call) {
  Operands operands = tensors_of(call);
  gather_on_one_device(call, operands);
  run_aligned(call, operands, largest_rank(call, operands));
}

// Only a weight with no dimensions may have a dtype of its own.
void lerp(Call& call) {
  Operands operands = tensors_of(call);
  const Tensor self = operands[0].value;
  if (operands.size() < 3 || operands[2].rank() > 0 || operands[1].value.dtype() != self.dtype() ||
      operands[2].value.dtype() == self.dtype()) {
    return same_dtypes(call);
  }
  gather_on_one_device(call, operands);
  const int64_t rank = largest_rank(call, operands);
  const at::ScalarType dtype = promoted_dtype(call, operands, /*with_batch=*/false);
  TORCH_CHECK(!call.in_place() || at::canCast(dtype, self.scalar_type()), "lerp_: a result of ",
              dtype, " cannot be written to ", self.scalar_type());
  for (Placed& x : operands) {
    x.value = x.value.to(dtype);
  }
  run_aligned(call, operands, rank);
  if (call.in_place() && dtype != self.scalar_type()) {
    call.result() = self.copy_(call.result());
  }
}

// For kernels that do not broadcast. oneDNN's `gelu_backward` is one.
void same_shapes(Call& call) {
  broadcast_operands(call);
  call.run();
}

// `copy_` converts whatever it is given, so there is no promotion to get right.
void copy(Call& call) {
  const Operand self = call.operand(0), source = call.operand(1);
  TORCH_CHECK(source.rank() <= self.rank(), "copy_: a tensor of shape ", source.shape(),
              " does not broadcast to ", self.shape());
  call[0] = call.batched(self);
  call[1] = aligned(source, self.rank());
  call.run();
}

void fill_with_tensor(Call& call) {
  check_rank(call, 1, 0, 0);
  const Operand self = call.operand(0);
  Tensor target = call.in_place() ? self.value : call.batched(self).clone();
  call.returns(target.copy_(aligned(call.operand(1), self.rank())));
}

void masked_fill_with_tensor(Call& call) {
  check_rank(call, 2, 0, 0);
  const Operand self = call.operand(0), mask = call.operand(1), value = call.operand(2);
  const int64_t rank = std::max(self.rank(), mask.rank());
  TORCH_CHECK(!call.in_place() || rank == self.rank(), "masked_fill_: a mask of shape ",
              mask.shape(), " does not broadcast to ", self.shape());
  const Tensor filled =
      aligned(value, rank).to(self.value.options()).where(aligned(mask, rank), aligned(self, rank));
  call.returns(call.in_place() ? self.value.copy_(filled) : filled);
}

const RegisterRules pointwise_rules({
    {{"__irshift__.Scalar",   "__irshift__.Tensor",   "__ilshift__.Scalar",
      "__ilshift__.Tensor",   "__lshift__.Scalar",    "__lshift__.Tensor",
      "__rshift__.Scalar",    "__rshift__.Tensor",    "_add_relu.Scalar",
      "_add_relu.Tensor",     "floor_divide",         "floor_divide.Scalar",
      "floor_divide_.Scalar", "floor_divide_.Tensor", "leaky_relu",
      "leaky_relu_",          "_conj_physical",       "hardswish",
      "hardswish_",           "rsub.Tensor",          "elu_backward",
      "hardshrink_backward",  "hardsigmoid_backward", "hardswish_backward",
      "hardtanh_backward",    "leaky_relu_backward",  "mish_backward",
      "softplus_backward",    "softshrink_backward",  "_masked_scale"},
     pointwise},
    {{"heaviside", "heaviside_", "complex", "polar", "_prelu_kernel"}, same_dtypes},
    {{"lerp.Tensor", "lerp_.Tensor", "lerp.Scalar", "lerp_.Scalar"}, lerp},
    {{"gelu_backward", "_prelu_kernel_backward", "_dirichlet_grad", "_standard_gamma_grad",
      "rrelu_with_noise_backward", "native_dropout_backward"},
     same_shapes},
    {{"fill.Scalar", "fill_.Scalar", "zero", "zero_"}, unchanged},
    {{"fill.Tensor", "fill_.Tensor"}, fill_with_tensor},
    {{"copy", "copy_"}, copy},
    {{"masked_fill.Tensor", "masked_fill_.Tensor"}, masked_fill_with_tensor},
});

}  // namespace

void pointwise(Call& call) {
  Operands operands = tensors_of(call);
  if (operands.size() == 1) {
    return run_aligned(call, operands, 0);
  }
  const int64_t rank = largest_rank(call, operands);
  if (std::ranges::any_of(operands, [](auto& x) { return x.batched && x.rank() == 0; })) {
    gather_on_one_device(call, operands);
    const at::ScalarType dtype = promoted_dtype(call, operands, /*with_batch=*/false);
    if (dtype != promoted_dtype(call, operands, /*with_batch=*/true)) {
      return run_in_dtype(call, operands, rank, dtype);
    }
  }
  run_aligned(call, operands, rank);
}

}  // namespace torchext::rules
