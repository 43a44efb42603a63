"""Examples with no dimensions count for less in type promotion than the batch of them does."""

import itertools

import pytest
import torch
from oracles import loop
from torch.testing import assert_close

from torchext import vmap

DTYPES = (torch.int64, torch.float32, torch.float64)
# The function, and how many tensors it takes.
CASES = {
    "add": (torch.add, 2),
    "heaviside": (torch.heaviside, 2),
    "heaviside_": (lambda a, b: a.clone().heaviside_(b), 2),
    "complex": (torch.complex, 2),
    "polar": (torch.polar, 2),
    "prelu": (torch.prelu, 2),
    "lerp by a number": (lambda a, b: a.lerp(b, 0.25), 2),
    "lerp": (torch.lerp, 3),
    "lerp_": (lambda a, b, weight: a.clone().lerp_(b, weight), 3),
}


def outcome(mapped, args):
    try:
        return mapped(*args)
    except RuntimeError:
        return None


@pytest.mark.parametrize("name", CASES)
def test_accepts_and_refuses_what_a_loop_does(name, no_loop):
    func, count = CASES[name]
    kinds = itertools.product(DTYPES, [(), (2,)], [0, None])
    accepted = 0
    for operands in itertools.product(kinds, repeat=count):
        in_dims = tuple(dim for *_, dim in operands)
        if (0, ()) not in [(dim, shape) for _, shape, dim in operands]:
            continue
        args = [
            (4 * torch.rand((3, *shape) if dim == 0 else shape)).to(dtype)
            for dtype, shape, dim in operands
        ]
        expected = outcome(loop(func, in_dims), args)
        assert_close(outcome(vmap(func, in_dims), args), expected, msg=str(operands))
        accepted += expected is not None
    assert accepted


@pytest.mark.parametrize("in_dims", list(itertools.product((0, None), repeat=3))[:-1], ids=str)
@pytest.mark.parametrize(
    ("func", "shapes"),
    [
        (torch.addmv, [(6,), (6, 4), (4,)]),
        (torch.addmm, [(6, 1), (6, 4), (4, 5)]),
        (torch.baddbmm, [(6, 5), (2, 6, 4), (2, 4, 5)]),
    ],
    ids=["addmv", "addmm", "baddbmm"],
)
def test_a_product_and_its_addend_are_rounded_together(func, shapes, in_dims, no_loop):
    # Whole numbers, whose sums are exact in float32 in any order, and too long for bfloat16.
    args = [
        torch.randint(-99, 99, shape if dim is None else (3, *shape)).bfloat16()
        for shape, dim in zip(shapes, in_dims)
    ]
    assert_close(vmap(func, in_dims)(*args), loop(func, in_dims)(*args), rtol=0, atol=0)
