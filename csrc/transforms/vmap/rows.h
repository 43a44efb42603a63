// Moving rows with `memcpy`. For a small tensor, an operator would cost several times as much.
#pragma once

#include "transforms/value/wrapper.h"

namespace torchext {

// Whether a physical value is contiguous memory on the CPU, with no derivative to record.
bool is_plain_memory(const Tensor& value);

// Whether its rows can be copied below `level`, with nothing for any level to record.
bool is_plain_rows(const Tensor& tensor, const Level& level);

// As `index_select` and `index_copy_` along dimension 0, for plain memory and valid indices.
Tensor gather_rows(const Tensor& from, const Tensor& index);
void scatter_rows(const Tensor& to, const Tensor& index, const Tensor& from);

}  // namespace torchext
