// `functionalize` as a level. Its wrappers hold torch's `FunctionalTensorWrapper`s, and its back
// runs torch's Functionalize kernels on them.
#pragma once

#include "transforms/wrapper.h"

namespace torchext {

// Does nothing to a tensor that is functional already.
Tensor make_functional(const Tensor& tensor);

// The up-to-date tensor inside a wrapper of a functionalize level.
Tensor functional_contents(const Wrapper& wrapper);

// Runs `op` on arguments of which some are functional, from below the level.
void run_functional(const OperatorHandle& op, Stack& stack, const Level& level);

// Whether the function changed the wrapper of `input`.
bool has_changed(const Wrapper& wrapper, const Tensor& input);

// Repeats those changes on `input`.
void write_back(const Wrapper& wrapper, const Tensor& input);

}  // namespace torchext
