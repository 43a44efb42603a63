// Hooks that were registered inside a transform, in a backward pass outside it. See Note [Two
// graphs].
#pragma once

#include "transforms/value/wrapper.h"

namespace torchext {

// A wrapper with hooks: its edge in the level's graph, and its value's in the physical one.
struct Hooked {
  torch::autograd::Edge inner;
  torch::autograd::Edge outer;
  bool batched;
  SubsetPtr subset;
  // If the value is a derivative's wrapper: its name, and the edge of what that holds, and so on.
  std::vector<std::pair<const char*, torch::autograd::Edge>> below;
};

// Empty if `wrapper` has no hooks, or its value no history.
std::optional<Hooked> find_hooks(const Wrapper& wrapper);

// Puts the hooks on the physical graph, where they re-enter `level` to see one example's gradient.
void move_hooks_to_values(const LevelPtr& level, const std::vector<Hooked>& hooked);

// For a derivative, whose own backward pass is still to come: the hooks of `wrapper` also run in
// the passes of the levels below, as they would in each pass through one graph.
void share_hooks_with_value(const Wrapper& wrapper);

}  // namespace torchext
