// The dispatch keys that torchext adopts. `DispatchKey` is a closed enum, so these are slots that
// PyTorch declares and leaves empty.
#pragma once

#include "core/prelude.h"

namespace torchext::keys {

// Above autocast and autograd. A running transform puts it in the thread's include set.
inline constexpr DispatchKey kFront = DispatchKey::DeferredInit;
// For an example that runs alone. It brings a few operators to the front, and costs the rest
// nothing.
inline constexpr DispatchKey kAlone = DispatchKey::TESTING_ONLY_GenericWrapper;
// Filled by the `Autograd` alias, so it runs torch's own autograd kernels on wrappers.
inline constexpr DispatchKey kLevelAutograd = DispatchKey::AutogradPrivateUse3;
// Below autograd, and only ever passed in an explicit key set. Unlike dense `PrivateUse3`, it is
// not filled by explicit-composite kernels.
inline constexpr DispatchKey kBack = DispatchKey::NestedTensorPrivateUse3;
// Just above torch's autocast keys for CPU, CUDA and XPU.
inline constexpr DispatchKey kAutocast = DispatchKey::AutocastPrivateUse1;
// Above everything else that we use.
inline constexpr DispatchKey kFallback = DispatchKey::TESTING_ONLY_GenericMode;

// Throws, naming the key and its holder, if anyone else has a kernel or fallback on `key`.
void check_free(DispatchKey key, const char* layer);

// Registers the boxed kernel that `key` runs for every operator, for the life of the process.
void install(DispatchKey key, torch::CppFunction kernel);

// The same for one operator.
void install(DispatchKey key, const OperatorHandle& op, c10::KernelFunction kernel);

}  // namespace torchext::keys
