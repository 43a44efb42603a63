# expecttest keeps each message on one line.
import re

import pytest
import torch
import torch.nn.functional as F
from amp.explicit import FP16, assert_same
from devices import DEVICE
from expecttest import assert_expected_inline
from torch import nn

import torchext
from torchext import autocast
from torchext.amp import Policy, detect_overflow

BIG = torch.full((2, 2), 300.0)


def complaint(function):
    """The message, once its line is known to be the one that `function` is written on."""
    with pytest.raises(RuntimeError) as caught, detect_overflow(), autocast(DEVICE, FP16):
        function()
    here = f"{__file__}:{function.__code__.co_firstlineno} "
    assert here in str(caught.value)
    return str(caught.value).replace(here, "HERE ")


def test_names_the_first_operator():
    assert_expected_inline(
        complaint(lambda: F.linear(BIG, BIG).exp()),
        """autocast: aten::linear at HERE turned finite inputs into inf or NaN in float16. Run it in float32 with policy=torchext.amp.Policy().move("aten::linear", "float32").""",
    )


@pytest.mark.parametrize(
    "function",
    [
        lambda: F.linear(BIG, BIG),
        lambda: F.linear(BIG * 1000, BIG / 1e6),
        lambda: (low := BIG @ torch.eye(2)) * low,
        lambda: torchext.vmap(lambda row: F.linear(row, BIG))(BIG),
        lambda: torchext.grad(lambda w: F.linear(BIG, w).sum())(BIG),
    ],
    ids=["result", "cast", "unlisted", "vmap", "grad"],
)
def test_the_suggested_policy_cures_it(function):
    policy = eval(re.search(r"policy=(.*)\.$", complaint(function))[1])
    with autocast(DEVICE, FP16, policy=policy), detect_overflow():
        assert function().isfinite().all()


def test_where_no_policy_can_help():
    low = BIG.half()
    assert_expected_inline(
        complaint(lambda: low.clone().mul_(low)),
        """autocast: aten::mul_.Tensor at HERE turned finite inputs into inf or NaN in float16. Keep this step in float32: it writes to or makes a low-precision tensor, so no policy applies to it.""",
    )
    garbage = torch.full_like(low, torch.nan)
    assert "aten::copy_" in complaint(lambda: garbage.copy_(BIG * BIG))


def test_in_backward(request):
    if request.config.getoption("--device-threads") or DEVICE != "cpu":
        pytest.skip("a device's thread has no Python caller to name")
    w = torch.ones(2, 2, requires_grad=True)
    assert_expected_inline(
        complaint(lambda: ((BIG @ w).float() * 300).sum().backward()),
        """autocast: aten::mm at HERE turned finite inputs into inf or NaN in float16. This was in MmBackward0, during backward. Lower the loss scale, or move that node's forward operator to "float32" with a torchext.amp.Policy.""",
    )


def test_quiet_about_what_is_no_overflow():
    block = nn.TransformerEncoderLayer(8, 2, 8, dropout=0.0)
    x, mask = torch.randn(3, 2, 8), nn.Transformer.generate_square_subsequent_mask(3)
    with autocast(DEVICE, FP16):
        want = block(x, mask)
        with detect_overflow():
            got = block(x, mask)
            got.sum().backward()
            BIG.half().masked_fill(BIG > 0, -torch.inf).add(1)
            BIG.exp()
            BIG.to(torch.float8_e4m3fn).float()
    assert_same(got, want)


def test_off_by_default_and_afterwards():
    complaint(lambda: BIG @ BIG)
    with autocast(DEVICE, FP16, policy=Policy()):
        assert (BIG @ BIG).isinf().all()
