// Moving tensors between the subsets of a vmap level, through every level above it.
// See Note [Subsets].
#pragma once

#include "transforms/vmap/level.h"

namespace torchext {

// `tensor` for the examples of `subset`, with zeros for any that it lacks.
Tensor narrow(const Tensor& tensor, VmapLevel& level, const SubsetPtr& subset);

// `tensor` for the examples of `to`: its value for those of `from`, and zeros for the rest.
Tensor widen(const Tensor& tensor, VmapLevel& level, SubsetPtr from, const SubsetPtr& to);

// `tensor` for at least the examples of the open subsets, with zeros for any that it lacks. A
// constant has no rows to fill.
Tensor extend(Tensor tensor, bool constants_too);

// If `node` records a widening at `level`: the places in the batch of the examples that it widens.
Tensor places_widened_by(const torch::autograd::Node& node, const Level& level);

// Whether any level at or below `frame` has had a subset.
bool has_subsets(const Frame* frame);

// Brings tensors that are about to be read together onto one subset, at every level.
void narrow_together(Values values, Frame& frame);

// The same for the arguments of an operator. Returns true if it has also made the call, as it does
// for a write to a wider tensor.
bool narrow_arguments(const Step& step);

}  // namespace torchext
