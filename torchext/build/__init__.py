"""Compiles the C++ sources against the running torch, once, and loads the result."""

from torchext.build.compile import BuildError, ensure_built
from torchext.build.load import load

__all__ = ["BuildError", "ensure_built", "load"]
