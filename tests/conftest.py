import itertools

import pytest
import torch

import torchext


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
