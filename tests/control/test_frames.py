"""Code that looks at the stack, where converted code has frames of its own."""

import inspect
import sys
import traceback
from inspect import currentframe

import pytest
import torch

import torchext
from torchext import vmap

READERS = {
    "_getframe": lambda name: sys._getframe(1).f_locals.get(name, 0.0),
    "currentframe": lambda name: currentframe().f_back.f_locals.get(name, 0.0),
    "stack": lambda name: inspect.stack(0)[1].frame.f_locals.get(name, 0.0),
    "traceback": lambda _: len(traceback.extract_stack(limit=2)[0].name),
}


@pytest.mark.parametrize("reader", READERS)
def test_a_callee_that_reads_its_callers_frame_sees_the_function_as_written(reader):
    def func(x):
        scale = 3.0  # noqa: F841 (the callee reads it)
        if x.dim():
            x = x * READERS[reader]("scale")
        return x + 1 if x.sum() > 0 else x - 1

    x = torch.tensor([[1.0], [-2.0]]).repeat(4, 1)
    with torchext.loop_fallback("allow"):
        for _ in range(2):  # The second call may start out converted.
            torch.testing.assert_close(vmap(func)(x), torch.stack([func(row) for row in x]))
