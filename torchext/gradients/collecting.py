"""Gathers the per-example gradients of a batch's parts into one `ParamGrads` for each parameter."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from torchext import _torch
from torchext.gradients.factors.blocks import Block, Built
from torchext.gradients.factors.deferred import Deferred
from torchext.gradients.factors.param_grads import ParamGrads, Piece, consolidated, validated
from torchext.transforms.batching.joining import Examples

# A stream's parts wait for each other until they have built this many elements.
_MOST_BUILT = 1 << 22

# Gets the gradients of some examples, and which those are; None for the whole batch.
Consumer = Callable[[list[ParamGrads], Examples | None], None]


class Collector:
    def __init__(
        self, params: Sequence[Tensor], size: int, consume: Consumer, streaming: bool
    ) -> None:
        """With `streaming`, `consume` may get some examples at a time."""
        self._params, self._size = params, size
        self._consume, self._streaming = consume, streaming
        self._waiting: list[tuple[Examples, list[Block | None]]] = []
        self._built = 0
        # For each parameter: whether any example has a gradient.
        self.is_used = [False] * len(params)

    def add(self, examples: Examples, grads: Sequence[Tensor | None]) -> list[int | None]:
        """Returns the bytes of each gradient that is built. No `examples` means all."""
        blocks = [None if grad is None else _block_of(grad) for grad in grads]
        self.is_used = [was or block is not None for was, block in zip(self.is_used, blocks)]
        self._waiting.append((examples, blocks))
        built = [x.values if isinstance(x, Built) else None for x in blocks]
        if examples and self._streaming:
            self._built += sum(x.numel() for x in built if x is not None)
            if self._built > _MOST_BUILT:
                self.flush()
        return [None if x is None else x.numel() * x.itemsize for x in built]

    def flush(self) -> None:
        if not self._waiting:
            return
        parts, self._waiting, self._built = self._waiting, [], 0
        order = [example for examples, _ in parts for example in examples]
        examples = sorted(order) if order else None
        places: Sequence[Tensor | None] = [None]
        if len(parts) > 1:
            ranks = torch.tensor(order, device="cpu").argsort().argsort()
            places = ranks.split([len(x) for x, _ in parts])
        count = len(order) if order else self._size
        grads = []
        with _torch.DisableAutocast():
            for i, param in enumerate(self._params):
                pieces = [
                    Piece(None if where is None else where.to(block.device), block)
                    for where, (_, blocks) in zip(places, parts)
                    if (block := blocks[i]) and math.prod(param.shape)
                ]
                for _, blocks in parts:
                    blocks[i] = None  # Joining copies it.
                pieces = consolidated(pieces)
                grads.append(ParamGrads(param.shape, param.dtype, param.device, count, pieces))
            # Rebound, so that `consume` holds the only reference and can free each in turn.
            grads = validated(grads)
            self._consume(grads, examples)


def _block_of(grad: Tensor) -> Block:
    if isinstance(grad, Deferred):
        return grad.factored() or Built.of_gradients(grad.build())
    return Built.of_gradients(grad)
