"""Imports the compiled extension, and lets other C++ link against it."""

import functools
import importlib.util
import shlex
from pathlib import Path
from types import ModuleType

from torchext.build import fingerprint
from torchext.build.compile import ensure_built
from torchext.build.tools import BuildError


@functools.cache
def _binary() -> Path:
    """The binary's path, fixed for the process though the sources or the environment may change."""
    return ensure_built()


def load() -> ModuleType:
    """The extension module, built first if this torch has no binary yet."""
    binary = _binary()
    spec = importlib.util.spec_from_file_location("torchext._C", binary)
    assert spec is not None and spec.loader is not None
    try:
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    except ImportError as error:
        raise BuildError(
            f"torchext could not load {binary}: {error}. Delete that file to have it rebuilt. If "
            "its file system is mounted noexec, set TORCHEXT_CACHE_DIR to a folder on another."
        ) from error
    return module


def extension_flags() -> dict[str, list[str]]:
    """Keyword arguments for `torch.utils.cpp_extension.load` and `load_inline`.

    With them, C++ can include "transforms/call.h" and register batching rules.
    """

    def quoted(*flags: str) -> list[str]:
        # torch quotes include paths itself, but pastes flags into a ninja file as they are.
        return [shlex.quote(flag).replace("$", "$$") for flag in flags]

    return {
        "extra_include_paths": [str(fingerprint.source_root())],
        "extra_cflags": quoted(*fingerprint.compile_flags()),
        "extra_ldflags": quoted(str(_binary()), *fingerprint.extra_flags()),
    }
