"""`as_strided` beyond its view. Plain autograd loses those gradients, so it is no oracle here."""

import itertools

import pytest
import torch
from oracles import gradient, message_of
from torch.testing import assert_close

from torchext import grad, jacfwd, jacrev, jvp, vmap

X, WEIGHTS = torch.arange(6.0), torch.tensor([1.0, 2, 3])
# The function, and the elements of its argument that it picks.
CASES = {
    "past the end": (lambda x: x[2:4].as_strided((3,), (1,)), [2, 3, 4]),
    "in the gaps": (lambda x: x[::2].as_strided((3,), (1,)), [0, 1, 2]),
    "between the gaps": (lambda x: x[::2].as_strided((3,), (2,)), [0, 2, 4]),
    "of a result": (lambda x: (x * 1)[1].as_strided((3,), (2,)), [1, 3, 5]),
    "copy": (lambda x: torch.as_strided_copy(x[2:4], (3,), (1,)), [2, 3, 4]),
    "in place, within": (lambda x: (x * 1)[1:].as_strided_((3,), (1,)), [1, 2, 3]),
}


@pytest.mark.parametrize("name", CASES)
def test_derivatives_reach_every_element(name, may_loop):
    pick, picked = CASES[name]

    def loss(x):
        return (pick(x) * WEIGHTS).sum()

    expected = torch.zeros(6).index_put((torch.tensor(picked),), WEIGHTS)
    assert_close(grad(loss)(X), expected)
    assert_close(jvp(loss, (X,), (X.cos(),))[1], expected @ X.cos())
    assert_close(jacfwd(loss)(X), expected)
    curvature = 2 * expected.outer(expected)
    for outer, inner in itertools.product((jacrev, jacfwd), repeat=2):
        assert_close(outer(inner(lambda x: loss(x) ** 2))(X), curvature)
    assert_close(vmap(grad(loss))(torch.stack([X, -X])), expected.expand(2, 6))


def test_view_made_at_an_outer_level():
    def outer(x):
        return grad(lambda w, v: (v.as_strided((3,), (1,)) * w).sum())(WEIGHTS, x[2:4]).sum()

    assert_close(grad(outer)(X), torch.tensor([0.0, 0, 1, 1, 1, 0]))


def test_what_surrounds_an_argument_is_constant():
    def loss(x):
        return (x.as_strided((3,), (1,)) * WEIGHTS).sum()

    assert_close(grad(loss)(X[2:4]), WEIGHTS[:2])
    # Its tangent would be whatever lies next to the given one.
    assert "outside the tensor" in message_of(jvp, loss, (X[2:4],), (X.cos()[2:4],))


@pytest.mark.parametrize(
    "pick",
    [
        lambda x: (x * 1)[2:4].as_strided_((3,), (1,)),
        lambda x: torch.complex(x, x).real.as_strided((3,), (1,)),
    ],
    ids=["in place", "another dtype"],
)
def test_raises_where_the_base_cannot_stand_in(pick):
    assert "outside the tensor" in message_of(grad(lambda x: pick(x).sum()), X)


def test_within_a_view_of_another_dtype():
    def loss(x):
        return (torch.complex(x, x).real.as_strided((3,), (4,)) * WEIGHTS).sum()

    assert_close(grad(loss)(X), gradient(loss)(X))
