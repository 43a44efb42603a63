#pragma once

#include "transforms/autograd/transparent_level.h"
#include "transforms/vmap/random.h"
#include "transforms/vmap/skipped_nodes.h"
#include "transforms/vmap/split.h"
#include "transforms/vmap/tape.h"
#include "transforms/vmap/undo.h"
#include "transforms/vmap/view_copies.h"

namespace torchext {

class VmapLevel final : public TransparentLevel {
 public:
  // `seeds` is null, unless earlier runs under `randomness="same"` have drawn.
  VmapLevel(SymInt batch_size, Randomness randomness, std::shared_ptr<Seeds> seeds);

  // Null for a level of another kind.
  static VmapLevel* of(Level& level) {
    return typeid(level) == typeid(VmapLevel) ? static_cast<VmapLevel*>(&level) : nullptr;
  }

  std::shared_ptr<VmapLevel> shared() { return {shared_from_this(), this}; }

  void run(Frame& frame, c10::function_ref<void()> body) override;
  // In `batching.cpp`.
  void back(const Step& step) override;
  const SymInt* examples() const override { return &batch_size; }
  LineagePtr lineage_of(Wrapper& wrapper) const override;
  bool is_for_first(const Wrapper& wrapper) const override {
    return has_followed_to_end && (!wrapper.subset || wrapper.subset == first_);
  }
  bool hides_memory(const Wrapper& wrapper) override;
  void will_lend_memory(Wrapper& wrapper) override;
  void written_above(const Tensor& target) override { check_view_copies(target); }
  void note_hooked_saves(uint64_t first, uint64_t end) override {
    std::lock_guard lock(mutex);
    skipped_nodes.note_hooked(first, end);
  }

  // ---- Subsets. See Note [Subsets].

  struct OpenSubset {
    SubsetPtr subset;
    // The backward pass that opened it. In any other, operators go by their arguments.
    int pass;
    // The level's `epoch` when it was opened.
    int64_t epoch = 0;
  };

  // Opens a subset for as long as it lives.
  class Reopened {
   public:
    Reopened(VmapLevel& level, SubsetPtr subset)
        : level_(level), outer_(level.open(std::move(subset))) {}
    Reopened(const Reopened&) = delete;
    ~Reopened() { level_.go_back_to(std::move(outer_)); }

   private:
    VmapLevel& level_;
    OpenSubset outer_;
  };

  // Returns the subset that was open.
  OpenSubset open(SubsetPtr subset);
  void go_back_to(OpenSubset subset) { open_ = std::move(subset); }
  const SubsetPtr& open_subset() const { return open_.subset; }
  // Whether `wrapper` was made before the open subset was opened.
  bool predates_subset(const Wrapper& wrapper) const { return wrapper.epoch < open_.epoch; }
  // Whether operators here and now run on `subset`, whatever their arguments.
  bool is_open(const SubsetPtr& subset) const;
  // The subset that an operator with these arguments runs on.
  SubsetPtr subset_for(Values arguments) const;
  const SymInt& size_of(const SubsetPtr& subset) const {
    return subset ? subset->size : batch_size;
  }

  // A generator that the function seeds is in one state for all examples.
  void note_seeding(const at::Generator& generator) {
    if (!was_seeded(generator)) {
      std::erase_if(seeded_, std::mem_fn(&WeakGenerator::expired));
      seeded_.emplace_back(generator.getIntrusivePtr());
    }
  }
  bool was_seeded(const at::Generator& generator) const {
    return std::ranges::find(seeded_, WeakGenerator(generator.getIntrusivePtr())) != seeded_.end();
  }

  // Whether all examples would draw the same numbers from it.
  bool shares_draws(const at::Generator& generator) const {
    return randomness == Randomness::kSame || was_seeded(generator);
  }
  // Before the state of such a generator is used, which each example's own draws alone must move.
  void will_use_shared(const at::Generator& generator, bool is_narrowed);

  // ---- Abandoning a run

  // Calls `body` after the level's own run, as one that can be abandoned and repeated too.
  void run_repeatable(c10::function_ref<void()> body);
  // Whether each example has a subset of its own, and so can be given a copy of its memory.
  bool runs_singly = false;

  // Returns whether the examples agree. If they do not, the caller is to answer as if all were the
  // first. The caller is below the level.
  bool require_agreement(Keys keys, const char* reason, const char* advice);
  // Abandons the run, unless it can follow its first example. See Note [Following the first
  // example].
  void disagree(Split split);
  bool follows_first() const { return first_ != nullptr; }
  // Opens the first example's subset, if that is due and no operator is half done.
  void narrow_to_first();
  // False while converted code runs.
  bool may_follow_first = true;
  // Whether the run must be undone even if it reaches its end.
  bool is_first_spoiled = false;
  bool has_followed_to_end = false;
  // How many operators are being decomposed.
  int decomposing = 0;

  // The function is about to be steered by random numbers. See Note [Reading draws].
  void read_draws();

  // Something has raised that may be one example's doing. See Note [Caught errors].
  void note_error();

  // See Note [Copies for views].
  void check_view_copies(const Tensor& target);
  // Before its values are used. An undefined tensor stands for all.
  void will_read(const Tensor& tensor) {
    if (C10_UNLIKELY(view_copies.has_borrowed())) {
      check_borrowed_rows(tensor);
    }
  }

  // Abandons the run if a later backward pass from `outputs` would be spoiled. See Note [Skipped
  // nodes].
  void check_skipped_nodes(const std::vector<Tensor>& outputs, bool are_all);

  // Calls `body`, which computes an operator for the whole batch. See Note [Caught errors].
  template <class Body>
  auto noting_errors(Body&& body) {
    refused_memory = false;
    try {
      return body();
    } catch (const std::exception&) {
      note_thrown();
      throw;
    }
  }

  // An empty batch has no values, so any will do with which the function returns. A read gives
  // what zeros would, unless its number is among `flipped_reads`. `source` is what it reads, if
  // that is one tensor: reading it again, as `and` does, is no new read.
  void make_placeholder(IValue& value, const Tensor& source);
  int64_t placeholder_reads = 0;
  std::vector<int64_t> flipped_reads;

  // The conditions under which an operator goes to its rule with no more ado.
  bool is_empty() const { return batch_size == 0; }
  static bool rules_accept(const Tensor& tensor) { return tensor.layout() == at::kStrided; }

  const SymInt batch_size;
  const Randomness randomness;
  const std::shared_ptr<Seeds> seeds;

  Splitter splitter;
  ViewCopies view_copies;
  SkippedNodes skipped_nodes;
  // Whether any wrapper depends on numbers that were drawn for each example.
  bool has_drawn = false;
  bool has_read_draws = false;
  // Whether Python has read any per-example value.
  bool has_read = false;
  // How many operators it has run, and how many a loop would have.
  int64_t operators = 0, operators_of_loop = 0;
  void count_operator(const SubsetPtr& subset) {
    ++operators;
    operators_of_loop += size_of(subset).maybe_as_int().value_or(0);
  }
  // Null unless this run is to record or to replay its draws.
  std::shared_ptr<Tape> tape;
  // Whether a wrapper was asked for its memory since the last operator. If the run now raises, it
  // is for want of that memory, which each example alone would have.
  bool refused_memory = false;
  UndoLog undo_log;
  // Whether any node of autograd has taken each example's value from its own side.
  bool has_merged_history = false;
  // How many writes have gone from a subset to a wider tensor, each outdating what was narrowed.
  int64_t wide_writes = 0;

 private:
  void note_thrown();
  void check_borrowed_rows(const Tensor& used);
  bool is_open_for_first() const { return first_ && is_open(first_); }

  OpenSubset open_;
  SubsetPtr first_;
  std::vector<WeakGenerator> seeded_;
  // Weak, because a wrapper holds its level.
  c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl> last_read_{
      Tensor().getIntrusivePtr()};
};

// How many writes and draws this thread has made under a vmap. A call that has made one cannot be
// repeated.
inline thread_local int64_t effect_count = 0;

}  // namespace torchext
