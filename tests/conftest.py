import contextlib
import itertools

import pytest
import torch
from device_threads import as_on_a_gpu
from watching import watched

import torchext
from torchext import _shortcuts

SHORTCUTS = ("if_it_pays", "never", "always")


def pytest_addoption(parser):
    parser.addoption(
        "--device-threads",
        action="store_true",
        help="run every backward pass on another thread, as on a GPU",
    )
    parser.addoption(
        "--watch-frames",
        action="store_true",
        help="fail a test in which the user's code runs unconverted where that matters",
    )


@pytest.hookimpl(wrapper=True)
def pytest_pyfunc_call(pyfuncitem):
    test = pyfuncitem.obj
    if pyfuncitem.config.getoption("--device-threads"):
        pyfuncitem.obj = lambda **fixtures: as_on_a_gpu(lambda: test(**fixtures))
    watches = pyfuncitem.config.getoption("--watch-frames")
    try:
        with watched() if watches else contextlib.nullcontext([]) as unconverted:
            result = yield
    finally:
        pyfuncitem.obj = test
    assert unconverted == []
    return result


@pytest.fixture(params=SHORTCUTS)
def each_way(request):
    """Runs a test as usual, with no shortcut, and with every shortcut whatever the size."""
    with _shortcuts.taken(request.param):
        yield


@pytest.fixture(autouse=True)
def _reproducible():
    torch.manual_seed(0)
    # The suite runs in two processes.
    torch.set_num_threads(1)


@pytest.fixture
def no_loop():
    with torchext.loop_fallback("error"):
        yield


@pytest.fixture
def may_loop():
    with torchext.loop_fallback("allow"):
        yield


_namespaces = itertools.count()


@pytest.fixture
def define():
    """Defines a custom operator with a CPU kernel, for the length of a test."""
    namespace = f"torchext_test_{next(_namespaces)}"
    with torch.library._scoped_library(namespace, "FRAGMENT") as library:

        def define(schema, kernel, key="CPU"):
            name = library.define(schema)
            library.impl(name, kernel, key)
            return getattr(getattr(torch.ops, namespace), name)

        define.library = library
        yield define
