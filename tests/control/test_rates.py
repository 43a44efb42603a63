"""Layers whose rate differs between the examples."""

import pytest
import torch
import torch.nn.functional as F
from oracles import check_gradients, loop
from torch import nn
from torch.testing import assert_close

from torchext import Ensemble, vmap

pytestmark = pytest.mark.usefixtures("no_loop")

# More than converted code would take one value at a time.
RATES = torch.linspace(0, 1, 11, dtype=torch.float64)


@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("read", [float, lambda p: p], ids=["number", "tensor"])
@pytest.mark.parametrize(
    "dropout, shape, drawn",
    [
        (F.dropout, (100, 100), 2),
        (F.dropout1d, (10000, 2), 1),
        (F.dropout1d, (100, 100, 2), 2),
        (F.dropout2d, (100, 100, 2, 2), 2),
        (F.dropout3d, (10000, 2, 2, 2), 1),
        (F.dropout3d, (100, 100, 2, 1, 2), 2),
    ],
)
def test_dropout(dropout, shape, drawn, read, inplace):
    def layer(p, training):
        x = torch.ones(shape, dtype=torch.float64)
        y = dropout(x, read(p), training, inplace=inplace)
        return x if inplace else y

    assert vmap(layer, (0, None))(RATES, False).eq(1).all()
    got = vmap(layer, (0, None), randomness="different")(RATES, True)
    draws = got.reshape(len(RATES), 10000, -1)
    assert draws.shape[2] == torch.Size(shape[drawn:]).numel() and draws.eq(draws[..., :1]).all()
    # Four standard deviations of 10,000 draws.
    assert_close(draws.eq(0).double().mean((1, 2)), RATES, rtol=0, atol=0.02)
    assert_close(draws.amax((1, 2)), (1 / (1 - RATES)).nan_to_num(posinf=0))


def test_a_rate_out_of_range():
    with pytest.raises(ValueError, match=r"between 0 and 1, but got 1\.1"):
        vmap(lambda p: F.dropout(torch.ones(2), p.item()), randomness="same")(RATES + 0.1)


def test_leaky_relu():
    def layer(x, percent):
        return F.leaky_relu(x, percent.item() / 100)

    check_gradients(layer, torch.randn(11, 5).double(), torch.arange(11))


@pytest.mark.parametrize("masking", ["causal", "bool", "float"])
def test_attention(masking):
    q, (k, v) = torch.randn(4, 3, 8).double(), torch.randn(2, 2, 3, 8).double()
    mask = {"bool": torch.eye(3) == 0, "float": torch.randn(3, 3).double()}.get(masking)

    def attend(p, copies):
        query = q.expand(copies, -1, -1, -1)
        options = dict(is_causal=mask is None, scale=0.2, enable_gqa=True)
        return F.scaled_dot_product_attention(query, k, v, mask, p.item(), **options)

    rates = RATES[:9] / 2
    got, want = (
        vmap(attend, (0, None), randomness="different")(rates, 4000),
        loop(attend, (0, None))(rates, 4000),
    )
    assert_close(got[0], want[0])
    # Both are samples, whose mean and deviation have errors of about 0.02.
    assert_close(torch.std_mean(got, 1), torch.std_mean(want, 1), rtol=0, atol=0.15)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_temperature_in_low_precision(dtype):
    def cooled(x, t):
        y = x / t.item() - t.item()
        y *= t.item()
        return y

    x = torch.randn(11, 50).to(dtype)
    # The difference cancels, so the error is that of its terms.
    got, want = vmap(cooled)(x, RATES + 1), loop(cooled)(x, RATES + 1)
    assert_close(got, want, rtol=0, atol=8 * torch.finfo(dtype).eps)


def test_a_sweep_of_transformers():
    members = [nn.TransformerEncoderLayer(4, 2, 8, p).double() for p in RATES.tolist()]
    ensemble, x = Ensemble(members), torch.randn(3, 2, 4).double()
    got, want = ensemble(x), torch.stack([member(x) for member in members])
    # The first drops nothing, and the last everything.
    assert_close(got[::10], want[::10])
    assert (got - ensemble(x))[1:10].flatten(1).abs().amax(1).min() > 0.01
    assert_close(ensemble.eval()(x), torch.stack([member.eval()(x) for member in members]))
