"""Finds the user's line behind a call, so that messages point there and not into a library."""

import contextlib
import os
import sys
import warnings
from types import FrameType
from typing import Any

import torch

CallSite = tuple[str, int]

_LIBRARIES = (
    os.path.dirname(os.path.dirname(__file__)) + os.sep,
    os.path.dirname(torch.__file__) + os.sep,
    contextlib.__file__,
)
_registries: dict[str, dict[Any, Any]] = {}


def is_in_library(file: str) -> bool:
    return file.startswith(_LIBRARIES)


def find(frame: FrameType | None = None) -> CallSite:
    """The innermost line outside torch and torchext, from `frame` or from here."""
    frame = frame or sys._getframe()
    while frame is not None:
        if not is_in_library(frame.f_code.co_filename):
            return frame.f_code.co_filename, frame.f_lineno
        frame = frame.f_back
    return "<no Python caller>", 0


def warn_at(message: str, site: CallSite) -> None:
    registry = _registries.setdefault(site[0], {})
    warnings.warn_explicit(message, UserWarning, *site, registry=registry)
