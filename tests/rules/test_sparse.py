"""Sparse tensors, against dense ones."""

import pytest
import torch
import torch.nn.functional as F
from devices import DEVICE, not_simulated
from expecttest import assert_expected_inline
from oracles import check_transforms, difference, gradient, loop, message_of
from torch.testing import assert_close

import torchext
from torchext import grad, jacrev, jvp, vmap

pytestmark = [not_simulated("sparse tensors"), pytest.mark.filterwarnings("ignore:Sparse")]

INDICES = torch.tensor([[0, 0, 1, 3, 3], [0, 2, 1, 0, 3]])


def randn(*shape):
    return torch.randn(shape, dtype=torch.float64)


def dense(values):
    return values.new_zeros(4, 4).index_put(tuple(INDICES), values)


PRODUCTS = {
    "mv": lambda a, x: a @ x[:, 0],
    "mm": lambda a, x: a @ x,
    "on the right": lambda a, x: x.T @ a,
    "linear": lambda a, x: F.linear(x.T, a),
    "sparse.mm": torch.sparse.mm,
    "addmm": lambda a, x: torch.addmm(x * x, a, x, beta=2, alpha=3),
    "sparse.addmm": lambda a, x: torch.sparse.addmm(x * x, a, x, beta=0.5),
}


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr], ids=str)
@pytest.mark.parametrize("name", PRODUCTS)
def test_a_shared_matrix_makes_one_product(name, layout, no_loop):
    matrix, product = dense(randn(5)), PRODUCTS[name]
    sparse = matrix.to_sparse(layout=layout)
    check_transforms(lambda x: product(sparse, x), randn(4, 2), lambda x: product(matrix, x))


def test_a_shared_matrix_gets_a_sparse_gradient(no_loop):
    values, x = randn(5), randn(3, 4, 2)
    matrix = dense(values).to_sparse().requires_grad_()
    vmap(torch.sparse.mm, (None, 0))(matrix, x).sin().sum().backward()
    assert_close(
        matrix.grad.coalesce().values(), gradient(lambda v: (dense(v) @ x).sin().sum())(values)
    )


MAKERS = {
    "coo": lambda v: torch.sparse_coo_tensor(INDICES, v, (4, 4)),
    "with duplicates": lambda v: torch.sparse_coo_tensor(
        INDICES.repeat(1, 2), torch.cat([v * v, v - v * v]), (4, 4)
    ),
    "to_sparse": lambda v: dense(v).to_sparse(),
    "csr": lambda v: torch.sparse_csr_tensor(torch.tensor([0, 2, 3, 3, 5]), INDICES[1], v, (4, 4)),
}
RIGHT = torch.arange(8.0, dtype=torch.float64).cos().view(4, 2)


def entries(matrix):
    if matrix.layout is torch.strided:
        return matrix[tuple(INDICES)]
    return (matrix.coalesce() if matrix.is_sparse else matrix).values()


def softmax(matrix):
    if matrix.is_sparse:
        return entries(torch.sparse.softmax(matrix, 1))
    return entries(matrix).exp() / dense(entries(matrix).exp()).sum(1)[INDICES[0]]


USES = {
    "to_dense": lambda a: (a + a).to_dense(),
    "mv": lambda a: a @ RIGHT[:, 0],
    "values": lambda a: entries(a) ** 2,
}
USES_OF_COO = {
    "sparse.mm": lambda a: torch.sparse.mm((a * 2).t(), RIGHT),
    "both sparse": lambda a: torch.sparse.mm(a, a).to_dense(),
    "softmax": softmax,
}


@pytest.mark.parametrize(
    "maker, use",
    [(m, u) for m in MAKERS for u in (USES if m == "csr" else USES | USES_OF_COO)],
)
def test_derivatives_through_the_values(maker, use, may_loop):
    make, func, values = MAKERS[maker], (USES | USES_OF_COO)[use], randn(5)
    direction = randn(5)

    def loss(make):
        return lambda v: func(make(v)).sin().sum()

    batch = torch.stack([values, direction])
    assert_close(vmap(grad(loss(make)))(batch), loop(gradient(loss(dense)))(batch))
    for ours, plain in ((loss(make), loss(dense)), (grad(loss(make)), gradient(loss(dense)))):
        assert_close(jvp(ours, (values,), (direction,))[1], difference(plain, values, direction))


def test_reverse_over_reverse_through_the_values(may_loop):
    def loss(make):
        return lambda v: torch.sparse.mm(make(v), RIGHT).sin().sum()

    values, direction = randn(2, 5)
    got = jacrev(grad(loss(MAKERS["coo"])))(values) @ direction
    assert_close(got, difference(gradient(loss(dense)), values, direction))


def test_a_dropped_zero_keeps_its_tangent():
    x, direction = dense(randn(5)), randn(4, 4)
    got = jvp(lambda x: x.to_sparse().sin() @ RIGHT, (x,), (direction,))[1]
    assert_close(got, (x.cos() * direction) @ RIGHT)


def test_a_sparse_primal():
    x, direction = dense(randn(5)), dense(randn(5))
    got = jvp(lambda a: a * a, (x.to_sparse(),), (direction.to_sparse(),))[1]
    assert_close(got.to_dense(), 2 * x * direction)
    assert_expected_inline(
        message_of(jvp, torch.neg, (x.to_sparse(),), (direction,)),
        """RuntimeError: jvp: the tangent of a Sparse tensor must have that layout too, and not Strided""",
    )


def test_a_tangent_that_is_not_known_is_refused():
    func = lambda v: torch.sparse.mm(MAKERS["coo"](v).to_sparse_csr(), RIGHT, "mean")  # noqa: E731
    assert_expected_inline(
        message_of(jvp, func, (randn(5),), (randn(5),)),
        """NotImplementedError: jvp: aten::_sparse_mm_reduce_impl has no forward-mode derivative for sparse tensors. Compute it from their values(), or use reverse mode (grad, vjp or jacrev).""",
    )


@pytest.mark.parametrize("backward_inside", [False, True])
@pytest.mark.parametrize("name", ["sparse.mm", "mm", "mv"])
def test_backward_under_autocast(name, backward_inside):
    # Small integers, so that every product is exact in bfloat16.
    matrix, x = dense(torch.arange(1.0, 6)), torch.arange(8.0).view(4, 2).requires_grad_()
    sparse, product = matrix.to_sparse().requires_grad_(), PRODUCTS[name]
    with torchext.autocast(DEVICE, torch.bfloat16):
        y = torch.mv(sparse, x[:, 0]) if name == "mv" else product(sparse, x)
    with torchext.autocast(DEVICE, torch.bfloat16, enabled=backward_inside):
        got = torch.autograd.grad(y.sum(), (sparse, x))
    want = product(matrix.requires_grad_(), x)
    assert_close(y, want.bfloat16())
    wanted = torch.autograd.grad(want.sum(), (matrix, x))
    assert_close((entries(got[0]), got[1]), (entries(wanted[0]), wanted[1]))


def test_a_write_to_the_values_is_followed_or_refused():
    def doubled(matrix):
        matrix.values().mul_(2)
        return matrix @ RIGHT

    values, direction = randn(2, 5)
    got = jvp(lambda v: doubled(MAKERS["coo"](v * 1).coalesce()), (values,), (direction,))[1]
    assert_close(got, 2 * dense(direction) @ RIGHT)
    x = dense(values)
    assert "cannot follow" in message_of(jvp, lambda x: doubled(x.to_sparse()), (x,), (x,))
