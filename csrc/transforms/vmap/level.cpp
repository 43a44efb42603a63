#include "transforms/vmap/level.h"

#include <ATen/ops/arange.h>
#include <c10/util/ScopeExit.h>

#include <list>

#include "transforms/value/host.h"
#include "transforms/vmap/fresh.h"

namespace torchext {

VmapLevel::VmapLevel(SymInt batch_size, Randomness randomness, std::shared_ptr<Seeds> seeds)
    : TransparentLevel("vmap"),
      batch_size(std::move(batch_size)),
      randomness(randomness),
      seeds(seeds ? std::move(seeds) : std::make_shared<Seeds>()),
      open_{nullptr, torch::autograd::get_current_graph_task_id()} {
  this->seeds->rewind();
}

void VmapLevel::run(Frame& frame, c10::function_ref<void()> body) {
  if (!splitter.can_split() || runs > 1) {
    return TransparentLevel::run(frame, body);
  }
  TransparentLevel::run(frame, [&] {
    const auto close = c10::make_scope_exit([&] { splitter.close(); });
    body();
    splitter.check_nothing_was_caught();
    will_read({});
    // The other examples have yet to run, and must find everything as it was.
    is_first_spoiled |= has_drawn || !undo_log.empty() || holds_gradients();
    if (follows_first() && is_first_spoiled) {
      has_followed_to_end = true;
      host().abandon_run();
    }
    has_followed_to_end = follows_first();
    undo_log = {};
  });
}

void VmapLevel::run_repeatable(c10::function_ref<void()> body) {
  splitter.reopen();
  skipped_nodes.restart();
  may_follow_first = false;
  const auto close = c10::make_scope_exit([&] { splitter.close(); });
  body();
  splitter.check_nothing_was_caught();
  undo_log = {};
}

VmapLevel::OpenSubset VmapLevel::open(SubsetPtr subset) {
  narrowed = narrowed || subset;
  const int pass = torch::autograd::get_current_graph_task_id();
  return std::exchange(open_, {std::move(subset), pass, ++epoch});
}

bool VmapLevel::is_open(const SubsetPtr& subset) const {
  return subset == open_.subset &&
         (!narrowed || open_.pass == torch::autograd::get_current_graph_task_id());
}

SubsetPtr VmapLevel::subset_for(Values arguments) const {
  if (is_open(open_.subset)) {
    return open_.subset;
  }
  SubsetPtr narrowest;
  for_each_tensor(arguments, [&](const Tensor& tensor) {
    const Wrapper* layer = layer_at(tensor, *this);
    if (layer && depth_of(layer->subset.get()) > depth_of(narrowest.get())) {
      narrowest = layer->subset;
    }
  });
  return narrowest;
}

bool VmapLevel::require_agreement(Keys keys, const char* reason, const char* advice) {
  has_read = true;
  if (all_agree(keys.rows)) {
    return true;
  }
  disagree({{keys.rows.detach(), keys.subset}, reason, advice, {}, /*is_local=*/true});
  return false;
}

void VmapLevel::disagree(Split split) {
  const auto has_first = [&](const SubsetPtr& subset) { return !subset || subset == first_; };
  if (!may_follow_first || !splitter.can_split() || !has_first(open_.subset) ||
      !has_first(split.keys.subset) || batch_size.maybe_as_int().value_or(0) < 2) {
    splitter.split(std::move(split));
  }
  splitter.record(std::move(split));
  if (!first_) {
    Descend below_all;
    const Tensor is_first = at::arange(batch_size.expect_int(), at::kCPU).eq(0);
    first_ = std::make_shared<Subset>(nullptr, 1, is_first, /*side=*/true);
  }
  narrow_to_first();
}

void VmapLevel::narrow_to_first() {
  if (first_ && !decomposing && !is_open(first_)) {
    open(first_);
  }
}

void VmapLevel::will_use_shared(const at::Generator& generator, bool is_narrowed) {
  if (narrowed && !follows_first() && !host().track_generator(generator) && is_narrowed) {
    splitter.split("a branch draws random numbers that all examples share", kDoOutsideBranch);
  }
}

void VmapLevel::read_draws() {
  if (!has_drawn || batch_size <= 1) {
    return;
  }
  // With no way to draw the same again, the split must not depend on what was drawn.
  if (!seeds->complete() && !has_read_draws) {
    splitter.split("a value that depends on random numbers is read", kComputeWithOperators);
  }
  has_read_draws = true;
}

LineagePtr VmapLevel::lineage_of(Wrapper& wrapper) const {
  if (!wrapper.batched() && !wrapper.lineage && wrapper.fresh) {
    auto root = c10::make_intrusive<Lineage>();
    root->value = wrapper.value();
    wrapper.lineage = std::move(root);
  }
  return wrapper.lineage;
}

bool VmapLevel::hides_memory(const Wrapper& wrapper) {
  const bool several = wrapper.batched() && batch_size != 1;
  refused_memory |= several;
  return several;
}

void VmapLevel::will_lend_memory(Wrapper& wrapper) {
  // Whoever holds the memory can write to it, so examples that merely agree cannot share it.
  if (wrapper.batched() && batch_size != 1) {
    splitter.split(kMemoryIsRead, "Use torch operators on it");
  }
  pin_lineage(wrapper);
}

void VmapLevel::check_view_copies(const Tensor& target) {
  if (std::optional<Keys> keys = view_copies.disturbed_by(target)) {
    splitter.split("a tensor is written while a per-example alias of it is in use", kWriteToClone,
                   std::move(*keys));
  }
}

void VmapLevel::check_borrowed_rows(const Tensor& used) {
  if (splitter.can_split() && view_copies.has_missed_write(used)) {
    splitter.split("an array is written while a per-example alias of it is in use",
                   "Index it after the write");
  }
}

void VmapLevel::check_skipped_nodes(const std::vector<Tensor>& outputs, bool are_all) {
  std::vector<Tensor> values;
  for (const Tensor& output : outputs) {
    if (const Wrapper* layer = layer_at(output, *this); layer) {
      values.push_back(layer->value());
    }
  }
  if (values.empty() || !splitter.can_split()) {
    return;
  }
  std::optional<Split> split;
  {
    Frame& frame = *frame_of(*this);
    // As in a backward pass, operators are to go by their arguments' subsets.
    std::list<Reopened> outer;
    for (Frame* at = frame.parent.get(); at; at = at->parent.get()) {
      if (VmapLevel* level = of(*at->level)) {
        outer.emplace_back(*level, nullptr);
        level->open_.pass = Visit().pass;
      }
    }
    Descend below(frame);
    split = skipped_nodes.check(values, are_all);
  }
  if (split) {
    splitter.split(std::move(*split));
  }
}

void VmapLevel::make_placeholder(IValue& value, const Tensor& source) {
  constexpr int64_t kSteadyAnswers = 1000;
  placeholder_reads += !source.defined() || last_read_.lock() != source.getIntrusivePtr();
  last_read_ = source.getIntrusivePtr();
  const int64_t read = placeholder_reads - 1;
  // A loop may be waiting for another answer. This sequence has no period for it to fall in with.
  const bool varies = read >= kSteadyAnswers && std::popcount(static_cast<uint64_t>(read)) % 2;
  if (varies != (std::ranges::find(flipped_reads, read) != flipped_reads.end())) {
    value = value.isBool() ? IValue(!value.toBool()) : value.isInt() ? IValue(1) : IValue(1.0);
  }
}

void VmapLevel::note_error() {
  // Comparing a symbolic size would call Python, where the error may be pending.
  if (batch_size.is_heap_allocated() || (batch_size > 1 && !runs_singly && !is_open_for_first())) {
    splitter.note_error();
    has_read_draws |= has_drawn;
  }
}

void VmapLevel::note_thrown() {
  if (splitter.can_split() && !host().is_handling_signal()) {
    note_error();
  }
}

}  // namespace torchext
