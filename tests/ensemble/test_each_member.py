"""What people do to modules: `apply`, `reset_parameters`, and hooks on parameters."""

import copy
from functools import partial

import pytest
import torch
from ensemble import models
from ensemble.models import assert_same_state, members_of, stacked, total
from ensemble.race import Race
from ensemble.test_module import KINDS, check_against_loop, rows
from expecttest import assert_expected_inline
from oracles import message_of
from torch import nn, optim
from torch.nn.utils import parametrizations
from torch.testing import assert_close

from torchext import Ensemble


def on_linear(change):
    return lambda module: change(module) if isinstance(module, nn.Linear) else None


def reset_all(model):
    for module in model.modules():
        if hasattr(module, "reset_parameters"):
            module.reset_parameters()


def to_both(change, ensemble, members):
    torch.manual_seed(1)
    change(ensemble)
    torch.manual_seed(1)
    for member in members:
        change(member)


CHANGES = {
    "in place": lambda m: nn.init.kaiming_normal_(m.weight),
    "data": lambda m: setattr(m.weight, "data", torch.randn_like(m.weight)),
    "a new parameter": lambda m: setattr(m, "bias", nn.Parameter(torch.randn_like(m.bias))),
    "no parameter": lambda m: setattr(m, "bias", None),
    "reset": lambda m: m.reset_parameters(),
    "frozen": lambda m: m.bias.requires_grad_(False),
    "parametrized": parametrizations.spectral_norm,
    "a hook": lambda m: m.register_forward_hook(lambda module, _, y: y * module.bias),
    "a hook on a parameter": lambda m: m.weight.register_hook(lambda grad: grad / grad.norm()),
    "a tensor and a number": lambda m: (
        vars(m).update(shift=torch.randn_like(m.bias), gain=torch.rand(()).item()),
        m.register_forward_hook(lambda module, _, y: y * module.gain + module.shift),
    ),
}


@pytest.mark.parametrize("make", [models.mlp, lambda: nn.Linear(4, 4)], ids=["nested", "root"])
@pytest.mark.parametrize("name", CHANGES)
def test_apply(name, make, no_loop):
    members = members_of(make)
    ensemble = Ensemble(members)
    to_both(lambda x: nn.Sequential(x).apply(on_linear(CHANGES[name])), ensemble, members)
    if name != "a hook on a parameter":  # `deepcopy` drops those.
        check_against_loop(copy.deepcopy(ensemble), copy.deepcopy(members))
    check_against_loop(ensemble, members)


@pytest.mark.parametrize("kind", KINDS)
def test_apply_keeps_every_kind_of_state(kind):
    members, x = members_of(KINDS[kind]), rows()
    ensemble = Ensemble(members)
    for model in (ensemble, *members):
        model(x)
    before = list(ensemble.parameters())

    def shake(module):
        for param in module.parameters(recurse=False):
            param.data.add_(torch.randn_like(param), alpha=0.1)

    to_both(lambda model: model.apply(shake), ensemble, members)
    check_against_loop(ensemble, members)
    assert all(a is b for a, b in zip(before, ensemble.parameters(), strict=True))


@pytest.mark.parametrize("duplicate", [lambda x: x, copy.deepcopy])
@pytest.mark.parametrize("make", [lambda: nn.Linear(4, 4), lambda: nn.Sequential(nn.LSTM(4, 3))])
def test_reset_parameters(make, duplicate):
    members = members_of(make)
    ensemble = duplicate(Ensemble(members))
    to_both(reset_all, ensemble, members)
    check_against_loop(ensemble, members)
    assert all("reset_parameters" not in vars(module) for module in ensemble[0].modules())


def test_a_submodule_and_an_ensemble_of_ensembles():
    groups = [members_of(models.Experts, 2) for _ in range(3)]
    nested, members = Ensemble(map(Ensemble, groups)), [m for group in groups for m in group]
    to_both(lambda model: model.left.reset_parameters(), nested, members)
    to_both(lambda model: model.right.apply(CHANGES["in place"]), nested, members)
    to_both(lambda model: model.apply(on_linear(lambda m: m.bias.data.normal_())), nested, members)
    for inner, group in zip(nested, groups):
        assert_same_state(inner, group)


def test_apply_sees_gradients_and_its_handles_work():
    members, x, handles = members_of(models.mlp), rows(), []

    def add_hooks(module):
        handles.append(module.register_forward_hook(lambda *_: 1 / 0))
        handles.append(module.weight.register_hook(lambda _: 1 / 0))

    ensemble = Ensemble(members).apply(on_linear(add_hooks))
    for handle in handles:
        handle.remove()
    for model in (ensemble, *members):
        total(model(x)).backward()
        model.apply(on_linear(lambda m: nn.utils.clip_grad_norm_(m.parameters(), 0.1)))
    check_against_loop(ensemble, members)


def test_a_function_that_fails_or_treats_members_otherwise():
    members, acts = members_of(models.mlp), iter([torch.relu, torch.tanh])
    ensemble, modes = Ensemble(members), iter([True, True, False])
    changes = (
        lambda m: setattr(m, "act", next(acts)),
        lambda m: m.train(next(modes)),
        lambda m: m.register_forward_hook(partial(print, m.bias[0].item())),
        lambda m: m.register_forward_hook(lambda *a, bias=m.bias: a[2] + bias),
        lambda m: (parametrizations.weight_norm(m), 1 / 0),
    )
    messages = [message_of(ensemble.get_submodule("0").apply, change) for change in changes]
    check_against_loop(ensemble, members)
    assert_expected_inline(
        "\n".join(messages),
        """\
ValueError: Ensemble: the function leaves member 1 unlike member 0, in act. Members may differ only in the values of their tensors, and in ints and floats outside tuples.
ValueError: Ensemble: the function leaves member 2 unlike member 0. Members may differ only in the values of their tensors, and in ints and floats outside tuples.
ValueError: Ensemble: the function leaves member 1 unlike member 0, in the hooks of the module. Members may differ only in the values of their tensors, and in ints and floats outside tuples.
ValueError: Ensemble: members[0] holds a function or an object that refers to the member's own tensors, so every member would use the first one's. Use a method or a submodule, which reads them from self.
ZeroDivisionError: division by zero""",
    )


@pytest.mark.parametrize("make", [models.mlp, models.Experts])
def test_hooks_on_parameters(make, each_way):
    def with_hooks():
        model, noise = make(), torch.randn(())
        *_, weight, bias = model.parameters()
        weight.register_hook(lambda grad: grad / grad.norm())
        weight.register_hook(lambda grad: grad + noise)
        bias.register_post_accumulate_grad_hook(lambda p: setattr(p, "grad", p.grad + p * noise))
        return model

    Race(optim.AdamW, dict(lr=0.1), with_hooks, 5).run(3)


def test_a_hook_that_takes_the_gradient_away():
    def step_now(param):
        param.data = param.data - 0.1 * param.grad
        param.grad = None

    members, x = members_of(models.mlp), rows()
    members[1][0].weight.register_post_accumulate_grad_hook(step_now)
    for member in members:
        member[0].bias.register_post_accumulate_grad_hook(step_now)
    ensemble = Ensemble(members)
    optimizers = [ensemble.optimizer(optim.AdamW), *(optim.AdamW(m.parameters()) for m in members)]
    for model, optimizer in zip((ensemble, *members), optimizers):
        total(model(x)).backward()
        optimizer.step()
    assert_same_state(ensemble, members)


def test_a_hook_on_the_stack_outlasts_a_selection():
    members, x = members_of(models.masked), rows()
    ensemble = Ensemble(members)
    next(ensemble.parameters()).register_hook(lambda grad: grad * 2)
    handle = next(ensemble.parameters()).register_hook(lambda grad: grad * 5)
    ensemble.requires_grad_(False).select_([2, 0]).requires_grad_()
    handle.remove()
    for model in (ensemble, *members):
        total(model(x)).backward()
    want = stacked([members[i][0].weight.grad * 2 for i in (2, 0)])
    assert_close(next(ensemble.parameters()).grad, want)


def test_what_apply_collects_cannot_be_trained_unnoticed():
    found = []
    Ensemble(members_of(models.mlp)).apply(on_linear(lambda m: found.append(m.weight)))
    with pytest.raises(RuntimeError, match="one member's from apply"):
        optim.SGD(found).step()


def test_a_new_parameter_ends_a_tie():
    members = members_of(models.tied)
    ensemble = Ensemble(members)
    fresh = lambda m: setattr(m, "weight", nn.Parameter(torch.randn_like(m.weight)))  # noqa: E731
    to_both(lambda model: model.get_submodule("2").apply(fresh), ensemble, members)
    check_against_loop(ensemble, members)
