"""`functional_call`."""

import copy
import inspect

import pytest
import torch
from oracles import message_of
from torch import nn
from torch.testing import assert_close

from torchext import functional_call, grad


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(2, 2), nn.Linear(2, 2, bias=False)
        self.second.weight = self.first.weight
        self.register_buffer("calls", torch.zeros(()))
        self.scale = torch.ones(())

    def forward(self, x, shift=0):
        self.calls = self.calls + 1
        return self.second(self.first(x)) * self.scale + shift


W, V, B, X = torch.randn(2, 2), torch.randn(2, 2), torch.randn(2), torch.randn(3, 2)
CALLS = {
    "one of two tied names": ({"second.weight": W}, {}),
    "both tied names": ({"first.weight": W, "second.weight": W}, {}),
    "untied": ({"first.weight": W, "second.weight": V}, {"tie_weights": False}),
    "one name, untied": ({"second.weight": W}, {"tie_weights": False}),
    "a buffer that is assigned": ({"calls": torch.tensor(5.0)}, {}),
    "several dicts": (({"first.bias": B}, {"calls": torch.tensor(5.0)}), {}),
    "a plain attribute": ({"scale": torch.tensor(2.0)}, {}),
    "an empty slot": ({"second.bias": B}, {}),
    "None": ({"first.bias": None}, {}),
    "an unknown name": ({"other": B}, {}),
}
MISTAKES = {
    "two values for tied names": ({"first.weight": W, "second.weight": V}, {}),
    "a name in two dicts": (({"first.bias": B}, {"first.bias": B}), {}),
    "no tensor": ({"first.bias": 1.0}, {}),
    "no dict": (B, {}),
    "strict": ({"first.bias": B}, {"strict": True}),
    "the module raises": ({"first.weight": B[:1]}, {}),
}


def test_the_signature_is_torchs():
    def shape(function):
        parameters = inspect.signature(function).parameters.values()
        return [(p.name, p.kind, p.default) for p in parameters]

    assert shape(functional_call) == shape(torch.func.functional_call)


def test_tied_names_get_one_value():
    module = Tied()
    got = functional_call(module, {"second.weight": W, "first.bias": B}, X, {"shift": 1})
    assert_close(got, (X @ W.T + B) @ W.T + 1)


@pytest.mark.parametrize(("given", "options"), CALLS.values(), ids=CALLS)
def test_it_does_what_torchs_does(given, options):
    def outcome(call, module, given):
        return call(module, given, (X,), **options), given, module.state_dict()

    both = Tied(), given
    ours, theirs = copy.deepcopy(both), copy.deepcopy(both)
    assert_close(outcome(functional_call, *ours), outcome(torch.func.functional_call, *theirs))


@pytest.mark.parametrize(("given", "options"), MISTAKES.values(), ids=MISTAKES)
def test_a_mistake_raises_and_leaves_the_module_alone(given, options):
    module = Tied()
    before = list(module.parameters())
    message = message_of(functional_call, module, given, X, **options)
    assert all(a is b for a, b in zip(module.parameters(), before, strict=True))
    assert message == message_of(torch.func.functional_call, module, given, X, **options)


def test_a_module_that_is_used_twice_gets_its_parameters_back():
    layer = nn.Linear(2, 2, bias=False)
    weight = layer.weight
    assert_close(functional_call(nn.Sequential(layer, layer), {"0.weight": W}, X), X @ W.T @ W.T)
    assert layer.weight is weight


def offloaded(way):
    """Runs its first layer with a weight that it keeps elsewhere."""
    model = nn.Sequential(nn.Linear(3, 3), nn.Tanh())
    layer, found = model[0], []
    stored, forward = layer.weight, layer.forward

    def load(*_):
        found.append(layer.weight)
        layer._parameters["weight"] = stored.detach() if way == "plain tensor" else stored

    if way == "forward":
        layer.forward = lambda x: load() or forward(x)
    else:
        (model if way == "parent" else layer).register_forward_pre_hook(load)
    if way == "put back":
        layer.register_forward_hook(lambda *_: layer._parameters.update(weight=found.pop()))
    return model


@pytest.mark.parametrize("call", [functional_call, torch.func.functional_call])
@pytest.mark.parametrize("way", ["hook", "parent", "plain tensor", "put back", "forward"])
def test_a_module_that_replaces_a_given_parameter(way, call):
    model = offloaded(way)
    weight, hooks = model[0].weight, len(model[0]._forward_pre_hooks)
    with pytest.raises(RuntimeError, match=r"replaces the parameter 0\.weight"):
        grad(lambda w: call(model, {"0.weight": w}, torch.ones(3)).sum())(torch.eye(3))
    assert model[0].weight is weight and len(model[0]._forward_pre_hooks) == hooks


@pytest.mark.parametrize("call", [functional_call, torch.func.functional_call])
def test_a_hook_may_compute_a_parameter_from_the_given_one(call):
    layer, x = nn.Linear(3, 2), torch.randn(3)
    layer.register_forward_pre_hook(lambda m, _: m._parameters.update(weight=2 * m.weight))
    got = grad(lambda w: call(layer, {"weight": w}, x).sum())(torch.ones(2, 3))
    assert_close(got, 2 * x.expand(2, 3))


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("way", ["put back", "forward"])
def test_a_replaced_parameter_is_refused_outside_transforms_too(way, strict):
    given = {"0.weight": torch.eye(3), "0.bias": torch.zeros(3)}
    with pytest.raises(RuntimeError, match="replaces the parameter"):
        functional_call(offloaded(way), given, torch.ones(3), strict=strict)
