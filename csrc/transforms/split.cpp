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
  if (level.batch_size <= 1) {
    return;
  }
  // A rerun draws anew. Keeping only the runs that happen to agree would bias the draws.
  if (level.reading_draws) {
    split_batch(level, Tensor(), "a value that depends on random numbers is read");
  }
  const auto all_alike = [](const Tensor& t) { return t.equal(t.narrow(0, 0, 1).expand_as(t)); };
  if (!all_alike(keys) || (keys.is_floating_point() && !all_alike(keys.signbit()))) {
    split_batch(level, keys.detach(), reason);
  }
}

void note_failure(Level& level, const std::exception& error) {
  // Not the signals that pass through operators, such as a checkpoint's.
  const std::string_view text = error.what();
  const bool is_error = dynamic_cast<const c10::Error*>(&error) ||
                        text.starts_with("RuntimeError") || text.starts_with("IndexError") ||
                        text.starts_with("_LinAlgError");
  if (is_error && level.splittable && level.batch_size > 1 && !level.failure) {
    level.failure =
        Split{Tensor(), "an operator raises and the function catches it", find_call_site()};
  }
}

void require_same_values(const Wrapper& wrapper) {
  Level& level = *wrapper.level();
  const char* reason = "the examples differ in a value that is read";
  Frame* frame = current_frame() ? current_frame()->find(level) : nullptr;
  if (!frame || level.batch_size == 0 || wrapper.drawn) {
    split_batch(level, Tensor(), reason);
  }
  Descend below(*frame);
  require_agreement(level, wrapper.value(), reason);
}

void note_stand_in(Level& level, const Tensor& copy, const Tensor& source, Tensor keys) {
  std::lock_guard lock(level.mutex);
  StandIn added{memory_of(source), memory_of(copy), std::move(keys)};
  std::erase_if(level.stand_ins, [](const StandIn& old) { return old.copy.expired(); });
  for (const StandIn& old : level.stand_ins) {
    if (old.copy == added.source) {
      added.source = old.source;
      added.keys.reset();
    }
  }
  level.stand_ins.push_back(std::move(added));
}

void check_stand_ins(Level& level, const Tensor& target) {
  if (level.stand_ins.empty() || !innermost(target).has_storage()) {
    return;
  }
  const auto memory = memory_of(target);
  for (const StandIn& pair : level.stand_ins) {
    const auto is_sibling = [&](const StandIn& other) {
      return &other != &pair && other.source == pair.source && !other.copy.expired();
    };
    if ((pair.source == memory && !pair.copy.expired()) ||
        (pair.copy == memory &&
         (!pair.source.expired() || std::ranges::any_of(level.stand_ins, is_sibling)))) {
      split_batch(level, pair.keys, "a tensor is written while a per-example view of it is in use");
    }
  }
}

}  // namespace torchext
