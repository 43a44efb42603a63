// A shared filter sees the batch as more images. A filter per example makes each example a group.
#include <ATen/OpMathType.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/convolution_backward.h>

#include "rules/support.h"

namespace torchext::rules {
namespace {

struct Geometry {
  // `first` is the position of the stride among the arguments.
  Geometry(Call& call, size_t first)
      : stride(call.shape(first)),
        padding(call.shape(first + 1)),
        dilation(call.shape(first + 2)),
        output_padding(call.shape(first + 4)),
        transposed(call[first + 3].toBool()),
        groups(call[first + 5].toSymInt()) {}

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

const SymInt& on_axis(const Shape& values, int64_t d, int64_t rank) {
  TORCH_CHECK(values.size() == 1 || std::ssize(values) == rank,
              "convolution: stride, padding and dilation need 1 or ", rank, " numbers");
  return values[values.size() > 1 ? d : 0];
}

// What the filter sees at each position: ...,C,(image) -> ...,C,(taps),(positions)
Tensor windows(const Geometry& geometry, Tensor input, SymIntArrayRef filter) {
  const int64_t rank = filter.size() - 2, first = input.dim() - rank;
  Shape padding;
  for (int64_t d = rank - 1; d >= 0; --d) {
    padding.append(2, on_axis(geometry.padding, d, rank));
  }
  input = at::constant_pad_nd_symint(input, padding);
  for (int64_t d = 0; d < rank; ++d) {
    const SymInt dilation = on_axis(geometry.dilation, d, rank);
    const SymInt reach = (filter[2 + d] - 1) * dilation + 1;
    input = input
                .unfold(first + d, reach.guard_int(__FILE__, __LINE__),
                        on_axis(geometry.stride, d, rank).guard_int(__FILE__, __LINE__))
                .slice_symint(-1, 0, reach, dilation);
  }
  return input.movedim(dims_between(first + rank, input.dim()), dims_between(first, first + rank));
}

// A network's first layer has few input channels, which leaves the kernels' vectors nearly empty.
// With many filters for the same images, unfolding those once is quicker. A call that the kernel
// might refuse is left to it.
bool prefers_product(const Geometry& geometry, const Tensor& images, const Tensor& filters,
                     const Tensor& bias) {
  const auto fits = [&](const Tensor& other) {
    return other.is_cpu() && other.scalar_type() == filters.scalar_type() &&
           !other.unsafeGetTensorImpl()->has_symbolic_sizes_strides() && other.numel() > 0;
  };
  if (!filters.is_floating_point() || !fits(filters) || !fits(images) || !images.is_contiguous() ||
      !filters.is_contiguous() || images.size(1) != filters.size(1) ||
      (bias.defined() && !(fits(bias) && bias.dim() == 1 && bias.size(0) == filters.size(0)))) {
    return false;
  }
  const int64_t rank = filters.dim() - 2;
  SymInt positions = 1;
  for (int64_t d = 0; d < rank; ++d) {
    const SymInt stride = on_axis(geometry.stride, d, rank),
                 pad = on_axis(geometry.padding, d, rank),
                 dilation = on_axis(geometry.dilation, d, rank);
    const SymInt room = images.size(2 + d) + 2 * pad - (filters.size(2 + d) - 1) * dilation - 1;
    if (stride < 1 || pad < 0 || dilation < 1 || room < 0 ||
        on_axis(geometry.output_padding, d, rank) != 0) {
      return false;
    }
    positions *= room / stride + 1;
  }
  const int64_t patch = filters.numel() / filters.size(0);
  return takes(Shortcut::kUnfolding, filters.size(1) <= 3 && 4 * patch <= filters.size(0) &&
                                         2 * patch <= positions && !may_need_gradient(images));
}

// N,C,(image) x O,C,(taps) -> N,O,(positions). In at least float32, since each image's share of the
// filters' gradient is rounded before they are summed.
Tensor product_with_windows(const Geometry& geometry, const Tensor& images, const Tensor& filters,
                            const Tensor& bias) {
  const int64_t rank = filters.dim() - 2;
  const at::ScalarType wide = at::toOpMathType(filters.scalar_type());
  const Tensor seen = windows(geometry, images.to(wide), filters.sym_sizes());
  Tensor patches = seen.flatten(2 + rank).flatten(1, 1 + rank), rows = filters.to(wide).flatten(1);
  if (bias.defined()) {
    // As one more tap, which always sees 1, it takes no pass over the output or its gradient.
    patches = at::constant_pad_nd(patches, {0, 0, 0, 1}, 1);
    rows = at::cat({rows, bias.to(wide).unsqueeze(1)}, 1);
  }
  const Tensor output = rows.expand({images.size(0), -1, -1}).bmm(patches);
  return output.to(filters.scalar_type()).unflatten(2, seen.sizes().slice(2 + rank));
}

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

// oneDNN's low-precision kernels read channels in pairs. They complete an odd count with the next
// group's first channel and a weight of zero, which lets that example's NaN or inf through. A
// derivative reads the output channels so. This is no shortcut, and has no switch.
bool pairs_would_span_groups(const Tensor& images, const Tensor& filters, const SymInt& groups) {
  return can_widen(images, filters) && groups > 0 &&
         (filters.sym_size(1) % 2 != 0 || filters.sym_size(0) / groups % 2 != 0);
}

void convolution(Call& call) {
  enum { kInput, kWeight, kBias, kStride, kGroups = 8 };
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
  const Geometry geometry(call, kStride);
  // With one input and one group, the examples are simply more output channels.
  const bool grouped = input.batched || groups != 1 || geometry.transposed;
  // B,N,C -> N,(B*C)
  Tensor images = grouped ? merge_into(call.batched(input), 1) : input.value;
  Tensor filters = merge_into(weight.value, 0);
  Tensor biases = bias.defined() ? merge_into(call.batched(bias), 0).contiguous() : Tensor();
  if (!grouped && prefers_product(geometry, images, filters, biases)) {
    const Tensor output = product_with_windows(geometry, images, filters, biases);
    return call.returns(split_out(output, 1, call.batch_size));
  }
  const at::ScalarType dtype = filters.scalar_type();
  const SymInt all_groups = grouped ? groups * call.batch_size : groups;
  const bool widened = (!biases.defined() || biases.scalar_type() == dtype) &&
                       (prefers_widening(images, filters) ||
                        (grouped && pairs_would_span_groups(images, filters, all_groups)));
  for (Tensor* tensor : {&images, &filters, &biases}) {
    *tensor = widened && tensor->defined() ? tensor->to(at::kFloat) : *tensor;
  }
  const bool channels_last =
      prefers_channels_last(images, filters, geometry.transposed, all_groups);
  // The backward of these views gives the gradient the images' layout again.
  call[kInput] = channels_last ? images.flatten(1).view_as(images) : images;
  call[kWeight] = channels_last ? filters.contiguous(at::MemoryFormat::ChannelsLast) : filters;
  call[kBias] = biases.defined() ? biases : call[kBias];
  call[kGroups] = all_groups;
  call.run();
  Tensor& output = call.result();
  // The layout must not show, since the function may `view` the result.
  output = channels_last ? output.contiguous() : output;
  output = split_out(widened ? output.to(dtype) : output, 1, call.batch_size);
}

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

// B,N,O,(positions) x B,N,C,(positions) -> B,O,C,(taps)
Tensor weight_gradient_by_unfolding(const Geometry& geometry, const Tensor& grad,
                                    const Tensor& input, SymIntArrayRef filter) {
  const int64_t rank = filter.size() - 2;
  // B,(C*taps),(N*positions)
  const Tensor patches =
      windows(geometry, input, filter).movedim(1, 2 + rank).flatten(2 + rank).flatten(1, 1 + rank);
  const Tensor rows = grad.transpose(1, 2).flatten(2);
  const Tensor product =
      tiles_would_span_rows(rows, patches, rows.sym_size(2))
          ? rows.to(at::kFloat).bmm(patches.to(at::kFloat).mT()).to(rows.scalar_type())
          : rows.bmm(patches.mT());
  return product.unflatten_symint(2, filter.slice(1));
}

void convolution_backward(Call& call) {
  const Operand input = call.operand(1), weight = call.operand(2);
  check_rank(call, 2, 3, 5);
  check_rank(call, 0, weight.rank(), weight.rank());
  check_rank(call, 1, weight.rank(), weight.rank());
  const Tensor grad = call.batched(0);
  const Geometry geometry(call, 4);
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
    Tensor filters =
        weight.batched ? merge_into(weight.value, 0) : placeholder(grad, weight.shape(), size);
    Tensor images = merge_into(call.batched(input), 1), grads = merge_into(grad, 1);
    const SymInt all_groups = geometry.groups * size;
    const bool widened = grad.scalar_type() == images.scalar_type() &&
                         ((weight.batched && prefers_widening(images, filters)) ||
                          pairs_would_span_groups(images, filters, all_groups));
    for (Tensor* tensor : {&images, &filters, &grads}) {
      *tensor = widened ? tensor->to(at::kFloat) : *tensor;
    }
    const bool channels_last =
        weight.batched && prefers_channels_last(images, filters, geometry.transposed, all_groups);
    auto [of_input, of_weight, _] = geometry.backward(
        grads, images, channels_last ? filters.contiguous(at::MemoryFormat::ChannelsLast) : filters,
        size, grouped_input, wanted[1]);
    for (Tensor* result : {&of_input, &of_weight}) {
      *result = channels_last && result->defined() ? result->contiguous() : *result;
      *result = widened && result->defined() ? result->to(grad.scalar_type()) : *result;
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

// A filter of one tap is a matrix product, which sums over either count of channels.
Rule with_images_apart(size_t position, size_t of_groups, Rule rule) {
  return [=](Call& call) {
    const Operand filter = call.operand(position);
    const SymInt groups = call[of_groups].toSymInt();
    const auto spans = [&](const SymInt& length) {
      return tiles_would_span_rows(call.operand(0).value, filter.value, length);
    };
    const auto is_one = [](const SymInt& size) { return size.maybe_as_int() == 1; };
    const bool mixes = filter.rank() > 2 && std::ranges::all_of(filter.shape().slice(2), is_one) &&
                       groups > 0 &&
                       (spans(filter.shape()[0] / groups) || spans(filter.shape()[1]));
    mixes ? in_float32(call, rule) : rule(call);
  };
}

const RegisterRules convolution_rules({
    {{"convolution", "_convolution"}, with_images_apart(1, 8, convolution)},
    {{"convolution_backward"}, with_images_apart(2, 9, convolution_backward)},
});

}  // namespace
}  // namespace torchext::rules
