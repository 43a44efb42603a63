"""The operators that torch's composites choose on CUDA, and that the CPU has no kernel for."""

from functools import partial

import torch
import torch.nn.functional as F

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


def _scores(query, key, value, bias, causal, scale):
    """The scaled scores, after the checks that the real kernel makes, or needs."""
    assert len(query) <= 65535, "invalid configuration argument"
    for x in (query, key, value) if bias is None else (query, key, value, bias):
        starts = x.storage_offset(), *(x.stride(d) for d in range(3) if x.shape[d] > 1)
        if x.stride(3) != 1 or any(n * x.itemsize % 16 for n in starts):
            raise RuntimeError("an argument of attention is not correctly aligned")
    scores = query.float() @ key.float().mT * scale
    if bias is not None:
        assert bias.shape == scores.shape and bias.dtype == query.dtype
        scores += bias
    return scores.masked_fill(torch.ones_like(scores).triu(1) > 0, -torch.inf) if causal else scores


def attention(query, key, value, bias, keeps, dropout_p=0.0, is_causal=False, scale=None):
    scores = _scores(query, key, value, bias, is_causal, scale or query.shape[3] ** -0.5)
    totals = scores.logsumexp(3).nan_to_num(neginf=0)
    output = ((scores - totals[..., None]).exp() @ value.float()).to(query.dtype)
    totals = F.pad(totals, (0, -totals.shape[2] % 32 if keeps else -totals.shape[2]))
    state = torch.zeros((), dtype=torch.long, device="cpu")
    return output.transpose(1, 2).contiguous().transpose(1, 2), totals, state, state.clone()


def attention_backward(grad, query, key, value, bias, output, totals, *rest, scale=None):
    wanted, causal, scale = rest[3], any(rest[4:]), scale or query.shape[3] ** -0.5
    assert output.transpose(1, 2).is_contiguous() and totals.stride(2) == 1, "another layout"
    scores = _scores(query, key, value, bias, causal, scale)
    weights, wide = (scores - totals[..., : query.shape[2], None]).exp(), grad.float()
    slopes = weights * (wide @ value.float().mT - (wide * output).sum(3, keepdim=True))
    grads = slopes @ key.float() * scale, slopes.mT @ query.float() * scale, weights.mT @ wide
    return *(x.to(grad.dtype) for x in grads), slopes.to(grad.dtype) if wanted[3] else None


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
        "_scaled_dot_product_efficient_attention": attention,
        "_scaled_dot_product_efficient_attention_backward": attention_backward,
        "log_sigmoid_forward": lambda x: (-F.softplus(-x, threshold=99), x.new_empty(0)),
        "log_sigmoid_backward": lambda grad, x, _: grad * (-x).sigmoid(),
        "mm.dtype": wide_product,
        "bmm.dtype": wide_product,
        "_use_cudnn_ctc_loss": lambda *_: False,
        "_use_cudnn_ctc_loss.Tensor": lambda *_: False,
        "_use_miopen_ctc_loss": lambda *_: False,
        "_use_miopen_ctc_loss.Tensor": lambda *_: False,
        "record_stream": lambda tensor, stream: None,
    }
    for name, kernel in kernels.items():
        library.impl(name, kernel, "CUDA")
