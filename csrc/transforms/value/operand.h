#pragma once

#include "core/prelude.h"

namespace torchext {

using Shape = c10::SmallVector<SymInt, 6>;

// A tensor with one level taken off. If it is batched, the batch is the first dimension of `value`.
struct Operand {
  Tensor value;
  bool batched = false;

  bool defined() const { return value.defined(); }
  // Of one example.
  int64_t rank() const { return value.dim() - batched; }
  SymIntArrayRef shape() const { return value.sym_sizes().slice(batched); }
};

// ... -> B,...
inline Tensor with_batch_dimension(const Tensor& value, const SymInt& batch_size) {
  Shape shape{batch_size};
  shape.append(value.sym_sizes().begin(), value.sym_sizes().end());
  return value.expand_symint(shape);
}

}  // namespace torchext
