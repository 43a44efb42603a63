"""Keeping a tensor's present value, whoever writes to it later.

A version counter could only refuse a write, and misses one through `.data`. So the value is copied.
Copy-on-write saves that copy, but it changes the source's storage, in a way that is not safe beside
other threads, and moves its memory at the next write. It is only for tensors that the run made.
"""

import contextlib
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from torchext import _torch
from torchext._context import setting

_mapped_inputs: ContextVar[list[Tensor] | None] = ContextVar("mapped_inputs", default=None)


def copying_on_write(mapped_inputs: list[Any]) -> contextlib.AbstractContextManager[None]:
    """Lets `snapshot` use copy-on-write in a vmap, for batched tensors that alias no input."""
    known = all(type(x) is Tensor and x.layout is torch.strided for x in mapped_inputs)
    return setting(_mapped_inputs, mapped_inputs if known else None)


def snapshot(value: Tensor) -> Tensor:
    """Copies a physical value whose batch is first. Broadcast dimensions keep a stride of 0."""
    if _was_made_by_the_run(value) and _is_on_default_stream(value):
        # Some allocators do not support it.
        with contextlib.suppress(RuntimeError):
            return _torch.lazy_clone(value)
    if 0 not in value.stride():
        return value.clone()
    distinct = tuple(slice(None if stride else 1) for stride in value.stride())
    return value[distinct].clone().expand_as(value)


def _is_on_default_stream(value: Tensor) -> bool:
    """Copy-on-write copies there, and waits for no other stream."""
    return (
        value.is_cpu
        or value.is_meta
        or not torch.accelerator.current_stream(value.device).stream_id
    )


def _was_made_by_the_run(value: Tensor) -> bool:
    inputs = _mapped_inputs.get()
    return (
        inputs is not None
        # Otherwise it may be a shared tensor, expanded.
        and value.shape[0] > 1
        and value.stride(0) != 0
        and not any(_torch.is_alias_of(value, x) for x in inputs)
        # A custom operator may return memory that NumPy shares.
        and value.untyped_storage().resizable()
    )
