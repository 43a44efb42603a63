#include "transforms/view_copies.h"

#include "transforms/split.h"

namespace torchext {
namespace {

c10::weak_intrusive_ptr<c10::StorageImpl> memory_of(const Tensor& tensor) {
  return innermost(tensor).storage().getWeakStorageImpl();
}

}  // namespace

void note_view_copy(Level& level, const Tensor& copy, const Tensor& source, Tensor keys) {
  ViewCopy added{memory_of(source), memory_of(copy), std::move(keys)};
  std::lock_guard lock(level.mutex);
  std::erase_if(level.view_copies, [](const ViewCopy& old) { return old.copy.expired(); });
  for (const ViewCopy& old : level.view_copies) {
    if (old.copy == added.source) {
      added.source = old.source;
      added.keys.reset();
    }
  }
  level.view_copies.push_back(std::move(added));
}

void check_view_copies(Level& level, const Tensor& target) {
  if (std::lock_guard lock(level.mutex); level.view_copies.empty()) {
    return;
  }
  if (!innermost(target).has_storage()) {
    return;
  }
  // Before the lock, since copying a tensor can wait for the GIL.
  const auto memory = memory_of(target);
  std::unique_lock lock(level.mutex);
  for (const ViewCopy& pair : level.view_copies) {
    const auto is_sibling = [&](const ViewCopy& other) {
      return &other != &pair && other.source == pair.source && !other.copy.expired();
    };
    if ((pair.source == memory && !pair.copy.expired()) ||
        (pair.copy == memory &&
         (!pair.source.expired() || std::ranges::any_of(level.view_copies, is_sibling)))) {
      Tensor keys = pair.keys;
      lock.unlock();
      split_batch(level, std::move(keys),
                  "a tensor is written while a per-example view of it is in use");
    }
  }
}

}  // namespace torchext
