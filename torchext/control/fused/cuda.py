"""Compiles a kernel's source with NVRTC, which comes with torch, and launches it on a GPU."""

import ctypes
import functools
from ctypes import byref, c_char_p, c_size_t, c_void_p
from pathlib import Path
from typing import Any

import torch

from torchext.control.fused.cpu import cached
from torchext.control.fused.program import Unfusable

# Few threads to a block, since those of a warp wait for each other's loops.
_BLOCK = 64


@functools.cache
def library(name: str) -> Any:
    try:
        return ctypes.CDLL(name)
    except OSError as error:
        raise Unfusable(f"{name} cannot be loaded: {error}") from None


def compiled(nvrtc: Any, source: str, architecture: str) -> bytes:
    def fetched(what: str) -> bytes:
        getattr(nvrtc, f"nvrtcGet{what}Size")(program, byref(size := c_size_t()))
        getattr(nvrtc, f"nvrtcGet{what}")(program, data := ctypes.create_string_buffer(size.value))
        return data.raw

    options = b"--std=c++17", b"--fmad=false", f"--gpu-architecture={architecture}".encode()
    nvrtc.nvrtcCreateProgram(
        byref(program := c_void_p()), source.encode(), b"fused.cu", 0, None, None
    )
    try:
        if nvrtc.nvrtcCompileProgram(program, len(options), (c_char_p * len(options))(*options)):
            raise Unfusable(f"NVRTC refuses its kernel: {fetched('ProgramLog').decode()[:2000]}")
        return fetched("CUBIN")
    finally:
        nvrtc.nvrtcDestroyProgram(byref(program))


def _driver(function: str, *args: Any) -> None:
    if status := getattr(library("libcuda.so.1"), function)(*args):
        raise Unfusable(f"{function} has failed with CUDA's error {status}")


class Module:
    def __init__(self, source: str, device: torch.device) -> None:
        if (version := torch.version.cuda) is None:
            raise Unfusable("this build of torch has no NVRTC")
        architecture = "sm_{}{}".format(*torch.cuda.get_device_capability(device))

        def build(path: Path) -> None:
            nvrtc = library(f"libnvrtc.so.{version.partition('.')[0]}")
            path.write_bytes(compiled(nvrtc, source, architecture))

        image = cached("cubin", (source, architecture), build).read_bytes()
        self._device, self._module = device, c_void_p()
        with torch.cuda.device(device):
            torch.cuda.synchronize()  # This gives the thread its context.
            _driver("cuModuleLoadData", byref(self._module), image)

    def launch(self, name: str, words: bytes, size: int) -> int:
        with torch.cuda.device(self._device):
            failure = torch.full((), -1, device=self._device)
            _driver("cuModuleGetFunction", byref(kernel := c_void_p()), self._module, name.encode())
            values = (
                ctypes.create_string_buffer(words),
                ctypes.c_int64(size),
                c_void_p(failure.data_ptr()),
            )
            addresses = (c_void_p * 3)(*map(ctypes.addressof, values))
            stream = c_void_p(torch.cuda.current_stream().cuda_stream)
            shape = -(-size // _BLOCK), 1, 1, _BLOCK, 1, 1
            _driver("cuLaunchKernel", kernel, *shape, 0, stream, addresses, None)
            return max(int(failure), 0)
