// What CUDA's kernels can take. See Note [Limits].
//
// A forward operator has its backward's limits too, since autograd below the level repeats the
// pieces. The kernels that are not here loop or cut their work themselves.
#include "rules/support.h"

namespace torchext::rules {
namespace {

// Of a grid's y and z, and of an `int` offset.
constexpr int64_t kGrid = 65535, kInt32 = std::numeric_limits<int32_t>::max();

// These must bear with any arguments. The rule or the kernel will refuse the wrong ones.

SymInt product(SymIntArrayRef sizes) {
  return c10::multiply_integers(sizes);
}

// Of one example's dimensions, without the last `count`.
SymInt leading(const Operand& operand, size_t count) {
  const SymIntArrayRef shape = operand.shape();
  return product(shape.slice(0, shape.size() - std::min(count, shape.size())));
}

SymInt size_of(const Operand& operand, int64_t dim) {
  const int64_t rank = operand.rank();
  return -rank <= dim && dim < rank ? operand.shape()[dim < 0 ? dim + rank : dim] : 1;
}

// The elements of the largest argument, or of a result with `returned`. A shared weight does not
// grow with the batch.
Load elements(Call& call, SymInt returned = 0) {
  for (size_t i = 0; i < call.arity(); ++i) {
    if (call.is_tensor(i) && (call.operand(i).batched || call.name_of_argument(i) != "weight")) {
      returned = returned.max(leading(call.operand(i), 0));
    } else if (call.name_of_argument(i) == "input_size") {
      returned = returned.max(product(call.shape(i)));
    }
  }
  return {returned, kInt32};
}

// For a pool, a pad or a resizing, forward or backward.
Load image_elements(Call& call) {
  const Operand images = call.operand(0);
  if (const int i = call.find("output_size"); i >= 0) {
    const Shape sizes = call.shape(i);
    return elements(call, leading(images, sizes.size()) * product(sizes));
  }
  if (call.find("grad_output") >= 0 || call.find("padding") < 0) {
    return elements(call);
  }
  // A pad has two entries for each dimension. A pool's padding adds at most one position to each.
  const Shape padding = call.shape(call.find("padding"));
  const bool pools = call.find("kernel_size") >= 0;
  const int64_t count = pools ? images.rank() - 2 : padding.size() / 2;
  SymInt returned = leading(images, std::max<int64_t>(count, 0));
  for (int64_t d = 0; d < count; ++d) {
    returned *= size_of(images, -1 - d) + (pools ? 1 : padding[2 * d] + padding[2 * d + 1]);
  }
  return elements(call, returned);
}

Loads images(Call& call) {
  return {image_elements(call)};
}

// N and C are the grid's y and z, and the batch joins whichever comes first.
Loads images_in_a_grid(Call& call) {
  return {image_elements(call), {size_of(call.operand(0), 0), kGrid}};
}

// The depthwise kernels have no 64-bit form, and the groups that examples become may select them.
Loads convolution_sizes(Call& call) {
  const Operand input = call.operand(0), weight = call.operand(1);
  const Shape stride = call.shape(3), padding = call.shape(4);
  const bool transposed = call[6].toBool();
  const auto entry = [](const Shape& values, size_t d) {
    return values.empty() ? SymInt(1) : values[std::min(d, values.size() - 1)];
  };
  SymInt returned = size_of(input, 0) *
                    (transposed ? size_of(weight, 1) * call[8].toSymInt() : size_of(weight, 0));
  for (int64_t d = 0; d < input.rank() - 2; ++d) {
    const SymInt size = size_of(input, 2 + d), step = entry(stride, d).max(1);
    returned *= transposed ? size * step + size_of(weight, 2 + d) * entry(call.shape(5), d)
                           : (size + 2 * entry(padding, d) - 1) / step + 1;
  }
  return {elements(call, returned)};
}

Loads argument_sizes(Call& call) {
  return {elements(call)};
}

// The backward's grid is (N, groups).
Loads groups_in_a_grid(Call& call) {
  return {{call[call.find("group")].toSymInt(), kGrid}};
}

// Past 65,536 rows, the parameters' gradients go through a buffer that is sized by the weight's
// last dimension alone, and so may be overrun.
Loads layer_norm_sizes(Call& call) {
  const auto is_trained = [&](size_t i) {
    return call.is_tensor(i) && may_need_gradient(call.operand(i).value);
  };
  const size_t rank = call.shape(1).size();
  const bool overruns = is_trained(2) ? rank > 1 : is_trained(3);
  return {elements(call), {overruns ? leading(call.operand(0), rank) : 0, kGrid}};
}

// Dimension `dim` of the argument `name` is the grid's y or z.
Limit in_a_grid(const char* name, int64_t dim) {
  return
      [=](Call& call) -> Loads { return {{size_of(call.operand(call.find(name)), dim), kGrid}}; };
}

// Of all the stacks, which broadcast.
SymInt matrices_in(Call& call, size_t first, size_t count) {
  SymInt matrices = 1;
  for (int64_t dim = -3;
       dim >= -std::max(call.operand(first).rank(), call.operand(first + count - 1).rank());
       --dim) {
    matrices *=
        size_of(call.operand(first), dim).max(size_of(call.operand(first + count - 1), dim));
  }
  return matrices;
}

Limit matrices(size_t stacks, int64_t most) {
  return [=](Call& call) -> Loads { return {{matrices_in(call, 0, stacks), most}}; };
}

// The backward holds every difference of two rows.
Loads differences(Call& call) {
  const size_t first = call.find("x1");
  const Operand one = call.operand(first), other = call.operand(first + 1);
  const bool all = first || may_need_gradient(one.value) || may_need_gradient(other.value);
  return {{matrices_in(call, first, 2) * size_of(one, -2) * size_of(other, -2) *
               (all ? size_of(one, -1) : 1),
           kInt32}};
}

// A weight that all examples share keeps its own number of groups.
Loads expert_groups(Call& call) {
  const Operand a = call.operand(0), b = call.operand(1);
  const bool stacked = a.rank() == b.rank() || (a.rank() == 3 ? a : b).batched;
  return {{stacked && call.is_tensor(2) ? size_of(call.operand(2), 0) : 0, kMostExpertGroups}};
}

const RegisterLimits cuda_limits({
    {{"avg_pool2d", "avg_pool2d_backward", "_adaptive_avg_pool2d", "_adaptive_avg_pool2d_backward",
      "_adaptive_avg_pool3d", "_adaptive_avg_pool3d_backward", "max_pool2d_with_indices",
      "max_pool2d_with_indices_backward", "adaptive_max_pool2d", "adaptive_max_pool2d_backward",
      "adaptive_max_pool3d", "adaptive_max_pool3d_backward", "max_unpool2d"},
     images},
    {{"reflection_pad2d", "reflection_pad2d_backward", "reflection_pad3d",
      "reflection_pad3d_backward", "replication_pad2d", "replication_pad2d_backward",
      "replication_pad3d", "replication_pad3d_backward"},
     images},
    {{"upsample_nearest1d", "upsample_nearest1d_backward", "upsample_nearest2d",
      "upsample_nearest2d_backward", "upsample_nearest3d", "upsample_nearest3d_backward",
      "_upsample_nearest_exact1d", "_upsample_nearest_exact1d_backward",
      "_upsample_nearest_exact2d", "_upsample_nearest_exact2d_backward",
      "_upsample_nearest_exact3d", "_upsample_nearest_exact3d_backward", "upsample_bilinear2d",
      "upsample_bilinear2d_backward", "upsample_trilinear3d", "upsample_trilinear3d_backward"},
     images},
    {{"reflection_pad1d", "reflection_pad1d_backward", "replication_pad1d",
      "replication_pad1d_backward", "fractional_max_pool2d", "fractional_max_pool2d_backward",
      "fractional_max_pool3d", "fractional_max_pool3d_backward"},
     images_in_a_grid},
    {{"cudnn_grid_sampler", "cudnn_grid_sampler_backward"}, in_a_grid("self", 0)},
    {{"convolution", "_convolution"}, convolution_sizes},
    {{"convolution_backward", "native_layer_norm_backward", "nll_loss2d_forward",
      "nll_loss2d_backward"},
     argument_sizes},
    {{"native_group_norm", "native_group_norm_backward"}, groups_in_a_grid},
    {{"native_layer_norm"}, layer_norm_sizes},
    {{"_scaled_dot_product_flash_attention", "_scaled_dot_product_flash_attention_backward",
      "_scaled_dot_product_efficient_attention", "_scaled_dot_product_efficient_attention_backward",
      "_scaled_dot_product_cudnn_attention", "_scaled_dot_product_cudnn_attention_backward",
      // For the tests, as it shares their rule.
      "_scaled_dot_product_flash_attention_for_cpu",
      "_scaled_dot_product_flash_attention_for_cpu_backward"},
     in_a_grid("query", 0)},
    {{"_ctc_loss.Tensor", "_ctc_loss_backward.Tensor"}, in_a_grid("log_probs", 1)},
    // cuSOLVER documents no limit. Its eigensolver is reported to fail near 32,768 matrices.
    {{"_linalg_eigh"}, matrices(1, 1 << 14)},
    {{"cholesky_solve", "_cholesky_solve_helper"}, matrices(2, kGrid)},
    {{"_cdist_forward", "_cdist_backward"}, differences},
    {{"_grouped_mm"}, expert_groups},
});

}  // namespace
}  // namespace torchext::rules
