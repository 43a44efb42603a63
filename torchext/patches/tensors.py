"""Methods of tensors that do not go through the dispatcher. See Note [Hooks]."""

from typing import Any

import torch
from torch import Tensor

from torchext._torch import ExcludeKeys
from torchext._torch.patching import Patch
from torchext.core.native import C
from torchext.patches.probes import equals_a_loop, in_vmap
from torchext.transforms import subclasses
from torchext.transforms.batching import subscripts

Patch(
    "transform",
    reason="`z[i]` would read a per-example integer with `item()`, where a gather will do",
    probe=lambda: equals_a_loop(lambda row: row[row.argmax()]),
).installs("torch._C:TensorBase.__getitem__", "torch._C:TensorBase.__setitem__")(
    lambda: C.hook_subscripts(subscripts.get_item, subscripts.set_item)
)

memory = Patch(
    "transform",
    reason="They read through a pointer, so the examples must agree or run alone",
    probe=lambda: in_vmap(lambda row: (row * 0).tolist()) == [0, 0],
)
memory.installs(*(f"torch._C:TensorBase.{x}" for x in ("tolist", "numpy", "data_ptr")))(
    C.hook_memory_reads
)


@memory.replaces("torch:Tensor.__dlpack__")
def _dlpack(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    if C.mapping_level(tensor):
        tensor.data_ptr()
    return _dlpack.original(tensor, *args, **kwargs)


Patch(
    "transform",
    reason="They take a tensor's highest key for its backend, and a wrapper's is ours",
    probe=lambda: equals_a_loop(lambda row: row.new_tensor([1, 2]) * row.new([3, 4]) * row),
).installs(
    "torch._C:TensorBase.new",
    "torch._C:TensorBase.new_tensor",
    "torch:FloatTensor.__instancecheck__",
)(C.hook_constructors)


def _asked_with_our_keys_off(row: Any) -> Any:
    with ExcludeKeys(torch.DispatchKeySet(C.FRONT_KEY)):
        return row.__torch_dispatch__


@Patch(
    "transform",
    reason="In a subclass's `__torch_dispatch__` our keys are off, so torch calls a wrapper's",
    probe=lambda: in_vmap(_asked_with_our_keys_off) is subclasses.dispatch_on_values,
).installs("torch:Tensor.__torch_dispatch__")
def _install_dispatch() -> None:
    ours: Any = C.DispatchOfWrappers(
        subclasses.dispatch_on_values, torch._C._disabled_torch_dispatch_impl
    )
    torch.Tensor.__torch_dispatch__ = ours


printing = Patch(
    "transform",
    reason="Printing shows every example, and so reads no single one",
    probe=lambda: "[4., 3.]" in in_vmap(repr),
)


@printing.replaces("torch._tensor_str:_str")
def _str(tensor: Tensor, **options: Any) -> str:
    if C.level_of(tensor) is None:
        if C.current_frame() is None:
            return _str.original(tensor, **options)
        return C.run_in_frame(None, lambda: _str.original(tensor, **options), ())
    text = C.run_in_frame(None, lambda: _str.original(C.innermost(tensor).detach(), **options), ())
    # The history is the wrapper's, as the function sees it.
    if tensor.grad_fn is not None:
        return f"{text[:-1]}, grad_fn=<{tensor.grad_fn.name().rpartition('::')[2]}>)"
    return f"{text[:-1]}, requires_grad=True)" if tensor.requires_grad else text
