"""What an ensemble refuses, and what it must not."""

import functools
import types

import numpy as np
import pytest
import torch
from ensemble import models
from expecttest import assert_expected_inline
from oracles import message_of
from torch import nn, optim
from torch.testing import assert_close

from torchext import Ensemble

ADVICE = ". Members may differ only in the values of their tensors. To vary a number, keep it in a buffer."


def layer(**attributes):
    module = nn.Linear(2, 2)
    for name, value in attributes.items():
        setattr(module, name, value)
    return module


def scaling(factor):
    return lambda x: x * factor


def test_differences():
    def net(*rest):
        return nn.Sequential(nn.Linear(2, 2), *rest)

    tied, hooked = net(nn.Linear(2, 2)), layer()
    tied[1].weight = tied[0].weight
    hooked.register_forward_hook(print)
    pairs = [
        (net(nn.ReLU()), net(nn.Tanh())),
        (net(nn.ReLU()), net()),
        (net(nn.Dropout(0.1)), net(nn.Dropout(0.2))),
        (net(), nn.Sequential(nn.Linear(2, 3))),
        (layer(), nn.Linear(2, 2, bias=False)),
        (layer(), layer().double()),
        (layer(), layer().requires_grad_(False)),
        (layer(), layer().eval()),
        (net(nn.Linear(2, 2)), tied),
        (layer(), hooked),
        (layer(), layer(depth=3)),
        (layer(act=torch.relu), layer(act=torch.tanh)),
        (layer(act=scaling(1)), layer(act=scaling(2))),
        (layer(table=np.zeros(2)), layer(table=np.ones(2))),
        (layer(config=types.SimpleNamespace(a=1)), layer(config=types.SimpleNamespace(a=2))),
        (layer(parts=[torch.ones(1), 1]), layer(parts=[torch.ones(1), 2])),
    ]
    messages = [message_of(Ensemble, [first, first, other]) for first, other in pairs]
    assert all(message.endswith(ADVICE) for message in messages)
    assert_expected_inline("\n".join(x.removesuffix(ADVICE) for x in messages), """""")


def test_equal_settings_need_not_be_one_object():
    class Busy(nn.Linear):
        def __init__(self):
            super().__init__(2, 2)
            self.act, self.method = scaling(2), self.shifted
            self.partial = functools.partial(self.shifted, times=3)
            self.config = types.SimpleNamespace(table=np.arange(3), limit=float("nan"), me=self)

        def shifted(self, x, times=1):
            return x + times * self.bias

        def forward(self, x):
            return self.partial(self.method(self.act(x))) + self.config.me.bias

    members, x = [Busy() for _ in range(3)], torch.randn(2)
    assert_close(Ensemble(members)(x), torch.stack([member(x) for member in members]))


def test_what_cannot_be_stacked():
    closes, hides, aliases, derives = (layer() for _ in range(4))
    closes.shift = lambda x: x + closes.bias
    hides.prior = torch.distributions.Normal(hides.bias, torch.ones(2))
    aliases.back = nn.Parameter(aliases.weight.T)
    derives.doubled = derives.weight * 2
    bad = [[], layer(), nn.Sequential(layer()), [layer(), None], [nn.LazyLinear(2)]]
    bad += [[nn.DataParallel(layer())], [closes], [hides], [aliases], [derives]]
    assert_expected_inline("\n".join(message_of(Ensemble, x) for x in bad), """""")


def test_arguments():
    members = [layer() for _ in range(3)]
    ensemble = Ensemble(members, in_dims=0)
    messages = [
        message_of(Ensemble, members, "all"),
        message_of(Ensemble, members, randomness="some"),
        message_of(Ensemble, members, chunk_size=0),
        message_of(ensemble, torch.ones(5, 2)),
        message_of(ensemble, input=torch.ones(())),
        message_of(Ensemble(members, (0, None)), torch.ones(3, 2)),
        message_of(ensemble.__getitem__, 3),
        message_of(ensemble.__getitem__, slice(2)),
        message_of(ensemble.clip_grad_norm_, -1),
        message_of(ensemble.clip_grad_norm_, [1, 2]),
        message_of(ensemble.optimizer, optim.SGD(members[0].parameters())),
        message_of(ensemble.optimizer, optim.LBFGS),
        message_of(ensemble.optimizer, optim.SGD, lr=[1, 2]),
        message_of(ensemble.optimizer, optim.SGD, differentiable=True),
        message_of(ensemble.optimizer, optim.SGD, params=members[0].parameters()),
        message_of(ensemble.optimizer(optim.SGD).add_param_group, {"params": []}),
    ]
    assert_expected_inline("\n".join(messages), """""")


def test_a_bad_setting_names_its_member():
    with pytest.raises(ValueError, match=r"(?s)Invalid learning rate.*member 1 has"):
        Ensemble([layer(), layer()]).optimizer(optim.Adam, lr=[1, -1])


@pytest.mark.parametrize("name", ["linear", "extra"])
def test_forward_may_not_make_parameters(name):
    class Growing(models.Layer):
        def forward(self, x):
            setattr(self, name, nn.Linear(4, 4))
            return x

    ensemble = Ensemble([Growing(), Growing()])
    with pytest.raises(RuntimeError, match=f"forward sets the parameter or submodule {name}"):
        ensemble(torch.ones(4))
    assert [p.shape for p in ensemble.parameters()] == [(2, 4, 4), (2, 4)]


@pytest.mark.parametrize("chunk_size", [None, 1])
def test_a_python_number_that_differs_is_not_kept_for_one_member(chunk_size, may_loop):
    class Noting(models.Layer):
        def forward(self, x):
            self.largest = self.linear(x).max().item()
            return x

    with pytest.raises(RuntimeError, match="largest"):
        Ensemble([Noting(), Noting()], chunk_size=chunk_size)(torch.ones(4))
