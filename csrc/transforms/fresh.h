// A tensor made inside a mapped function starts with no batch dimension, and gains one at the first
// per-example write. Its views must follow, so each remembers how it was made.
#pragma once

#include "transforms/wrapper.h"

namespace torchext {

struct Lineage : c10::intrusive_ptr_target {
  ~Lineage() override;

  // A root has the value that owns the memory.
  Tensor value;
  // Whether something that could not follow, such as a NumPy array, shares that memory.
  bool lent = false;
  // A view has the call that made it: `op(parent, *arguments)[index]`.
  c10::intrusive_ptr<Lineage> parent;
  std::optional<OperatorHandle> op;
  Stack arguments;
  size_t index = 0;
  bool grad_mode = true;

  std::vector<Lineage*> children;
  // Set on the whole family at once. Wrappers pick it up when they are next looked at.
  Tensor batched_value;
};

// The lineage of `wrapper`, started if it has none. Null if it can never gain a batch dimension.
c10::intrusive_ptr<Lineage> lineage_of(Wrapper& wrapper);

// The lineage of result `index` of a view operator. `arguments` leaves out the viewed tensor.
c10::intrusive_ptr<Lineage> view_lineage(c10::intrusive_ptr<Lineage> parent,
                                         const OperatorHandle& op, Stack arguments, size_t index);

c10::intrusive_ptr<Lineage> detached_lineage(c10::intrusive_ptr<Lineage> parent);

void lend_memory(Wrapper& wrapper);

// Gives a fresh wrapper, and all that shares its memory, a copy of its value for each example.
void gain_batch_dimension(Wrapper& wrapper, Frame& frame);

}  // namespace torchext
