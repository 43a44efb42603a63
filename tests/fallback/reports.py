"""Checking what the fallback says, and kernels that autograd cannot see into."""

import contextlib
import warnings

import pytest
import torch
from devices import from_numpy

PHRASE = "an autograd kernel was not registered"


@contextlib.contextmanager
def reported(mode):
    """Expects exactly one warning of ours, our error, or silence, as `mode` says."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        if mode == "error":
            with pytest.raises(RuntimeError, match=f"called at .*{PHRASE}"):
                yield
        else:
            yield
    # torch's forward mode loads its decompositions with `jit.script`, which is deprecated.
    caught = [each for each in caught if "torch.jit.script" not in str(each.message)]
    assert len(caught) == (mode == "warn"), [str(each.message) for each in caught]
    for each in caught:
        assert each.category is UserWarning
        assert PHRASE in str(each.message) and "called at" in str(each.message)


def silent():
    return reported("nothing")


def leaf(*shape):
    return torch.randn(shape or 3, requires_grad=True)


def opaque_double(x):
    return from_numpy(x.detach().cpu().numpy() * 2)


def opaque_double_(x):
    x.data.mul_(2)
    return x
