"""What the tests of `vmap(fuse=True)` share."""

import torch
from oracles import loop
from torch.testing import assert_close

from torchext import explain, vmap


def points(count=9):
    return torch.randn(count, 3, dtype=torch.float64) * 2


def halving(x):
    while x.norm() > 0.1:
        x = x / 2
    return x


def reasons_of(func, *batches, **options):
    """Why it is not fused, once it is known to give the loop's result."""
    report = explain(vmap(func, fuse=True, **options))(*(x.clone() for x in batches))
    assert_close(report.result, loop(func)(*batches), equal_nan=True)
    assert report.fused
    return [reason for reason in report.fused.values() if reason]
