"""`torch.export` traces above every dispatch key, where it would see wrappers.

For the length of a transform, its tracer is moved below them, to where `make_fx` has it.
"""

import contextlib
import itertools
from collections.abc import Iterator

import torch
from torch import _ops, fx, overrides

from torchext._torch import AUTOCAST_DEVICES

_PROXY = torch._C._TorchDispatchModeKey.PROXY


@contextlib.contextmanager
def traced_below() -> Iterator[None]:
    if (tracing := _ops._get_dispatch_mode_pre_dispatch(_PROXY)) is None:
        yield
        return
    from torch.fx.experimental.proxy_tensor import ProxyTorchDispatchMode  # Slow to import.

    with contextlib.ExitStack() as scopes:
        # The casts will be in the graph, so the program must make no more.
        for device in filter(torch.is_autocast_enabled, AUTOCAST_DEVICES):
            scopes.enter_context(torch.autocast(device, enabled=False))
            torch.set_autocast_enabled(device, True)
        scopes.enter_context(_ending_in_this_grad_mode(tracing.tracer.graph))
        above = _ops.unset_mode_pre_dispatch(_PROXY)
        scopes.callback(_ops._set_mode_pre_dispatch, above)
        scopes.enter_context(_without_reading_subscripts())
        scopes.enter_context(ProxyTorchDispatchMode(above.tracer, above.tracing_mode, False, True))
        yield


@contextlib.contextmanager
def _ending_in_this_grad_mode(graph: fx.Graph) -> Iterator[None]:
    """A level sets the mode unrecorded. torch fails on needless changes around nested branches."""
    start, enabled = len(graph.nodes), torch.is_grad_enabled()
    yield
    added = itertools.islice(reversed(graph.nodes), len(graph.nodes) - start)
    changes = [node for node in added if node.target is torch._C._set_grad_enabled]
    if enabled and all(node.args == (True,) for node in changes):
        for node in changes:
            graph.erase_node(node)
    elif changes:
        torch._C._set_grad_enabled(enabled)


@contextlib.contextmanager
def _without_reading_subscripts() -> Iterator[None]:
    """One of export's modes calls `item()` on a subscript that `vmap` would gather by."""
    from torch._export.non_strict_utils import _NonStrictTorchFunctionHandler

    def replace(modes: list[overrides.TorchFunctionMode]) -> None:
        for _ in overrides._get_current_function_mode_stack():
            overrides._pop_mode()
        for mode in modes:
            overrides._push_mode(mode)

    before = overrides._get_current_function_mode_stack()
    replace([mode for mode in before if not isinstance(mode, _NonStrictTorchFunctionHandler)])
    try:
        yield
    finally:
        replace(before)
