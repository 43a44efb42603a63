// A shared filter sees the batch as more images. A filter per example makes each example a group.
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/convolution_backward.h>

#include "rules/support.h"

namespace torchext::rules {
namespace {

// oneDNN has fast grouped kernels for contiguous images only if each group's channels fill its
// vectors. With the channels last any number will do, which repays the changes of layout.
bool prefers_channels_last(const Tensor& images, const Tensor& filters, bool transposed,
                           const SymInt& groups) {
  if (!images.is_cpu() || images.dim() != 4 || transposed || groups == 1 ||
      !images.is_contiguous() || !filters.is_contiguous()) {
    return false;
  }
  const SymInt in = filters.sym_size(1), out = filters.sym_size(0) / groups;
  const bool ragged =
      at::isReducedFloatingType(filters.scalar_type())
          ? in > 1 && (in % 16 != 0 || out % 16 != 0)
          : filters.scalar_type() == at::kFloat && in > 3 && (in % 8 != 0 || out % 8 != 0);
  return takes(Shortcut::kChannelsLast, ragged && filters.sym_size(2) * filters.sym_size(3) > 1);
}

void convolution(Call& call) {
  enum { kInput, kWeight, kBias, kTransposed = 6, kGroups = 8 };
  const Operand input = call.operand(kInput), weight = call.operand(kWeight),
                bias = call.operand(kBias);
  check_rank(call, kWeight, 3, 5);
  check_rank(call, kInput, weight.rank(), weight.rank());
  const SymInt groups = call[kGroups].toSymInt();
  if (!weight.batched) {
    // B,N,C -> (B*N),C
    call[kInput] = input.batched ? merge_into(input.value, 0) : input.value;
    call[kBias] = bias.batched ? IValue() : call[kBias];
    call.run();
    Tensor& output = call.result();
    output = input.batched ? split_out(output, 0, call.batch_size) : output;
    if (bias.batched) {
      TORCH_CHECK(bias.rank() == 1 && bias.shape()[0] == output.sym_size(1 + input.batched),
                  "convolution: a bias of shape ", bias.shape(), " does not fit the weight");
      output = output.add(pad_rank_right(bias.value.unsqueeze(1), input.rank()));
    }
    return;
  }
  // With one input and one group, the examples are simply more output channels.
  if (input.batched || groups != 1 || call[kTransposed].toBool()) {
    // B,N,C -> N,(B*C)
    call[kInput] = merge_into(call.batched(input), 1);
    call[kGroups] = groups * call.batch_size;
  }
  call[kWeight] = merge_into(weight.value, 0);
  if (bias.defined()) {
    call[kBias] = merge_into(call.batched(bias), 0).contiguous();
  }
  const Tensor images = call.operand(kInput).value, filters = call[kWeight].toTensor();
  const bool channels_last =
      prefers_channels_last(images, filters, call[kTransposed].toBool(), call[kGroups].toSymInt());
  if (channels_last) {
    // The backward of these views gives the gradient the images' layout again.
    call[kInput] = images.flatten(1).view_as(images);
    call[kWeight] = filters.contiguous(at::MemoryFormat::ChannelsLast);
  }
  call.run();
  // The layout must not show, since the function may `view` the result.
  call.result() =
      split_out(channels_last ? call.result().contiguous() : call.result(), 1, call.batch_size);
}

struct Geometry {
  explicit Geometry(Call& call)
      : stride(call.shape(4)),
        padding(call.shape(5)),
        dilation(call.shape(6)),
        output_padding(call.shape(8)),
        transposed(call[7].toBool()),
        groups(call[9].toSymInt()) {}

  std::tuple<Tensor, Tensor, Tensor> backward(const Tensor& grad, const Tensor& input,
                                              const Tensor& weight, const SymInt& copies,
                                              bool of_input, bool of_weight) const {
    return at::convolution_backward_symint(grad, input, weight, std::nullopt, stride, padding,
                                           dilation, transposed, output_padding, groups * copies,
                                           {of_input, of_weight, false});
  }

  Shape stride, padding, dilation, output_padding;
  bool transposed;
  SymInt groups;
};

// For an argument of which only the shape matters.
Tensor placeholder(const Tensor& like, SymIntArrayRef shape, const SymInt& copies) {
  Shape sizes(shape);
  sizes[0] *= copies;
  return like.new_zeros({1}).expand_symint(sizes);
}

// On the CPU a grouped convolution pays for every group's filter, which hurts when the images are
// small. Unfolding wins when its patches take no more room than the gradients do.
bool prefers_unfolding(const Geometry& geometry, const Tensor& grad, SymIntArrayRef filter) {
  const SymInt positions = grad.sym_size(1) * c10::multiply_integers(grad.sym_sizes().slice(3));
  const SymInt patch = c10::multiply_integers(filter.slice(1));
  return grad.is_cpu() && !geometry.transposed && geometry.groups == 1 &&
         takes(Shortcut::kUnfolding, positions <= filter[0] || patch <= filter[0]);
}

// B,N,O,(positions) x B,N,C,(positions),(taps) -> B,O,C,(taps)
Tensor weight_gradient_by_unfolding(const Geometry& geometry, const Tensor& grad, Tensor input,
                                    SymIntArrayRef filter) {
  const int64_t rank = filter.size() - 2;
  const auto along = [rank](const Shape& values, int64_t d) {
    TORCH_CHECK(values.size() == 1 || std::ssize(values) == rank,
                "convolution_backward: stride, padding and dilation need 1 or ", rank, " numbers");
    return values[values.size() > 1 ? d : 0];
  };
  Shape padding;
  for (int64_t d = rank - 1; d >= 0; --d) {
    padding.append(2, along(geometry.padding, d));
  }
  input = at::constant_pad_nd_symint(input, padding);
  at::DimVector order{0, 2};
  for (int64_t d = 0; d < rank; ++d) {
    const SymInt dilation = along(geometry.dilation, d), reach = (filter[2 + d] - 1) * dilation + 1;
    input = input
                .unfold(3 + d, reach.guard_int(__FILE__, __LINE__),
                        along(geometry.stride, d).guard_int(__FILE__, __LINE__))
                .slice_symint(-1, 0, reach, dilation);
    order.push_back(3 + rank + d);
  }
  order.push_back(1);
  order.append(dims_between(3, 3 + rank));
  const Tensor patches = input.permute(order).flatten(2 + rank).flatten(1, 1 + rank);
  return grad.transpose(1, 2).flatten(2).bmm(patches.mT()).unflatten_symint(2, filter.slice(1));
}

void convolution_backward(Call& call) {
  const Operand input = call.operand(1), weight = call.operand(2);
  check_rank(call, 2, 3, 5);
  check_rank(call, 0, weight.rank(), weight.rank());
  check_rank(call, 1, weight.rank(), weight.rank());
  const Tensor grad = call.batched(0);
  const Geometry geometry(call);
  const SymInt& size = call.batch_size;
  const auto wanted = call[10].toBoolList();
  const bool grouped_input = wanted[0] && weight.batched;
  Tensor grad_input, grad_weight, grad_bias;
  if (wanted[0] && !weight.batched) {
    const Tensor images = placeholder(grad, input.shape(), size);
    grad_input = split_out(
        std::get<0>(geometry.backward(merge_into(grad, 0), images, weight.value, 1, true, false)),
        0, size);
  }
  if (wanted[1] && !grouped_input && prefers_unfolding(geometry, grad, weight.shape())) {
    grad_weight = weight_gradient_by_unfolding(geometry, grad, call.batched(input), weight.shape());
  } else if (grouped_input || wanted[1]) {
    const Tensor filters =
        weight.batched ? merge_into(weight.value, 0) : placeholder(grad, weight.shape(), size);
    const Tensor images = merge_into(call.batched(input), 1);
    const bool channels_last =
        weight.batched &&
        prefers_channels_last(images, filters, geometry.transposed, geometry.groups * size);
    auto [of_input, of_weight, _] = geometry.backward(
        merge_into(grad, 1), images,
        channels_last ? filters.contiguous(at::MemoryFormat::ChannelsLast) : filters, size,
        grouped_input, wanted[1]);
    for (Tensor* result : {&of_input, &of_weight}) {
      *result = channels_last && result->defined() ? result->contiguous() : *result;
    }
    grad_input = grouped_input ? split_out(of_input, 1, size) : grad_input;
    grad_weight = wanted[1] ? split_out(of_weight, 0, size) : grad_weight;
  }
  if (wanted[2]) {
    at::DimVector dims = dims_between(2, grad.dim());
    dims[0] = 1;
    grad_bias = grad.sum(dims);
  }
  call.returns(grad_input, grad_weight, grad_bias);
}

const RegisterRules registered({
    {{"convolution", "_convolution"}, convolution},
    {{"convolution_backward"}, convolution_backward},
});

}  // namespace
}  // namespace torchext::rules
