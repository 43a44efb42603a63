"""`linear` has formulas of its own. The oracle is the same layer written with `matmul`."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from oracles import check_every_mix, floats, gradient, jacobian, message_of
from torch.autograd import forward_ad
from torch.testing import assert_close

from torchext import grad, jacfwd, jacrev, jvp, vjp, vmap

pytestmark = pytest.mark.usefixtures("no_loop")

SHAPES = {
    "vector": [(3,), (2, 3), (2,)],
    "rows": [(4, 3), (2, 3), (2,)],
    "sequences": [(2, 4, 3), (2, 3), (2,)],
    "no bias": [(2, 1, 3), (2, 3)],
    "no rows": [(0, 2, 3), (2, 3), (2,)],
    "no features": [(2, 2, 0), (2, 0), (2,)],
    "vector weight": [(4, 3), (3,)],
    "broadcast bias": [(4, 3), (2, 3), (4, 1)],
}
shapes = pytest.mark.parametrize("shapes", SHAPES.values(), ids=SHAPES)


def written_out(x, w, b=0):
    return x @ w.t() + b


def subsets(count):
    return [s for n in range(count) for s in itertools.combinations(range(count), n + 1)]


def of_chosen(layer, args, chosen):
    def func(*values):
        given = dict(zip(chosen, values))
        return layer(*(given.get(i, x) for i, x in enumerate(args))).sin()

    return func


@shapes
def test_every_mix_of_batched_arguments(shapes):
    check_every_mix(F.linear, *(floats(*shape) for shape in shapes))


@shapes
def test_both_modes_for_every_choice_of_arguments(shapes):
    args = [floats(*shape)() for shape in shapes]
    for chosen in subsets(len(args)):
        primals = tuple(args[i] for i in chosen)
        ours, plain = (of_chosen(layer, args, chosen) for layer in (F.linear, written_out))
        tangents, seed = tuple(map(torch.randn_like, primals)), torch.randn_like(plain(*primals))
        oracle = torch.autograd.functional
        assert_close(jvp(ours, primals, tangents), oracle.jvp(plain, primals, tangents))
        assert_close(vjp(ours, *primals)[1](seed), oracle.vjp(plain, primals, seed)[1])


@pytest.mark.parametrize("outer", [jacrev, jacfwd])
@pytest.mark.parametrize("inner", [jacrev, jacfwd])
def test_second_derivatives(outer, inner):
    def through(layer):
        return lambda v: layer(v[:6].view(2, 1, 3), v[6:12].view(2, 3), v[12:]).square().sum()

    v = floats(14)()
    assert_close(outer(inner(through(F.linear)))(v), jacobian(jacobian(through(written_out)))(v))


def test_both_modes_at_one_level():
    x, w, dx = floats(4, 3)(), floats(2, 3)(), floats(4, 3)()

    def tangent_energy(layer):
        def func(w):
            with forward_ad.dual_level():
                y = layer(forward_ad.make_dual(x, dx), w).tanh()
                return forward_ad.unpack_dual(y).tangent.square().sum()

        return func

    assert_close(grad(tangent_energy(F.linear))(w), gradient(tangent_energy(written_out))(w))


def test_writing_to_the_output_and_to_what_was_saved():
    x, w = floats(5, 2, 2, 3)(), floats(4, 3)()
    got = vmap(grad(lambda w, x: F.linear(x, w).relu_().sum()), (None, 0))(w, x)
    assert_close(got.sum(0), gradient(lambda w: written_out(x, w).relu().sum())(w))

    def spoils(w):
        rows = x.clone()
        y = F.linear(rows, w)
        rows.zero_()
        return y.sum()

    assert "modified by an inplace operation" in message_of(grad(spoils), w)


@pytest.mark.parametrize("shapes", [[(), (2, 5)], [(4,), (2, 3)], [(3,), (2, 3), (5, 2)]])
def test_the_batch_does_not_make_bad_shapes_fit(shapes):
    x, *layer = (floats(*shape)() for shape in shapes)
    with pytest.raises(RuntimeError):
        F.linear(x, *layer)
    with pytest.raises(RuntimeError):
        vmap(lambda row: F.linear(row, *layer))(torch.stack([x] * 5))
