"""The device that the suite and the sweeps run on, which `make` passes in the environment.

It is the default device, so a test need not name it.
"""

import contextlib
import functools
import os
import re
import warnings

import pytest
import torch

NAME = os.environ.get("TORCHEXT_TEST_DEVICE", "cpu")
IS_SIMULATED = NAME == "simulated"
DEVICE = "cuda" if IS_SIMULATED else NAME
OTHER_DEVICE = "cuda" if DEVICE == "cpu" else "cpu"
# The dispatch key of its kernels.
BACKEND = DEVICE.upper()


@functools.cache
def select():
    if IS_SIMULATED:
        import simulated

        simulated.install()
    if DEVICE != "cpu":
        torch.set_default_device(DEVICE)
    # A batch and a loop take different kernels, which TF32 would round differently.
    torch.backends.cudnn.allow_tf32 = False


def on_the_device(function):
    """For another thread or a backward pass, where the default device is not in force."""

    def run(*args):
        with torch.device(DEVICE):
            return function(*args)

    return function if DEVICE == "cpu" else run


@contextlib.contextmanager
def no_default():
    """Most users set none, and one would hide a tensor that a rule makes on the CPU."""
    with contextlib.nullcontext() if DEVICE == "cpu" else torch.device("cpu"):
        yield


def count_waits(function):
    """How many times it reads from the device, or copies to it from the host."""
    if IS_SIMULATED:
        import simulated

        before = sum(simulated.transfers())
        function()
        return sum(simulated.transfers()) - before
    with warnings.catch_warnings(record=True, action="always") as caught:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            function()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return sum("called a synchronizing" in str(each.message) for each in caught)


def is_lost():
    """A failed kernel, such as one that asserts, fails every later call in its process."""
    try:
        DEVICE == "cpu" or torch.accelerator.synchronize()
    except RuntimeError:
        return True
    return False


def is_not_simulated(error):
    lacks = "SparseCUDA", "SparseCsrCUDA", "NestedTensorCUDA", "QuantizedCUDA"
    return IS_SIMULATED and any(name in str(error) for name in lacks)


def from_numpy(array):
    return torch.from_numpy(array).to(DEVICE)


def without_device(text):
    """`text`, with its tensors as they print on the CPU."""
    return re.sub(r",\s+device='[\w:]+'", "", text)


def only_on_the_cpu(reason):
    return pytest.mark.skipif(DEVICE != "cpu", reason=reason)


def not_simulated(what):
    return pytest.mark.skipif(IS_SIMULATED, reason=f"the simulated device has no {what}")


asserts_on_a_gpu = pytest.mark.skipif(
    NAME == "cuda", reason="a GPU's kernel asserts, and its process loses the device"
)
shares_with_numpy = only_on_the_cpu("NumPy can share only the CPU's memory")


def peak_bytes(function):
    """The most tensor memory that a call holds at once, beyond what was held before."""
    if NAME == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        function()
        return torch.cuda.max_memory_allocated() - before
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
        function()
    events = (x for x in profile.kineto_results.events() if x.name() == "[memory]")
    changes = [x.nbytes() for x in sorted(events, key=lambda x: x.start_ns())]
    return torch.tensor(changes).cumsum(0).max().item()
