"""Compiles a kernel's source for the CPU, keeps it in the build cache, and runs it."""

import ctypes
import os
import subprocess
from collections.abc import Callable
from pathlib import Path

import torch

from torchext.build import cache, fingerprint, tools
from torchext.control.fused.program import Unfusable
from torchext.core.native import C

# A product is fused with a sum only where the source says so: `x * x - y * y` must be 0 for x = y.
_FLAGS = "-std=c++17 -O3 -shared -fPIC -w -fwrapv -fopenmp-simd -ffp-contract=off"
_FLAGS += " -fno-math-errno -fno-trapping-math -fno-strict-aliasing"
_VECTORS = {
    "AVX2": "-mavx2 -mfma",
    "AVX512": "-mavx512f -mavx512dq -mavx512vl -mavx512bw -mfma -mprefer-vector-width=512",
}


def cached(suffix: str, key: tuple[str, ...], build: Callable[[Path], None]) -> Path:
    """The file that `build` writes, once for each `key`."""
    folder = fingerprint.cache_root() / fingerprint.toolchain() / "kernels"
    path = folder / f"{fingerprint.digest(*key)}.{suffix}"
    if cache.claim(path):
        return path
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with cache.locked(folder, lambda: None):
            if not path.exists():
                build(partly := folder / "unfinished")
                with open(partly, "rb") as file:
                    os.fsync(file.fileno())
                os.replace(partly, path)
    except (OSError, tools.BuildError) as error:
        raise Unfusable(f"its kernel cannot be built in {folder}: {error}") from None
    return path


class Module:
    def __init__(self, source: str, _: torch.device) -> None:
        flags = f"{_FLAGS} {_VECTORS.get(torch.backends.cpu.get_cpu_capability(), '')}"

        def build(path: Path) -> None:
            command = [*tools.find_compiler(), *flags.split(), "-xc++", "-", "-o", str(path)]
            done = subprocess.run(
                command, input=source, capture_output=True, text=True, env=tools.environment()
            )
            if done.returncode:
                raise tools.BuildError(done.stderr[:2000])

        self._library = ctypes.CDLL(str(cached("so", (source, flags), build)))

    def launch(self, name: str, words: bytes, size: int) -> int:
        """0, or else the first example that has failed times 2**16, plus its code."""
        address = ctypes.cast(getattr(self._library, name), ctypes.c_void_p).value
        return C.run_kernel(address or 0, words, size)
