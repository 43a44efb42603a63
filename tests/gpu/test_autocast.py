"""What fake tensors cannot show: values, streams, cuDNN, and backward on another thread."""

import pytest
import torch
from amp.explicit import BF16, FP16, FP32, assert_same, gradients, linear
from devices import DEVICE
from torch import nn
from torch.utils.checkpoint import checkpoint

from torchext import autocast
from torchext.amp import Policy, cache_info, keep_float32


@pytest.fixture
def layer():
    return nn.Linear(8, 8)


@pytest.fixture
def x():
    return torch.randn(4, 8, requires_grad=True)


@pytest.mark.parametrize("dtype", [FP16, BF16], ids=str)
def test_values_and_gradients(layer, x, dtype):
    want = linear(layer, x, dtype).softmax(-1, dtype=FP32)
    with autocast(DEVICE, dtype):
        got = layer(x).softmax(-1)
    assert_same(got, want)
    assert_same(gradients(got, layer.parameters()), gradients(want, layer.parameters()))


def test_fused_step_with_grad_scaler_inside_a_region(layer, x):
    optimizer = torch.optim.AdamW(layer.parameters(), lr=0.1, fused=True)
    scaler = torch.amp.GradScaler(DEVICE, init_scale=4.0)
    with autocast(DEVICE):
        for _ in range(3):
            assert_same(layer(x), linear(layer, x, FP16))
            scaler.scale(layer(x).mean()).backward()
            scaler.step(optimizer)
            scaler.update()


def test_streams_do_not_share_casts(layer, x):
    with torch.no_grad(), autocast(DEVICE):
        layer(x), layer(x)
        torch.cuda.synchronize()
        hits = cache_info().hits
        with torch.cuda.stream(torch.cuda.Stream()):
            assert_same(layer(x), linear(layer, x, FP16))
        assert cache_info().hits == hits


@pytest.mark.parametrize("reentrant", [True, False])
def test_policy_reaches_recomputation_on_autograds_thread(layer, x, reentrant):
    policy = Policy().move("linear", "float32")
    (want,) = gradients(layer(x).tanh(), [x])
    with autocast(DEVICE, policy=policy):
        y = checkpoint(lambda t: layer(t).tanh(), x, use_reentrant=reentrant)
    with autocast(DEVICE, enabled=False, policy=policy):
        y.sin().sum().backward()
    assert_same(x.grad, want)


def test_backward_inside_a_region_keeps_float32(layer, x):
    want = gradients(layer(x), [x])
    with autocast(DEVICE):
        assert_same(gradients(keep_float32(layer)(x), [x]), want)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_cudnn_rnn_equals_torchs(kind, x):
    rnn = kind(8, 8)
    with torch.autocast(DEVICE):
        want = rnn(x)[0]
    with autocast(DEVICE):
        assert_same(rnn(x)[0], want)
