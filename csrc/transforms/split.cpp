#include "transforms/split.h"

#include "transforms/host.h"

namespace torchext {
namespace {

c10::weak_intrusive_ptr<c10::StorageImpl> memory_of(const Tensor& tensor) {
  return innermost(tensor).storage().getWeakStorageImpl();
}

}  // namespace

void split_batch(Level& level, Tensor keys, const std::string& reason) {
  TORCH_CHECK(level.running() && level.splittable, "vmap: cannot go on, because ", reason,
              ", and this code runs after the mapped function has returned (in a backward pass, "
              "or on a tensor that escaped). Compute the value with torch operators such as "
              "torch.where, or give the autograd.Function a vmap staticmethod.");
  if (!level.split) {
    level.split = Split{std::move(keys), reason, find_call_site()};
  }
  host().abandon_run();
  throw std::logic_error("abandon_run returned");
}

void require_agreement(Level& level, const Tensor& keys, const char* reason) {
  if (level.batch_size > 1 && !keys.equal(keys.narrow(0, 0, 1).expand_as(keys))) {
    split_batch(level, keys.detach(), reason);
  }
}

void require_same_values(const Wrapper& wrapper) {
  Level& level = *wrapper.level();
  const char* reason = "the examples differ in a value that is read";
  Frame* frame = current_frame() ? current_frame()->find(level) : nullptr;
  if (!frame || level.batch_size == 0) {
    split_batch(level, Tensor(), reason);
  }
  Descend below(*frame);
  require_agreement(level, wrapper.value(), reason);
}

void note_stand_in(Level& level, const Tensor& copy, const Tensor& source, Tensor keys) {
  std::lock_guard lock(level.mutex);
  std::erase_if(level.stand_ins,
                [](const StandIn& old) { return old.copy.expired() || old.source.expired(); });
  level.stand_ins.push_back({memory_of(source), memory_of(copy), std::move(keys)});
}

void check_stand_ins(Level& level, const Tensor& target) {
  if (level.stand_ins.empty() || !innermost(target).has_storage()) {
    return;
  }
  const auto memory = memory_of(target);
  for (const StandIn& pair : level.stand_ins) {
    if ((pair.source == memory && !pair.copy.expired()) ||
        (pair.copy == memory && !pair.source.expired())) {
      split_batch(level, pair.keys, "a tensor is written while a per-example view of it is in use");
    }
  }
}

}  // namespace torchext
