"""An LSTM's recurrence with a backward of its own, for a first derivative.

Autograd would run some twenty operators for each step, and one product for the recurrent weight.
Here all that does not depend on the incoming gradient is computed for all steps at once.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchext import _torch
from torchext.core.native import C
from torchext.rules.support import aten
from torchext.transforms.autograd.recording import is_differentiated, is_first_derivative
from torchext.transforms.reverse import vjp


def applies(*tensors: Tensor) -> bool:
    first = tensors[0]
    return (
        C.takes(C.Shortcut.lstm_backward)
        and is_first_derivative(tensors)
        and first.dtype in (torch.float32, torch.float64)
        and all(x.dtype == first.dtype for x in tensors)
        and not (first.is_meta or torch.is_autocast_enabled(first.device.type))
    )


class Recurrence(torch.autograd.Function):
    """From the input projections (T,N,4H) to every hidden state and the last cell state.

    `stepwise` computes the same from plain operators, in case the backward is differentiated.
    """

    @staticmethod
    def forward(
        ctx: Any, stepwise: Callable[..., Any], steps: Tensor, h: Tensor, c: Tensor, weight: Tensor
    ) -> tuple[Tensor, Tensor]:
        inputs, recurrent, size = (steps, h, c, weight), weight.t(), c.shape[-1]
        hs, cs, gates, cell_gates = [h], [c], [], []
        for step in steps.unbind():
            raw = torch.addmm(step, hs[-1], recurrent)
            gates.append(raw.sigmoid())
            # Contiguous, or tanh is not vectorized.
            cell_gates.append(raw.narrow(-1, 2 * size, size).contiguous().tanh())
            input_gate, forget_gate, _, output_gate = gates[-1].chunk(4, -1)
            cs.append(torch.addcmul(forget_gate * cs[-1], input_gate, cell_gates[-1]))
            hs.append(output_gate * cs[-1].tanh())
        hidden, memory = torch.stack(hs), torch.stack(cs)
        ctx.stepwise = stepwise
        ctx.save_for_backward(*inputs, hidden, memory, torch.stack(gates), torch.stack(cell_gates))
        return hidden[1:].clone(), cs[-1]

    @staticmethod
    def backward(ctx: Any, grad_hidden: Tensor, dc: Tensor) -> Any:
        # The forward pass was not cast.
        with _torch.DisableAutocast():
            return Recurrence._backward(ctx, grad_hidden, dc)

    @staticmethod
    def _backward(ctx: Any, grad_hidden: Tensor, dc: Tensor) -> Any:
        *inputs, hidden, memory, gates, cell_gate = ctx.saved_tensors
        if is_differentiated([*inputs, grad_hidden, dc]):
            return None, *vjp(ctx.stepwise, *inputs)[1]((grad_hidden, dc))
        weight = inputs[3]
        input_gate, forget_gate, _, output_gate = gates.chunk(4, -1)
        squashed = memory[1:].tanh()
        # The derivatives of the cell state by three gates, and of the hidden state by the fourth.
        slopes = [
            aten.sigmoid_backward(cell_gate, input_gate),
            aten.sigmoid_backward(memory[:-1], forget_gate),
            aten.tanh_backward(input_gate, cell_gate),
            aten.sigmoid_backward(squashed, output_gate),
        ]
        by_memory = aten.tanh_backward(output_gate, squashed)
        by_step = torch.cat(slopes, -1), by_memory, forget_gate, grad_hidden
        del slopes, squashed

        grads: list[Tensor] = []
        for slope, through, forget, dh in reversed(list(zip(*(x.unbind() for x in by_step)))):
            dh = torch.addmm(dh, grads[-1], weight) if grads else dh
            dc = torch.addcmul(dc, dh, through)
            grads.append(torch.cat([dc, dc, dc, dh], -1) * slope)
            dc = dc * forget
        _, _, of_h, _, of_weight = ctx.needs_input_grad
        dh, steps = grads[-1] @ weight if of_h else None, torch.stack(grads[::-1])
        dw = steps.flatten(0, 1).t() @ hidden[:-1].flatten(0, 1) if of_weight else None
        return None, steps, dh, dc, dw
