"""An error of ours that the function catches, and the checks that an empty batch must pass."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from devices import BACKEND, from_numpy, not_simulated
from expecttest import assert_expected_inline
from oracles import message_of
from torch import distributions
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

from torchext import clipped_grad, functionalize, grad, jvp, vmap

OUTSIDE = torch.zeros(3)
WEIGHT = torch.ones(3, requires_grad=True)


def catching(attempt):
    def func(x):
        try:
            attempt(x)
        except RuntimeError:
            return -x.sum()
        return x.sum()

    return func


def pushed(func):
    return lambda x: jvp(func, (x,), (x,))


def alone_first(func):
    return vmap(lambda x: (x.cpu().numpy(), func(x))[1])


class WithNumPyBackward(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 2)
    backward = staticmethod(lambda ctx, gradient: from_numpy(gradient.cpu().numpy() * 2))


LIBRARY = torch.library.Library("refusals", "DEF")
LIBRARY.define("opaque(Tensor x) -> Tensor")
LIBRARY.impl("opaque", lambda x: from_numpy(x.detach().cpu().numpy() * 2), BACKEND)


def on_a_thread(x):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(torch.neg, x).result()


def ctc(x):
    return torch.nn.functional.ctc_loss(x[:, None], torch.tensor([[1]]), [2], [1])


REFUSED = {
    "another thread": (vmap, on_a_thread),
    "another thread, under grad": (grad, on_a_thread),
    "a backward in NumPy": (pushed, WithNumPyBackward.apply),
    "an operator with no derivative": (pushed, lambda x: torch.ops.refusals.opaque(x)),
    "a missing tangent": (pushed, ctc),
    "strides beyond a view": (grad, lambda x: x.clone()[0].as_strided_((6,), (1,))),
    "a write to the outside": (vmap, lambda x: OUTSIDE.copy_(x)),
    "a write from an inner transform": (vmap, grad(lambda x: OUTSIDE.copy_(x.detach()).sum())),
    "a draw": (vmap, torch.rand_like),
    "a draw by an example alone": (alone_first, torch.rand_like),
    "a draw from Python": (vmap, lambda x: random.random()),
    "tracing": (vmap, make_fx(lambda x: x.sin())),
    "data": (grad, lambda x: setattr(OUTSIDE, "data", x)),
    "a captured tensor": (grad, lambda x: torch.autograd.grad((x * WEIGHT).sum(), WEIGHT)),
    "numpy": (pushed, lambda x: x.cpu().numpy()),
    "data of an argument": (functionalize, lambda x: setattr(x, "data", x + 1)),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_refusal_that_is_caught_is_raised_again(name, may_loop):
    transform, attempt = REFUSED[name]
    with pytest.raises(RuntimeError, match="The function caught this error"):
        transform(catching(attempt))(torch.ones(2, 3))


def test_the_message():
    assert_expected_inline(
        message_of(vmap(catching(torch.rand_like)), torch.ones(2)),
        """RuntimeError: vmap: aten::rand_like draws random numbers, but randomness="error". Pass randomness="different" for new numbers in each example, or randomness="same" for the same in all. For dropout, model.eval() also switches it off. (The function caught this error, which it would not have met outside the transform.)""",
    )


@pytest.mark.parametrize(
    "attempt",
    [lambda x: x.cpu().numpy(), lambda x: x.view(7), vmap(lambda x: OUTSIDE.copy_(x.detach()))],
)
def test_an_error_that_plain_autograd_meets_too_may_be_caught(attempt):
    assert_close(grad(catching(attempt))(torch.ones(2, 3)), -torch.ones(2, 3))


@not_simulated("DLPack")
def test_an_export_by_dlpack_raises_nothing_to_catch(may_loop):
    x = torch.rand(2, 3)
    assert_close(vmap(catching(torch.from_dlpack))(x), x.sum(1))


def asserting(y):
    assert y.isfinite().all()
    assert y.sum().item() != 0
    assert not torch.equal(y, y + 1)
    torch._assert_async(y.abs().sum() > 0)
    if not (y > 0).any() or y.isnan().any():
        raise ValueError("It is not positive.")
    return y.sum()


CHECKED = {
    "assertions": asserting,
    "Normal": lambda y: distributions.Normal(y, y.exp()).log_prob(y).sum(),
    "Categorical": lambda y: distributions.Categorical(logits=y).log_prob(y.argmax()),
    "Dirichlet": lambda y: distributions.Dirichlet(y.exp()).log_prob(y.softmax(0)),
    "MultivariateNormal": lambda y: distributions.MultivariateNormal(y, y.exp().diag()).log_prob(y),
    "many": lambda y: sum(asserting(y * i) for i in range(1, 20)),
}


@pytest.mark.parametrize("name", CHECKED)
def test_an_empty_batch_passes_every_check(name, each_way):
    def loss(w, x):
        return CHECKED[name](w * x)

    w, x = torch.ones(3), torch.ones(0, 3)
    assert vmap(loss, (None, 0))(w, x).shape == (0,)
    assert vmap(vmap(loss, (None, 0)), (None, 0))(w, torch.ones(2, 0, 3)).shape == (2, 0)
    assert vmap(vmap(loss, (None, 0)), (None, 0))(w, torch.ones(0, 2, 3)).shape == (0, 2)
    assert_close(clipped_grad(loss, 1.0, (None, 0))(w, x), torch.zeros(3))


def counting(y):
    assert int((y > 0).sum()) == 3
    return y.sum()


@pytest.mark.parametrize(
    "check", [counting, lambda y: y[y > 0].max(), lambda y: y.sum() / y.tolist()[0]]
)
def test_the_clipped_sum_of_no_examples_is_zero_whatever_they_check(check, each_way):
    w = {"a": torch.ones(3, dtype=torch.bfloat16)}
    clip = clipped_grad(lambda w, x: check(w["a"] * x), 1.0, (None, 0), return_details=True)
    total, norms, losses = clip(w, torch.ones(0, 3))
    assert_close(total, {"a": torch.zeros(3)})
    assert norms.shape == losses.shape == (0,)


def test_an_empty_batch_still_raises_what_every_batch_would():
    with pytest.raises(RuntimeError, match="invalid for input of size 3"):
        vmap(lambda x: (asserting(x), x.view(2)))(torch.ones(0, 3))

    def looping(x):
        while x.norm() > 1:
            x = x / 2
        return x.view(2)

    with pytest.raises(RuntimeError, match="invalid for input of size 3"):
        vmap(looping)(torch.ones(0, 3))


def test_a_value_that_an_empty_batch_reads_twice():
    def func(x):
        is_valid = x.isfinite().all() and x.sum() > 0
        assert is_valid
        return x

    assert vmap(func)(torch.ones(0, 3)).shape == (0, 3)


def test_an_empty_batch_leaves_a_loop_that_waits_for_a_value():
    def halved(x):
        for _ in range(10_000):
            if x.isfinite().all() and x.norm() < 1e-3:
                return x
            x = x / 2
        raise KeyboardInterrupt

    assert vmap(halved)(torch.ones(0, 3)).shape == (0, 3)
