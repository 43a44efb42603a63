#pragma once

#include "transforms/autograd/transparent_level.h"
#include "transforms/vmap/random.h"
#include "transforms/vmap/split.h"
#include "transforms/vmap/view_copies.h"

namespace torchext {

class VmapLevel final : public TransparentLevel {
 public:
  // `seeds` is null unless the randomness is "same".
  VmapLevel(SymInt batch_size, Randomness randomness, std::shared_ptr<Seeds> seeds);

  // Null for a level of another kind.
  static VmapLevel* of(Level& level) {
    return typeid(level) == typeid(VmapLevel) ? static_cast<VmapLevel*>(&level) : nullptr;
  }

  void run(Frame& frame, c10::function_ref<void()> body) override;
  // In `batching.cpp`.
  void back(const Step& step) override;
  const SymInt* examples() const override { return &batch_size; }
  LineagePtr lineage_of(Wrapper& wrapper) const override;
  bool hides_memory(const Wrapper& wrapper) override;
  void will_lend_memory(Wrapper& wrapper) override;
  void written_above(const Tensor& target) override { check_view_copies(target); }

  // See Note [Copies for views].
  void check_view_copies(const Tensor& target);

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

  // The conditions under which an operator goes to its rule with no more ado.
  bool tracks_draws() const { return has_drawn; }
  bool is_empty() const { return batch_size == 0; }
  static bool rules_accept(const Tensor& tensor) { return tensor.layout() == at::kStrided; }

  const SymInt batch_size;
  const Randomness randomness;
  const std::shared_ptr<Seeds> seeds;

  Splitter splitter;
  ViewCopies view_copies;
  // Whether any wrapper depends on numbers that were drawn for each example.
  bool has_drawn = false;
  // Whether a wrapper was asked for its memory since the last operator. If the run now raises, it
  // is for want of that memory, which each example alone would have.
  bool refused_memory = false;
  // The first operator that changed a tensor made outside this run, which a rerun would repeat.
  std::string outside_write;

 private:
  void note_thrown();
};

// For a tensor whose examples must all agree: what they agree on, as a plain tensor.
Tensor agreed_value(Tensor tensor);

}  // namespace torchext
