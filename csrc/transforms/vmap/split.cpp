#include "transforms/vmap/split.h"

#include "transforms/value/host.h"

namespace torchext {

bool all_agree(const Tensor& rows) {
  const auto all_alike = [](const Tensor& t) { return t.equal(t.narrow(0, 0, 1).expand_as(t)); };
  return rows.sym_size(0) <= 1 ||
         (all_alike(rows) && (!rows.is_floating_point() || all_alike(rows.signbit())));
}

void Splitter::record(Split split) {
  TORCH_CHECK(can_split_, "vmap: cannot go on, because ", split.reason,
              ", and this code runs after the mapped function has returned (in a backward pass, "
              "or on a tensor that escaped). Compute the value with torch operators such as "
              "torch.where, or give the autograd.Function a vmap staticmethod.");
  if (!split_) {
    split_ = std::move(split);
    split_->site = find_call_site();
  }
}

void Splitter::split(Split split) {
  record(std::move(split));
  signalled_ = true;
  host().abandon_run();
  throw std::logic_error("abandon_run returned");
}

void Splitter::split(std::string reason, std::string advice, Keys keys) {
  split({std::move(keys), std::move(reason), std::move(advice)});
}

void Splitter::note_error() {
  if (can_split_ && !error_) {
    error_ = find_call_site();
  }
}

void Splitter::check_nothing_was_caught() {
  if (error_ && !split_) {
    split_ = Split{
        {},
        "an operator raises and the function catches it",
        "Test for the case with `if`, or use an operator that reports it, such as cholesky_ex",
        *error_};
  }
  if (signalled_ || error_) {
    host().abandon_run();
  }
}

}  // namespace torchext
