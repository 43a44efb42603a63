"""The function that an ensemble maps. It is converted, like the user's code, when members part."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from torchext.ensemble.call import Call
from torchext.transforms.value import swaps


def call_member(member: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return member(*args, **kwargs)


def run_member(
    call: Call, func: Callable[..., Any], state: dict[str, Tensor], args: Any, kwargs: Any
) -> Any:
    args, kwargs, outer = call.begin(state, args, kwargs)
    try:
        output = func(call.module, *args, **kwargs)
    finally:
        swaps.end(outer)
    # Converted code would call `end` once for each value of a number in the output.
    return call.end(lambda: output)
