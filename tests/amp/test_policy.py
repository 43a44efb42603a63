# expecttest keeps each message on one line.
import copy
import dataclasses
import pickle

import pytest
import torch
import torch.nn.functional as F
from amp.explicit import BF16, FP32, assert_same, gradients, linear
from devices import BACKEND, DEVICE, OTHER_DEVICE
from expecttest import assert_expected_inline
from torch import nn
from torch.utils.checkpoint import checkpoint

from torchext import autocast
from torchext.amp import Policy, bind, keep_float32

PRECISE = Policy().move("linear", "float32")


@pytest.mark.parametrize("op", ["mm", "aten::mm", torch.ops.aten.mm, torch.ops.aten.mm.default])
def test_move_an_aten_operator(op):
    a = torch.randn(3, 3).to(BF16)
    with autocast(DEVICE, BF16, policy=Policy().move(op, "float32")):
        got = torch.mm(a, a)
    assert_same(got, torch.mm(a.float(), a.float()))


@pytest.mark.parametrize(
    ("op", "to", "call", "explicit"),
    [
        ("tanh", "lower_precision", lambda h, f: f.tanh(), lambda h, f: f.to(BF16).tanh()),
        ("sum", "float32_dtype_argument", lambda h, f: h.sum(), lambda h, f: h.sum(dtype=FP32)),
        (
            "norm",
            "float32_overload",
            lambda h, f: torch.ops.aten.norm.Scalar(h, 2),
            lambda h, f: h.float().norm(),
        ),
        ("mm", "promote", torch.mm, lambda h, f: h.float() @ f),
        ("linear", "unchanged", lambda h, f: F.linear(f, f), lambda h, f: F.linear(f, f)),
    ],
)
def test_each_kind_of_cast(op, to, call, explicit):
    half, full = torch.randn(3, 3).to(BF16), torch.randn(3, 3)
    with autocast(DEVICE, BF16, policy=Policy().move(op, to)):
        got = call(half, full)
    assert_same(got, explicit(half, full))


def test_ban_an_operator(x):
    with autocast(DEVICE, BF16, policy=Policy().move("exp", "banned")):
        with pytest.raises(RuntimeError) as caught:
            x.exp()
        assert torch.is_autocast_enabled(DEVICE)
    assert_expected_inline(
        str(caught.value), """autocast: aten::exp is banned by this region's policy."""
    )


def test_move_a_custom_operator_over_its_own_rule(lib, x):
    lib.define("add_up(Tensor[] parts, Tensor? more) -> Tensor")
    lib.impl("add_up", lambda parts, more: sum(parts), BACKEND)
    torch.library.register_autocast("amp_test::add_up", DEVICE, FP32, lib=lib)
    with autocast(DEVICE, BF16, policy=Policy().move("amp_test::add_up", "lower_precision")):
        got = torch.ops.amp_test.add_up([x, 2 * x], None)
    assert_same(got, x.to(BF16) + (2 * x).to(BF16))


def test_policy_is_inherited_restored_and_per_device(layer, x):
    with autocast(DEVICE, BF16, policy=PRECISE):
        with autocast(DEVICE, torch.float16):
            assert layer(x).dtype == FP32
        with autocast(DEVICE, BF16, policy=Policy()):
            assert layer(x).dtype == BF16
        assert layer(x).dtype == FP32
    with autocast(
        DEVICE, BF16, policy=Policy().move("linear", "float32", device_type=OTHER_DEVICE)
    ):
        assert layer(x).dtype == BF16


def test_policy_is_a_value():
    policy = PRECISE.move("sum.default", "float32", device_type="cpu")
    assert_expected_inline(
        repr(policy),
        """Policy().move("aten::linear.default", "float32").move("aten::sum.default", "float32", device_type="cpu")""",
    )
    twins = [eval(repr(policy)), pickle.loads(pickle.dumps(policy))]
    assert {policy, *twins} == {policy}
    policy.table("cpu").clear()
    assert policy.table("cpu")["aten::linear"] == "float32"
    assert Policy().table("cpu")["aten::linear"] == "lower_precision"
    with pytest.raises(dataclasses.FrozenInstanceError):
        policy._moves = ()


def test_bad_moves(lib):
    lib.define("named(Tensor x, str? dtype=None) -> Tensor")
    lib.impl("named", lambda x, dtype=None: x + 1, BACKEND)
    messages = []
    for op, to, device in [
        ("mm", "half", None),
        ("mm", "float32", "tpu"),
        ("no_such", "float32", None),
        (3, "float32", None),
        ("add_.Tensor", "float32", None),
        ("batch_norm", "lower_precision", None),
        ("mm.default", "float32_dtype_argument", None),
        ("amp_test::named", "float32_dtype_argument", None),
        ("exp", "float32_overload", None),
    ]:
        with pytest.raises((ValueError, TypeError)) as caught:
            Policy().move(op, to, device_type=device)
        messages.append(str(caught.value))
    assert_expected_inline(
        "\n".join(messages),
        """\
Policy.move: to must be one of "lower_precision", "float32", "float32_dtype_argument", "float32_overload", "promote", "banned", "unchanged", not 'half'
Policy.move: device_type must be one of "cpu", "cuda", "xpu", "mps", not 'tpu'
Policy.move: there is no operator named 'no_such'
Policy.move: op must be an operator such as torch.ops.aten.mm, a name such as "mylib::op" or the result of torch.library.custom_op, not 3
Policy.move: cannot move aten::add_.Tensor to "float32", because it writes to an argument, and a cast would send the write to a copy
Policy.move: cannot move aten::batch_norm to "lower_precision", because it updates running statistics, and a cast would send the update to a copy
Policy.move: cannot move aten::mm to "float32_dtype_argument", because it has no optional dtype argument
Policy.move: cannot move amp_test::named to "float32_dtype_argument", because it has no optional dtype argument
Policy.move: cannot move aten::exp to "float32_overload", because it has no overload that adds a dtype argument""",
    )


def test_moved_batch_norm_still_updates_its_statistics(x):
    norm, twin = nn.BatchNorm1d(6).to(BF16), nn.BatchNorm1d(6).to(BF16)
    twin(x.to(BF16))
    with pytest.raises(ValueError, match="running statistics"):
        Policy().move("batch_norm", "float32")
    with autocast(DEVICE, BF16, policy=Policy().move("batch_norm", "unchanged")):
        norm(x.to(BF16))
    assert_same(norm.state_dict(), twin.state_dict())


# ---- keep_float32


def test_keep_float32(x):
    first, middle, last = (nn.Linear(6, 6) for _ in range(3))
    want = linear(last, middle(linear(first, x).float()))
    outside = last(middle(first(x)))
    model = nn.Sequential(first, keep_float32(keep_float32(middle)), last)
    for each in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        with autocast(DEVICE, BF16):
            got = each(x)
        assert_same(got, want)
        assert_same(each(x), outside)


def test_keep_float32_widens_keywords_and_keeps_containers(x):
    class Collect(nn.Module):
        def forward(self, into, *, values):
            into.append(values["low"].dtype)

    seen = []
    with autocast(DEVICE, BF16):
        keep_float32(Collect())(seen, values={"low": x.to(BF16)})
    assert seen == [FP32]


def test_keep_float32_after_exceptions(layer, x):
    def refuse(module, args):
        raise KeyError

    class Outer(nn.Module):
        def forward(self, x):
            with pytest.raises(KeyError):
                inner(x)
            return layer(x)

    inner = keep_float32(nn.Identity())
    inner.register_forward_pre_hook(refuse, prepend=True)
    with autocast(DEVICE, BF16):
        assert keep_float32(Outer())(x).dtype == FP32
        with pytest.raises(RuntimeError, match="shapes"):
            keep_float32(nn.Linear(2, 2))(x)
        assert layer(x).dtype == BF16
    with pytest.raises(TypeError, match=r"must be a torch\.nn\.Module"):
        keep_float32(torch.tanh)


# ---- Checkpoints


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("way", ["bind", "bind, backward inside", "region around backward"])
def test_recomputation_uses_the_forwards_policy(layer, x, reentrant, way):
    def block(t):
        h = layer(t)
        return (h @ h.t()).tanh()

    h = layer(x.requires_grad_())
    want = gradients((h.to(BF16) @ h.t().to(BF16)).tanh(), [x, *layer.parameters()])
    with autocast(DEVICE, BF16, policy=PRECISE):
        function = bind(block) if "bind" in way else block
        loss = checkpoint(function, x, use_reentrant=reentrant).float().sin().sum()
        if way == "bind, backward inside":
            loss.backward()
    if way == "bind":
        loss.backward()
    elif way == "region around backward":
        with autocast(DEVICE, enabled=False, policy=PRECISE):
            loss.backward()
    assert_same((x.grad, layer.weight.grad, layer.bias.grad), want)
    assert not torch.is_autocast_enabled(DEVICE)


def test_bind_outside_a_region_keeps_casting_off(layer, x):
    bound = bind(layer)
    with autocast(DEVICE, BF16):
        assert bound(x).dtype == FP32
        assert layer(x).dtype == BF16
