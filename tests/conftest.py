import contextlib
import itertools
import os
import random
from collections import defaultdict

import devices
import pytest
import torch
from device_threads import as_on_a_gpu
from devices import BACKEND
from watching import watched

import torchext
from torchext import _shortcuts

SHORTCUTS = ("if_it_pays", "never", "always")
# How many cases of each test `--slice` keeps.
SLICE = 24

devices.select()
if devices.DEVICE == "cpu":
    collect_ignore = ["gpu"]
else:
    # These test the build, the source and other libraries, and none of the layers.
    collect_ignore = ["build", "ecosystem", "stored", "test_simulated.py"]
    collect_ignore += ["test_layout.py", "test_manual.py", "test_patches.py", "test_stub.py"]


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
    parser.addoption("--slice", action="store_true", help=f"keep {SLICE} cases of each test")


def pytest_configure(config):
    # By default xdist gives up after a few, and each failed kernel costs a worker.
    if getattr(config.option, "maxworkerrestart", 0) is None and devices.DEVICE != "cpu":
        config.option.maxworkerrestart = "1000"


def pytest_collection_modifyitems(config, items):
    if config.getoption("--slice"):
        cases = defaultdict(list)
        for item in items:
            cases[item.path, item.originalname].append(item)
        chosen = (random.Random(0).sample(x, min(SLICE, len(x))) for x in cases.values())
        kept = set(itertools.chain(*chosen))
        items[:] = [item for item in items if item in kept]


def pytest_runtest_logreport(report):
    """A worker whose device is lost ends once it has reported, and xdist starts another."""
    if report.when == "teardown" and "PYTEST_XDIST_WORKER" in os.environ and devices.is_lost():
        os._exit(1)


@pytest.hookimpl(wrapper=True)
def pytest_pyfunc_call(pyfuncitem):
    test = pyfuncitem.obj
    if pyfuncitem.config.getoption("--device-threads"):
        pyfuncitem.obj = lambda **fixtures: as_on_a_gpu(lambda: test(**fixtures))
    watches = pyfuncitem.config.getoption("--watch-frames")
    try:
        with watched() if watches else contextlib.nullcontext([]) as unconverted:
            result = yield
    except Exception as error:
        if devices.is_not_simulated(error):
            pytest.skip("the simulated device lacks this layout")
        raise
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
    # The suite runs in a process for each core.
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
    """Defines a custom operator with a kernel for the device, for the length of a test."""
    namespace = f"torchext_test_{next(_namespaces)}"
    with torch.library._scoped_library(namespace, "FRAGMENT") as library:

        def define(schema, kernel, key=BACKEND):
            name = library.define(schema)
            library.impl(name, kernel, key)
            return getattr(getattr(torch.ops, namespace), name)

        define.library = library
        yield define
