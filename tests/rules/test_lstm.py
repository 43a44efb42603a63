"""The LSTM's own backward, against torch's on one example at a time."""

import pytest
import torch
from oracles import check_per_sample, floats, gradient, loop, parameters_of
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from torchext import functional_call, grad, jvp, stack_module_state, vjp, vmap
from torchext.rules import lstm

pytestmark = pytest.mark.usefixtures("no_loop")


@pytest.fixture(autouse=True)
def _reaches_the_backward(monkeypatch):
    calls, backward = [], lstm.Recurrence.backward
    spy = staticmethod(lambda *args: calls.append(None) or backward(*args))
    monkeypatch.setattr(lstm.Recurrence, "backward", spy)
    yield
    assert calls


def total(result):
    output, (h, c) = result
    return output.sin().sum() + h.square().sum() + c.cos().sum()


@pytest.mark.parametrize("length", [1, 4])
@pytest.mark.parametrize(
    "options",
    [{}, {"bias": False}, {"batch_first": True}, {"num_layers": 2, "bidirectional": True}],
    ids=str,
)
def test_per_sample_gradients(options, length):
    net = nn.LSTM(3, 4, **options).double()
    check_per_sample(net, lambda call, x: total(call(x)), floats(3, length, 2, 3)())


@pytest.mark.parametrize("used", [lambda r: r[0][0], lambda r: r[1][0], lambda r: r[1][1]])
def test_the_first_state_and_unused_outputs(used):
    net = nn.LSTM(3, 4).double().requires_grad_(False)

    def loss(given):
        return used(net(given[0], tuple(given[1:]))).sum()

    given = [floats(3, 5, 2, 3)(), floats(3, 1, 2, 4)(), floats(3, 1, 2, 4)()]
    assert_close(vmap(grad(loss))(given), loop(gradient(loss))(given))


def test_an_ensemble():
    members, x = [nn.LSTM(3, 4).double() for _ in range(3)], floats(5, 2, 3)()
    params = {name: p.detach() for name, p in stack_module_state(members)[0].items()}

    def loss(params):
        return total(functional_call(members[0], params, x))

    assert_close(vmap(grad(loss))(params), loop(gradient(loss))(params))


def test_under_a_checkpoint():
    def loss(call, x):
        return checkpoint(lambda x: total(call(x)), x, use_reentrant=False)

    check_per_sample(nn.LSTM(3, 4).double(), loss, floats(3, 4, 2, 3)())


def test_a_backward_pass_that_is_differentiated():
    net = nn.LSTM(3, 4).double()

    def penalty(call, x):
        x = x.detach().requires_grad_()
        return torch.autograd.grad(total(call(x)), x, create_graph=True)[0].square().sum()

    check_per_sample(net, penalty, floats(3, 4, 2, 3)())


def test_a_cotangent_that_has_a_tangent():
    net = nn.LSTM(3, 4).double()
    params = parameters_of(net)

    def tangent_and_image(x, seed):
        pull_back = vjp(lambda x: functional_call(net, params, x)[0], x)[1]
        return jvp(pull_back, (torch.ones_like(seed),), (seed,))[1], pull_back(seed)

    assert_close(*vmap(tangent_and_image)(floats(3, 4, 2, 3)(), floats(3, 4, 2, 4)()))
