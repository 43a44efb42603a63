"""`select_`, `ensemble[i] = module` and `map`, against members that are trained one by one."""

import copy
import gc
import weakref

import pytest
import torch
from ensemble import models
from ensemble.models import assert_same_state, members_of, stacked, total
from ensemble.race import BETAS, COMMON, RATES, SWEEPS, Race
from expecttest import assert_expected_inline
from hypothesis import given, settings
from hypothesis import strategies as st
from oracles import message_of
from torch import nn, optim
from torch.optim import lr_scheduler
from torch.testing import assert_close

from torchext import Ensemble


@pytest.mark.parametrize("indices", [[2, 0], [1, 1, -1, 0, 1], [1]], ids=str)
@pytest.mark.parametrize("sweep", SWEEPS)
def test_selected_members_go_on_as_they_would_alone(sweep, indices):
    race = Race(*SWEEPS[sweep][:2])
    race.run(2)
    race.select(indices)
    race.run(2)


@pytest.mark.parametrize("sweep", SWEEPS)
def test_a_replaced_member_starts_afresh(sweep):
    race = Race(*SWEEPS[sweep][:2])
    race.run(2)
    before = list(race.ensemble.parameters())
    race.replace(1)
    race.run(3)
    assert all(a is b for a, b in zip(before, race.ensemble.parameters()))


@pytest.mark.parametrize(
    "make",
    [
        *(models.tied, models.frozen, models.parametrized, models.Remembering, models.Filling),
        *(models.Experts, models.Running, models.Tempered, models.masked, lambda: nn.LSTM(4, 3)),
    ],
)
def test_every_kind_of_state_moves_with_its_member(make, each_way):
    race = Race(optim.AdamW, dict(COMMON, eps=1e-3), make)
    race.run(2)
    race.select([2, 0, 2, 1])
    race.run(1)
    race.replace(0, race.ensemble[3])
    race.run(2)


ACTIONS = st.one_of(
    st.lists(st.integers(0, 9), min_size=1, max_size=5), st.integers(0, 9), st.just("resume")
)


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.sampled_from(["SGD", "AdamW", "NAdam", "Adagrad", "Adafactor"]), st.lists(ACTIONS))
def test_any_sequence(sweep, actions):
    race = Race(*SWEEPS[sweep][:2], models.Experts)
    for action in actions[:6]:
        size = len(race.ensemble)
        if action == "resume":
            race.ensemble, race.together = copy.deepcopy((race.ensemble, race.together))
        elif isinstance(action, int):
            race.replace(action % size)
        else:
            race.select([i % size for i in action])
        race.run(2)


def warm_then_cosine(optimizer, _):
    parts = [
        lr_scheduler.LinearLR(optimizer, 0.1, 1, 2),
        lr_scheduler.CosineAnnealingLR(optimizer, 5),
    ]
    return lr_scheduler.SequentialLR(optimizer, parts, [3])


def per_member(rate, make):
    return list(map(make, rate)) if isinstance(rate, list) else make(rate)


SCHEDULES = {
    "lambdas": lambda o, rate: lr_scheduler.LambdaLR(o, per_member(rate, lambda r: lambda n: r**n)),
    # Three phases, as there are three members.
    "one cycle": lambda o, rate: lr_scheduler.OneCycleLR(o, rate, 12, three_phase=True),
    "cyclic": lambda o, rate: lr_scheduler.CyclicLR(o, 0.001, rate, 2),
    "sequential": warm_then_cosine,
}


@pytest.mark.parametrize("rates", [RATES, torch.tensor(RATES, dtype=torch.float64)], ids=type)
@pytest.mark.parametrize("name", SCHEDULES)
def test_schedulers_follow(name, rates):
    race = Race(optim.AdamW, dict(lr=rates))
    race.schedule(SCHEDULES[name])
    race.run(2)
    race.select(torch.tensor([2, 2, 0, 1]))
    race.run(4)


def test_between_backward_and_step_with_two_optimizers():
    members, x = members_of(models.mlp), torch.randn(5, 4).double()
    ensemble = Ensemble(members)
    both = [
        ensemble.optimizer(optim.SGD, params=x.parameters(), lr=RATES)
        for x in ensemble.children()
        if list(x.parameters())
    ]
    (loss := total(ensemble(x))).backward()
    assert ensemble.select_([2, 1]) is ensemble
    for optimizer in both:
        optimizer.step()
    for member, rate in zip(members, RATES):
        total(member(x)).backward()
        optim.SGD(member.parameters(), rate).step()
    assert_same_state(ensemble, [members[2], members[1]])
    assert loss.grad_fn


def test_what_is_dropped_is_freed_at_once():
    ensemble = Ensemble(members_of(models.normed))
    optimizer = ensemble.optimizer(optim.Adam, **BETAS)
    total(ensemble(torch.randn(5, 4).double())).backward()
    optimizer.step()
    gc.disable()
    try:
        old = weakref.ref(next(ensemble.parameters()))
        new = weakref.ref(next(ensemble.select_([0]).parameters()))
        assert old() is None
        del ensemble, optimizer
        assert new() is None
    finally:
        gc.enable()


def test_mistakes_change_nothing():
    class Stepwise(lr_scheduler.StepLR):
        def __init__(self, optimizer):
            self.optimizer, self.sizes = optimizer, [1, 2, 3]

    race = Race(optim.AdamW, COMMON)
    race.schedule(SCHEDULES["lambdas"])
    race.run(1)
    ensemble, schedule = race.ensemble, race.schedules[0]
    plain = optim.SGD(ensemble.parameters())
    wider, other_activation = members_of(models.mlp, 2)
    wider[2], other_activation[1] = nn.Linear(6, 5).double(), nn.ReLU()
    messages = [
        *(message_of(ensemble.select_, x, schedule) for x in ([], 1, [0, 3], [0.5], [[0, 1]])),
        message_of(ensemble.select_, torch.ones(3) > 0, schedule),
        message_of(ensemble.select_, [0]),
        message_of(ensemble.select_, [0], race.together),
        message_of(ensemble.select_, [0], schedule, lr_scheduler.StepLR(plain, 1)),
        message_of(ensemble.select_, [0], schedule, Stepwise(race.together)),
        *(message_of(ensemble.__setitem__, i, ensemble[0]) for i in (3, slice(2), torch.ones(2))),
        *(message_of(ensemble.__setitem__, 1, x) for x in (None, wider, other_activation)),
        message_of(ensemble.__setitem__, 1, models.mlp()),
        message_of(ensemble.map, "forward"),
        message_of(ensemble.map, ensemble[0].forward),
        message_of(ensemble.map, print, "all"),
    ]
    race.run(2)
    assert_expected_inline(
        "\n".join(messages),
        """\
ValueError: Ensemble.select_: indices must be a list of one or more ints, not []
ValueError: Ensemble.select_: indices must be a list of one or more ints, not 1
IndexError: Ensemble.select_: there is no member 3 among 3
TypeError: Ensemble.select_: an index must be an int, not 0.5. To keep several members, pass a list of their numbers to select_.
TypeError: Ensemble.select_: an index must be an int, not [0, 1]. To keep several members, pass a list of their numbers to select_.
TypeError: Ensemble.select_: indices must be members' numbers, not a mask. Pass mask.nonzero().flatten().
ValueError: Ensemble.select_: an optimizer has a LambdaLR, which would go on with the old members' rates. Pass every scheduler: select_(indices, *schedulers).
TypeError: Ensemble.select_: schedulers[0] must be one of torch's LRScheduler classes, but is of type EnsembleOptimizer. The ensemble finds its optimizers itself.
ValueError: Ensemble.select_: the optimizer of schedulers[1] is stale, or is not this ensemble's. Make it with ensemble.optimizer.
ValueError: Ensemble.select_: cannot tell whether Stepwise.sizes has an entry for each member. If so, reorder it yourself; either way, make it a tuple.
IndexError: Ensemble: there is no member 3 among 3
TypeError: Ensemble: an index must be an int, not slice(None, 2, None). To keep several members, pass a list of their numbers to select_.
TypeError: Ensemble: an index must be an int, not a float32 tensor of shape [2]. To keep several members, pass a list of their numbers to select_.
TypeError: Ensemble: module must be a torch.nn.Module, but is None
ValueError: Ensemble: module[2].weight has shape [5, 6], but ensemble[1][2].weight has shape [4, 6]. Members may differ only in the values of their tensors, and in ints and floats outside tuples.
ValueError: Ensemble: module[1] is a ReLU, but ensemble[1][1] is a Tanh. Members may differ only in the values of their tensors, and in ints and floats outside tuples.
ValueError: Ensemble: module[0].weight has dtype torch.float32, but ensemble[1][0].weight has dtype torch.float64. Members may differ only in the values of their tensors, and in ints and floats outside tuples.
TypeError: Ensemble.map: func must be callable, not str. Write ensemble.map(Model.method)(x).
TypeError: Ensemble.map: func is bound to one module. Pass the method of the class, as in ensemble.map(Sequential.forward).
ValueError: Ensemble.map: in_dims must be None, an int, or a tuple with an entry for each positional argument, not 'all'""",
    )


def test_what_holds_the_old_parameters_raises():
    ensemble, x = Ensemble(members_of(models.mlp)), torch.randn(5, 4).double()
    plain, loss = optim.Adam(ensemble.parameters()), total(ensemble(x))
    total(ensemble.select_([1, 2, 0])(x)).backward()
    (message,) = {message_of(use) for use in (plain.step, plain.zero_grad, loss.backward)}
    optimizer = ensemble.optimizer(optim.SGD)
    optimizer.zero_grad()
    ensemble.load_state_dict(ensemble.state_dict(), assign=True)
    total(ensemble(x)).backward()
    assert_expected_inline(
        "\n".join([message, message_of(optimizer.step)]),
        """\
RuntimeError: Ensemble: this optimizer, wrapper or loss has parameters that are not the ensemble's: those from before select_, or one member's from apply. Make it again, from ensemble.parameters(). Only an optimizer from ensemble.optimizer follows select_.
RuntimeError: Ensemble.optimizer: the ensemble's parameters have been replaced, as by fully_shard or load_state_dict(assign=True). Make the optimizer after that.""",
    )


def test_a_new_member_may_be_in_another_mode_and_not_frozen():
    members, new = members_of(models.normed), models.normed().double().eval()
    ensemble = Ensemble(members).requires_grad_(False)
    ensemble[-1] = members[2] = new
    assert_same_state(ensemble, members)
    assert ensemble[2].training and not any(p.requires_grad for p in ensemble.parameters())


class Critic(models.Layer):
    def __init__(self):
        super().__init__()
        self.norm, self.calls = nn.BatchNorm1d(4), 0

    def value(self, state, action, *, scale=1.0):
        self.calls += 1
        return {"value": self.norm(self.linear(state)) * action * scale * self.calls}


@pytest.mark.parametrize("chunk_size", [None, 2])
def test_map(chunk_size, each_way, no_loop):
    members, state, actions = members_of(Critic), *torch.randn(2, 3, 5, 4).double()
    ensemble = Ensemble(members, in_dims=0, chunk_size=chunk_size)
    value = ensemble.map(Critic.value, in_dims=(None, 0))
    for _ in range(2):
        got = value(state[0], actions, scale=2)
        want = stacked([m.value(state[0], a, scale=2) for m, a in zip(members, actions)])
        assert_close(got, want)
    total(got).backward(), total(want).backward()
    assert_same_state(ensemble, members)
    assert_close(ensemble.linear.weight.grad, stacked([m.linear.weight.grad for m in members]))
    norms = ensemble.select_([2, 0]).map(lambda member: member.linear.weight.norm())()
    assert_close(norms, stacked([members[i].linear.weight.norm() for i in (2, 0)]))


def test_in_inference_mode():
    race, new = Race(optim.AdamW, COMMON), members_of(models.mlp, 1)[0]
    race.run(1)
    with torch.inference_mode():
        race.ensemble.select_([0, 1, 2])[1] = new
    race.members[1], race.apart[1] = new, optim.AdamW(new.parameters(), **race.settings[1])
    race.run(2)


def test_every_living_scheduler_is_needed():
    ensemble = Ensemble(members_of(models.mlp))
    optimizer = ensemble.optimizer(optim.SGD, lr=RATES)
    first, second = lr_scheduler.StepLR(optimizer, 1), lr_scheduler.ReduceLROnPlateau(optimizer)
    with pytest.raises(ValueError, match="has a ReduceLROnPlateau"):
        ensemble.select_([1, 0], first)
    del second
    assert len(ensemble.select_([1, 0], first)) == 2


def test_a_long_log_moves_with_its_member():
    members, x = members_of(models.Running), torch.randn(5, 4).double()
    for member in members:
        member.past += [0.0] * 1023
    ensemble = Ensemble(members)
    for model in 3 * (ensemble, *members):
        model(x)
    assert_close(ensemble.select_([2, 0])[0].past, members[2].past)
