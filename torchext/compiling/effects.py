"""What code in a graph may not do, if it is to run twice."""

from typing import Any

import torch

from torchext import _torch
from torchext._torch import TorchDispatchMode


class RefusingEffects(TorchDispatchMode):
    """Raises at a random draw or a hidden write, which a backward pass would repeat wrongly."""

    supports_higher_order_operators = True

    def __init__(self, where: str) -> None:
        super().__init__()
        self._where = where

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not isinstance(op, _torch.OpOverload):
            return op(*args, **kwargs)
        names = [x.name for x in _torch.schema_of(op).arguments]
        given = dict(zip(names, args)) | kwargs
        # Attention has the tag whatever its dropout.
        drops = given.get("dropout_p", "dropout_p" not in names)
        if torch.Tag.nondeterministic_seeded in op.tags and drops:
            raise NotImplementedError(f"{op.name()} draws random numbers in {self._where}")
        # This write bumps no version counter, so Dynamo misses it.
        if given.get("training") and given.get("running_mean") is not None:
            raise NotImplementedError(f"{op.name()} updates its statistics in {self._where}")
        return op(*args, **kwargs)
