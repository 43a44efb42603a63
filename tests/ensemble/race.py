"""An ensemble beside its members, each of which has an optimizer of its own."""

import copy

import pytest
import torch
from ensemble import models
from ensemble.models import assert_same_state, members_of, total
from torch import optim

from torchext import Ensemble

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
    def __init__(self, cls, settings, make=models.mlp, count=3, dtype=torch.float64, **options):
        if cls is optim.Adafactor and torch.accelerator.is_available():
            pytest.skip("beside a GPU, torch's own step looks for a `capturable` that it lacks")
        self.members = [member.to(dtype) for member in members_of(make, count)]
        self.ensemble = Ensemble(self.members, **options)
        self.together = self.ensemble.optimizer(cls, **settings)
        lists = {k: v.tolist() if torch.is_tensor(v) else v for k, v in settings.items()}
        self.settings = [
            {k: v[i] if type(v) is list else v for k, v in lists.items()} for i in range(count)
        ]
        self.apart = [cls(m.parameters(), **own) for m, own in zip(self.members, self.settings)]
        self.cls, self.make, self.schedules = cls, make, []

    def pairs(self):
        return list(zip((self.ensemble, *self.members), (self.together, *self.apart)))

    def schedule(self, make):
        self.schedules = list(map(make, (self.together, *self.apart), (RATES, *RATES)))

    def run(self, steps):
        for _ in range(steps):
            x = torch.randn(5, 4).to(next(self.ensemble.parameters()).dtype)
            for model, optimizer in self.pairs():
                optimizer.zero_grad()
                total(model(x)).backward()
                optimizer.step()
            for schedule in self.schedules:
                schedule.step()
        assert_same_state(self.ensemble, self.members)

    def select(self, indices):
        self.ensemble.select_(indices, *self.schedules[:1])
        schedules = self.schedules[1:] or [None] * len(self.members)
        each = list(zip(self.members, self.apart, self.settings, schedules))
        copies = [copy.deepcopy(each[i]) for i in indices]
        for i, (twin, *_) in zip(indices, copies):
            models.copy_hooks(self.members[i], twin)
        self.members, self.apart, self.settings, schedules = map(list, zip(*copies))
        self.schedules[1:] = filter(None, schedules)

    def replace(self, index, member=None):
        self.ensemble[index] = self.members[index] = member = member or members_of(self.make, 1)[0]
        self.apart[index] = self.cls(member.parameters(), **self.settings[index])
