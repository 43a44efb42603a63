// Note [Splits]
// Python runs once for the whole batch, so a value that it reads must be the same in every example.
// If it is, the function carries on. If not, a `Split` is left here, and `regroup.py` repeats the
// function: converted, so that its examples can rejoin (see Note [Rejoining]), or else on groups of
// examples that do agree. A signal *abandons* the run. The record decides, and not the signal, so a
// function that catches everything is abandoned too.
//
// Note [Following the first example]
// Nothing can undo what unconverted Python has done, such as registering a hook that it means to
// remove. So such a run is not abandoned where its examples disagree. It goes on to its end in a
// subset that has only the first example, as a loop's first iteration would.
//
// Its changes to Python's objects stand, such as a flag that says a weight has been initialized. So
// must its writes to shared tensors, unless the rerun makes them again.
//
// Note [Caught errors]
// A batched operator raises if any one example would. If the error reaches the caller, a loop would
// have raised it too. But if the user's code catches it, every example would take the path that is
// meant for one. So any error is noted, and a run that returns in spite of one is repeated on each
// example alone.
#pragma once

#include "core/call_site.h"
#include "transforms/vmap/subset.h"

namespace torchext {

// How to group the examples: those with equal rows stay together, and so do all outside `subset`.
struct Keys {
  // Physical. Undefined: every example runs alone.
  Tensor rows;
  SubsetPtr subset;
};

struct Split {
  Keys keys;
  // What has happened, and what the user could do about it.
  std::string reason, advice;
  CallSite site;
  // Nothing has been done, and the same call would succeed on examples with equal keys. Converted
  // code then repeats just that call.
  bool is_local = false;
};

// Whether every example has the same row. The caller is below the level.
bool all_agree(const Tensor& rows);

// Advice that serves several causes.
inline constexpr const char* kComputeWithOperators =
    "Compute it for all examples at once, for instance with torch.where";
inline constexpr const char* kDoOutsideBranch = "Do that before the branch, or after it";
inline constexpr const char* kWriteToClone = "Write to a clone()";

inline constexpr const char* kMemoryIsRead = "its memory was read directly, as by numpy()";

// One vmap's means of abandoning its run.
class Splitter {
 public:
  // Only the mapped function's own run can be repeated, and no later one.
  bool can_split() const { return can_split_; }
  void close() { can_split_ = false; }

  // For a later run that can be repeated too.
  void reopen() { *this = {}; }

  [[noreturn]] void split(std::string reason, std::string advice, Keys keys = {});
  [[noreturn]] void split(Split split);
  // Leaves the record, unless there is one, and throws no signal.
  void record(Split split);

  void note_error();

  // When the function has returned: abandons the run if it caught our signal, or an error.
  void check_nothing_was_caught();

  const std::optional<Split>& pending() const { return split_; }
  std::optional<Split> take() {
    signalled_ = false;
    return std::exchange(split_, std::nullopt);
  }

 private:
  bool can_split_ = true, signalled_ = false;
  std::optional<Split> split_;
  std::optional<CallSite> error_;
};

}  // namespace torchext
