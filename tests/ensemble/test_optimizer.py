"""An ensemble's optimizer and clipping, against members that each have their own."""

import copy
import io

import pytest
import torch
from ensemble import models
from ensemble.models import assert_same_state, members_of, total
from torch import nn, optim
from torch.optim import lr_scheduler
from torch.testing import assert_close

from torchext import Ensemble, _shortcuts, autocast

RATES = [0.1, 0.01, 0.03]
COMMON = dict(lr=RATES, weight_decay=[0, 0.1, 0.5])
EPS = dict(COMMON, eps=[1e-8, 1e-3, 1e-1])
BETAS = dict(EPS, betas=[(0.9, 0.99), (0.3, 0.99), (0.0, 0.5)])


class Normalized(optim.Optimizer):
    """Not elementwise. It keeps state in its group, and replaces its parameters' data."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr, "travelled": 0.0})

    def step(self, closure=None):
        (group,) = self.param_groups
        group["travelled"] += sum(p.grad.norm().item() for p in group["params"])
        for p in group["params"]:
            self.state[p].setdefault("past", []).append(p.grad.clone())
            p.data = p.data - group["lr"] * sum(self.state[p]["past"]) / group["travelled"]


# Each with whether its members can step together.
SWEEPS = {
    "SGD": (optim.SGD, dict(COMMON, momentum=[0.9, 0.5, 0.1], dampening=[0, 0.1, 0.2]), True),
    "Nesterov": (optim.SGD, dict(lr=RATES, momentum=[0.9, 0.5, 0.1], nesterov=True), True),
    "no momentum": (optim.SGD, dict(lr=0.1, momentum=[0, 0.5, 0.9], dampening=0.5), False),
    "Adam": (optim.Adam, dict(BETAS, amsgrad=True, maximize=True), True),
    "AdamW": (optim.AdamW, BETAS, True),
    "shared": (optim.AdamW, dict(lr=0.1, betas=(0.5, 0.9), fused=True), True),
    "foreach": (optim.AdamW, dict(COMMON, foreach=True), True),
    "fused": (optim.AdamW, dict(COMMON, fused=True), False),
    "flags": (optim.Adam, dict(amsgrad=[True, False, False]), False),
    "Adamax": (optim.Adamax, BETAS, True),
    "NAdam": (optim.NAdam, EPS, True),
    "NAdam betas": (optim.NAdam, BETAS, False),
    "RAdam": (optim.RAdam, EPS, True),
    "RMSprop": (optim.RMSprop, dict(EPS, alpha=[0.9, 0.5, 0.99], centered=True), True),
    "RMSprop momentum": (optim.RMSprop, dict(lr=0.01, momentum=[0.9, 0.5, 0.1]), True),
    "Adagrad": (optim.Adagrad, dict(EPS, lr_decay=[0, 0.1, 1], initial_accumulator_value=1), True),
    "Adagrad sums": (optim.Adagrad, dict(initial_accumulator_value=[0.1, 1, 2]), False),
    "Adadelta": (optim.Adadelta, dict(EPS, rho=[0.9, 0.5, 0.1]), True),
    "ASGD": (optim.ASGD, dict(lr=0.1), True),
    "Rprop": (optim.Rprop, dict(lr=0.1), True),
    "Rprop rates": (optim.Rprop, dict(lr=RATES), False),
    "Adafactor": (optim.Adafactor, dict(lr=0.1), False),
    "another library's": (Normalized, dict(lr=RATES), False),
}


class Race:
    """An ensemble, and its members trained one by one."""

    def __init__(self, cls, settings, make=models.mlp, count=3, dtype=torch.float64):
        self.members = [member.to(dtype) for member in members_of(make, count)]
        self.ensemble = Ensemble(self.members)
        self.together = self.ensemble.optimizer(cls, **settings)
        self.apart = [
            cls(m.parameters(), **{k: v[i] if type(v) is list else v for k, v in settings.items()})
            for i, m in enumerate(self.members)
        ]

    def run(self, steps, schedules=()):
        for _ in range(steps):
            x = torch.randn(5, 4).to(next(self.ensemble.parameters()).dtype)
            for model, each in zip((self.ensemble, *self.members), (self.together, *self.apart)):
                each.zero_grad()
                total(model(x)).backward()
                each.step()
            for schedule in schedules:
                schedule.step()
        assert_same_state(self.ensemble, self.members)


@pytest.mark.parametrize("shortcut", ["if_it_pays", "never"])
@pytest.mark.parametrize("sweep", SWEEPS)
def test_each_member_trains_as_it_would_alone(sweep, shortcut):
    cls, settings, steps_together = SWEEPS[sweep]
    with _shortcuts.taken(shortcut, "stacked_step"):
        race = Race(cls, settings)
        # RAdam changes its rule at the sixth step.
        race.run(7)
    apart = any("members" in state for state in race.together.state.values())
    assert apart == (shortcut == "never" or not steps_together)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.complex64])
def test_the_same_gradients_give_the_same_bits(dtype):
    race = Race(optim.AdamW, BETAS, dtype=torch.float32)
    # After the optimizers were made, as a trainer may do it.
    for model in (race.ensemble, *race.members):
        for param in model.parameters():
            param.data = param.data.to(dtype)
    for _ in range(3):
        for name, param in race.ensemble.named_parameters():
            param.grad = torch.randn_like(param)
            for member, grad in zip(race.members, param.grad):
                member.get_parameter(name).grad = grad.clone()
        for each in (race.together, *race.apart):
            each.step()
    assert_same_state(race.ensemble, race.members, rtol=0, atol=0)


@pytest.mark.parametrize("make", [models.frozen, models.tied, models.Remembering])
def test_kinds_of_parameter(make, each_way):
    Race(optim.AdamW, COMMON, make).run(3)


def test_many_members():
    Race(optim.Adam, dict(lr=torch.logspace(-4, -1, 100).tolist()), count=100).run(2)


def test_settings_from_an_array():
    optimizer = Ensemble(members_of(models.mlp)).optimizer(optim.SGD, lr=torch.arange(3.0))
    assert [group["lr"] for group in optimizer.param_groups] == [0, 1, 2]


SCHEDULES = {
    "cosine": lambda o, rate: lr_scheduler.CosineAnnealingLR(o, 6, eta_min=0.005),
    "one cycle": lambda o, rate: lr_scheduler.OneCycleLR(o, rate, total_steps=7),
    "warm-up from zero": lambda o, rate: lr_scheduler.LambdaLR(o, lambda step: step / 4),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", SCHEDULES)
def test_schedulers(name, each_way):
    race = Race(optim.AdamW, COMMON)
    pairs = zip((race.together, *race.apart), (RATES, *RATES))
    race.run(6, [SCHEDULES[name](optimizer, rate) for optimizer, rate in pairs])


def test_members_part_when_their_settings_do():
    race = Race(optim.NAdam, COMMON)
    race.run(2)
    race.together.param_groups[1]["betas"] = race.apart[1].param_groups[0]["betas"] = (0.5, 0.9)
    race.run(2)


@pytest.mark.parametrize("sweep", ["AdamW", "Adagrad sums", "another library's"])
@pytest.mark.parametrize("way", ["state dict", "deepcopy"])
def test_resuming(sweep, way, each_way):
    cls, settings, _ = SWEEPS[sweep]
    race = Race(cls, settings)
    race.run(2)
    if way == "deepcopy":
        race.ensemble, race.together = copy.deepcopy((race.ensemble, race.together))
    else:
        torch.save((race.ensemble.state_dict(), race.together.state_dict()), file := io.BytesIO())
        weights, state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
        race.ensemble = Ensemble(members_of(models.mlp))
        race.together = race.ensemble.optimizer(cls, lr=1.0)
        race.ensemble.load_state_dict(weights), race.together.load_state_dict(state)
    race.run(2)


def test_some_of_the_parameters():
    members = [models.mlp() for _ in range(3)]
    ensemble, x = Ensemble(members), torch.randn(5, 4)
    matrices = [p for p in ensemble.parameters() if p.dim() == 3]
    optimizer = ensemble.optimizer(optim.Adafactor, params=matrices, lr=RATES)

    def closure():
        (loss := total(ensemble(x))).backward()
        return loss

    assert_close(optimizer.step(closure), sum(total(member(x)) for member in members))
    for member, rate in zip(members, RATES):
        total(member(x)).backward()
        optim.Adafactor([member[0].weight, member[2].weight], lr=rate).step()
    assert_same_state(ensemble, members)


def test_a_step_invalidates_a_graph(each_way):
    ensemble = Ensemble(members_of(models.mlp))
    loss = total(ensemble(torch.randn(5, 4).double()))
    loss.backward(retain_graph=True)
    ensemble.optimizer(optim.SGD, lr=RATES).step()
    with pytest.raises(RuntimeError, match=r"modified (by an )?inplace"):
        loss.backward()


def test_grad_scaler(each_way):
    race, x = Race(optim.SGD, COMMON, dtype=torch.float32), torch.randn(5, 4)
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**18, backoff_factor=2.0**-12)
    for overflows in (True, False):
        race.together.zero_grad()
        with autocast("cpu", torch.float16):
            loss = total(race.ensemble(x).float())
        scaler.scale(loss).backward()
        scaler.unscale_(race.together)
        assert race.ensemble.clip_grad_norm_(1.0).isfinite().all() != overflows
        scaler.step(race.together), scaler.update()
        if overflows:
            assert_same_state(race.ensemble, race.members)
    for member, optimizer in zip(race.members, race.apart):
        total(member(x)).backward()
        nn.utils.clip_grad_norm_(member.parameters(), 1.0)
        optimizer.step()
    # The members ran in float32: a step of 0.1 at most, with float16's error.
    assert_same_state(race.ensemble, race.members, rtol=0, atol=2e-4)


@pytest.mark.parametrize("norm_type", [2.0, 1.0, float("inf")])
@pytest.mark.parametrize("make", [models.frozen, models.tied, models.Remembering])
def test_clipping(make, norm_type):
    members, x, limits = members_of(make), torch.randn(5, 4).double(), [0.1, 1e9, 1]
    ensemble = Ensemble(members)
    assert ensemble.clip_grad_norm_(1.0).tolist() == [0, 0, 0]
    for model in (ensemble, *members):
        total(model(x)).backward()
    norms = ensemble.clip_grad_norm_(limits, norm_type)
    for i, (member, limit) in enumerate(zip(members, limits)):
        assert_close(norms[i], nn.utils.clip_grad_norm_(member.parameters(), limit, norm_type))
        for ours, theirs in zip(ensemble.parameters(), member.parameters()):
            assert_close(None if ours.grad is None else ours.grad[i], theirs.grad)


def test_a_member_that_diverges_spoils_no_other(each_way):
    members, x = members_of(models.normed), torch.randn(5, 4).double()
    nn.init.constant_(members[0][0].weight, torch.nan)
    ensemble = Ensemble(members)
    total(ensemble(x)).backward()
    assert ensemble.clip_grad_norm_(1.0).isnan().tolist() == [True, False, False]
    ensemble.optimizer(optim.AdamW, **COMMON).step()
    assert all(p[1:].isfinite().all() for p in ensemble.parameters())
