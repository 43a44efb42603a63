#pragma once

#include "core/arguments.h"

namespace torchext {

// What an operator's schema, tags and kernels say about it.
struct Schema {
  explicit Schema(const OperatorHandle& op);

  bool is_view() const { return viewed >= 0; }

  size_t arity;
  size_t result_count;
  bool aten;
  // Made of other operators, with no kernel of its own.
  bool composite;
  bool pointwise;
  bool random;
  // Takes `out=`.
  bool has_out = false;
  // Changes the shape of its first argument, and not its memory.
  bool reshapes_in_place;
  // The argument that the results are views of, or -1.
  int viewed = -1;
  c10::SmallVector<int, 2> written;
  // A flag without which nothing is written, or -1.
  int training = -1;
  // The written arguments that count as results, which running statistics do not.
  c10::SmallVector<int, 2> targets;
  // For each result, the written argument that it is, or -1.
  c10::SmallVector<int, 3> returned;

  // The few operators that some level treats by name.
  enum class Known { kOther, kLinear, kDetach, kMakeDual, kUnpackDual, kPrimal };
  Known known = Known::kOther;
};

}  // namespace torchext
