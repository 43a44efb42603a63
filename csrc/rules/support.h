// Small moves that many rules make.
#pragma once

#include <numeric>

#include "transforms/call.h"

namespace torchext::rules {

// Where dimension `dim` of an example of rank `rank` lies in the batched value.
inline int64_t physical_dim(int64_t dim, int64_t rank) {
  return c10::maybe_wrap_dim(dim, rank) + 1;
}

// begin, ..., end - 1
inline at::DimVector dims_between(int64_t begin, int64_t end) {
  at::DimVector dims(std::max<int64_t>(end - begin, 0));
  std::iota(dims.begin(), dims.end(), begin);
  return dims;
}

// B,... -> B,1,...,1,... so that examples of rank `rank` broadcast with it.
inline Tensor pad_rank(Tensor value, int64_t rank) {
  while (value.dim() <= rank) {
    value = value.unsqueeze(1);
  }
  return value;
}

// B,... -> B,...,1,...,1
inline Tensor pad_rank_right(Tensor value, int64_t rank) {
  while (value.dim() <= rank) {
    value = value.unsqueeze(-1);
  }
  return value;
}

// A shared operand broadcasts as it is.
inline Tensor aligned(const Operand& operand, int64_t rank) {
  return operand.batched ? pad_rank(operand.value, rank) : operand.value;
}

// B,... -> B,M
inline Tensor flatten_examples(const Tensor& value) {
  return value.dim() == 1 ? value.unsqueeze(1) : value.flatten(1);
}

// ...,(B*N),... -> B,...,N,...
inline Tensor split_out(const Tensor& value, int64_t dim, const SymInt& batch_size) {
  Shape shape(value.sym_sizes());
  shape[dim] /= batch_size;
  shape.insert(shape.begin() + dim, batch_size);
  const Tensor parted = value.view_symint(shape);
  return dim == 0 ? parted : parted.movedim(dim, 0);
}

// B,...,N,... -> ...,(B*N),...
inline Tensor merge_into(const Tensor& value, int64_t dim) {
  return (dim == 0 ? value : value.movedim(0, dim)).flatten(dim, dim + 1);
}

// 0,...,B-1 as B,1,...,1
Tensor example_numbers(const Call& call, const Tensor& like, int64_t rank);

// Refuses an operand that a single call would refuse, but that the batch dimension would let pass.
inline void check_rank(const Call& call, size_t i, int64_t low, int64_t high) {
  const int64_t rank = call.operand(i).rank();
  TORCH_CHECK(low <= rank && rank <= high, call.op.operator_name().name, ": `",
              call.name_of_argument(i), "` cannot have ", rank, " dimensions");
}

// For an operator that does not mind the batch dimension at all.
inline void unchanged(Call& call) {
  call.run();
}

// Runs torch's own kernel, for one that is written in terms of other operators.
inline void expand_kernel_of(Call& call, DispatchKey key) {
  call.decompose(
      [key](const OperatorHandle& op, Stack& stack) { op.callBoxedForDispatchKey(key, stack); });
}

inline void expand_kernel(Call& call) {
  expand_kernel_of(call, DispatchKey::CompositeExplicitAutograd);
}

inline bool is_none_or_empty(const IValue& dims) {
  return dims.isNone() || (dims.isList() && dims.toListRef().empty());
}

// Whether both are in the same low precision, on the CPU.
bool can_widen(const Tensor& input, const Tensor& weight);

// Whether a layer with a weight for each example should compute in float32, and round its result.
// Where the CPU has no instructions for a low precision, torch runs a plain loop for each example,
// whose products and sums are float32 as well.
bool prefers_widening(const Tensor& input, const Tensor& weight);

// On AMX, oneDNN reads low-precision rows in tiles of 32. It completes a shorter tile with the next
// row's elements and weights of zero, which lets that example's NaN or inf through. This tells
// whether a product that sums over `length` would. It can be forced, as `widening`, but not
// switched off.
bool tiles_would_span_rows(const Tensor& one, const Tensor& other, const SymInt& length);

// Calls the operator on its tensors in float32, and rounds the results. A call that mixes dtypes is
// left to `rule`.
void in_float32(Call& call, const Rule& rule);

// Gives every tensor argument the batch dimension and their common shape.
void broadcast_operands(Call& call);

// How `along_dims` treats an operator.
struct Along {
  // No dimension named means every dimension.
  bool none_means_all = false;
  // An example of rank 0 passes for one of rank 1.
  bool takes_scalars = true;
  // A tensor argument that stays as it is.
  int skip = -1;
  // The argument that the results take their rank from.
  int like = 0;
};

// For operators that name the dimensions they work on: batches every tensor and shifts those.
void along_dims(Call& call, Along how);

inline Rule along(Along how) {
  return [how](Call& call) { along_dims(call, how); };
}

}  // namespace torchext::rules
