"""Members with every kind of state, and the loop that an ensemble is checked against."""

import math
import types

import torch
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from torchext.core import trees


def mlp():
    return nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 4))


def normed():
    return nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Tanh(), nn.Linear(6, 4))


def cnn():
    return nn.Sequential(
        *(nn.Unflatten(1, (1, 2, 2)), nn.Upsample(scale_factor=3)),
        *(nn.Conv2d(1, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(4, 4, 3), nn.Flatten()),
    )


def tied():
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))
    model[2].weight = model[0].weight
    return model.append(model[0])


def frozen():
    model = mlp()
    model[0].requires_grad_(False)
    return model


def parametrized():
    return nn.Sequential(
        parametrizations.spectral_norm(nn.Linear(4, 6)),
        parametrizations.weight_norm(nn.Linear(6, 4)),
        parametrizations.orthogonal(nn.Linear(4, 4)),
    )


def with_hooks_for_weights():
    pruned = prune.random_unstructured(nn.Linear(4, 4), "weight", 0.5)
    return nn.Sequential(pruned, nn.utils.spectral_norm(nn.Linear(4, 4)))


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)


class Averaging(Layer):
    """Assigns to its buffers, one of which starts as None and one of which backward needs."""

    def __init__(self):
        super().__init__()
        self.register_buffer("scale", torch.rand(4))
        self.register_buffer("first", None)
        self.register_buffer("table", torch.randn(9, 4), persistent=False)

    def forward(self, x):
        y = self.linear(x) * self.scale + self.table[0]
        self.scale = 0.5 * self.scale + 0.5 * y.detach().abs().mean(0)
        if self.first is None:
            self.first = y.detach()[0]
        if not hasattr(self, "late"):
            self.register_buffer("late", y.detach()[1])
        return y + self.first * self.late


class Remembering(Layer):
    """Keeps its state in plain attributes."""

    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.rand(()))
        self.noise, self.parts = torch.randn(4), {"gain": self.gain, "shift": [torch.randn(4), 2]}
        self.calls, self.last, self.once = 0, None, torch.randn(4)

    def forward(self, x):
        self.calls += 1
        shift, factor = self.parts["shift"]
        y = self.linear(x) * self.parts["gain"] + self.noise / self.calls + shift * factor
        if hasattr(self, "once"):
            y = y + self.once
            del self.once
        y = y if self.last is None else y + self.last[0] * self.last[1]
        self.last = y.detach(), x
        self.parts["shift"][0] = shift + y.detach()[0].tanh()
        return {"y": y, "sums": (y.sum(), self.calls * y.sum(0))}


class Filling(Layer):
    """Changes containers that start with no tensors."""

    def __init__(self):
        super().__init__()
        self.counts, self.past = {"calls": 0}, []

    def forward(self, x):
        self.counts["calls"] += 1
        y = self.linear(x) * self.counts["calls"] + sum(self.past)
        self.past.append(y.detach())
        return y


class Sharing(Layer):
    """Two modules hold one dict."""

    def __init__(self):
        super().__init__()
        self.notes = self.linear.notes = {"calls": 0}

    def forward(self, x):
        self.linear.notes["calls"] += 1
        return self.linear(x) * self.notes["calls"]


class Annealing(Layer):
    """Changes an object that an ensemble cannot look into."""

    def __init__(self):
        super().__init__()
        self.schedule = types.SimpleNamespace(steps=0)

    def forward(self, x):
        self.schedule.steps += 1
        return self.linear(x) / self.schedule.steps


class Branching(Layer):
    """Only some members assign to the buffer."""

    def __init__(self):
        super().__init__()
        self.register_buffer("best", torch.randn(()))

    def forward(self, x):
        y = self.linear(x)
        if y[0, 0] > self.best:
            self.best = y[0, 0].detach()
            return y.sin()
        return y * self.best


class Checkpointed(Layer):
    def __init__(self):
        super().__init__()
        self.shift, self.scales = torch.randn(4), [torch.randn(4)]

    def block(self, x):
        return (self.linear(x) * self.scales[0] + self.shift).sin()

    def forward(self, x):
        return checkpoint(self.block, x, use_reentrant=False)


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.left, self.right = (nn.Linear(4, 4) for _ in range(3))

    def route(self, x):
        return self.gate(x).mean() > 0

    def forward(self, x):
        return self.left(x) if self.route(x) else self.right(x)


class Running(Layer):
    """Keeps Python numbers that come to differ between the members."""

    def __init__(self):
        super().__init__()
        self.scale, self.best, self.past, self.counts = 1.0, None, [], {"positive": 0}

    def forward(self, x):
        y = self.linear(x)
        size = y.abs().mean().item()
        self.scale = 0.9 * self.scale + 0.1 * size
        self.past.append(size)
        if y[0, 0] > 0:
            self.best = size
            self.counts["positive"] += 1
        return y / self.scale * sum(self.past) + (self.best or 0) + self.counts["positive"]


class Tempered(Layer):
    """Made with numbers of its own, one of them in a config that two modules hold."""

    def __init__(self):
        super().__init__()
        self.temperature, self.terms = 1 + torch.rand(()).item(), [int(torch.randint(1, 4, ()))]
        self.config = self.linear.config = types.SimpleNamespace(shift=torch.rand(()).item())
        self.act = nn.LeakyReLU(torch.rand(()).item())

    def block(self, x):
        assert isinstance(self.temperature, float)
        return self.act(self.linear(x) / math.sqrt(self.temperature) + self.linear.config.shift)

    def forward(self, x):
        y = checkpoint(self.block, x, use_reentrant=False)
        return sum([y * self.terms[0], y.sin() * self.config.shift])


def masked():
    """Each member prunes weights of its own, by a hook."""
    model, mask = mlp(), torch.rand(6, 4) < 0.5
    model[0].weight.register_hook(lambda grad: grad * mask)
    return model


def copy_hooks(source, target):
    for old, new in zip(source.parameters(), target.parameters()):
        for hook in (old._backward_hooks or {}).values():
            new.register_hook(hook)


def members_of(make, count=3):
    default = torch.get_default_dtype()
    # `double()` would leave out plain attributes.
    torch.set_default_dtype(torch.float64)
    try:
        return [make() for _ in range(count)]
    finally:
        torch.set_default_dtype(default)


def stacked(results):
    columns = zip(*(trees.flatten(result)[0] for result in results))
    return trees.unflatten(trees.flatten(results[0])[1], map(torch.stack, columns))


def total(result):
    return sum(x.sin().sum() for x in trees.tensors_in(result))


def assert_same_state(ensemble, members, **tolerance):
    assert_close(ensemble.state_dict(), stacked([m.state_dict() for m in members]), **tolerance)
