#pragma once

#include "core/compat.h"

namespace torchext {

// A thread-local value that follows a backward pass onto autograd's worker threads, which a C++
// `thread_local` does not. It rides in `at::ThreadLocalState`'s table of objects.
template <class T>
class Carried {
 public:
  // A key of at most 15 characters is copied without allocating.
  explicit Carried(const char* key) : key_(key) {}

  // Null if unset. Valid until this thread's next `set`.
  const T* get() const {
    if (!Objects::contains(key_)) {
      return nullptr;
    }
    const auto* box = static_cast<const Box*>(Objects::get(key_).get());
    return box ? &box->value : nullptr;
  }

  void set(std::optional<T> value) const {
    if (value) {
      Objects::set(key_, std::make_shared<Box>(std::move(*value)));
    } else {
      erase_thread_object(key_);
    }
  }

  // Sets `value` and returns what was there.
  std::optional<T> exchange(std::optional<T> value) const {
    std::optional<T> previous;
    if (const T* held = get()) {
      previous = *held;
    }
    set(std::move(value));
    return previous;
  }

 private:
  using Objects = at::impl::ThreadLocalPythonObjects;

  // An empty `SafePyObject` never touches the interpreter.
  struct Box : c10::SafePyObject {
    explicit Box(T held) : SafePyObject(nullptr, nullptr), value(std::move(held)) {}
    T value;
  };

  const std::string key_;
};

}  // namespace torchext
