#include "transforms/vmap/split.h"

#include "transforms/value/host.h"

namespace torchext {

void Splitter::split(Tensor keys, const std::string& reason) {
  TORCH_CHECK(can_split_, "vmap: cannot go on, because ", reason,
              ", and this code runs after the mapped function has returned (in a backward pass, "
              "or on a tensor that escaped). Compute the value with torch operators such as "
              "torch.where, or give the autograd.Function a vmap staticmethod.");
  if (!split_) {
    split_ = Split{std::move(keys), reason, find_call_site()};
  }
  host().abandon_run();
  throw std::logic_error("abandon_run returned");
}

void Splitter::require_agreement(const Tensor& keys, bool drawn, const char* reason) {
  if (keys.sym_size(0) <= 1) {
    return;
  }
  // A rerun draws anew. Keeping only the runs that happen to agree would bias the draws.
  if (drawn) {
    split(Tensor(), "a value that depends on random numbers is read");
  }
  const auto all_alike = [](const Tensor& t) { return t.equal(t.narrow(0, 0, 1).expand_as(t)); };
  if (!all_alike(keys) || (keys.is_floating_point() && !all_alike(keys.signbit()))) {
    split(keys.detach(), reason);
  }
}

void Splitter::note_error() {
  if (can_split_ && !error_) {
    error_ = find_call_site();
  }
}

void Splitter::check_nothing_was_caught() {
  if (error_ && !split_) {
    split_ = Split{Tensor(), "an operator raises and the function catches it", *error_};
  }
  if (split_) {
    host().abandon_run();
  }
}

}  // namespace torchext
