"""The calls of `functional_call` that are running, for code that must run again inside them.

By the time a checkpoint recomputes, they have put the modules' own parameters back.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torch import Tensor, nn
from torch.nn.utils import stateless

from torchext._native import C


class Swap(NamedTuple):
    module: nn.Module
    tensors: dict[str, Tensor]
    tie_weights: bool
    # How many saved-tensor hooks were in force, which tells the checkpoints that it lies inside.
    hook_count: int


Swaps = tuple[Swap, ...]

_running = C.Carried("torchext.swaps")


def begin(module: nn.Module, tensors: dict[str, Tensor], tie_weights: bool) -> Swaps | None:
    """Records a call. Returns what to give to `end`."""
    outer: Swaps | None = _running.get()
    _running.set((*(outer or ()), Swap(module, tensors, tie_weights, C.saved_tensor_hook_count())))
    return outer


end = _running.set


def running() -> Swaps:
    """Outermost first, with the tensors that each has now."""
    return tuple(swap._replace(tensors=dict(swap.tensors)) for swap in _running.get() or ())


@contextlib.contextmanager
def again(swaps: Sequence[Swap]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for module, tensors, tied, _ in swaps:
            stack.callback(end, begin(module, tensors, tied))
            stack.enter_context(
                stateless._reparametrize_module(module, dict(tensors), tied, stack_weights=True)
            )
        yield
