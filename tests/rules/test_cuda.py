"""Operators that only CUDA reaches: their shapes, with fake tensors."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.testing import assert_close
from torch.utils import _pytree as pytree

from torchext import vjp, vmap
from torchext.rules import cuda

pytestmark = pytest.mark.usefixtures("no_loop")
aten = torch.ops.aten
HEADS = (2, 2, 8, 16)


def attention_with_backward(kernel):
    def run(q, mask):
        if kernel == "flash":
            out, lse, a, b, m, n, seed, offset, _ = aten._scaled_dot_product_flash_attention(
                q, q, q
            )
            rest = (a, b, m, n, 0.0, False, seed, offset)
            return (
                out,
                lse,
                aten._scaled_dot_product_flash_attention_backward(out, q, q, q, out, lse, *rest),
            )
        if kernel == "efficient":
            out, lse, *state = aten._scaled_dot_product_efficient_attention(q, q, q, mask, True)
            rest = (mask, out, lse, *state, 0.0, [True] * 4)
            return (
                out,
                lse,
                aten._scaled_dot_product_efficient_attention_backward(out, q, q, q, *rest),
            )
        out, lse, a, b, m, n, *state, _ = aten._scaled_dot_product_cudnn_attention(
            q, q, q, mask, True
        )
        rest = (out, lse, *state, mask, a, b, m, n, 0.0, False)
        return out, lse, aten._scaled_dot_product_cudnn_attention_backward(out, q, q, q, *rest)

    return run


def batch_norm(x, w):
    out, mean, var, reserve = aten.cudnn_batch_norm(x, w, w, None, None, True, 0.1, 1e-5)
    return out, aten.cudnn_batch_norm_backward(x, out, w, None, None, mean, var, 1e-5, reserve)


def lstm_cell(gates, memory):
    h, c, workspace = aten._thnn_fused_lstm_cell(gates, gates, memory, gates.sum(0), gates.sum(0))
    return h, aten._thnn_fused_lstm_cell_backward_impl(h, c, memory, c, workspace, True)


IMAGE = (2, 4, 5, 5)
# The function, its arguments' shapes, and its results' where torch cannot work them out.
CASES = {
    **{
        kernel: (attention_with_backward(kernel), [HEADS, (2, 2, 8, 8)], None)
        for kernel in ("flash", "efficient", "cudnn")
    },
    "batch norm": (batch_norm, [IMAGE, (4,)], None),
    "lstm cell": (lstm_cell, [(2, 12), (2, 3)], None),
    "gru cell": (
        lambda g, h: aten._thnn_fused_gru_cell(g, g, h),
        [(2, 9), (2, 3)],
        [(2, 3), (2, 15)],
    ),
    "convolution": (
        lambda x, w: aten.cudnn_convolution(x, w, [0, 0], [1, 1], [1, 1], 1, False, False, True),
        [IMAGE, (6, 4, 3, 3)],
        [(2, 6, 3, 3)],
    ),
    "dropout": (
        lambda x, y: (*aten.native_dropout(x + y, 0.5, True), *aten._fused_dropout(x + y, 0.5)),
        [(4,), (4,)],
        [(4,)] * 4,
    ),
}


@pytest.mark.parametrize("in_dims", [(0, 0), (0, None), (None, 0)])
@pytest.mark.parametrize(("func", "shapes", "results"), CASES.values(), ids=CASES)
def test_shapes(func, shapes, results, in_dims):
    if func is CASES["dropout"][0] and torch.version.cuda and not torch.cuda.is_available():
        pytest.skip("a CUDA build asks the driver for its generator")
    with FakeTensorMode():
        one = [torch.empty(shape, device="cuda") for shape in shapes]
        results = results or [x.shape for x in pytree.tree_leaves(func(*one))]
        args = [
            x if dim is None else torch.empty(3, *x.shape, device="cuda")
            for x, dim in zip(one, in_dims)
        ]
        got = pytree.tree_leaves(vmap(func, in_dims, randomness="different")(*args))
    assert [(x.shape, x.device.type) for x in got] == [((3, *shape), "cuda") for shape in results]


def test_the_fused_cells_and_their_backwards_against_torchs_own_cells():
    x, h, c, seed = torch.randn(4, 2, 3)
    lstm, gru = nn.LSTMCell(3, 3), nn.GRUCell(3, 3)

    def gates(cell):
        return F.linear(x, cell.weight_ih), F.linear(h, cell.weight_hh)

    new_h, new_c, workspace = cuda.fused_lstm_cell(*gates(lstm), c, lstm.bias_ih, lstm.bias_hh)
    assert_close((new_h, new_c), lstm(x, (h, c)))
    of_gates, of_c, of_bias = cuda.fused_lstm_cell_backward(
        seed, seed * 2, c, new_c, workspace, True
    )
    assert_close(
        (of_gates @ lstm.weight_ih, of_c),
        vjp(lambda x, c: lstm(x, (h, c)), x, c)[1]((seed, seed * 2)),
    )
    assert_close(of_bias, torch.autograd.grad(lstm(x, (h, c)), lstm.bias_ih, (seed, seed * 2))[0])

    new_h, workspace = cuda.fused_gru_cell(*gates(gru), h, gru.bias_ih, gru.bias_hh)
    assert_close(new_h, gru(x, h))
    of_x, of_h, direct, *of_biases = cuda.fused_gru_cell_backward(seed, workspace, True)
    assert_close((of_x @ gru.weight_ih, of_h @ gru.weight_hh + direct), vjp(gru, x, h)[1](seed))
    assert_close(tuple(of_biases), torch.autograd.grad(gru(x, h), [gru.bias_ih, gru.bias_hh], seed))
