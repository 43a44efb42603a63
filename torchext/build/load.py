"""Imports the compiled extension."""

import importlib.util
from types import ModuleType

from torchext.build.compile import BuildError, ensure_built


def load() -> ModuleType:
    """The extension module, built first if this torch has no binary yet."""
    binary = ensure_built()
    spec = importlib.util.spec_from_file_location("torchext._C", binary)
    assert spec is not None and spec.loader is not None
    try:
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    except ImportError as error:
        raise BuildError(
            f"torchext could not load {binary}: {error}. Delete that file to have it rebuilt."
        ) from error
    return module
