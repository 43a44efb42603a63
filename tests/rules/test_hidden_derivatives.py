"""Derivatives that the innermost level does not show, and constants that have no tangent."""

import pytest
import torch
import torch.nn.functional as F
from oracles import gradient, loop
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from torchext import grad, jvp, vmap

aten = torch.ops.aten
IDS, OFFSETS = torch.tensor([0, 1, 1, 4, 2, 0]), torch.tensor([0, 2, 2, 5])


def randn(*shape):
    return torch.randn(shape, dtype=torch.float64)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("varied", [0, 1])
@pytest.mark.parametrize("loss", [F.mse_loss, F.huber_loss, F.smooth_l1_loss])
def test_hessian_vector_product_with_a_constant_operand(loss, varied, reduction):
    x, y, w, v = randn(5, 3), randn(5), randn(3), randn(3)

    def f(w):
        return loss(*((y, x @ w) if varied else (x @ w, y)), reduction=reduction).sum()

    assert_close(jvp(grad(f), (w,), (v,))[1], torch.autograd.functional.hessian(f, w) @ v)


def attention(mask):
    q = torch.arange(32.0, dtype=mask.dtype).cos().view(1, 2, 4, 4)
    return F.scaled_dot_product_attention(q, q, q, attn_mask=mask)


def encoder():
    layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
    model = nn.TransformerEncoder(layer, 1).double().eval().requires_grad_(False)
    padding = torch.tensor([[False, False, True], [False, False, False]])
    return lambda x: model(x, src_key_padding_mask=padding)[:, :2]


def frozen(module):
    module = module.double().eval().requires_grad_(False)
    return lambda x: module(x)[0]


# A maker of the function, and the shape of its argument.
CHOOSERS = {
    "attention mask": (lambda: attention, (1, 2, 4, 4)),
    "bag sum": (lambda: lambda t: F.embedding_bag(IDS, t, OFFSETS, mode="sum"), (5, 3)),
    "bag mean": (lambda: lambda t: F.embedding_bag(IDS, t, OFFSETS, padding_idx=1), (5, 3)),
    "bag max": (lambda: lambda t: F.embedding_bag(IDS, t, OFFSETS, mode="max"), (5, 3)),
    "max_pool1d": (lambda: lambda x: F.max_pool1d(x, 2), (2, 6)),
    "svdvals": (lambda: torch.linalg.svdvals, (3, 3)),
    "eigvalsh": (lambda: torch.linalg.eigvalsh, (3, 3)),
    "encoder": (encoder, (2, 3, 4)),
    "lstm": (lambda: frozen(nn.LSTM(3, 2)), (4, 2, 3)),
}


@pytest.mark.parametrize("outer", [gradient, grad], ids=["autograd", "grad"])
@pytest.mark.parametrize("inner", ["grad", "jvp", "vmap"])
@pytest.mark.parametrize("name", CHOOSERS)
def test_kernel_chosen_by_requires_grad(name, inner, outer):
    make, shape = CHOOSERS[name]
    op, x, one = make(), randn(*shape), randn() ** 0

    def loss(x):
        return op(x * 1).sin().sum()

    def hidden(x):
        if inner == "vmap":
            return vmap(lambda w: loss(x) * w)(one.expand(2)).mean()
        if inner == "grad":
            return grad(lambda w: loss(x) * w)(one)
        return jvp(lambda w: loss(x) * w, (one,), (one,))[1]

    assert_close(outer(hidden)(x), gradient(loss)(x))


@pytest.mark.parametrize("kernel", ["efficient", "cudnn"])
def test_fused_attention_keeps_what_an_outer_backward_needs(kernel):
    op, asked = getattr(aten, f"_scaled_dot_product_{kernel}_attention").default, []

    class Spy(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func is op:
                asked.append(args[4])
            return func(*args, **(kwargs or {}))

    with FakeTensorMode(), Spy():
        for tracked in (False, True):
            # Autograd cannot record on a GPU that is not there.
            q = torch.empty(2, 2, 8, 16, device="meta", requires_grad=tracked)
            one = torch.ones((), device="meta")
            jvp(lambda w, q=q: op(q * 1, q * 1, q * 1, None, False)[0] * w, (one,), (one,))
    assert asked == [False, True]


@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize("padding", [None, 1])
@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_reverse_over_reverse_of_embedding_bag(mode, padding, last):
    table, direction = randn(5, 3), randn(5, 3)
    offsets = torch.tensor([0, 2, 2, 6]) if last else OFFSETS

    def loss(table):
        options = {"mode": mode, "padding_idx": padding, "include_last_offset": last}
        return F.embedding_bag(IDS, table, offsets, **options).sin().sum()

    step = 1e-6 * direction
    expected = (gradient(loss)(table + step) - gradient(loss)(table - step)) / 2e-6
    assert_close(grad(lambda t: (grad(loss)(t) * direction).sum())(table), expected)


def test_gelu_with_a_gradient_that_all_examples_share():
    """In float32, its backward goes to a library that does not broadcast."""
    xs, w = torch.randn(3, 4), torch.randn(4)

    def loss(x):
        return (F.gelu(x) * w).sum()

    assert_close(vmap(grad(loss))(xs), loop(gradient(loss))(xs))


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("reduce", ["amax", "amin", "sum", "mean"])
def test_sparse_product_with_a_reduction(reduce):
    matrix, dense = torch.tensor([[1.0, 0, 2], [0, 0, 0], [0, 3, -4]]), torch.randn(3, 2)
    matrix = matrix.to_sparse_csr()

    def loss(matrix, dense):
        return torch.sparse.mm(matrix, dense, reduce).sin().sum()

    leaves = matrix.clone().requires_grad_(), dense.clone().requires_grad_()
    expected = torch.autograd.grad(loss(*leaves), leaves)
    assert_close(grad(loss, 1)(matrix, dense), expected[1])
    assert_close(grad(loss)(matrix, dense).to_dense(), expected[0].to_dense())
