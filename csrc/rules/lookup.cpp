// Gathering and scattering along one dimension, and embeddings.
#include <ATen/ops/where.h>

#include "rules/support.h"

namespace torchext::rules {
namespace {

// B,K -> the shape of `like`, with K along `dim`.
Tensor spread_index(const Tensor& index, const Tensor& like, int64_t dim) {
  Shape shape(like.sym_sizes());
  shape[dim] = index.dim() > 1 ? index.sym_size(1) : 1;
  return pad_rank_right(pad_rank(index.to(at::kLong), dim), like.dim() - 1).expand_symint(shape);
}

void index_select(Call& call) {
  const Operand self = call.operand(0), index = call.operand(2);
  check_rank(call, 2, 0, 1);
  if (!index.batched) {
    return along_dims(call, {.skip = 2});
  }
  const int64_t dim = physical_dim(call[1].toInt(), self.rank());
  if (!self.batched && self.rank() > 0) {
    const Tensor rows = self.value.index_select(dim - 1, index.value.flatten());
    return call.returns(split_out(rows, dim - 1, call.batch_size));
  }
  const Tensor table = pad_rank(call.batched(self), 1);
  const Tensor rows = table.gather(dim, spread_index(index.value, table, dim));
  call.returns(self.rank() ? rows : rows.view_symint({call.batch_size}));
}

// `index_add` and its relatives, which with a batched index are a kind of scatter.
using Scatter = Tensor (*)(Call&, const Tensor& self, int64_t dim, const Tensor& index,
                           const Tensor& source);

Rule write_slices(Scatter scatter) {
  return [scatter](Call& call) {
    const Operand self = call.operand(0), index = call.operand(2), source = call.operand(3);
    check_rank(call, 2, 0, 1);
    const bool fills = call.name_of_argument(3) == "value";
    if (!index.batched && !(fills && source.defined())) {
      return along_dims(call, {.skip = 2});
    }
    const int64_t dim = physical_dim(call[1].toInt(), self.rank());
    Tensor target = pad_rank(call.batched(self), 1);
    if (call.in_place() && may_need_gradient(target)) {
      target = target.clone();
    }
    const Tensor positions = spread_index(call.batched(index), target, dim);
    Tensor values;
    if (fills) {
      values = source.defined() ? (check_rank(call, 3, 0, 0), call.batched(source))
                                : target.new_full({1}, call[3].toScalar());
      values = pad_rank(values.to(target.options()), target.dim() - 1).expand_as(positions);
    } else {
      values = pad_rank(call.batched(source), 1);
      TORCH_CHECK(values.sym_sizes() == positions.sym_sizes(), call.op.operator_name().name,
                  ": a source of shape ", source.shape(), " does not fit an index of shape ",
                  index.shape(), " and a tensor of shape ", self.shape());
    }
    Tensor result = scatter(call, target, dim, positions, values);
    result = self.rank() ? result : result.squeeze(1);
    call.returns(call.in_place() ? self.value.copy_(result) : result);
  };
}

Tensor add_slices(Call& call, const Tensor& self, int64_t dim, const Tensor& index,
                  const Tensor& source) {
  const at::Scalar alpha = call[4].toScalar();
  const bool unscaled = alpha.isBoolean() ? alpha.toBool() : alpha.equal(1);
  return self.scatter_add(dim, index, unscaled ? source : source.mul(alpha).to(source.dtype()));
}

Tensor copy_slices(Call&, const Tensor& self, int64_t dim, const Tensor& index,
                   const Tensor& source) {
  return self.scatter(dim, index, source);
}

// Alone in its family, `index_fill` counts negative indices from the end. It also lets an index
// repeat, and a repeated element must pass its gradient on only once.
Tensor fill_slices(Call&, const Tensor& self, int64_t dim, const Tensor& index,
                   const Tensor& source) {
  const Tensor wrapped = at::where(index.lt(0), index.add(self.sym_size(dim)), index);
  const Tensor hit = self.new_zeros_symint(self.sym_sizes(), at::kBool).scatter(dim, wrapped, true);
  return index.sym_size(dim) == 0 ? self.clone() : at::where(hit, source.narrow(dim, 0, 1), self);
}

Tensor reduce_slices(Call& call, const Tensor& self, int64_t dim, const Tensor& index,
                     const Tensor& source) {
  return self.scatter_reduce(dim, index, source, call[4].toStringView(), call[5].toBool());
}

// Ids into the examples' tables laid end to end. An id outside its own table becomes -1, which the
// kernel refuses, and not a row of the neighbour's.
Tensor stacked_ids(const Call& call, const Tensor& ids, const SymInt& rows) {
  const Tensor shifted = ids.add(example_numbers(call, ids, ids.dim() - 1).mul(rows));
  return shifted.masked_fill(ids.lt(0).logical_or(ids.ge(rows)), -1);
}

void embedding(Call& call) {
  const Operand table = call.operand(0);
  check_rank(call, 0, 2, 2);
  const bool trains = may_need_gradient(table.value);
  // Frequencies are counted within an example, which takes a table for each.
  if (!table.batched && !(trains && call[3].toBool())) {
    return call.run();
  }
  const Tensor ids = call.batched(1);
  TORCH_CHECK(ids.scalar_type() == at::kLong || ids.scalar_type() == at::kInt,
              "embedding: indices must be int32 or int64, not ", ids.scalar_type());
  const SymInt padding = call[2].toSymInt();
  call[0] = merge_into(call.batched(table), 0);
  call[1] = stacked_ids(call, ids, table.shape()[0]);
  call[2] = -1;
  call[4] = false;
  call.run();
  if (trains && padding >= 0) {
    // The kernel knows one padding row, and every table has its own.
    call.result() = at::where(ids.eq(padding).unsqueeze(-1), call.result().detach(), call.result());
  }
}

void embedding_backward(Call& call) {
  const Tensor grad = call.batched(0), ids = call.batched(1);
  const SymInt rows = call[2].toSymInt(), padding = call[3].toSymInt();
  call[0] = padding >= 0 ? grad.masked_fill(ids.eq(padding).unsqueeze(-1), 0) : grad;
  call[1] = stacked_ids(call, ids, rows);
  call[2] = rows * call.batch_size;
  call[3] = -1;
  call.run();
  call.result() = split_out(call.result(), 0, call.batch_size);
}

const RegisterRules lookup_rules({
    {{"gather"}, along({.like = 2})},
    {{"scatter.src", "scatter.value", "scatter.reduce", "scatter.value_reduce", "scatter_.src",
      "scatter_.value", "scatter_.reduce", "scatter_.value_reduce", "scatter_add", "scatter_add_",
      "scatter_reduce.two", "scatter_reduce_.two"},
     along({})},
    {{"index_select"}, index_select},
    {{"index_add", "index_add_"}, write_slices(add_slices)},
    {{"index_copy", "index_copy_"}, write_slices(copy_slices)},
    {{"index_reduce", "index_reduce_"}, write_slices(reduce_slices)},
    {{"index_fill.int_Scalar", "index_fill.int_Tensor", "index_fill_.int_Scalar",
      "index_fill_.int_Tensor"},
     write_slices(fill_slices)},
    {{"embedding"}, embedding},
    {{"embedding_dense_backward"}, embedding_backward},
});

}  // namespace
}  // namespace torchext::rules
