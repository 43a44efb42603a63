"""Every difference between the supported versions of torch and of Python."""

import dis
from types import FrameType

import torch
from torch.autograd import Function
from torch.utils import checkpoint

TESTED_TORCH = "2.11 to 2.16"
TORCH_IS_NEWER = torch.__version__ >= "2.17.0.dev0"

# Older versions of `checkpoint` keep their inputs on this Function, which no gradient ever crosses.
CHECKPOINT_INPUTS = getattr(checkpoint, "_NoopSaveInputs", None)


def takes_boxed_grads(cls: type[Function]) -> bool:
    """Whether its `backward` wants the gradients as one list, which older versions never give."""
    return hasattr(Function, "boxed_grads_call") and getattr(cls, "boxed_grads_call", False)


def subscript_is_store(frame: FrameType) -> bool | None:
    """Whether `frame` is running `a[i] = b` or `a[i]`; None if it is running anything else."""
    instruction = dis.opname[frame.f_code.co_code[frame.f_lasti]]
    return {"STORE_SUBSCR": True, "BINARY_SUBSCR": False}.get(instruction)
