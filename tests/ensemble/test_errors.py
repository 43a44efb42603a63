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

ADVICE = ". Members may differ only in the values of their tensors, and in ints and floats outside tuples."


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
        (net(nn.Dropout(inplace=False)), net(nn.Dropout(inplace=True))),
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
        (layer(config=types.SimpleNamespace(a=1)), layer(config=types.SimpleNamespace(a="2"))),
        (layer(parts=(torch.ones(1), 1)), layer(parts=(torch.ones(1), 2))),
    ]
    messages = [message_of(Ensemble, [first, first, other]) for first, other in pairs]
    assert all(message.endswith(ADVICE) for message in messages)
    assert_expected_inline(
        "\n".join(x.removesuffix(ADVICE) for x in messages),
        """\
ValueError: Ensemble: members[2][1] is a Tanh, but members[0][1] is a ReLU
ValueError: Ensemble: members[2][1] is missing, but members[0][1] exists
ValueError: Ensemble: members[2][1].inplace is True, but members[0][1].inplace is False
ValueError: Ensemble: members[2][0].weight has shape [3, 2], but members[0][0].weight has shape [2, 2]
ValueError: Ensemble: members[2].bias is missing, but members[0].bias exists
ValueError: Ensemble: members[2].weight has dtype torch.float64, but members[0].weight has dtype torch.float32
ValueError: Ensemble: members[2].weight has requires_grad False, but members[0].weight has requires_grad True
ValueError: Ensemble: members[2] is in eval mode, but members[0] is in train mode
ValueError: Ensemble: members[2][1].weight is tied to 0.weight, but members[0][1].weight is not tied
ValueError: Ensemble: members[2] has the forward hooks [print], but members[0] has []
ValueError: Ensemble: members[2].depth is 3, but members[0].depth is missing
ValueError: Ensemble: members[2].act is tanh, but members[0].act is relu
ValueError: Ensemble: members[2].act is <lambda>, but members[0].act differs from it
ValueError: Ensemble: members[2].table is array([1., 1.]), but members[0].table is array([0., 0.])
ValueError: Ensemble: members[2].config is namespace(a='2'), but members[0].config is namespace(a=1)
ValueError: Ensemble: members[2].parts is (tensor([1.]), 2), but members[0].parts is (tensor([1.]), 1)""",
    )


def test_equal_settings_need_not_be_one_object():
    class Busy(nn.Linear):
        def __init__(self):
            super().__init__(2, 2)
            self.act, self.method = scaling(2), self.shifted
            self.handle = self.register_forward_hook(lambda module, args, y: -y)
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
    outputs, masks = [], [torch.ones(2)]
    collects = layer(outputs=outputs, note=lambda y: outputs.append(y))
    bad = [[], layer(), nn.Sequential(layer()), [layer(), None], [nn.LazyLinear(2)]]
    bad += [[nn.DataParallel(layer())], [closes], [hides], [aliases], [derives]]
    decays = layer()
    decays.weight.register_hook(lambda grad: grad + decays.weight)
    bad += [[layer(), decays], [Ensemble(nn.Sequential(nn.Dropout(p)) for p in (0.1, 0.2))]]
    bad += [[collects], [layer(masks=masks, same=masks)]]
    assert_expected_inline(
        "\n".join(message_of(Ensemble, x) for x in bad),
        """\
ValueError: Ensemble: members is empty. Pass at least one module.
TypeError: Ensemble: members must be a list of modules, not one Linear. Write Ensemble([make_model() for _ in range(n)]).
TypeError: Ensemble: members must be a list of modules, not one Sequential. Write Ensemble([make_model() for _ in range(n)]).
TypeError: Ensemble: members[1] must be a torch.nn.Module, but is None
ValueError: Ensemble: members[0].weight is not initialized yet. Call each member once first.
ValueError: Ensemble: members[0] is a DataParallel. Pass plain modules, and wrap or compile the ensemble.
ValueError: Ensemble: members[0].shift holds a function or an object that refers to the member's own tensors, so every member would use the first one's. Use a method or a submodule, which reads them from self.
ValueError: Ensemble: members[0].prior holds a function or an object that refers to the member's own tensors, so every member would use the first one's. Use a method or a submodule, which reads them from self.
ValueError: Ensemble: members[0].weight and members[0].back share memory, which their stacks would not. Tie them as one tensor, or take the view in forward.
ValueError: Ensemble: members[0].doubled was computed from parameters, and its copy would not follow them. Compute it in forward, or detach it.
ValueError: Ensemble: members[1].weight has a hook that refers to the member or its tensors, which the ensemble's copy would not follow. Let it capture a clone of what it needs.
ValueError: Ensemble: members[0] holds an ensemble whose members differ in a number. Keep that in a buffer, or make one ensemble of all the members.
ValueError: Ensemble: members[0].outputs is a container that a function or another attribute also holds, so members cannot each have their own. Keep it in one attribute, and read it from self.
ValueError: Ensemble: members[0].masks is a container that a function or another attribute also holds, so members cannot each have their own. Keep it in one attribute, and read it from self.""",
    )


def test_arguments():
    members = [layer() for _ in range(3)]
    ensemble = Ensemble(members, in_dims=0)
    messages = [
        message_of(Ensemble, members, "all"),
        message_of(Ensemble, members, randomness="some"),
        message_of(Ensemble, members, chunk_size=0),
        message_of(Ensemble, members, share_frozen="yes"),
        message_of(ensemble, torch.ones(5, 2)),
        message_of(ensemble, input=torch.ones(())),
        message_of(Ensemble(members, (0, None)), torch.ones(3, 2)),
        message_of(setattr, ensemble, "head", layer()),
        message_of(setattr, ensemble, "scale", nn.Parameter(torch.ones(3))),
        message_of(ensemble.register_buffer, "votes", torch.ones(3)),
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
    assert_expected_inline(
        "\n".join(messages),
        """\
ValueError: Ensemble: in_dims must be None, an int, or a tuple with an entry for each positional argument, not 'all'
ValueError: Ensemble: randomness must be one of "error", "same", "different", not 'some'
ValueError: Ensemble: chunk_size must be a positive int or None, not 0
TypeError: Ensemble: share_frozen must be a bool, not 'yes'
ValueError: Ensemble: args[0] is a float32 tensor of shape [5, 2], but in_dims asks for one entry for each of 3 members along its dimension 0. Use None in in_dims for what all members share.
ValueError: Ensemble: kwargs['input'] is a float32 tensor of shape [], but in_dims asks for one entry for each of 3 members along its dimension 0. Use None in in_dims for what all members share.
ValueError: Ensemble: in_dims has 2 entries, but describes 1. It must mirror the positional arguments, with an int or None for each tensor or container.
ValueError: Ensemble: cannot add head, which the members do not have. Add it to each member first, or to a module that holds the ensemble.
ValueError: Ensemble: cannot add scale, which the members do not have. Add it to each member first, or to a module that holds the ensemble.
ValueError: Ensemble: cannot add votes, which the members do not have. Add it to each member first, or to a module that holds the ensemble.
IndexError: Ensemble: there is no member 3 among 3
TypeError: Ensemble: an index must be an int, not slice(None, 2, None). To keep several members, pass a list of their numbers to select_.
ValueError: Ensemble.clip_grad_norm_: max_norm must be a number that is not negative, or a list of those, not -1
ValueError: Ensemble.clip_grad_norm_: max_norm has 2 values, but there are 3 members. Give a list with a value for each, or one value for all.
TypeError: Ensemble.optimizer: cls must be a class such as torch.optim.AdamW, not an instance of SGD
ValueError: Ensemble.optimizer: LBFGS evaluates the loss as often as it likes, so members cannot step together. Train each ensemble[i] with its own.
ValueError: Ensemble.optimizer: lr has 2 values, but there are 3 members. Give a list with a value for each, or one value for all.
ValueError: Ensemble.optimizer: differentiable=True is not supported. Pass the ensemble's parameters to torch's optimizer directly.
ValueError: Ensemble.optimizer: params must be one or more of ensemble.parameters(). For groups with different settings, make an optimizer for each.
RuntimeError: An ensemble's optimizer has one group for each member, and takes no more. Make another with ensemble.optimizer(cls, params=...).""",
    )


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


@pytest.mark.parametrize("chunk_size", [None, 2])
def test_what_a_call_cannot_keep_or_return(chunk_size, may_loop):
    def in_a_tuple(member, y):
        member.range = y.min().item(), y.max().item()

    def by_some(member, y):
        if y[0] > 0:
            member.largest = 1.0

    def distribution(member, y):
        return y, torch.distributions.Normal(y, 1.0)

    def only_an_object(member, y):
        return types.SimpleNamespace(y=y)

    ensemble = Ensemble([layer() for _ in range(8)], chunk_size=chunk_size)
    messages = [
        message_of(ensemble.map(lambda member, use=use: use(member, member(torch.ones(2)))))
        for use in (in_a_tuple, by_some, distribution, only_an_object)
    ]
    assert not hasattr(ensemble, "range") and not hasattr(ensemble, "largest")
    assert_expected_inline(
        "\n".join(messages),
        """\
RuntimeError: Ensemble: range holds a tuple with a number that differs between the members. Use a list or a dict.
RuntimeError: Ensemble: only some members assign a number to largest. Give it one in __init__.
TypeError: Ensemble: each member returns a Normal, and those cannot be stacked. Return its tensors, or use it inside the call, as in ensemble.map(lambda member, x, y: member(x).log_prob(y)).
TypeError: Ensemble: each member returns a SimpleNamespace, and those cannot be stacked. Return its tensors, or use it inside the call, as in ensemble.map(lambda member, x, y: member(x).log_prob(y)).""",
    )
