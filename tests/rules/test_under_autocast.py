"""What stands in for a kernel is cast as the kernel is, on inputs that the sweep's slice lacks."""

import pytest
import torch
import torch.nn.functional as F
from devices import DEVICE
from oracles import gradient, loop
from torch.testing import assert_close

import torchext
from torchext import grad, jvp, vmap

pytestmark = pytest.mark.parametrize("autocast", [torchext.autocast, torch.autocast])

UNCAST = {
    "det": torch.linalg.det,
    "logdet": torch.logdet,
    "lu": lambda a: torch.linalg.lu(a).U,
    "solve_triangular": lambda a: torch.linalg.solve_triangular(a, a.mT, upper=True),
}
# Their kernels call a matrix product, which autocast sees.
CAST_WITHIN = {
    "pinv": torch.linalg.pinv,
    "affine_grid": lambda a: F.affine_grid(a[None, :2, :3], [1, 1, 3, 4], align_corners=False),
}


def matrices():
    return torch.randn(3, 5, 5) / 4 + torch.eye(5)


@pytest.mark.parametrize("name", UNCAST)
def test_an_operator_that_is_not_listed_keeps_its_precision(name, autocast):
    op, xs, direction = UNCAST[name], matrices(), torch.randn(5, 5)
    with autocast(DEVICE, torch.bfloat16):
        values, tangents = vmap(lambda x: jvp(op, (x,), (direction,)))(xs)
    slopes = (loop(gradient(lambda x: op(x).sum()))(xs) * direction).sum((1, 2))
    assert_close(values, loop(op)(xs))
    assert_close(tangents.reshape(3, -1).sum(1), slopes)


@pytest.mark.parametrize("op", [torch.linalg.det, torch.logdet])
def test_gradients_of_determinants(op, autocast):
    xs = matrices()

    def loss(x):
        with autocast(DEVICE, torch.bfloat16):
            return op(x)

    assert_close(vmap(grad(loss))(xs), loop(gradient(op))(xs))


@pytest.mark.parametrize("name", CAST_WITHIN)
def test_a_kernel_whose_parts_are_cast(name, autocast):
    op, xs, direction = CAST_WITHIN[name], matrices(), torch.randn(5, 5)
    with autocast(DEVICE, torch.bfloat16):
        expected = loop(op)(xs)
        assert expected.dtype == torch.bfloat16
        assert_close(vmap(op)(xs), expected)
        value, tangent = jvp(op, (xs[0],), (direction,))
    x, step = xs[0].double(), 1e-6 * direction.double()
    assert_close(value, expected[0])
    assert_close(tangent, ((op(x + step) - op(x - step)) / 2e-6).bfloat16())


def test_gradient_of_pinv(autocast):
    xs = matrices()

    def loss(x):
        with autocast(DEVICE, torch.bfloat16):
            return torch.linalg.pinv(x).float().sum()

    assert_close(vmap(grad(loss))(xs), loop(gradient(lambda x: torch.linalg.pinv(x).sum()))(xs))
