"""Compiles the C++ sources against the running torch, once, and loads the result."""

from torchext.build.compile import ensure_built
from torchext.build.load import extension_flags, load
from torchext.build.tools import BuildError

__all__ = ["BuildError", "ensure_built", "extension_flags", "load"]
