"""The tensors that an `autograd.Function`'s forward uses without being given them.

A reentrant checkpoint reaches its parameters that way, and sends them gradients from its backward.
"""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from torchext import _torch
from torchext.core import trees
from torchext.core.native import C


class Captured(TorchFunctionMode):
    def __init__(self, inputs: tuple[Any, ...]) -> None:
        super().__init__()
        # By memory, since a view of an input may require grad too.
        self._known = set(map(C.memory_identity, trees.tensors_in(inputs)))
        self._since = _torch.next_sequence_nr()
        self.found: list[Tensor] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = {C.memory_identity(x): x for x in trees.tensors_in((args, kwargs))}
        result = func(*args, **(kwargs or {}))
        # A question about a tensor's shape is no use of it, and nor is cutting its history.
        if (made := trees.tensors_in(result)) and func is not Tensor.detach:
            self.found += (
                x for key, x in given.items() if key not in self._known and self._is_older(x)
            )
            self._known.update(given)
        self._known.update(map(C.memory_identity, made))
        return result

    def _is_older(self, tensor: Tensor) -> bool:
        """The join of a branch makes tensors out of sight."""
        return tensor.grad_fn is None or _torch.sequence_nr_of(tensor.grad_fn) < self._since


class WithoutAccumulation(TorchFunctionMode):
    """For a backward that could send those tensors a gradient, which no derivative would find."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self._name = name

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (Tensor.backward, torch.autograd.backward):
            raise RuntimeError(
                f"torchext: {self._name} calls backward() for a tensor that is being "
                "differentiated and is not one of its inputs, so that derivative would be "
                "lost. Pass the tensor to apply, detach it, or use torch.utils.checkpoint."
            )
        return func(*args, **(kwargs or {}))
