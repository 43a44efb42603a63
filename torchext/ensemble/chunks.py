"""How many members to run at a time.

On the CPU, stacking pays while the activations are small. Large ones fall out of the caches, and
the C library maps each afresh, so that page faults take a third of the time. The choice rests on
shapes alone, so the same call draws the same random numbers every time.
"""

import math
from collections.abc import Collection, Iterator
from enum import Enum
from numbers import Number
from types import BuiltinFunctionType, FunctionType, NoneType
from typing import Any

import torch
from torch import nn

from torchext._torch.modules import Convolution
from torchext.core import trees
from torchext.core.native import C
from torchext.ensemble import state
from torchext.ensemble.call import Call
from torchext.ensemble.parts import aliases_among
from torchext.ensemble.scalars import Scalars

_LAYERS = (nn.Linear, Convolution, nn.Embedding, nn.RNNBase)
# Any other object could carry a change from one chunk to the next, unnoticed.
_STATELESS = (
    *(torch.Tensor, NoneType, Number, str, bytes, frozenset, Enum, torch.dtype, torch.device),
    *(type, FunctionType, BuiltinFunctionType, Scalars),
)
# The limit on a chunk's largest activation.
_BYTES = 8 << 20
# Each chunk's backward fills a gradient for up to this many chunks. See `slicing.py`.
_PASSES_OVER_WEIGHTS = 8


def choose_chunk_size(call: Call) -> int | None:
    modules, size, (inputs, dims) = call.modules.values(), call.size, call.given
    if size == 1 or torch.compiler.is_compiling():
        return None
    largest = _largest_activation(modules, size, inputs, dims)
    count = -(-size // max(1, (_BYTES - 1) // max(1, largest)))
    if count > 1 and torch.is_grad_enabled():
        trained = (p for m in modules for p in m.parameters(False) if p.requires_grad)
        weights = sum(p.numel() * p.element_size() for p in trained) // size
        count = count if weights * min(count, _PASSES_OVER_WEIGHTS) <= 2 * largest else 1
    if not C.takes(C.Shortcut.member_chunks, count > 1):
        return None
    leaves = *trees.flatten(inputs)[0], *_attribute_leaves(call)
    is_stateless = all(isinstance(x, _STATELESS) for x in leaves)
    if not is_stateless or aliases_among(trees.tensors_in(inputs)):
        return None
    return -(-size // max(count, 2))


def _attribute_leaves(call: Call) -> Iterator[Any]:
    for prefix, module in call.modules.items():
        for key, value in state.attributes(module).items():
            if key == "forward":
                continue
            if state.joined(prefix, key) in call.attributes:
                yield from trees.flatten(value)[0]
            else:
                yield from value if isinstance(value, tuple) else [value]


def _largest_activation(modules: Collection[nn.Module], size: int, inputs: Any, dims: Any) -> int:
    """An estimate for one member in bytes, from the largest input and the widths of the layers."""
    elements = 0
    for tree, dim in zip(*trees.flatten_beside(inputs, dims)[:2]):
        for x in trees.tensors_in(tree):
            if not x.is_cpu or x.is_nested or type(x.numel()) is not int:
                return 0
            elements = max(elements, x.numel() // (1 if dim is None else size))
    layers = [m for m in modules if isinstance(m, _LAYERS)]
    # A recurrent layer runs many small operators, whatever its output's size.
    if not layers or any(isinstance(m, nn.RNNBase) for m in layers):
        return 0
    first: Any = layers[0]
    if isinstance(first, Convolution):
        positions = elements // max(1, first.in_channels * math.prod(first.stride))
        return 4 * positions * first.out_channels
    width = max((m.out_features for m in layers if isinstance(m, nn.Linear)), default=0)
    if isinstance(first, nn.Embedding):
        return 4 * elements * max(width, first.embedding_dim)
    return 4 * elements // max(1, first.in_features) * width
