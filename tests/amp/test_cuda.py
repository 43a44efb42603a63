"""What fake tensors cannot show: values, streams, cuDNN, and backward on another thread."""

import pytest
import torch
from amp.explicit import BF16, FP16, FP32, assert_same, gradients, linear
from torch import nn
from torch.utils.checkpoint import checkpoint

from torchext import autocast
from torchext.amp import Policy, cache_info, keep_float32

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture
def layer():
    return nn.Linear(8, 8, device="cuda")


@pytest.fixture
def x():
    return torch.randn(4, 8, device="cuda", requires_grad=True)


@pytest.mark.parametrize("dtype", [FP16, BF16], ids=str)
def test_values_and_gradients(layer, x, dtype):
    want = linear(layer, x, dtype).softmax(-1, dtype=FP32)
    with autocast("cuda", dtype):
        got = layer(x).softmax(-1)
    assert_same(got, want)
    assert_same(gradients(got, layer.parameters()), gradients(want, layer.parameters()))


def test_fused_step_with_grad_scaler_inside_a_region(layer, x):
    optimizer = torch.optim.AdamW(layer.parameters(), lr=0.1, fused=True)
    scaler = torch.amp.GradScaler("cuda", init_scale=4.0)
    with autocast("cuda"):
        for _ in range(3):
            assert_same(layer(x), linear(layer, x, FP16))
            scaler.scale(layer(x).mean()).backward()
            scaler.step(optimizer)
            scaler.update()


def test_streams_do_not_share_casts(layer, x):
    with torch.no_grad(), autocast("cuda"):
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
    with autocast("cuda", policy=policy):
        y = checkpoint(lambda t: layer(t).tanh(), x, use_reentrant=reentrant)
    with autocast("cuda", enabled=False, policy=policy):
        y.sin().sum().backward()
    assert_same(x.grad, want)


def test_backward_inside_a_region_keeps_float32(layer, x):
    want = gradients(layer(x), [x])
    with autocast("cuda"):
        assert_same(gradients(keep_float32(layer)(x), [x]), want)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_cudnn_rnn_equals_torchs(kind, x):
    rnn = kind(8, 8, device="cuda")
    with torch.autocast("cuda"):
        want = rnn(x)[0]
    with autocast("cuda"):
        assert_same(rnn(x)[0], want)
