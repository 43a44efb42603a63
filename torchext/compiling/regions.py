"""An autocast region as a node that enters it, and one that leaves. See Note [Compiling]."""

import contextlib
import threading
from collections.abc import Callable, Iterator

from torchext._torch import dynamo
from torchext._torch.dynamo import Variable
from torchext.compiling.values import Containers, Tree


class _Thread(threading.local):
    def __init__(self) -> None:
        # The exit function of each region that a graph, or its tracing, has open.
        self.open: list[Callable[[], object]] = []


_thread = _Thread()


@dynamo.intrinsic
def enter(cls: Variable, settings: Variable) -> Variable:
    scope = object.__new__(dynamo.constant(cls))
    vars(scope).update(Tree(settings, Containers()).fake())

    def enter_region() -> None:
        _thread.open.append(scope._activate())

    def finish(makes_a_graph: bool) -> None:
        if entered in _thread.open:
            _leave_to(_thread.open.index(entered))
            if makes_a_graph:
                dynamo.refuse("An autocast region is still open where the graph ends.")

    # The operators that Dynamo traces next must be cast too.
    with dynamo.on_fake_tensors():
        enter_region()
    entered = _thread.open[-1]
    dynamo.on_trace_end(finish)
    dynamo.node(enter_region, ())
    return dynamo.variable(None)


@dynamo.intrinsic
def leave() -> Variable:
    if not _thread.open:
        dynamo.refuse("An autocast region ends that began outside the graph.")
    leave_region()
    dynamo.node(leave_region, ())
    return dynamo.variable(None)


def leave_region() -> None:
    _thread.open.pop()()


def _leave_to(depth: int) -> None:
    while len(_thread.open) > depth:
        leave_region()


@contextlib.contextmanager
def closed_on_error() -> Iterator[None]:
    """Leaves the regions that an error left open, as a graph has no `finally`."""
    depth = len(_thread.open)
    try:
        yield
    finally:
        _leave_to(depth)
