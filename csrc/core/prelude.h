// The torch headers that nearly every file needs. The builder precompiles this file.
#ifndef TORCHEXT_PRELUDE_H
#define TORCHEXT_PRELUDE_H

#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/csrc/autograd/function.h>
#include <torch/library.h>

namespace torchext {

using at::Tensor;
using c10::DispatchKey;
using c10::DispatchKeySet;
using c10::IValue;
using c10::OperatorHandle;
using c10::SymInt;
using c10::SymIntArrayRef;
using torch::jit::Stack;

}  // namespace torchext

#endif
