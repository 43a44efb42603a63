"""The calls of `functional_call` that are running, for code that must run again inside them.

By the time a checkpoint recomputes, or the backward of an `autograd.Function` calls a module, they
have put the modules' own parameters back.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.nn.utils import stateless

from torchext._native import C

# A module's table of parameters, buffers or attributes, a key in it, and what it holds there.
Slot = tuple[Any, Any, Any]


class Swap(NamedTuple):
    module: nn.Module
    # An ensemble also swaps plain attributes that are containers of tensors.
    tensors: dict[str, Any]
    tie_weights: bool
    # How many saved-tensor hooks were in force, which tells the checkpoints that it lies inside.
    hook_count: int
    # Where the module holds them, as tables and keys. Found when first asked for.
    places: list[tuple[Any, str]]
    # What else is swapped. An ensemble's members may differ in numbers, in any dict or list.
    others: Sequence[Slot]


Swaps = tuple[Swap, ...]

_running = C.Carried("torchext.swaps")


def begin(
    module: nn.Module, tensors: dict[str, Any], tie_weights: bool, others: Sequence[Slot] = ()
) -> Swaps | None:
    """Records a call. Returns what to give to `end`."""
    outer: Swaps | None = _running.get()
    swap = Swap(module, tensors, tie_weights, C.saved_tensor_hook_count(), [], others)
    _running.set((*(outer or ()), swap))
    return outer


end = _running.set


def running() -> Swaps:
    """Outermost first, with the tensors that each has now."""
    return tuple(swap._replace(tensors=dict(swap.tensors)) for swap in _running.get() or ())


@contextlib.contextmanager
def again(swaps: Sequence[Swap]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for module, tensors, tied, *_, others in swaps:
            stack.callback(end, begin(module, tensors, tied, others))
            stack.enter_context(filled(others))
            plain: Any = {
                name: x for name, x in tensors.items() if x is None or isinstance(x, Tensor)
            }
            stack.enter_context(
                stateless._reparametrize_module(module, plain, tied, stack_weights=True)
            )
            for name in tensors.keys() - plain.keys():
                prefix, _, key = name.rpartition(".")
                slot = vars(module.get_submodule(prefix)), key, tensors[name]
                stack.enter_context(filled([slot]))
        yield


def slots() -> list[Slot]:
    """What the running calls have put in their modules."""
    found = []
    for swap in _running.get() or ():
        if not swap.places:
            swap.places.extend(_places_of(swap))
        found += [(table, key, table[key]) for table, key in swap.places if key in table]
        found += swap.others
    return found


def _places_of(swap: Swap) -> Iterator[tuple[Any, str]]:
    given = {id(tensor) for tensor in swap.tensors.values() if tensor is not None}
    for module in swap.module.modules():
        for table in (module._parameters, module._buffers, vars(module)):
            yield from ((table, key) for key, held in table.items() if id(held) in given)


@contextlib.contextmanager
def filled(slots: Sequence[Slot]) -> Iterator[None]:
    """Far cheaper than `again`, for code that runs at every node of a graph."""
    before = [(table, key, table[key]) for table, key, _ in slots if _has(table, key)]
    try:
        for table, key, value in slots:
            if _has(table, key):
                table[key] = value
        yield
    finally:
        for table, key, value in before:
            table[key] = value


def _has(table: Any, key: Any) -> bool:
    return key < len(table) if isinstance(table, Sequence) else key in table
