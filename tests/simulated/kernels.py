"""The operators that torch's composites choose on CUDA, and that the CPU has no kernel for."""

from functools import partial

import torch

from torchext.rules import cuda

aten = torch.ops.aten
library = torch.library.Library("aten", "IMPL")


def wide_product(a, b, out_dtype):
    return a.to(out_dtype) @ b.to(out_dtype)


def softmax(op, x, dim, half_to_float):
    x = x.float() if half_to_float else x
    return op.out(x, dim, False, out=x.new_empty(0))


def softmax_backward(op, grad, output, dim, dtype):
    return op(
        grad, output, dim, grad.dtype, **{op._schema.arguments[-1].name: grad.new_empty(0)}
    ).to(dtype)


def install():
    kernels = {
        "_thnn_fused_lstm_cell": lambda x, h, c, a=None, b=None: cuda.fused_lstm_cell(
            x, h, c, a, b
        ),
        "_thnn_fused_lstm_cell_backward_impl": cuda.fused_lstm_cell_backward,
        "_thnn_fused_gru_cell": lambda x, h, y, a=None, b=None: cuda.fused_gru_cell(x, h, y, a, b),
        "_thnn_fused_gru_cell_backward": cuda.fused_gru_cell_backward,
        "_softmax": partial(softmax, aten._softmax),
        "_log_softmax": partial(softmax, aten._log_softmax),
        "_softmax_backward_data": partial(softmax_backward, aten._softmax_backward_data.out),
        "_log_softmax_backward_data": partial(
            softmax_backward, aten._log_softmax_backward_data.out
        ),
        "mm.dtype": wide_product,
        "bmm.dtype": wide_product,
        "record_stream": lambda tensor, stream: None,
    }
    for name, kernel in kernels.items():
        library.impl(name, kernel, "CUDA")
