"""What the autocast tests compare with: casts written out, with no autocast in force."""

import concurrent.futures
import contextlib
from pathlib import Path

import torch
import torch.nn.functional as F
from devices import on_the_device
from torch.testing import assert_close
from torch.utils import cpp_extension

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32

_HEADERS = (Path(folder, "c10/core/StorageImpl.h") for folder in cpp_extension.include_paths())
_STORAGE_HEADER = next(filter(Path.exists, _HEADERS))
# Without it the cache keeps no cast.
HAS_TRIPWIRE = "clear_materializer" in _STORAGE_HEADER.read_text()


def linear(layer, x, dtype=BF16):
    with torch.autocast(x.device.type, enabled=False):
        return F.linear(x.to(dtype), layer.weight.to(dtype), layer.bias.to(dtype))


def assert_same(got, want):
    """The same dtypes and the same bits."""
    assert_close(got, want, rtol=0, atol=0)


def gradients(output, inputs):
    return torch.autograd.grad(output.float().sin().sum(), list(inputs))


def in_thread(function):
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        return pool.submit(on_the_device(function)).result()


@contextlib.contextmanager
def torch_gpu_autocast(dtype, device="cuda"):
    """`torch.autocast` switches itself off where there is no GPU."""
    before = torch.get_autocast_dtype(device)
    torch.set_autocast_enabled(device, True)
    torch.set_autocast_dtype(device, dtype)
    try:
        yield
    finally:
        torch.set_autocast_enabled(device, False)
        torch.set_autocast_dtype(device, before)
        torch.clear_autocast_cache()
