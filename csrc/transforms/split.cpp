#include "transforms/split.h"

#include "transforms/host.h"

namespace torchext {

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
  Frame* frame = frame_of(level);
  if (!frame || level.batch_size == 0 || wrapper.drawn) {
    split_batch(level, Tensor(), reason);
  }
  Descend below(*frame);
  require_agreement(level, wrapper.value(), reason);
}

}  // namespace torchext
