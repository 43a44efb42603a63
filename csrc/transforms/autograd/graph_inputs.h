// Where a recent part of an autograd graph joins the rest, for `recomputed.py`.
//
// A graph holds no tensor for an edge that is not a leaf's. So such an input is given as a
// stand-in: a tensor with that edge and shape, and no values.
#pragma once

#include "core/prelude.h"

namespace torchext {

// An input for each edge by which the graph behind `roots` leaves the nodes that this thread has
// made since its sequence number was `since`.
std::vector<Tensor> graph_inputs(const std::vector<Tensor>& roots, uint64_t since);

// Puts a new node before each of `inputs` in the graph behind `roots`, and returns stand-ins for
// those. A pass that ends at them runs no input's hooks, and counts no path twice where one input
// derives from another. Returns nothing if the graph has a leaf that is not among `inputs`.
std::optional<std::vector<Tensor>> cut_at_inputs(const std::vector<Tensor>& roots,
                                                 const std::vector<Tensor>& inputs);

}  // namespace torchext
