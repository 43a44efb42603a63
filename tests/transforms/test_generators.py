"""The global generators of Python and NumPy under `randomness`, against a seeded loop."""

import random
import threading

import numpy as np
import pytest
import torch
from expecttest import assert_expected_inline
from numpy.random import randn
from oracles import loop, message_of
from torch.testing import assert_close

from torchext import Ensemble, grad, vmap

DRAWS = {
    "coin": lambda: random.random() < 0.5,
    "integer": lambda: random.randrange(1000),
    "gauss": random.gauss,
    "numpy": lambda: np.random.uniform(size=2).sum(),
    "numpy by name": randn,
    "numpy permutation": lambda: np.random.permutation(9)[0],
}
EACH = pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS)


def seed():
    random.seed(1), np.random.seed(1)
    # Each of these keeps a second number for the next call.
    random.gauss(), randn()


def shifted(draw):
    return lambda x: x + float(draw())


@EACH
@pytest.mark.parametrize("chunk_size", [None, 4])
def test_different(draw, chunk_size, may_loop):
    def func(x):
        return grad(lambda x: x * float(draw()))(x) if x > 0 else x * 0 + float(draw())

    x = torch.randn(9)
    seed()
    got = vmap(func, randomness="different", chunk_size=chunk_size)(x).sort().values, draw()
    seed()
    # The examples of one side take their turns first.
    assert_close(got, (loop(func)(x).sort().values, draw()))


@EACH
@pytest.mark.parametrize("chunk_size", [None, 2])
def test_same(draw, chunk_size, may_loop):
    def func(x):
        return x[x > 0].sum() * 0 + float(draw())

    seed()
    got = vmap(func, randomness="same", chunk_size=chunk_size)(torch.randn(9, 3)), draw()
    seed()
    assert_close(got, (torch.full((9,), float(draw())), draw()))


@pytest.mark.parametrize(
    "outer, inner, count", [("same", "different", 3), ("different", "same", 4)]
)
def test_nested(outer, inner, count, may_loop):
    mapped = vmap(vmap(shifted(random.random), randomness=inner), randomness=outer)
    assert len(mapped(torch.zeros(4, 3)).unique()) == count


@EACH
def test_error(draw):
    seed()
    with pytest.raises(RuntimeError, match='global generator, but randomness="error"'):
        vmap(shifted(draw))(torch.zeros(3))


def test_the_messages(no_loop):
    mapped = [vmap(shifted(randn), randomness=mode) for mode in ("error", "different")]
    error, split = (message_of(each, torch.zeros(3)) for each in mapped)
    assert_expected_inline(
        error,
        """RuntimeError: vmap: the function draws from NumPy's global generator, but randomness="error". Pass randomness="different" for new numbers in each example, or randomness="same" for the same in all.""",
    )
    assert "NumPy's global generator draws" in split


def test_what_is_no_draw_of_the_function(no_loop):
    def func(x):
        thread = threading.Thread(target=lambda: (random.random(), randn()))
        thread.start(), thread.join()
        return x + random.Random(0).random() + np.random.default_rng(0).random()

    assert_close(vmap(func)(torch.zeros(3)), loop(func)(torch.zeros(3)))


def test_numpy_draws_what_it_did():
    vmap(torch.sin)(torch.zeros(1))
    np.random.seed(3)
    own = np.random.RandomState(3)
    assert [randn(), *np.random.permutation(5)] == [own.randn(), *own.permutation(5)]


def test_each_member_drops_its_own_layers(may_loop):
    class Dropped(torch.nn.Identity):
        def forward(self, x):
            return x if random.random() < 0.5 else -x

    random.seed(0)
    assert len(Ensemble([Dropped()] * 16)(torch.ones(())).unique()) == 2


def test_numpy_with_another_bit_generator():
    vmap(torch.neg)(torch.ones(1))
    before = np.random.get_bit_generator()
    np.random.set_bit_generator(np.random.PCG64(1))
    try:
        with pytest.raises(RuntimeError, match="NumPy's global generator"):
            vmap(lambda x: x + np.random.rand())(torch.zeros(4))
    finally:
        np.random.set_bit_generator(before)
