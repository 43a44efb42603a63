"""Files that release b71e914 saved, by running this file as a script. They must keep opening."""

from pathlib import Path

import pytest
import torch
from torch import nn, optim
from torch.testing import assert_close

from torchext import Ensemble, example_grads

FOLDER = Path(__file__).parent
RATES = [0.1, 0.03, 0.01]
# One keeps a stacked state, and the other a list of each member's.
OPTIMIZERS = [optim.AdamW, optim.Adafactor]


def ramp(*shape):
    return torch.arange(torch.Size(shape).numel(), dtype=torch.float64).view(shape).sin()


def member(i):
    layers = nn.Linear(4, 6, bias=False), nn.BatchNorm1d(6), nn.Tanh(), nn.Linear(6, 4)
    model = nn.Sequential(*layers).double()
    model[0].table = ramp(2) + i
    for param in model.parameters():
        param.detach().copy_((ramp(*param.shape) + i).cos())
    return model


def train(model, optimizer, steps):
    for _ in range(steps):
        optimizer.zero_grad()
        model(ramp(5, 4)).sin().sum().backward()
        optimizer.step()
    return model


def alone(i, cls, steps):
    return train(model := member(i), cls(model.parameters(), lr=RATES[i]), steps)


def projection():
    params = {"weight": ramp(5, 4), "bias": ramp(5)}
    grads = example_grads(lambda p, x: (p["weight"] @ x + p["bias"]).sin().sum(), (None, 0))
    return grads(params, ramp(3, 4)).project(8, seed=7)


def load(name):
    return torch.load(FOLDER / f"{name}.pt", weights_only=name != "pickled_ensemble")


def test_a_state_dict():
    """Its members' every entry is its position in that tensor, plus i."""
    layers = nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Tanh(), nn.Linear(6, 4)
    stored, model = load("three_members"), nn.Sequential(*layers)
    ensemble = Ensemble([model] * 3)
    ensemble.load_state_dict(stored)
    for i, got in enumerate(ensemble):
        for tensor in model.state_dict().values():
            tensor.copy_(torch.arange(tensor.numel()).view_as(tensor) + i)
        assert_close(got.state_dict(), model.state_dict())
    assert list(ensemble.state_dict()) == list(stored) == list(model.state_dict())
    with pytest.raises(RuntimeError, match="size mismatch"):
        ensemble.load_state_dict(model.state_dict())


@pytest.mark.parametrize("cls", OPTIMIZERS)
def test_an_optimizers_state_dict(cls):
    weights, state = load("optimizers")[cls.__name__]
    ensemble = Ensemble([member(0)] * 3)
    optimizer = ensemble.optimizer(cls)
    ensemble.load_state_dict(weights), optimizer.load_state_dict(state)
    for i, got in enumerate(train(ensemble, optimizer, 2)):
        assert_close(got.state_dict(), alone(i, cls, 4).state_dict())


def test_a_pickled_ensemble():
    ensemble = load("pickled_ensemble")
    train(ensemble, ensemble.optimizer(optim.AdamW, lr=RATES), 2)
    for i, got in enumerate(ensemble):
        assert_close(got.state_dict(), alone(i, optim.AdamW, 2).state_dict())
        assert_close(got[0].table, member(i)[0].table)


def test_a_projection():
    assert_close(projection(), load("projection"))


if __name__ == "__main__":
    saved = {}
    for cls in OPTIMIZERS:
        ensemble = Ensemble(map(member, range(3)))
        train(ensemble, optimizer := ensemble.optimizer(cls, lr=RATES), 2)
        saved[cls.__name__] = ensemble.state_dict(), optimizer.state_dict()
    torch.save(saved, FOLDER / "optimizers.pt")
    torch.save(Ensemble(map(member, range(3))), FOLDER / "pickled_ensemble.pt")
    torch.save(projection(), FOLDER / "projection.pt")
