#include <ATen/ops/native_group_norm.h>
#include <ATen/ops/native_group_norm_backward.h>
#include <ATen/ops/native_layer_norm.h>
#include <ATen/ops/native_layer_norm_backward.h>

#include "rules/support.h"

namespace torchext::rules {
namespace {

// Batch and group normalization treat channels apart, so examples become channels:
// B,N,C,... -> N,(B*C),... for images, and B,C -> (B*C) for weights and statistics.
void as_channels(Call& call) {
  check_rank(call, 0, 2, call.operand(0).rank());
  std::vector<std::pair<Tensor, Tensor>> updated;
  const int training = call.find("training");
  for (size_t i = 0; i < call.arity(); ++i) {
    const std::string& name = call.name_of_argument(i);
    if (call.is_tensor(i)) {
      const Tensor value = call.batched(i);
      call[i] = merge_into(value, value.dim() > 2).contiguous();
      if (name.starts_with("running") && training >= 0 && call[training].toBool() &&
          !value.is_contiguous()) {
        updated.emplace_back(value, call[i].toTensor());
      }
    } else if (name == "C" || name == "group") {
      call[i] = call[i].toSymInt() * call.batch_size;
    }
  }
  call.run();
  for (const auto& [statistics, copy] : updated) {
    statistics.variable_data().copy_(copy.view_as(statistics));
  }
  edit_tensors(call.results(), [&](Tensor& result) {
    result = split_out(result, result.dim() > 1, call.batch_size);
  });
}

void check_normalized_shape(const Operand& operand, SymIntArrayRef shape, bool whole) {
  const int64_t extra = operand.defined() ? operand.rank() - static_cast<int64_t>(shape.size()) : 0;
  TORCH_CHECK(!operand.defined() ||
                  (extra >= 0 && !(whole && extra) && operand.shape().slice(extra) == shape),
              "layer_norm: shape ", operand.shape(), " does not fit normalized_shape ", shape);
}

// The kernel computes in the parameters' dtype when that is wider than the input's.
at::ScalarType widest(const Tensor& input, const Operand& weight, const Operand& bias) {
  const Operand& parameter = weight.defined() ? weight : bias;
  return parameter.defined() ? at::promoteTypes(input.scalar_type(), parameter.value.scalar_type())
                             : input.scalar_type();
}

void layer_norm(Call& call) {
  const Operand input = call.operand(0), weight = call.operand(2), bias = call.operand(3);
  const Shape shape = call.shape(1);
  check_normalized_shape(input, shape, /*whole=*/false);
  if (!weight.batched && !bias.batched) {
    return call.run();
  }
  check_normalized_shape(weight, shape, /*whole=*/true);
  check_normalized_shape(bias, shape, /*whole=*/true);
  if (call.batch_size.maybe_as_int() == 1) {
    // A chunk of one, whose parameters the kernel can apply itself.
    call[0] = call.batched(input);
    call[2] = weight.batched ? weight.value.squeeze(0) : call[2];
    call[3] = bias.batched ? bias.value.squeeze(0) : call[3];
    return call.run();
  }
  auto [output, mean, rstd] = at::native_layer_norm_symint(
      input.value.to(widest(input.value, weight, bias)), shape, {}, {}, call[4].toDouble());
  const int64_t rank = input.rank();
  output = weight.defined() ? output.mul(aligned(weight, rank)) : output;
  output = bias.defined() ? output.add(aligned(bias, rank)) : output;
  call.returns(output.to(input.value.scalar_type()), mean, rstd);
  if (!input.batched) {
    call.share_result(1);
    call.share_result(2);
  }
}

void layer_norm_backward(Call& call) {
  const Operand input = call.operand(1), weight = call.operand(5), bias = call.operand(6);
  const Shape shape = call.shape(2);
  const auto wanted = call[7].toBoolList();
  const int64_t rank = input.rank();
  const at::ScalarType dtype = widest(input.value, weight, bias);
  const Tensor grad = call.batched(0).to(dtype), x = call.batched(input).to(dtype);
  const Tensor mean = call.batched(3).contiguous(), rstd = call.batched(4).contiguous();
  const auto sum_rows = [&](const Tensor& terms) {
    const auto rows = dims_between(1, 1 + rank - shape.size());
    return rows.empty() ? terms.clone() : terms.sum(rows);
  };
  Tensor grad_input, grad_weight, grad_bias;
  if (wanted[0]) {
    const Tensor scaled = weight.batched ? grad.mul(aligned(weight, rank)) : grad;
    grad_input =
        std::get<0>(at::native_layer_norm_backward_symint(scaled, x, shape, mean, rstd,
                                                          weight.batched ? Tensor() : weight.value,
                                                          {}, {true, false, false}))
            .to(input.value.scalar_type());
  }
  if (wanted[1] && weight.defined()) {
    Tensor centred = x.sub(mean), scale = rstd;
    if (may_need_gradient(x)) {
      // The saved statistics have no history, so they take that of recomputed ones.
      const auto dims = dims_between(x.dim() - shape.size(), x.dim());
      centred = x.sub(x.mean(dims, true));
      const Tensor variance = centred.square().mean(dims, true);
      scale = rstd.pow(-2).add(variance.sub(variance.detach())).rsqrt();
    }
    grad_weight = sum_rows(centred.mul(scale).mul(grad)).to(weight.value.scalar_type());
  }
  if (wanted[2] && bias.defined()) {
    grad_bias = sum_rows(grad).to(bias.value.scalar_type());
  }
  call.returns(grad_input, grad_weight, grad_bias);
}

// `group` is a plain int, so `as_channels` would fix a symbolic batch size. These two then make the
// examples more images, and apply the parameters themselves.

// B,N,C,... -> B,N,C,HxW, by those three arguments, of which N is at `first`.
Tensor as_planes(Call& call, const Tensor& images, size_t first) {
  return images.reshape_symint({call.batch_size, call[first].toSymInt(), call[first + 1].toSymInt(),
                                call[first + 2].toSymInt()});
}

// To broadcast with B,N,C,HxW.
Tensor per_plane(const Operand& parameter, const Tensor& planes) {
  TORCH_CHECK(parameter.rank() == 1 && parameter.shape()[0] == planes.sym_size(2),
              "group_norm: shape ", parameter.shape(), " does not fit ", planes.sym_size(2),
              " channels");
  return aligned(parameter, 2).unsqueeze(-1);
}

void group_norm(Call& call) {
  if (!call.batch_size.is_symbolic()) {
    return as_channels(call);
  }
  const Operand weight = call.operand(1), bias = call.operand(2);
  const Tensor input = call.batched(0);
  const Tensor x = as_planes(call, input, 3).to(at::toOpMathType(input.scalar_type()));
  const Tensor images = x.flatten(0, 1).contiguous();
  auto [output, mean, rstd] =
      at::native_group_norm_symint(images, {}, {}, images.sym_size(0), images.sym_size(1),
                                   images.sym_size(2), call[6].toInt(), call[7].toDouble());
  output = output.view_as(x);
  output = weight.defined() ? output.mul(per_plane(weight, x)) : output;
  output = bias.defined() ? output.add(per_plane(bias, x)) : output;
  const at::ScalarType dtype = widest(input, weight, bias);
  call.returns(output.to(input.scalar_type()).reshape_as(input),
               split_out(mean.to(dtype), 0, call.batch_size),
               split_out(rstd.to(dtype), 0, call.batch_size));
}

void group_norm_backward(Call& call) {
  if (!call.batch_size.is_symbolic()) {
    return as_channels(call);
  }
  const Operand weight = call.operand(4);
  const Tensor input = call.batched(1);
  const at::ScalarType wide = at::toOpMathType(input.scalar_type());
  const at::ScalarType dtype = widest(input, weight, weight);
  const Tensor grad = as_planes(call, call.batched(0), 5).to(wide),
               x = as_planes(call, input, 5).to(wide);
  const Tensor mean = call.batched(2).to(wide), rstd = call.batched(3).to(wide);
  const int64_t groups = call[8].toInt();
  const auto wanted = call[9].toBoolList();
  Tensor grad_input, grad_weight, grad_bias;
  if (wanted[0]) {
    const auto folded = [](const Tensor& value) { return value.flatten(0, 1).contiguous(); };
    const Tensor images = folded(x);
    const Tensor scaled = weight.defined() ? grad.mul(per_plane(weight, x)) : grad;
    grad_input = std::get<0>(at::native_group_norm_backward_symint(
        folded(scaled), images, folded(mean), folded(rstd), {}, images.sym_size(0),
        images.sym_size(1), images.sym_size(2), groups, {true, false, false}));
    grad_input = grad_input.to(input.scalar_type()).reshape_as(input);
  }
  if (wanted[1]) {
    const Tensor grouped = x.unflatten_symint(2, {groups, x.sym_size(2) / groups});
    const Tensor normalized = grouped.sub(pad_rank_right(mean, 4)).mul(pad_rank_right(rstd, 4));
    grad_weight = normalized.flatten(2, 3).mul(grad).sum({1, 3}).to(dtype);
  }
  if (wanted[2]) {
    grad_bias = grad.sum({1, 3}).to(dtype);
  }
  call.returns(grad_input, grad_weight, grad_bias);
}

const RegisterRules normalization_rules({
    {{"native_batch_norm", "native_batch_norm_backward", "_native_batch_norm_legit",
      "_native_batch_norm_legit.no_stats", "_native_batch_norm_legit_no_training",
      "_native_batch_norm_legit_functional"},
     as_channels},
    {{"native_group_norm"}, group_norm},
    {{"native_group_norm_backward"}, group_norm_backward},
    {{"native_layer_norm"}, layer_norm},
    {{"native_layer_norm_backward"}, layer_norm_backward},
});

}  // namespace
}  // namespace torchext::rules
