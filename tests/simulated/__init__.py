"""A stand-in for a GPU, where torch is built for the CPU alone: `make test DEVICE=simulated`.

Its tensors say `cuda:0`, and the CPU's kernels compute them. Like a GPU it refuses to mix devices,
and has its own generator, autograd thread, streams and graphs. It counts what crosses to and from
the host. It has no cuDNN, no sparse or nested tensors and no compiler, and runs nothing
asynchronously, so it finds no race and no fault of a real kernel.
"""

import contextlib
import ctypes
import functools
import os
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import ninja
import torch
from torch.utils import cpp_extension

from simulated import kernels


@functools.cache
def native():
    folder = Path(__file__).parents[2] / "build" / f"simulated-{torch.__version__}"
    folder.mkdir(parents=True, exist_ok=True)
    with mock.patch.dict(os.environ, PATH=os.pathsep.join([ninja.BIN_DIR, os.environ["PATH"]])):
        path = cpp_extension.load(
            "simulated_device",
            [str(Path(__file__).with_name("device.cpp"))],
            extra_cflags=["-std=c++20"],
            build_directory=str(folder),
            is_python_module=False,
        )
    return ctypes.CDLL(path)


def transfers():
    """How many times the host has read from the device, and copied to it."""
    return native().count_reads(), native().count_uploads()


class Stream(torch.Stream):
    def __new__(cls, *_, **__):
        return super().__new__(cls, "cuda")


class Graph:
    def replay(self):
        native().replay(self.number)


@contextlib.contextmanager
def capture(graph, **_):
    graph.number = native().begin_capture()
    try:
        with Stream():
            yield
    finally:
        native().end_capture()


def new_storage(cls, *args, device=None, **kwargs):
    if device is None or torch.device(device).type != "cuda":
        return torch._C.StorageBase.__new__(cls, *args, device=device, **kwargs)
    return torch.empty(args or 0, dtype=torch.uint8, device=device).untyped_storage()


@functools.cache
def install():
    if torch.backends.cuda.is_built():
        raise RuntimeError("DEVICE=simulated needs a build of torch without CUDA")
    kernels.install()
    native().install()
    torch._C._CUDAGraph = Graph
    torch.UntypedStorage.__new__ = new_storage
    answers = {
        **dict.fromkeys(["is_available", "is_initialized", "is_bf16_supported"], True),
        **dict.fromkeys(["current_device", "_exchange_device", "_maybe_exchange_device"], 0),
        **dict.fromkeys(["_lazy_init", "synchronize", "set_device", "empty_cache"]),
        "_is_in_bad_fork": False,
        "device_count": 1,
        "get_device_capability": (9, 0),
        "get_device_name": "simulated",
        "get_device_properties": SimpleNamespace(
            major=9, minor=0, name="simulated", total_memory=1, multi_processor_count=1
        ),
    }
    replacements = {name: lambda *_, x=x, **__: x for name, x in answers.items()} | {
        "_initialized": True,
        "default_generators": (torch.Generator("cuda"),),
        "Stream": Stream,
        "stream": lambda stream: stream,
        "current_stream": lambda device=None: torch.accelerator.current_stream(),
        "is_current_stream_capturing": lambda: bool(native().is_capturing()),
        "CUDAGraph": Graph,
        "graph": capture,
    }
    for module in (torch.cuda, torch.cuda.random):
        vars(module).update(replacements)
