// Note [Fresh tensors]
// A tensor made inside a mapped function, such as `torch.zeros(3)`, is *fresh*. In a loop each
// example would have its own. Here it starts as one value with no batch dimension, and gains one at
// the first per-example write. Every alias of it must then move to the new memory too, so each
// remembers how it was made. These records form a tree, whose root owns the memory.
//
// This file has the records. `vmap/fresh.h` replays them.
#pragma once

#include "core/prelude.h"

namespace torchext {

struct Lineage;
using LineagePtr = c10::intrusive_ptr<Lineage>;

struct Lineage : c10::intrusive_ptr_target {
  // Of result `index` of a view operator. `arguments` leaves out the viewed tensor.
  static LineagePtr view(LineagePtr parent, const OperatorHandle& op, Stack arguments,
                         size_t index);
  static LineagePtr detached(LineagePtr parent);
  ~Lineage() override;

  // A root has the value that owns the memory.
  Tensor value;
  // Whether something that could not follow, such as a NumPy array, shares that memory.
  bool pinned = false;
  // A view has the call that made it: `op(parent, *arguments)[index]`.
  LineagePtr parent;
  std::optional<OperatorHandle> op;
  Stack arguments;
  size_t index = 0;
  bool grad_mode = true;

  std::vector<Lineage*> children;
  // Set on the whole tree at once. Wrappers pick it up when they are next looked at.
  Tensor batched_value;
};

}  // namespace torchext
