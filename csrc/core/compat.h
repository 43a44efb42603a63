// Every difference between the supported versions of torch that can be told while compiling.
#pragma once

#include <ATen/ThreadLocalPythonObjects.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include "core/prelude.h"

namespace torchext {

// Autograd nodes moved from `shared_ptr` to `intrusive_ptr` in 2.13.
using NodePtr = decltype(torch::autograd::Edge::function);

template <class T, class... Args>
auto make_node(Args&&... args) {
  if constexpr (std::is_base_of_v<c10::intrusive_ptr_target, T>) {
    return c10::make_intrusive<T>(std::forward<Args>(args)...);
  } else {
    // `deleteNode`, found by its argument, frees long chains without recursion.
    return std::shared_ptr<T>(new T(std::forward<Args>(args)...), [](T* n) { deleteNode(n); });
  }
}

// Older versions can only overwrite an entry.
template <class Objects = at::impl::ThreadLocalPythonObjects>
void erase_thread_object(const std::string& key) {
  if constexpr (requires { Objects::erase(key); }) {
    Objects::erase(key);
  } else {
    Objects::set(key, nullptr);
  }
}

// Whether a graph may be capturing the device's work. Before 2.13 a stream cannot say.
template <class Stream = c10::Stream>
bool may_be_captured(c10::Device device) {
  if (!device.is_cuda() && !device.is_xpu()) {
    return false;
  }
  const Stream stream = c10::impl::VirtualGuardImpl(device.type()).getStream(device);
  if constexpr (requires { stream.is_capturing(); }) {
    return stream.is_capturing();
  }
  return stream.id() != 0;  // The default stream cannot be captured.
}

}  // namespace torchext
