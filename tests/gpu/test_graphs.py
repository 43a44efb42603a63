"""CUDA graphs hold whole transforms and steps, and each replay sees new values."""

import pytest
import torch
import torch.nn.functional as F
from amp.explicit import BF16, assert_same, linear
from devices import DEVICE, count_waits
from oracles import gradient, jacobian, loop, parameters_of
from torch import nn
from torch.testing import assert_close

from torchext import Ensemble, autocast, clipped_grad, functional_call, grad, hessian, vmap

pytestmark = pytest.mark.usefixtures("no_loop")
WARM_UPS = 2


def captured(step):
    """A function that replays `step`, and returns its results."""
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(WARM_UPS):
            step()
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = step()
    return lambda: (graph.replay(), results)[1]


def test_a_read_and_a_copy_from_the_host_are_counted():
    x = torch.ones(2)
    calls = x.sin, x.sum().item, x.tolist, x.nonzero, lambda: x.new_tensor([1.0])
    assert [count_waits(call) > 0 for call in calls] == [False, True, True, True, True]


@pytest.fixture
def classifier():
    layers = nn.Embedding(11, 8), nn.LayerNorm(8), nn.Flatten(0), nn.Linear(24, 512), nn.Tanh()
    model = nn.Sequential(*layers, nn.Linear(512, 5)).double()

    def loss(params, ids, label):
        return F.cross_entropy(functional_call(model, params, (ids,)), label)

    return loss, (parameters_of(model), torch.randint(11, (32, 3)), torch.randint(5, (32,)))


def change(params, ids, labels):
    ids.random_(11), labels.random_(5)
    for value in params.values():
        value.mul_(1.5)


def test_per_example_gradients(classifier, each_way):
    loss, args = classifier
    replay = captured(lambda: vmap(grad(loss), (None, 0, 0))(*args))
    change(*args)
    assert_close(replay(), loop(gradient(loss), (None, 0, 0))(*args))


def test_clipping(classifier, each_way):
    loss, args = classifier
    replay = captured(lambda: clipped_grad(loss, 0.5, (None, 0, 0))(*args))
    change(*args)
    each = loop(gradient(loss), (None, 0, 0))(*args)
    weights = (0.5 / torch.cat([x.flatten(1) for x in each.values()], 1).norm(dim=1)).clamp(max=1)
    assert_close(replay(), {name: torch.tensordot(weights, x, 1) for name, x in each.items()})


def test_a_label_as_a_subscript():
    def loss(x, label):
        return -x.log_softmax(0)[label]

    x, labels = torch.randn(6, 4), torch.zeros(6, dtype=torch.long)
    replay = captured(lambda: vmap(grad(loss))(x, labels))
    labels.random_(4)
    assert_close(replay(), loop(gradient(loss))(x, labels))


def test_hessians(each_way):
    def energy(x):
        return (w @ x).tanh().square().sum() + F.softplus(x[1:] * x[0]).sum()

    w, points = torch.randn(6, 4).double(), torch.randn(5, 4).double()
    replay = captured(lambda: vmap(hessian(energy))(points))
    w.normal_(), points.normal_()
    assert_close(replay(), loop(jacobian(gradient(energy)))(points))


DRAWS = {
    "dropout": lambda x: F.dropout(x, 0.5),
    "rand": torch.rand_like,
    "randn": lambda x: torch.randn(64),
    "randint": lambda x: torch.randint(99, (64,)),
    "normal": lambda x: torch.normal(x, 2.0),
    "bernoulli": lambda x: torch.bernoulli(x / 2),
    "multinomial": lambda x: torch.multinomial(x, 32, True),
    "randperm": lambda x: torch.randperm(64),
    "gumbel": F.gumbel_softmax,
}


@pytest.mark.parametrize("randomness", ["different", "same"])
@pytest.mark.parametrize("name", DRAWS)
def test_each_replay_draws_anew(name, randomness):
    x = torch.ones(3, 64)
    replay = captured(lambda: vmap(DRAWS[name], randomness=randomness)(x))
    first, second = replay().clone(), replay()
    assert not first.equal(second)
    assert first[0].equal(first[1]) == (randomness == "same")


@pytest.mark.parametrize(
    ("cls", "options"),
    [
        (torch.optim.SGD, {"momentum": 0.9}),
        (torch.optim.AdamW, {"capturable": True}),
        (torch.optim.AdamW, {"capturable": True, "fused": True}),
    ],
)
def test_an_ensembles_whole_step(cls, options, each_way):
    def member():
        layers = nn.Conv2d(2, 4, 3, bias=False), nn.BatchNorm2d(4), nn.Tanh(), nn.MaxPool2d(2)
        return nn.Sequential(*layers, nn.Flatten(), nn.Linear(16, 2))

    def step(model, optimizer, clip):
        optimizer.zero_grad()
        model(x).square().mean((-1, -2)).sum().backward()
        clip(0.5)
        optimizer.step()

    members, rates, x = [member() for _ in range(3)], [0.1, 0.03, 0.01], torch.randn(8, 2, 6, 6)
    ensemble = Ensemble(members)
    together = ensemble.optimizer(cls, lr=rates, **options)
    replay = captured(lambda: step(ensemble, together, ensemble.clip_grad_norm_))
    replay(), replay()
    for i, (alone, rate) in enumerate(zip(members, rates)):
        own = list(alone.parameters())
        optimizer = cls(own, lr=rate, **options)
        for _ in range(WARM_UPS + 2):
            step(alone, optimizer, lambda most, own=own: nn.utils.clip_grad_norm_(own, most))
        # Adam magnifies the rounding of a gradient that is nearly zero.
        assert_close(ensemble[i].state_dict(), alone.state_dict(), atol=1e-4, rtol=1e-3)


@torch.no_grad()
def test_a_graph_holds_its_own_casts():
    layer, x = nn.Linear(8, 8), torch.randn(4, 8)
    with autocast(DEVICE, BF16):
        layer(x), layer(x)
        replay = captured(lambda: layer(x))
        layer.weight.mul_(-2)
        assert_same(replay(), linear(layer, x))


@torch.no_grad()
def test_no_cast_outlasts_a_replay_that_writes_its_weight():
    layer, x = nn.Linear(8, 8), torch.randn(4, 8)
    replay = captured(lambda: layer.weight.add_(1))
    with autocast(DEVICE, BF16):
        for _ in range(3):
            for _ in range(3):
                assert_same(layer(x), linear(layer, x))
            replay()
