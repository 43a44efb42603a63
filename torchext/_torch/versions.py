"""Every difference between the supported versions of torch and of Python."""

from collections.abc import Sequence
from importlib import import_module
from typing import Any

import torch
from torch.autograd.function import Function, FunctionCtx
from torch.utils import checkpoint

TORCH_IS_NEWER = torch.__version__ >= "2.17.0.dev0"
# Whether `compiling/` has been run against this version's Dynamo. If not, the graph breaks.
FITS_DYNAMO = torch.__version__ >= "2.13" and not TORCH_IS_NEWER

# Older versions of `checkpoint` keep their inputs on this Function, which no gradient ever crosses.
CHECKPOINT_INPUTS = getattr(checkpoint, "_NoopSaveInputs", None)

# Older versions have it only under its first name.
rearrange = getattr(torch.func, "rearrange", None) or import_module("functorch.einops").rearrange


class PortableContext(FunctionCtx):
    """A `ctx` of our own, with what the methods of newer versions look for in it."""

    needs_input_grad: Sequence[bool] = ()
    output_grad_dtypes: Any = None
    _materialize_non_diff_grads = True
    _is_pure_view = False

    def __init__(self, cls: type[Function]) -> None:
        self._forward_cls = self._function = cls

    def running_node(self, name: str) -> Any:
        """torch's own `ctx`, of the backward that is running. `name` is what needs it."""
        raise NotImplementedError

    def _sequence_nr(self) -> int:
        return self.running_node("_sequence_nr")._sequence_nr()

    @property
    def _input_grad_buffers(self) -> tuple[None, ...]:
        # A buffer would hold one level's physical gradient, and a backward must cope with none.
        return (None,) * len(self.needs_input_grad)

    def declare_grad_dtypes(self, ctx: Any) -> None:
        """Repeats the user's `set_output_grad_dtype` on a `ctx` of torch's."""
        if self.output_grad_dtypes is not None:
            ctx.set_output_grad_dtype(*self.output_grad_dtypes)


def takes_boxed_grads(cls: type[Function]) -> bool:
    """Whether its `backward` wants the gradients as one list, which older versions never give."""
    return hasattr(Function, "boxed_grads_call") and getattr(cls, "boxed_grads_call", False)


def fsdp_groups(state: Any) -> list[Any]:
    """The groups of parameters of one `fully_shard`. Older versions have one, or None."""
    if hasattr(state, "_fsdp_param_groups"):
        return state._fsdp_param_groups
    return [state._fsdp_param_group] if state._fsdp_param_group else []
