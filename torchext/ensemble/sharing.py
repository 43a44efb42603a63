"""Keeps a frozen parameter shared where torch would give each member a copy, or would raise."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from torchext.ensemble import state


def keeping_shared(convert: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    def converted(tensor: Tensor) -> Tensor:
        if not state.is_shared(tensor):
            return convert(tensor)
        return state.repeated(convert(tensor.detach()[0]), len(tensor))

    return converted


def prepare_copies(stacked: nn.Module, memo: dict[int, Any]) -> None:
    """For `deepcopy`."""
    for param in filter(state.is_shared, stacked.parameters()):
        if id(param) not in memo:
            memo[id(param)] = state.of_kind(param, keeping_shared(torch.clone)(param))


@torch.no_grad()
def load(stacked: nn.Module, stored: dict[str, Any], prefix: str) -> None:
    """Before the modules copy from `stored`. A parameter stays shared if its rows are equal."""
    for name, param in stacked.named_parameters(remove_duplicate=False):
        value = stored.get(prefix + name)
        if state.is_shared(param) and isinstance(value, Tensor) and value.shape == param.shape:
            if state.are_equal(value.unbind()):
                param[0].copy_(value[0])
                # A copy onto itself does nothing.
                stored[prefix + name] = param
            else:
                state.unshare(param)
