"""torch's own functions for derivatives, called inside one of ours."""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch._functorch import eager_transforms
from torch.autograd import functional

from torchext._native import C
from torchext.transforms.autograd.recording import showing_derivatives

_torchs_inputs = functional._grad_preprocess
_torchs_nesting = eager_transforms.jvp_increment_nesting


def install() -> None:
    functional._grad_preprocess = _inputs
    eager_transforms.jvp_increment_nesting = _nesting


def _inputs(inputs: Any, create_graph: bool, need_graph: bool) -> Any:
    """`torch.autograd.functional` detaches what does not require grad, and its tangent with it."""
    if create_graph and C.current_frame() is not None:
        inputs = tuple(map(showing_derivatives, inputs))
    return _torchs_inputs(inputs, create_graph, need_graph)


@contextlib.contextmanager
def _nesting() -> Iterator[Any]:
    """`torch.func.jvp` opens the one dual level unless it counts another jvp, as it must ours."""
    frame = C.current_frame()
    while frame is not None and not isinstance(frame.level, C.JvpLevel):
        frame = frame.parent
    ours = int(frame is not None)
    eager_transforms.JVP_NESTING += ours
    try:
        with _torchs_nesting() as level:
            yield level
    finally:
        eager_transforms.JVP_NESTING -= ours
