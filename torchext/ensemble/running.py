"""The function that an ensemble maps. It is converted, like the user's code, when members part."""

from typing import Any

from torch import Tensor

from torchext.ensemble.call import Call
from torchext.transforms.modules import functional_call


def run_member(call: Call, state: dict[str, Tensor], args: Any, kwargs: Any) -> Any:
    tensors = call.begin(state)
    # Every place has its name there. Tying would add a second for a module that is used twice.
    output = functional_call(call.module, tensors, args, kwargs, tie_weights=False)
    return call.end(state, tensors, output)
