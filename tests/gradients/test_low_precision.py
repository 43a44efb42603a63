"""Statistics of factors in float16, bfloat16 and TF32, against float64."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from torchext import _shortcuts, clipped_grad, example_grads
from torchext.gradients.factors.factored import Factored

BATCH, WIDTH = 5, 48
LOW = [torch.bfloat16, torch.float16]


def linear(w, inputs, slopes):
    return (F.linear(inputs, w.to(inputs)) * slopes).float().sum()


def looked_up(w, inputs, _):
    return (F.embedding(torch.arange(len(inputs)) % 2, w) * inputs).float().sum()


def convolved(w, inputs, slopes):
    return (F.conv1d(inputs.T, w.to(inputs)[..., None]) * slopes.T).float().sum()


def reused(w, inputs, slopes):
    cast = w.to(inputs)
    return linear(cast, inputs, slopes) + linear(cast, slopes, inputs)


USES = [linear, convolved, reused, lambda *args: linear(*args) + looked_up(*args)]


def exact_rows(use, w, inputs, slopes):
    w = w.double().requires_grad_()
    pairs = zip(inputs.double(), slopes.double())
    return torch.stack([torch.autograd.grad(use(w, *pair), w)[0].flatten() for pair in pairs])


@pytest.mark.parametrize("products", ["never", "always"])
@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("dtype", LOW, ids=str)
def test_statistics_are_exact_and_build_nothing(dtype, use, rows, products, monkeypatch):
    w, weights = torch.zeros(WIDTH, WIDTH), torch.rand(BATCH)
    inputs, slopes = torch.randn(2, BATCH, rows, WIDTH).to(dtype)
    exact, other = exact_rows(use, w, inputs, slopes), torch.randn(WIDTH, WIDTH)
    monkeypatch.delattr(Factored, "build")
    with _shortcuts.taken(products, "wide_products"):
        grads = example_grads(use, (None, 0, 0))(w, inputs, slopes)
        got = grads.norms(), grads.sum(weights).flatten(), grads.dot(other), grads.gram()
    want = (
        exact.norm(dim=1),
        weights.double() @ exact,
        exact @ other.flatten().double(),
        exact @ exact.T,
    )
    for ours, right in zip(got, want):
        # Two bfloat16 numbers stand for a weighted factor to 2 ** -16.
        assert (ours - right).norm() < 2**-16 * right.norm()


@pytest.mark.parametrize("products", ["never", "always"])
@pytest.mark.parametrize("gap", [1, 0.5, 0.1, 0.01])
@pytest.mark.parametrize("dtype", LOW, ids=str)
def test_the_bound_where_rows_nearly_cancel(dtype, gap, products):
    a, g = torch.randn(2, 256), torch.randn(256)
    inputs = torch.stack([a[0], a[0] + gap * a[1]])[None].to(dtype)
    slopes = torch.stack([g, gap * g.roll(1) - g])[None].to(dtype)
    with _shortcuts.taken(products, "wide_products"):
        total = clipped_grad(linear, 0.37, (None, 0, 0))(torch.zeros(256, 256), inputs, slopes)
    assert total.double().norm().item() == pytest.approx(0.37, rel=1e-5)


@pytest.mark.parametrize("rows", [1, 4])
def test_only_an_example_that_overflows_float16_is_infinite(rows):
    inputs, slopes = torch.ones(2, 3, rows, WIDTH).half()
    # The second has a norm beyond the range, but no such element.
    inputs[1], slopes[1], inputs[2], slopes[2] = 60, 60, 300, 300
    norms = example_grads(linear, (None, 0, 0))(torch.zeros(WIDTH, WIDTH), inputs, slopes).norms()
    assert_close(norms, torch.tensor([1, 3600, torch.inf]) * rows * WIDTH)


@pytest.mark.parametrize("dtype", LOW, ids=str)
def test_dense_is_rounded_as_in_a_loop(dtype):
    w, (inputs, slopes) = (
        torch.zeros(WIDTH, WIDTH),
        torch.randint(60, (2, BATCH, 3, WIDTH)).to(dtype),
    )
    want = exact_rows(linear, w, inputs, slopes).to(dtype).float()
    assert example_grads(linear, (None, 0, 0))(w, inputs, slopes).dense().flatten(1).equal(want)
