"""Methods of tensors that do not go through the dispatcher. See Note [Hooks]."""

import copy
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torchext._torch import ExcludeKeys
from torchext._torch.patching import Patch
from torchext.core import frames
from torchext.core.native import C
from torchext.patches.probes import equals_a_loop, in_vmap, rows
from torchext.transforms import subclasses
from torchext.transforms.batching import subscripts
from torchext.transforms.batching.afterwards import Deferred
from torchext.transforms.batching.loops import loop_fallback
from torchext.transforms.vmap import vmap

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


def _hook_may_branch() -> bool:
    def hooked(row: Tensor) -> Tensor:
        (result := row * 1).register_hook(lambda g: g if row[0] > 2 else -g)
        return result

    given = rows().requires_grad_()
    vmap(hooked)(given).sum().backward()
    return given.grad is not None


@Patch(
    "transform",
    reason="A hook that runs after its `vmap` may branch, and so must be one that we can convert",
    probe=_hook_may_branch,
).replaces("torch:Tensor.register_hook")
def register_hook(tensor: Tensor, hook: Any) -> Any:
    if C.mapping_level(tensor):
        (deferred := Deferred()).watch([tensor], is_own=False)
        hook = partial(deferred.call_hook, hook)
    return register_hook.original(tensor, hook)


def _copy_takes_writes() -> bool:
    shared = torch.zeros(2)
    with loop_fallback("error"):
        return equals_a_loop(lambda row: copy.deepcopy(shared).add_(row) * row)


@Patch(
    "transform",
    reason="It copies a storage, whose memory could not then be given a row for each example",
    probe=_copy_takes_writes,
).replaces("torch:Tensor.__deepcopy__")
def _deepcopy(tensor: Tensor, memo: dict[Any, Any]) -> Any:
    if type(tensor) is not Tensor or not frames.levels(C.VmapLevel):
        return _deepcopy.original(tensor, memo)
    # Tensors that share memory must do so in the copy too.
    key, plain = (_deepcopy, C.memory_identity(tensor)), C.innermost(tensor)
    is_plain = not (vars(tensor) or tensor.requires_grad or C.varies(tensor))
    is_dense = is_plain and tensor.layout is torch.strided and tensor.is_contiguous()
    if key not in memo:
        is_whole = is_dense and plain.untyped_storage().nbytes() == tensor.nbytes
        memo[key] = whole = tensor.clone() if is_whole else None
        return _deepcopy.original(tensor, memo) if whole is None else whole
    if memo[key] is None:
        return _deepcopy.original(tensor, memo)
    geometry = tensor.shape, tensor.stride(), plain.storage_offset()
    alias = memo[key].view(-1).view(tensor.dtype).as_strided(*geometry).detach()
    vars(alias).update(copy.deepcopy(vars(tensor), memo))
    return alias.requires_grad_(tensor.requires_grad)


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
