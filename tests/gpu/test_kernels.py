"""Layers that reach cuDNN and the fused kernels, which float64 would pass by."""

import pytest
import torch
import torch.nn.functional as F
from oracles import gradient, loop, parameters_of
from sweeps import modes, samples
from sweeps.verdicts import Verdict
from torch import nn
from torch.testing import assert_close

import torchext
from torchext import functional_call, grad, vjp, vmap

pytestmark = pytest.mark.usefixtures("no_loop")
# A batch and a loop take other kernels, and these sum up to hundreds of terms in float32.
ROUNDING = {"atol": 1e-3, "rtol": 1e-3}

LAYERS = {
    "batch norm": (
        lambda: nn.Sequential(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4, track_running_stats=False)),
        (2, 2, 5, 5),
    ),
    "depthwise": (lambda: nn.Conv2d(4, 4, 3, groups=4), (2, 4, 5, 5)),
    "encoder": (lambda: nn.TransformerEncoderLayer(16, 2, 16, dropout=0.0), (4, 2, 16)),
    "rms norm": (lambda: nn.RMSNorm(8), (2, 8)),
    "lstm": (lambda: nn.LSTM(3, 4, 2), (5, 2, 3)),
    "lstm cell": (lambda: nn.LSTMCell(3, 4), (2, 3)),
    "gru cell": (lambda: nn.GRUCell(3, 4), (2, 3)),
}


@pytest.mark.parametrize("name", LAYERS)
def test_per_example_gradients(name, each_way):
    def loss(params, x):
        return functional_call(layer, params, (x,))[0].sin().sum()

    make, shape = LAYERS[name]
    args = parameters_of(layer := make()), torch.randn(3, *shape)
    want = loop(lambda *args: plain_gradient(loss, *args), (None, 0))(*args)
    assert_close(vmap(grad(loss), (None, 0))(*args), want, **ROUNDING)


def plain_gradient(loss, params, *rest):
    """With no graph of the backward, which the fused kernels lack."""
    leaves = {name: x.clone().requires_grad_() for name, x in params.items()}
    return dict(zip(leaves, torch.autograd.grad(loss(leaves, *rest), list(leaves.values()))))


@pytest.mark.parametrize("sequences", [1, 2])
@pytest.mark.parametrize("in_dims", [(0, 0, 0), (0, None, None), (None, 0, None), (3, 3, -1)])
def test_attention_with_an_odd_length_and_shared_parts(in_dims, sequences):
    def loss(inputs, *_):
        query, keys, bias = inputs.values()
        return F.scaled_dot_product_attention(query, keys, keys.cos(), bias).sin().sum()

    def of_example(derive):
        return lambda *inputs: derive(dict(enumerate(x.contiguous() for x in inputs)))

    shapes = (sequences, 2, 13, 16), (sequences, 2, 13, 16), (13, 13)
    args = [
        torch.randn(shape) if dim is None else torch.stack([*torch.randn(3, *shape)], dim)
        for shape, dim in zip(shapes, in_dims)
    ]
    want = loop(of_example(lambda x: plain_gradient(loss, x)), in_dims)(*args)
    assert_close(vmap(of_example(grad(loss)), in_dims)(*args), want, **ROUNDING)


@pytest.mark.parametrize("sequences", [1, 2])
def test_many_cotangents_of_one_attention(sequences):
    query, key = torch.randn(2, sequences, 2, 13, 16)
    cotangents = torch.randn(3, *query.shape)
    pull_back = vjp(lambda x: F.scaled_dot_product_attention(x, key, key), query)[1]
    slope = gradient(lambda x, y: ((x @ key.mT / 4).softmax(-1) @ key * y).sum())
    want = loop(slope, (None, 0))(query, cotangents)
    assert_close(vmap(pull_back)(cotangents)[0], want, **ROUNDING)


# Eight examples pass a grid's 65,535, and one is far below it.
FOLDED = {
    "attention": (lambda x: F.scaled_dot_product_attention(x, x, x), (9000, 1, 2, 8)),
    "group norm": (lambda x: F.group_norm(x, 9000), (1, 9000, 4)),
    "grid_sample": (
        lambda x: F.grid_sample(x, x.detach().tanh(), align_corners=True),
        (9000, 1, 2, 2),
    ),
    "reflection": (lambda x: F.pad(x, (1, 2), "reflect"), (9000, 1, 4)),
    "layer norm": (lambda x: F.layer_norm(x, (2, 2), x.new_ones(2, 2)), (9000, 2, 2)),
    "depthwise": (lambda x: F.conv1d(x, x[0, :, None, :2], groups=9000), (1, 9000, 4)),
    "eigh": (lambda x: torch.linalg.eigvalsh(x + x.mT), (9000, 2, 2)),
}


@pytest.mark.parametrize("name", FOLDED)
def test_a_batch_past_a_limit(name):
    def loss(inputs):
        return function(inputs["x"]).sin().sum()

    function, shape = FOLDED[name]
    xs = {"x": torch.randn(8, *shape)}
    want = loop(lambda x: plain_gradient(loss, x))(xs)
    assert_close(vmap(grad(loss))(xs), want, **ROUNDING)
    assert_close(plain_gradient(lambda x: vmap(loss)(x).sum(), xs), want, **ROUNDING)


@pytest.mark.parametrize("name", samples.operators())
def test_no_rule_waits_for_the_device(name):
    verdict, detail = modes.check_operator(torchext, "waits", samples.operators()[name], 2)
    assert verdict <= Verdict.VECTORIZED, detail
