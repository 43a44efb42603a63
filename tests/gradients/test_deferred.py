"""Deferring a per-example gradient changes no value."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from devices import DEVICE, shares_with_numpy
from oracles import gradient, loop
from torch.testing import assert_close

import torchext
from torchext import clipped_grad, grad, vmap
from torchext.gradients.factors.factored import Factored

pytestmark = pytest.mark.usefixtures("no_loop")

# Plain `vmap(grad)` defers only products of about this size.
BATCH, WIDTH = 8, 128


@pytest.fixture(autouse=True)
def _something_is_deferred(monkeypatch):
    calls, product = [], Factored.product
    monkeypatch.setattr(Factored, "product", lambda *a: calls.append(1) or product(*a))
    yield
    assert calls


def check(loss, w, xs, exact=None):
    """Under `vmap(grad)` and under `clipped_grad`. Each run gets inputs that it may spoil.

    `exact` is the loss with no rounding, to which clipping may be nearer than a loop is.
    """
    want = loop(gradient(loss), (None, 0))(w, xs.clone())
    assert_close(vmap(grad(loss), (None, 0))(w, xs.clone()), want, rtol=0, atol=0)

    def clipped(grads):
        rows, wide = grads.flatten(1).double(), torch.promote_types(w.dtype, torch.float32)
        norms = rows.norm(dim=1)
        return ((1 / norms).clamp(max=1) @ rows).view_as(w).to(wide), norms.to(wide)

    got = clipped_grad(loss, 1.0, (None, 0), return_details=True)(w, xs.clone())[:2]
    if exact is None:
        return assert_close(got, clipped(want), equal_nan=True)
    best = clipped(loop(gradient(exact), (None, 0))(w.double(), xs))
    for ours, theirs, right in zip(got, clipped(want), best):
        assert (ours - right).norm() <= (theirs - right).norm() + 1e-6 * right.norm()


def whole(*shape, below=10):
    """Whole numbers, whose sums in float32 are exact in any order."""
    return torch.randint(1, below, shape).float()


def linear_with(backward):
    """`sum(x[1] * linear(x[0], w))`, where `backward(left, right)` gives `w`'s gradient."""

    class Linear(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, w):
            ctx.save_for_backward(x)
            return x @ w.t()

        @staticmethod
        def backward(ctx, output_grad):
            return None, backward(output_grad * 1, ctx.saved_tensors[0])

    return lambda w, x: (Linear.apply(x[0], w) * x[1]).sum()


WRITES = {
    "in place": lambda t: t.mul_(3),
    "data": lambda t: t.data.mul_(3),
    "view": lambda t: t[0].zero_(),
    "view of data": lambda t: t.data.t()[5].add_(1),
    "out": lambda t: torch.neg(t, out=t),
}


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
@pytest.mark.parametrize("side", [0, 1], ids=["scratch", "input"])
def test_a_factor_is_written_after_its_product(write, side):
    def backward(*factors):
        product = factors[0].t() @ factors[1]
        write(factors[side])
        return product

    check(linear_with(backward), torch.zeros(WIDTH, WIDTH), whole(BATCH, 2, 2, WIDTH))


@shares_with_numpy
def test_a_shared_factor_is_written_through_numpy():
    def loss(w, x):
        buffer[:] = 2
        return linear_with(backward)(w, x)

    def backward(left, _):
        product = left.t() @ shared
        buffer[:] = 7
        return product

    shared = torch.empty(2, WIDTH)
    buffer = shared.numpy()
    check(loss, torch.zeros(WIDTH, WIDTH), whole(BATCH, 2, 2, WIDTH))


def test_ids_are_written_after_the_backward_of_their_embedding():
    def loss(table, ids):
        def spoil(_):
            ids.data.zero_()

        alias = table.view_as(table)
        alias.register_hook(spoil)
        return F.embedding(ids, alias).square().sum()

    check(loss, whole(4096, WIDTH), torch.randint(4096, (BATCH, 3)))


DERIVED = {
    "contiguous": lambda g: g.contiguous(),
    "clone": lambda g: g.clone(),
    "reshape": lambda g: g.reshape(-1),
    "split rows": lambda g: g.view(2, -1, WIDTH),
    "reshape of the transpose": lambda g: g.t().reshape(-1),
    "transpose of a sum": lambda g: (g + g).t().reshape(-1),
    "same dtype": lambda g: g.float(),
    "double": lambda g: g.double(),
    "unsqueeze": lambda g: g[None].permute(2, 0, 1),
}


@pytest.mark.parametrize("derive", DERIVED.values(), ids=DERIVED)
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("written", [0, 1], ids=["source written", "result written"])
def test_views_alias_and_copies_do_not(derive, transposed, written):
    def backward(left, right):
        source = (right.t() @ left).t() if transposed else left.t() @ right
        pair = source, derive(source)
        pair[written].mul_(2)
        return pair[1 - written].reshape(WIDTH, WIDTH).float()

    check(linear_with(backward), torch.zeros(WIDTH, WIDTH), whole(BATCH, 2, 2, WIDTH))


@pytest.mark.parametrize(
    "combine",
    [
        lambda a, b: a.half().float(),
        lambda a, b: a.bfloat16().float() + b,
        lambda a, b: (a.double() + b.double()).float(),
        lambda a, b: a + b.t(),
        lambda a, b: a.t() + b,
        lambda a, b: a.t().view(2, -1, WIDTH).transpose(0, 1).reshape(WIDTH, WIDTH),
    ],
)
def test_casts_sums_and_shuffles(combine):
    loss = linear_with(lambda left, right: combine(left.t() @ right, right.t() @ right))
    check(loss, torch.zeros(WIDTH, WIDTH), whole(BATCH, 2, 2, WIDTH, below=100))


@pytest.mark.parametrize("low", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("cast", ["each use", "once", "never"])
@pytest.mark.parametrize("uses", [1, 4])
def test_low_precision_is_rounded_as_in_a_loop_only_if_it_is_built(low, cast, uses):
    def loss(w, x, low=low):
        x, w = x.to(low), w.to(low) if cast == "once" else w
        return sum((F.linear(x[i], w.to(low)) * x[i + 1]).float().sum() for i in range(uses))

    w = torch.zeros(WIDTH, WIDTH, dtype=low if cast == "never" else torch.float32)
    check(loss, w, whole(BATCH, uses + 1, 2, WIDTH, below=80), partial(loss, low=torch.float64))


@pytest.mark.parametrize("tied", [False, True])
def test_a_low_precision_table(tied):
    def loss(table, ids):
        rows = F.embedding(ids, table) * slopes
        return rows.float().sum() + (F.linear(slopes.to(table), table).float().sum() if tied else 0)

    slopes = whole(6, WIDTH, below=200).bfloat16()
    check(loss, torch.zeros(4096, WIDTH).bfloat16(), torch.randint(2, (BATCH, 6)), loss)


def test_float16_overflows_where_a_grad_scaler_looks_for_it():
    @torchext.autocast(DEVICE, torch.float16)
    def loss(w, x):
        return F.linear(x, w).float().sum() * 300

    w, xs = torch.zeros(WIDTH, WIDTH), torch.full((BATCH, 1, WIDTH), 300.0)
    assert vmap(grad(loss), (None, 0))(w, xs).isposinf().all()
    total, norms, _ = clipped_grad(loss, 1.0, (None, 0), return_details=True)(w, xs)
    assert norms.isposinf().all() and total.isnan().all()


@pytest.mark.parametrize("chunk_size", [None, 1, 4])
def test_the_users_tensors_never_become_copy_on_write(chunk_size):
    def loss(w, x):
        return F.linear(x, w).sin().sum() + (F.linear(shared, w) * x).sum()

    w, shared, xs = torch.randn(8, 8), torch.randn(2, 8), torch.randn(BATCH, 2, 8)
    clipped_grad(loss, 1.0, (None, 0), chunk_size=chunk_size)(w, xs)
    assert not any(map(torch._C._is_cow_tensor, (w, shared, xs)))


def test_the_run_that_follows_its_first_example_builds_nothing(monkeypatch):
    def loss(w, x):
        return F.linear(x if x[0] > 0 else -x, w).tanh().sum()

    w, xs = torch.randn(WIDTH, WIDTH) / WIDTH, torch.randn(BATCH, WIDTH)
    xs[:2, 0] = torch.tensor([1, -1])
    monkeypatch.delattr(Factored, "build")
    got = clipped_grad(loss, torch.inf, (None, 0))(w, xs)
    assert_close(got, loop(gradient(loss), (None, 0))(w, xs).sum(0))
