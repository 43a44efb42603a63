"""Modules. In a converted run this file is converted too, as it calls the user's."""

from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

from torchext._torch import modules
from torchext._torch.patching import Patch
from torchext.core import swap_record
from torchext.core.native import C
from torchext.patches.probes import in_vmap
from torchext.transforms import replaced_parameters


def _is_recorded() -> bool:
    module = nn.PReLU()
    module.forward = swap_record.in_force  # type: ignore[assignment]
    return bool(torch.func.functional_call(module, {"weight": torch.ones(1)}, ()))


@Patch(
    "transform",
    reason="A checkpoint must recompute inside its swap, and a module must keep what it is given",
    probe=_is_recorded,
).replaces("torch.nn.utils.stateless:_functional_call")
def _functional_call(module: Any, parameters_and_buffers: Any, *args: Any, **options: Any) -> Any:
    call = _functional_call.original
    if torch.compiler.is_compiling():
        return call(module, parameters_and_buffers, *args, **options)
    with swap_record.recorded(modules.slots_given(module, parameters_and_buffers)):
        if C.current_frame() is None:
            return call(module, parameters_and_buffers, *args, **options)
        with replaced_parameters.refusing(module, parameters_and_buffers):
            return call(module, parameters_and_buffers, *args, **options)


@Patch(
    "transform",
    reason="On a GPU it would repack wrappers for cuDNN, by pointer and in place",
    probe=lambda: in_vmap(lambda _: nn.RNNBase.flatten_parameters(SimpleNamespace())) is None,  # type: ignore[arg-type]
).replaces("torch.nn:RNNBase.flatten_parameters")
def _flatten_parameters(module: nn.RNNBase) -> None:
    # The kernel also takes weights that are apart.
    if C.current_frame() is None:
        _flatten_parameters.original(module)
