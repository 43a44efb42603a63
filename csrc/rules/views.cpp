#include <ATen/ExpandUtils.h>
#include <ATen/InferSize.h>
#include <ATen/TensorUtils.h>

#include "rules/support.h"

namespace torchext::rules {
namespace {

// The strides that an example would have on its own, in the same order of dimensions.
Shape strides_alone(const Tensor& value) {
  const auto sizes = value.sym_sizes().slice(1), strides = value.sym_strides().slice(1);
  Shape alone(strides.begin(), strides.end());
  for (size_t d = 0; d < sizes.size(); ++d) {
    if (value.sym_stride(0) > 0 && value.sym_size(0) > 1 &&
        strides[d] >= value.sym_stride(0) * value.sym_size(0)) {
      alone[d] = strides[d] / value.sym_size(0);
    }
  }
  return alone;
}

void view(Call& call) {
  const Operand self = call.operand(0);
  const auto shape = at::infer_size_dv(call.shape(1), c10::multiply_integers(self.shape()));
  const Shape physical = call.batch_of(shape);
  const auto viewable = [&](SymIntArrayRef strides) {
    return at::detail::computeStride(self.shape(), strides, shape).has_value();
  };
  // The batch may lie between an example's dimensions, and so block a view that a loop could make.
  if (!self.value.is_contiguous() && !viewable(self.value.sym_strides().slice(1)) &&
      viewable(strides_alone(self.value))) {
    const Tensor copy = self.value.reshape_symint(physical);
    call.stands_in_for_view(copy, self.value);
    return call.returns(copy);
  }
  call[1] = SymIntArrayRef(physical);
  call.run();
}

void reshape(Call& call) {
  call.returns(call.batched(0).reshape_symint(call.batch_of(
      at::infer_size_dv(call.shape(1), c10::multiply_integers(call.operand(0).shape())))));
}

// `expand` and `repeat`, which may add leading dimensions. `first` is what happens to the batch.
void grow(Call& call, const SymInt& first) {
  const Operand self = call.operand(0);
  Shape sizes = call.shape(1);
  const int64_t rank = sizes.size();
  TORCH_CHECK(rank >= self.rank(), call.op.operator_name().name, ": ", rank,
              " sizes are too few for a tensor of shape ", self.shape());
  for (int64_t d = 0; d < rank - self.rank(); ++d) {
    TORCH_CHECK(sizes[d] >= 0, call.op.operator_name().name, ": a new dimension cannot have size ",
                sizes[d]);
  }
  sizes.insert(sizes.begin(), first);
  call[0] = pad_rank(self.value, rank);
  call[1] = SymIntArrayRef(sizes);
  call.run();
}

void permute(Call& call) {
  const int64_t rank = call.operand(0).rank();
  at::DimVector order{0};
  for (const int64_t dim : call[1].toDimVector()) {
    order.push_back(physical_dim(dim, rank));
  }
  call[1] = at::IntArrayRef(order);
  call.run();
}

void transpose_matrix(Call& call) {
  check_rank(call, 0, 0, 2);
  const Tensor self = call.batched(0);
  call.returns(self.dim() == 3 ? self.transpose(1, 2) : self.alias());
}

void unsqueeze(Call& call) {
  call[1] = physical_dim(call[1].toInt(), call.operand(0).rank() + 1);
  call.run();
}

void squeeze(Call& call) {
  const Operand self = call.operand(0);
  at::DimVector dims = call.arity() == 1 ? dims_between(0, self.rank())
                       : call[1].isInt() ? at::DimVector{call[1].toInt()}
                                         : call[1].toDimVector();
  for (int64_t& dim : dims) {
    dim = physical_dim(dim, self.rank());
  }
  call.returns(self.rank() == 0 ? self.value.alias() : self.value.squeeze(dims));
}

void unfold(Call& call) {
  if (call.operand(0).rank() > 0) {
    return along_dims(call, {});
  }
  TORCH_CHECK(call[2].toInt() <= 1, "unfold: a tensor with no dimensions has at most one element");
  call.returns(call.batched(0).unsqueeze(1).narrow(1, 0, call[2].toInt()));
}

// The last dimension must be the example's own.
void reinterpret(Call& call) {
  const Operand self = call.operand(0);
  const bool same_width =
      call.arity() == 2 && c10::elementSize(call[1].toScalarType()) == self.value.itemsize();
  check_rank(call, 0, same_width ? 0 : 1, self.rank());
  const bool batch_is_in_the_way =
      !same_width && !self.value.is_contiguous() && strides_alone(self.value).back() == 1 &&
      (self.value.sym_stride(-1) != 1 || self.value.sym_stride(0) % 2 != 0);
  if (batch_is_in_the_way) {
    call[0] = self.value.contiguous();
    call.stands_in_for_view(call[0].toTensor(), self.value);
  }
  call.run();
}

// One more than the largest offset of any element.
SymInt extent(SymIntArrayRef sizes, SymIntArrayRef strides) {
  SymInt end = 1;
  for (size_t d = 0; d < sizes.size(); ++d) {
    if (sizes[d] == 0) {
      return 0;
    }
    end += (sizes[d] - 1) * strides[d];
  }
  return end;
}

void as_strided(Call& call) {
  const Operand self = call.operand(0);
  const Shape sizes = call.shape(1);
  Shape strides = call.shape(2);
  TORCH_CHECK(sizes.size() == strides.size(), "as_strided: size and stride differ in length");
  const SymInt start = self.value.sym_storage_offset(), step = self.value.sym_stride(0);
  const SymInt offset = call.arity() < 4 || call[3].isNone() ? start : call[3].toSymInt();
  const SymInt own = extent(self.shape(), self.value.sym_strides().slice(1));
  const bool apart = call.batch_size <= 1 || step >= own;
  if (!apart || offset < start || offset + extent(sizes, strides) > start + own) {
    call.separate("reaches memory that is not one example's alone");
  }
  strides.insert(strides.begin(), step);
  call.returns(self.value.as_strided_symint(call.batch_of(sizes), strides, offset));
}

void new_strided(Call& call) {
  const Shape sizes = call.shape(1);
  Shape strides = call.shape(2);
  TORCH_CHECK(sizes.size() == strides.size(),
              "new_empty_strided: size and stride differ in length");
  strides.insert(strides.begin(), extent(sizes, strides));
  call[1] = SymIntArrayRef(call.batch_of(sizes));
  call[2] = SymIntArrayRef(strides);
  call.run();
}

// The gradient of a view: zeros of shape `input_sizes`, with the incoming gradient in its place.
void view_backward(Call& call) {
  const Shape sizes = call.shape(1);
  if (sizes.empty()) {
    return call.returns(flatten_examples(call.batched(0)).sum(1));
  }
  for (size_t i = 2; i < call.arity(); ++i) {
    if (call.name_of_argument(i).starts_with("dim")) {
      call[i] = physical_dim(call[i].toInt(), sizes.size());
    }
  }
  call[1] = SymIntArrayRef(call.batch_of(sizes));
  call.run();
}

// A copy of `self` with `src` in the place of one of its views.
void view_scatter(Call& call) {
  const int64_t rank = call.operand(0).rank();
  for (size_t i = 2; i < call.arity(); ++i) {
    if (call.name_of_argument(i).starts_with("dim")) {
      call[i] = c10::maybe_wrap_dim(call[i].toInt(), rank, /*wrap_scalar=*/false) + 1;
    }
  }
  // These kernels copy the strides too, and examples must not share memory.
  call[0] = call.batched(0).contiguous();
  call[1] = call.batched(1);
  call.run();
}

const RegisterRules view_rules({
    {{"alias", "detach", "_conj", "_neg_view", "view_as_real", "_fw_primal", "lift", "lift_fresh"},
     unchanged},
    {{"select.int", "slice.Tensor", "diagonal", "split.Tensor", "split_with_sizes", "unbind.int",
      "unsafe_split.Tensor", "unsafe_split_with_sizes"},
     along({.takes_scalars = false})},
    {{"transpose.int"}, along({})},
    {{"view"}, view},
    {{"_unsafe_view", "_reshape_alias"}, reshape},
    {{"expand"}, [](Call& call) { grow(call, call.batch_size); }},
    {{"repeat"}, [](Call& call) { grow(call, 1); }},
    {{"permute"}, permute},
    {{"t"}, transpose_matrix},
    {{"unsqueeze"}, unsqueeze},
    {{"squeeze", "squeeze.dim", "squeeze.dims"}, squeeze},
    {{"unfold"}, unfold},
    {{"view.dtype", "view_as_complex"}, reinterpret},
    {{"as_strided"}, as_strided},
    {{"new_empty_strided"}, new_strided},
    {{"select_backward", "slice_backward", "diagonal_backward", "unfold_backward"}, view_backward},
    {{"select_scatter", "slice_scatter", "diagonal_scatter"}, view_scatter},
});

}  // namespace
}  // namespace torchext::rules
