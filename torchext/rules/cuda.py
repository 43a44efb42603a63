"""GPU-only operators, decomposed into their portable equivalents."""

from typing import Any

import torch
from torch import Tensor

from torchext._torch import OpOverload
from torchext.rules.recurrent import gru_cell, lstm_cell
from torchext.rules.registry import decomposition
from torchext.rules.support import aten


@decomposition("cudnn_convolution")
def convolution(x: Tensor, weight: Tensor, *options: Any) -> Tensor:
    return convolution_with_bias(x, weight, None, *options)


@decomposition("cudnn_convolution_transpose")
def convolution_transpose(x: Tensor, weight: Tensor, *options: Any) -> Tensor:
    padding, extra, stride, dilation, groups = options[:5]
    return torch.convolution(x, weight, None, stride, padding, dilation, True, extra, groups)


@decomposition("miopen_convolution miopen_depthwise_convolution _mps_convolution")
def convolution_with_bias(x: Tensor, weight: Tensor, bias: Any, *options: Any) -> Tensor:
    padding, stride, dilation, groups = options[:4]
    extra = [0] * len(stride)
    return torch.convolution(x, weight, bias, stride, padding, dilation, False, extra, groups)


@decomposition("cudnn_batch_norm")
def batch_norm(x: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    reserve = torch.empty(0, dtype=torch.uint8, device=x.device)
    return *torch.native_batch_norm(x, *arguments), reserve


decomposition("miopen_batch_norm")(torch.native_batch_norm)


@decomposition("cudnn_batch_norm_backward miopen_batch_norm_backward")
def batch_norm_backward(x: Tensor, grad: Tensor, *rest: Any) -> Any:
    return aten.native_batch_norm_backward(grad, x, *rest[:5], True, rest[5], [True] * 3)


@decomposition("_batch_norm_with_update _batch_norm_no_update", takes_op=True)
def consolidated_batch_norm(op: OpOverload, x: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    return batch_norm(x, *arguments[:4], op is aten._batch_norm_with_update.default, *arguments[4:])


@decomposition("batch_norm_backward")
def consolidated_backward(*arguments: Any) -> Any:
    return aten.native_batch_norm_backward(*arguments[:-1])


@decomposition("cudnn_affine_grid_generator")
def affine_grid(theta: Tensor, *size: int) -> Tensor:
    return torch.affine_grid_generator(theta, size, True)


@decomposition("cudnn_affine_grid_generator_backward")
def affine_grid_backward(grad: Tensor, *size: int) -> Tensor:
    return aten.affine_grid_generator_backward(grad, size, True)


def _biased(gates: Tensor, bias: Tensor | None) -> Tensor:
    return gates if bias is None else gates + bias


# A fused cell's last result is a workspace for its backward, laid out here as the kernels do.


@decomposition("_thnn_fused_lstm_cell")
def fused_lstm_cell(x: Tensor, h: Tensor, memory: Tensor, x_bias: Any, h_bias: Any) -> Any:
    x, h = _biased(x, x_bias), _biased(h, h_bias)
    input_gate, forget_gate, cell_gate, output_gate = (x + h).chunk(4, -1)
    gates = [input_gate.sigmoid(), forget_gate.sigmoid(), cell_gate.tanh(), output_gate.sigmoid()]
    return *lstm_cell(x, h, (memory, memory)), torch.cat(gates, -1)


@decomposition("_thnn_fused_lstm_cell_backward_impl")
def fused_lstm_cell_backward(
    grad_h: Any, grad_memory: Any, old: Tensor, memory: Tensor, workspace: Tensor, has_bias: bool
) -> Any:
    input_gate, forget_gate, cell_gate, output_gate = workspace.chunk(4, -1)
    grad_h = torch.zeros_like(memory) if grad_h is None else grad_h
    squashed = memory.tanh()
    total = _biased(grad_h * output_gate * (1 - squashed**2), grad_memory)
    parts = [
        aten.sigmoid_backward(total * cell_gate, input_gate),
        aten.sigmoid_backward(total * old, forget_gate),
        aten.tanh_backward(total * input_gate, cell_gate),
        aten.sigmoid_backward(grad_h * squashed, output_gate),
    ]
    gates = torch.cat(parts, -1)
    return gates, total * forget_gate, gates.sum(0) if has_bias else None


@decomposition("_thnn_fused_gru_cell")
def fused_gru_cell(x: Tensor, h: Tensor, old: Tensor, x_bias: Any, h_bias: Any) -> Any:
    x, h = _biased(x, x_bias), _biased(h, h_bias)
    reset, update, _ = (x + h).sigmoid().chunk(3, -1)
    h_new = h.chunk(3, -1)[2]
    new = (x.chunk(3, -1)[2] + reset * h_new).tanh()
    return gru_cell(x, h, (old,))[0], torch.cat([reset, update, new, old, h_new], -1)


@decomposition("_thnn_fused_gru_cell_backward")
def fused_gru_cell_backward(grad: Tensor, workspace: Tensor, has_bias: bool) -> Any:
    reset, update, new, old, h_new = workspace.chunk(5, -1)
    of_new = aten.tanh_backward(grad * (1 - update), new)
    of_reset = aten.sigmoid_backward(of_new * h_new, reset)
    of_update = aten.sigmoid_backward(grad * (old - new), update)
    x = torch.cat([of_reset, of_update, of_new], -1)
    h = torch.cat([of_reset, of_update, of_new * reset], -1)
    return x, h, grad * update, *((x.sum(0), h.sum(0)) if has_bias else (None, None))


@decomposition("_fused_rms_norm_backward")
def rms_norm_backward(grad: Tensor, x: Tensor, shape: Any, *rest: Any) -> Any:
    rstd, weight, wanted = rest
    dims = list(range(-len(shape), 0))
    normalized = x * rstd
    scaled = grad if weight is None else grad * weight
    grad_x = (scaled - normalized * (scaled * normalized).mean(dims, keepdim=True)) * rstd
    if weight is None or not wanted[1]:
        return grad_x.to(x.dtype), None
    return grad_x.to(x.dtype), (grad * normalized).sum_to_size(weight.shape).to(weight.dtype)
