"""The device that the suite and the sweeps run on, which `make` passes in the environment.

It is the default device, so a test need not name it.
"""

import os
import re

import pytest
import torch

NAME = os.environ.get("TORCHEXT_TEST_DEVICE", "cpu")
IS_SIMULATED = NAME == "simulated"
DEVICE = "cuda" if IS_SIMULATED else NAME
OTHER_DEVICE = "cuda" if DEVICE == "cpu" else "cpu"
# The dispatch key of its kernels.
BACKEND = DEVICE.upper()


def select():
    if IS_SIMULATED:
        import simulated

        simulated.install()
    as_default()
    # A batch and a loop take different kernels, which TF32 would round differently.
    torch.backends.cudnn.allow_tf32 = False


def as_default():
    """For this thread."""
    if DEVICE != "cpu":
        torch.set_default_device(DEVICE)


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


shares_with_numpy = only_on_the_cpu("NumPy can share only the CPU's memory")
