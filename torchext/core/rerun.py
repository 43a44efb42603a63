"""Running code later, or a second time, in the state that the thread has now.

Each function here captures one part of that state, and each layer has one for its own.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch.utils.checkpoint import get_device_states, set_device_states

from torchext import _torch
from torchext.core import swap_record, swaps

P = ParamSpec("P")
T = TypeVar("T")
# Each call gives a context in which what was captured is in force. None if there is nothing to do.
State = Callable[[], contextlib.AbstractContextManager[Any]] | None


def bind(func: Callable[P, T], *states: State) -> Callable[P, T]:
    if not any(states):
        return func

    @functools.wraps(func, updated=())
    def bound(*args: P.args, **kwargs: P.kwargs) -> T:
        with contextlib.ExitStack() as stack:
            for state in filter(None, states):
                stack.enter_context(state())
            return func(*args, **kwargs)

    return bound


def grad_modes() -> State:
    inference, grad = torch.is_inference_mode_enabled(), torch.is_grad_enabled()
    tangents = _torch.is_fwd_grad_enabled()

    @contextlib.contextmanager
    def restored() -> Iterator[None]:
        differs = inference != torch.is_inference_mode_enabled()
        with (
            torch.inference_mode(inference) if differs else contextlib.nullcontext(),
            torch.set_grad_enabled(grad),
            _torch.set_fwd_grad_enabled(tangents),
        ):
            yield

    return restored


def default_device() -> State:
    """It is a function mode, which is off while `__torch_function__` runs."""
    device = torch.get_default_device()
    return None if device.type == "cpu" else lambda: device


def generators(tensors: Sequence[Tensor]) -> State:
    """Those of the CPU, and of the devices of `tensors`."""
    on_cpu, (devices, on_devices) = torch.get_rng_state(), get_device_states(tensors)
    kind = next((x.device.type for x in tensors if not x.is_cpu), "cuda")

    @contextlib.contextmanager
    def restored() -> Iterator[None]:
        with torch.random.fork_rng(devices, device_type=kind):
            torch.set_rng_state(on_cpu)
            set_device_states(devices, on_devices, device_type=kind)
            yield

    return restored


def parameters(outside_checkpoint: bool = False) -> State:
    """What `functional_call` and its like have swapped into modules."""
    slots = swap_record.in_force(outside_checkpoint)
    return functools.partial(swaps.swapped, slots) if slots else None
