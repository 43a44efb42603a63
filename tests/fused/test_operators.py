"""Each operator in a kernel, against torch's own, on ordinary values and on the edges."""

import pytest
import torch
import torch.nn.functional as F
from oracles import loop
from torch.testing import assert_close

from torchext import explain, grad, vmap

INF, NAN = torch.inf, torch.nan
EDGES = [0.0, -0.0, 1, -1, 0.5, -2.5, 2.5, 1e-9, -1e-30, 19.7, -88, 705, -744, 1e30, INF, -INF, NAN]


def check(functions, *batches, **tolerances):
    def func(*example):
        # In a loop, no operator can run beside the kernel.
        for _ in range(100):
            return [function(*example) for function in functions]
        raise AssertionError

    report = explain(vmap(func, fuse=True))(*batches)
    assert {*report.fused.values()} == {None}
    for i, pair in enumerate(zip(report.result, loop(func)(*batches), strict=True)):
        assert_close(*pair, equal_nan=True, msg=lambda text, i=i: f"{i}: {text}", **tolerances)


UNARY = """sin cos tan asin acos atan sinh cosh asinh acosh atanh log log2 log10 log1p expm1 exp2 sqrt
    erf erfc floor ceil trunc round exp tanh sigmoid neg reciprocal rsqrt abs sign relu isnan isinf
    isfinite square logical_not nan_to_num"""
BINARY = """add sub mul div maximum minimum remainder fmod floor_divide eq ne lt le gt ge logical_and
    logical_or logical_xor"""


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32], ids=str)
def test_pointwise_on_floats(dtype):
    def of_first(function):
        return lambda x, _: function(x)

    x = torch.cat([torch.tensor(EDGES, dtype=dtype), torch.randn(47, dtype=dtype) * 3]).view(4, 16)
    pairs = torch.cartesian_prod(*[torch.tensor(EDGES[:7] + EDGES[-3:], dtype=dtype)] * 2).T
    # The exponent is rounded to float32, which `pow` of a tiny number magnifies.
    close = {"rtol": 16 * torch.finfo(dtype).eps, "atol": torch.finfo(dtype).tiny}
    powers = [lambda x, n=n: x**n for n in (2, 3, -1, -2, 0, 1.7)]
    check(
        [of_first(f) for f in (*(getattr(torch, x) for x in UNARY.split()), *powers)], x, x, **close
    )
    check([getattr(torch, x) for x in f"{BINARY} atan2 hypot pow".split()], *pairs, **close)


@pytest.mark.parametrize("dtype", [torch.int64, torch.uint8], ids=str)
def test_pointwise_on_integers(dtype):
    a, b = (
        torch.cartesian_prod(torch.tensor([-7, 0, 3, 100]), torch.tensor([-3, -1, 2, 5]))
        .to(dtype)
        .T
    )
    others = [
        lambda a, b: torch.div(a, b, rounding_mode="trunc"),
        lambda a, b: (a & b) | (~a ^ b),
        lambda a, b: a**2 + a ** (b % 3) + a.abs() - a.sign(),
        lambda a, b: (a * 0.5 > b) + (a > 2.5) * ~(a == b),
        lambda a, b: a.float().to(torch.int32).clamp(max=50) + a.bool(),
    ]
    check([*(getattr(torch, x) for x in BINARY.split()), *others], a, b)


REDUCTIONS = [
    *(lambda x, f=f: f(x) for f in (torch.sum, torch.mean, torch.prod, torch.max, torch.argmin)),
    *(lambda x, f=f: f(x, 1) for f in (torch.amin, torch.argmax, torch.cumsum, torch.softmax)),
    *(lambda x, f=f: f(x, 0) for f in (torch.cumprod, torch.logsumexp, torch.log_softmax)),
    lambda x: x.sum((0, 2), keepdim=True) + x[0, 0, 0].sum() + x[:0].sum(),
    lambda x: torch.stack([*x.max(-1, True)]) + x.min(0).indices.sum(),
    lambda x: x.norm() + x.norm(1, 1).sum() + x.norm(INF) + x.var(),
    lambda x: torch.stack([(x > 0).any(), (x > -1).all(), (x > 0).any(2).all()]),
    lambda x: (x > 0).sum(1),
]
PRODUCTS = [
    lambda x: x[0] @ x[1].T + x[0, :, 0].outer(x[1] @ x[0, 0]),
    lambda x: x @ x.mT + x[0, 0] @ x[1, 1],
    lambda x: F.linear(x, x[0], x[1, :, 0]),
    lambda x: torch.addmv(x[0, :, 0], x[1], x[0, 0], beta=0.5, alpha=2),
    lambda x: torch.einsum("abc,abd->cd", x, x[:, :, :2]),
]
MOVES = [
    lambda x: torch.cat([x, x[:, :1].flip(0, 2), x[:, :0]], 1).transpose(0, 2).reshape(-1),
    lambda x: torch.stack(x.unbind(1)[:2], -1).roll(1, 1),
    lambda x: x[0].diagonal() + x[1].triu().sum(1) + torch.lerp(x[0, :, 0], x[1, :, 0], 0.3),
    lambda x: x[:, ids(x)] + x.index_select(1, ids(x)),
    lambda x: x[ids(x) % 2, :, -ids(x)],
    lambda x: x.gather(2, ids(x).expand(2, 3, 2)) + F.embedding(ids(x), x[0]).sum(),
    lambda x: x[0].scatter_add(0, ids(x)[:, None], x[1]).scatter(1, ids(x)[None, :1], 2.0),
    lambda x: x[0].index_put((ids(x),), x[1, :2], accumulate=True),
    lambda x: F.one_hot(ids(x), 3) + F.pad(x[0, 0, :1], (1, 1)),
    lambda x: x.clamp(-0.5, 0.7) + x.clamp(min=x[0]) + x.masked_fill(x > 0, 3) + (2 - x),
    lambda x: F.softplus(x) + F.silu(x) + F.elu(x) + F.leaky_relu(x) + F.mse_loss(x[0], x[1]),
    grad(lambda x: (x[0, 1:, ::2].relu().sigmoid().sum() + x[1].tanh().norm()) * x.mean()),
]


def ids(x):
    return x[:, :, 0].nan_to_num().argmax(1)


@pytest.mark.parametrize(
    "functions", [REDUCTIONS, PRODUCTS, MOVES], ids=["reductions", "products", "moves"]
)
def test_the_rest(functions):
    x = torch.randn(5, 2, 3, 9, dtype=torch.float64)
    x[0, 1, 1, 4], x[1, 0] = NAN, 1
    check(functions, x)
