"""The function that an ensemble maps. Like the user's code, it is converted when members branch."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from torchext.ensemble.call import Call
from torchext.transforms.vmap import Randomness, vmap


def call_member(member: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return member(*args, **kwargs)


def _in_a_level(func: Callable[..., Any], randomness: Randomness) -> Any:
    """Runs a lone member in a vmap of one: only in a level does a checkpoint remember swaps."""
    return vmap(func, 0, None, "error" if randomness == "error" else "same")(torch.empty(1))


def run_member(
    call: Call, func: Callable[..., Any], randomness: Randomness, own: Any, args: Any, kwargs: Any
) -> Any:
    args, kwargs, swap = call.begin(own, args, kwargs)
    with swap:
        if call.part.level:
            output = func(call.module, *args, **kwargs)
        else:
            output = _in_a_level(lambda _: func(call.module, *args, **kwargs), randomness)
    # Converted code would call `end` once for each value of a number in the output.
    return call.end(lambda: output)
