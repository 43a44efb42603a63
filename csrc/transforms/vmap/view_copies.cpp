#include "transforms/vmap/view_copies.h"

#include "transforms/value/wrapper.h"

namespace torchext {
namespace {

// The tensor whose storage all aliases of `tensor` share. Under `functionalize` that is the
// functional tensor, since the one inside it is replaced at every write.
Tensor owner_of(Tensor tensor) {
  while (const Wrapper* wrapper = Wrapper::of(tensor)) {
    tensor = Tensor(wrapper->value());
  }
  return tensor;
}

c10::weak_intrusive_ptr<c10::StorageImpl> memory_of(const Tensor& tensor) {
  return owner_of(tensor).storage().getWeakStorageImpl();
}

}  // namespace

void ViewCopies::add(const Tensor& copy, const Tensor& source, Tensor keys) {
  Entry added{memory_of(source), memory_of(copy), std::move(keys)};
  std::lock_guard lock(mutex_);
  std::erase_if(entries_, [](const Entry& old) { return old.copy.expired(); });
  for (const Entry& old : entries_) {
    if (old.copy == added.source) {
      added.source = old.source;
      added.keys.reset();
    }
  }
  entries_.push_back(std::move(added));
}

std::optional<Tensor> ViewCopies::disturbed_by(const Tensor& target) {
  if (std::lock_guard lock(mutex_); entries_.empty()) {
    return std::nullopt;
  }
  if (!owner_of(target).has_storage()) {
    return std::nullopt;
  }
  // Before the lock, since copying a tensor can wait for the GIL.
  const auto memory = memory_of(target);
  std::lock_guard lock(mutex_);
  for (const Entry& entry : entries_) {
    const auto is_sibling = [&](const Entry& other) {
      return &other != &entry && other.source == entry.source && !other.copy.expired();
    };
    if ((entry.source == memory && !entry.copy.expired()) ||
        (entry.copy == memory &&
         (!entry.source.expired() || std::ranges::any_of(entries_, is_sibling)))) {
      return entry.keys;
    }
  }
  return std::nullopt;
}

}  // namespace torchext
