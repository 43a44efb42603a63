"""Random nests of transforms, and random programs, against loops and plain autograd."""

import pytest
import torch
from devices import DEVICE
from hypothesis import HealthCheck, given, reject, settings
from hypothesis import strategies as st
from oracles import check_gradients, check_map, gradient, jacobian, loop
from torch.nn import functional as F
from torch.testing import assert_close

import torchext

pytestmark = pytest.mark.usefixtures("each_way")

# The fixture's setting is meant to hold for all of a test's examples.
quick = settings(
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=120,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
WEIGHT = torch.tensor([[0.5, -1.0], [0.25, 0.75]], dtype=torch.float64)


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, g):
        return 3 * g * ctx.saved_tensors[0] ** 2


def with_writes(x):
    table = torch.ones(2, 2, dtype=x.dtype)
    table[0] = x.sin()
    return table.t().mul_(x).sum(0)


# Every function here takes two numbers to two numbers.
BASES = [
    lambda x: (WEIGHT @ x).tanh() * x,
    lambda x: x.softmax(0) * x.flip(0).exp(),
    lambda x: Cube.apply(x.sin()) + x.prod(),
    with_writes,
    lambda x: F.linear(x, torch.outer(x, x.cos()) + WEIGHT, x).sin(),
]


def steps(vmap, grad, jacrev, jacfwd, jvp, functionalize):
    return {
        "vmap": lambda f: lambda x: vmap(f)(torch.stack([x, x.cos()])).prod(0),
        "vmap over a constant": lambda f: lambda x: vmap(lambda w: f(x * w))(WEIGHT).sum(0),
        "grad": lambda f: grad(lambda x: f(x).sin().sum()),
        "grad at a constant": lambda f: lambda x: grad(lambda y: (f(y * x) * x).sum())(WEIGHT[0]),
        "jacrev": lambda f: lambda x: jacrev(f)(x) @ x,
        "jacfwd": lambda f: lambda x: x @ jacfwd(f)(x),
        "jvp": lambda f: lambda x: jvp(f, x, x.sin()),
        "functionalize": functionalize,
    }


OURS = steps(
    torchext.vmap,
    torchext.grad,
    torchext.jacrev,
    torchext.jacfwd,
    lambda f, x, v: torchext.jvp(f, (x,), (v,))[1],
    torchext.functionalize,
)
PLAIN = steps(loop, gradient, jacobian, jacobian, lambda f, x, v: jacobian(f)(x) @ v, lambda f: f)


@quick
@given(st.sampled_from(BASES), st.lists(st.sampled_from(list(OURS)), min_size=1, max_size=4))
def test_nests(base, names):
    ours = plain = base
    for name in names:
        ours, plain = OURS[name](ours), PLAIN[name](plain)
    x = torch.tensor([0.3, -0.6], dtype=torch.float64)
    with torchext.loop_fallback("error"):
        assert_close(ours(x), plain(x))


def write(action):
    def run(a, b):
        action(a, b.clone() if b.shape == a.shape else b.sum())
        return a

    return run


# Each takes two earlier values, and gives a new one.
STATEMENTS = {
    "zeros": lambda a, b: torch.zeros(2, 2, dtype=a.dtype),
    "constant": lambda a, b: WEIGHT * 2,
    "transposed": lambda a, b: a.t(),
    "row": lambda a, b: a[-1] if a.dim() else a,
    "slice": lambda a, b: a[:1] if a.dim() else a,
    "diagonal": lambda a, b: a.diagonal() if a.dim() == 2 else a,
    "reshaped": lambda a, b: a.contiguous().view(-1),
    "picked": lambda a, b: a[(b.sum() > 0).long() - 1] if a.dim() else a,
    "sum": lambda a, b: a + b.clone().sin().sum(),
    "add_": write(torch.Tensor.add_),
    "copy_": write(torch.Tensor.copy_),
    "scale_": lambda a, b: a.mul_(0.5),
    "branch": lambda a, b: a if b.sum() > 0.1 else b,
    "branch and write": lambda a, b: a.neg_() if b.sum() > 0.1 else a,
}
positions = st.integers(0, 7)
programs = st.lists(
    st.tuples(st.sampled_from(list(STATEMENTS)), positions, positions), min_size=2, max_size=9
)


@settings(quick, max_examples=250)
@given(programs)
def test_programs(program):
    def func(x):
        values = [x * 1, torch.ones(2, 2, dtype=x.dtype)]
        for name, a, b in program:
            values.append(STATEMENTS[name](values[-1 - a % len(values)], values[b % len(values)]))
        return torch.stack([value.clone().sin().sum() for value in values])

    x = torch.randn(12, 2, 2, dtype=torch.float64, generator=torch.Generator(DEVICE).manual_seed(0))
    with torchext.loop_fallback("allow"):
        check_map(func, x)
        try:
            loop(gradient(lambda row: func(row).sum()))(x)
        except RuntimeError:
            reject()  # Plain autograd refuses some writes through views.
        check_gradients(func, x)
