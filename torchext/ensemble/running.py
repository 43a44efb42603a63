"""The function that an ensemble maps. It is converted, like the user's code, when members part."""

from typing import Any

from torch import Tensor

from torchext.ensemble.call import Call
from torchext.transforms.modules import functional_call
from torchext.transforms.value import swaps


def run_member(call: Call, state: dict[str, Tensor], args: Any, kwargs: Any) -> Any:
    tensors, containers = call.begin(state)
    # A checkpoint must recompute with these too.
    outer = swaps.begin(call.module, containers, tie_weights=False)
    try:
        # Every place has its name here. Tying would add a second for a module that is used twice.
        output = functional_call(call.module, tensors, args, kwargs, tie_weights=False)
    finally:
        swaps.end(outer)
    return call.end(state, tensors, output)
