"""`mixed_precision`, against explicit casts."""

import copy
import dataclasses
import inspect
import pickle

import pytest
import torch
import torch.nn.functional as F
from devices import DEVICE
from expecttest import assert_expected_inline
from oracles import message_of
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from torchext import Ensemble, vmap
from torchext.amp import Policy, keep_float32, mixed_precision

PRECISE_PRODUCT = Policy().move("matmul", "float32")


class Model(nn.Module):
    def __init__(self, reentrant=None):
        super().__init__()
        self.linear, self.matrix = nn.Linear(4, 4), nn.Parameter(torch.randn(4, 4))
        self.reentrant = reentrant

    def block(self, x):
        hidden = self.linear(x)
        return hidden, (hidden @ self.matrix).sin()

    def forward(self, x, *, fail=None):
        if fail:
            raise fail
        if self.reentrant is None:
            return dict(enumerate(self.block(x)))
        return dict(enumerate(checkpoint(self.block, x, use_reentrant=self.reentrant)))


def by_hand(model, x, dtype=torch.bfloat16):
    hidden = F.linear(x.to(dtype), model.linear.weight.to(dtype), model.linear.bias.to(dtype))
    return {0: hidden.float(), 1: (hidden.float() @ model.matrix).sin()}


@pytest.mark.parametrize("reentrant", [None, False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("trainer_casts", [False, True])
def test_outputs_and_gradients(dtype, reentrant, trainer_casts):
    model, x = Model(reentrant), torch.randn(3, 4, requires_grad=True)
    twin = copy.deepcopy(model)
    assert mixed_precision(model, dtype, policy=PRECISE_PRODUCT) is model
    with torch.autocast(DEVICE, torch.bfloat16, enabled=trainer_casts):
        got = model(x)
    want = by_hand(twin, x, dtype)
    assert_close(got, want, rtol=0, atol=0)
    got[1].sum().backward(), want[1].sum().backward()
    assert_close(*([p.grad for p in m.parameters()] for m in (model, twin)), rtol=0, atol=0)


def test_it_looks_the_same_to_a_trainer():
    model = Model()
    before = type(model), list(model.state_dict()), inspect.signature(model.forward)
    mixed_precision(model)
    assert (type(model), list(model.state_dict()), inspect.signature(model.forward)) == before


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_uses_its_own_weights(duplicate):
    model, x = mixed_precision(Model(), policy=PRECISE_PRODUCT), torch.randn(3, 4)
    twin = duplicate(model)
    nn.init.normal_(twin.linear.weight)
    assert_close(twin(x), by_hand(twin, x))


def test_the_last_call_decides():
    model, x = mixed_precision(Model()), torch.randn(3, 4)
    mixed_precision(model, torch.float16, policy=PRECISE_PRODUCT)
    assert_close(model.forward(x), by_hand(model, x, torch.float16))


def test_a_part_can_stay_in_float32():
    model, x = mixed_precision(Model(), policy=PRECISE_PRODUCT), torch.randn(3, 4)
    keep_float32(model.linear)
    assert_close(model(x), by_hand(model, x, torch.float32))


def test_compiled():
    model, x = mixed_precision(Model(), policy=PRECISE_PRODUCT), torch.randn(3, 4)
    assert_close(torch.compile(model, backend="aot_eager")(x), by_hand(model, x))


def test_an_interrupt_closes_the_region():
    with pytest.raises(KeyboardInterrupt):
        mixed_precision(Model())(torch.ones(4), fail=KeyboardInterrupt)
    assert not torch.is_autocast_enabled(DEVICE)


def test_with_ensembles_and_vmap():
    members, x = [Model() for _ in range(3)], torch.randn(3, 4)
    want = torch.stack([by_hand(member, x)[0] for member in members]).bfloat16()
    outside = mixed_precision(Ensemble(members))
    inside = Ensemble(map(mixed_precision, members))
    for got, expected in [(m(x)[0], want) for m in (outside, inside)] + [
        (vmap(inside[1])(x)[0], want[1])
    ]:
        assert got.dtype == torch.float32 and torch.equal(got, got.bfloat16().float())
        assert_close(got.bfloat16(), expected)


def test_a_dataclass_is_widened():
    @dataclasses.dataclass
    class Output:
        logits: torch.Tensor
        parts: list

    class Wrapped(nn.Linear):
        def forward(self, x):
            return Output(y := super().forward(x), [y * 2, "tag"])

    output = mixed_precision(Wrapped(4, 4))(torch.randn(4))
    assert output.logits.dtype == output.parts[0].dtype == torch.float32
    assert_close(output.parts[0], output.logits * 2)


def test_mistakes():
    messages = [
        message_of(mixed_precision, print),
        message_of(mixed_precision, Model(), "cpu"),
        message_of(mixed_precision, Model(), policy="float32"),
    ]
    assert_expected_inline(
        "\n".join(messages),
        """\
TypeError: mixed_precision: module must be a torch.nn.Module, not <built-in function print>
ValueError: mixed_precision: dtype must be torch.bfloat16 or torch.float16, not 'cpu'
TypeError: mixed_precision: policy must be a torchext.amp.Policy, not 'float32'""",
    )
