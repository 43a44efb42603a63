"""The function that an ensemble maps. It is converted, like the user's code, when members part."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from torchext.ensemble.call import Call
from torchext.transforms.vmap import Randomness, vmap


def call_member(member: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return member(*args, **kwargs)


def _in_a_level(func: Callable[..., Any], randomness: Randomness) -> Any:
    """For a member that runs alone. Only in a level does a checkpoint remember what was swapped."""
    return vmap(func, 0, None, "error" if randomness == "error" else "same")(torch.empty(1))


def run_member(
    call: Call,
    func: Callable[..., Any],
    randomness: Randomness,
    state: dict[str, Tensor],
    args: Any,
    kwargs: Any,
) -> Any:
    args, kwargs, swap = call.begin(state, args, kwargs)
    with swap:
        if call.part.level:
            output = func(call.module, *args, **kwargs)
        else:
            output = _in_a_level(lambda _: func(call.module, *args, **kwargs), randomness)
    # Converted code would call `end` once for each value of a number in the output.
    return call.end(lambda: output)
