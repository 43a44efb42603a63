// Finding operators in the dispatcher.
#pragma once

#include "core/prelude.h"

namespace torchext {

// "add.Tensor" -> "aten::add.Tensor". A name with a namespace stays as it is.
std::string qualified(std::string_view name);

std::optional<OperatorHandle> try_find_operator(const std::string& name);

// Throws if this torch has no such operator.
OperatorHandle find_operator(std::string_view name);

std::vector<OperatorHandle> aten_operators();

}  // namespace torchext
