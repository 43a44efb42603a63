#include "transforms/vmap/split.h"

#include "transforms/value/host.h"

namespace torchext {

void Splitter::split(std::string reason, std::string advice, Keys keys) {
  TORCH_CHECK(can_split_, "vmap: cannot go on, because ", reason,
              ", and this code runs after the mapped function has returned (in a backward pass, "
              "or on a tensor that escaped). Compute the value with torch operators such as "
              "torch.where, or give the autograd.Function a vmap staticmethod.");
  if (!split_) {
    split_ = Split{std::move(keys), std::move(reason), std::move(advice), find_call_site()};
  }
  host().abandon_run();
  throw std::logic_error("abandon_run returned");
}

void Splitter::require_agreement(Keys keys, const char* reason, const char* advice) {
  const Tensor& rows = keys.rows;
  if (rows.sym_size(0) <= 1) {
    return;
  }
  const auto all_alike = [](const Tensor& t) { return t.equal(t.narrow(0, 0, 1).expand_as(t)); };
  if (!all_alike(rows) || (rows.is_floating_point() && !all_alike(rows.signbit()))) {
    split(reason, advice, {rows.detach(), keys.subset});
  }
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
  if (split_) {
    host().abandon_run();
  }
}

}  // namespace torchext
