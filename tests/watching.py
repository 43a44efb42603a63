"""Watches every Python frame that starts, for the user's code running unconverted where it matters.

That is inside a branch, or once there is a per-example value. See Note [Rejoining].
`pytest --watch-frames` runs the suite this way.
"""

import contextlib
import gc
import os
import sys
import sysconfig
import weakref

import torch

import torchext
from torchext.control.eager import calls
from torchext.control.eager.run import thread

OURS = os.path.dirname(torchext.__file__) + os.sep
TORCH = os.path.dirname(torch.__file__) + os.sep
PYTHON = sysconfig.get_path("stdlib") + os.sep

# Code that these start is no part of the function. An operator is opaque whatever computes it, a
# module is imported once in a loop too, and C code with real arguments may call what it likes.
OPAQUE = {
    "__torch_dispatch__",
    "_find_and_load",
    "_call_once",
    "_call_for_each",
    "for_each",
    "is_tensor_collection",
    "find_recipes",
    "einsum",
    "__del__",
    "_showwarnmsg",
    "callHandlers",
}
OPAQUE_FILES = (os.path.join(os.path.dirname(__file__), "simulated"),)
OPAQUE_FILES += tuple(
    OURS + name for name in ("rules", "transforms/batching/user_rules", "control/convert")
) + tuple(
    TORCH + name
    for name in (
        "_ops.py",
        "utils/_device.py",
        "_library",
        "library.py",
        "_meta_registrations",
        "_prims_common",
        "_refs",
        "_decomp",
    )
)


def is_library(code):
    """Whether it is ours, torch's or Python's own."""
    path = code.co_filename
    is_python = path.startswith((PYTHON, "<frozen ")) and "site-packages" not in path
    return is_python or path.startswith((OURS, TORCH)) or code.co_qualname.startswith("__create_fn")


def is_converted(code):
    return code.co_name == "<comprehension>" or calls.converter.has_made(code)


def is_excused(frame):
    code = frame.f_code
    if frame.f_globals.get("__name__", "").startswith(("namedtuple_", "importlib")):
        return True
    # A weak reference's callback and the collector's may come at any time.
    first = frame.f_locals.get(code.co_varnames[0]) if code.co_argcount == 1 else None
    if type(first) is weakref.ref and first() is None:
        return True
    if any(getattr(callback, "__code__", None) is code for callback in gc.callbacks):
        return True
    # `isinstance` and the like ask for these.
    is_lookup = code.co_name in ("__getattribute__", "__getattr__") and code.co_argcount > 1
    if is_lookup and str(frame.f_locals.get(code.co_varnames[1])).startswith("__"):
        return True
    return code.co_name in OPAQUE or code.co_filename.startswith(OPAQUE_FILES)


def is_fault(frame, run):
    side = run.innermost_branch()
    if not (run.has_per_example or (side and not side.explicit)) or is_converted(frame.f_code):
        return False
    if is_library(frame.f_code):
        # Trusted code calls what it needs. Converted code must have chosen to.
        is_direct = frame.f_back and is_converted(frame.f_back.f_code)
        if not is_direct or calls.trust.is_trusted_module(frame.f_globals.get("__name__", "")):
            return False
    while frame and not is_converted(frame.f_code):
        if is_excused(frame):
            return False
        frame = frame.f_back
    return True


@contextlib.contextmanager
def watched():
    """Yields a list, which gets a line for each function that should not have run."""
    found = []

    def profile(frame, event, _):
        if event == "call" and (run := thread.run) and is_fault(frame, run):
            code, caller = frame.f_code, frame.f_back.f_code
            line = f"{code.co_qualname} of {code.co_filename}, called by {caller.co_qualname}"
            found.extend([line] * (line not in found))

    outer = sys.getprofile()
    sys.setprofile(profile)
    try:
        yield found
    finally:
        sys.setprofile(outer)
