// Ordinary autograd inside `vmap` and `functionalize`.
//
// Such a level keeps two graphs. The physical one, between values, serves a `backward()` after the
// transform, and never builds per-example gradients of a shared weight. The level's own, between
// wrappers, serves a `backward()` inside, and ends with the level. These functions join the two.
#pragma once

#include "core/arguments.h"
#include "transforms/wrapper.h"

namespace torchext {

// Makes a new wrapper of an input require grad if its value does.
void connect_input(const Tensor& wrapped, const Tensor& value);

// If `tensor` is a leaf made inside the level, lets a backward pass after the level reach it.
void connect_leaf(const Tensor& tensor, const Level& level);

// Called for each operator. If a backward pass is filling `.grad` of an outside leaf, sets
// the old `.grad` aside, so that each example sees its own gradient.
void watch_accumulation(const OperatorHandle& op, Values arguments, Frame& frame);

// Whether a backward pass on this thread is adding to a leaf's `.grad`.
bool is_accumulating();

// Remembers any hooks on `wrapper`, before it dies or its history is rewritten.
void note_hooks(const Wrapper& wrapper);

// At the level's end: sums per-example `.grad`s, and hands hooks over to the physical graph.
void settle_debts(const LevelPtr& level);

// After an exception: puts every `.grad` back as it was.
void cancel_debts(Level& level);

}  // namespace torchext
