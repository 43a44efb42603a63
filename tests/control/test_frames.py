"""Code that looks at the stack, where converted code has frames of its own."""

import sys

import pytest
import torch

import torchext
from torchext import vmap


def _callers_local(name):
    return sys._getframe(1).f_locals.get(name, 0.0)


@pytest.mark.parametrize("scaled", [True, False])
def test_a_callee_that_reads_its_callers_frame_sees_the_function_as_written(scaled):
    def func(x):
        scale = 3.0  # noqa: F841 (the callee reads it)
        if scaled:
            x = x * _callers_local("scale")
        return x + 1 if x.sum() > 0 else x - 1

    x = torch.tensor([[1.0], [-2.0]]).repeat(4, 1)
    with torchext.loop_fallback("allow"):
        for _ in range(2):  # The second call may start out converted.
            torch.testing.assert_close(vmap(func)(x), torch.stack([func(row) for row in x]))
