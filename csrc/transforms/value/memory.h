// Which tensors share memory, seen through every layer.
#pragma once

#include "core/prelude.h"

namespace torchext {

// Equal for tensors that may share memory.
const void* memory_identity(const Tensor& tensor);

// Whether a write to one element could change another, or could not be made at all.
bool may_overlap_itself(const Tensor& tensor);

// Whether two tensors may share an element.
bool may_overlap(const Tensor& one, const Tensor& other);

}  // namespace torchext
