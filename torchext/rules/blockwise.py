"""A function of many rows, computed a block of them at a time, and so its derivatives of any order.

Forward mode saves nothing, so tangents pass through the loop. Reverse mode would save every block's
intermediates, so there the loop is one node, whose own derivatives are loops of the same kind.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torchext import _torch
from torchext.core.native import C
from torchext.transforms.forward import jvp
from torchext.transforms.reverse import vjp


@dataclass(frozen=True)
class Blockwise:
    """`compute(first_row, *inputs)` returns a list of tensors for a block of `step` rows.

    Rows lie along dimension -2. Each block gets the whole of an input that has none, and the
    blocks' outputs that have none are summed. Autocast is off.
    """

    compute: Callable[..., Sequence[Tensor]]
    # None for all the rows at once.
    step: int | None
    inputs_have_rows: Sequence[bool]
    outputs_have_rows: Sequence[bool]

    def __call__(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        if self.step is None:
            with _torch.DisableAutocast():
                return tuple(self.compute(0, *inputs))
        return _Node.apply(self, *inputs) if _is_recorded(inputs) else self.loop(inputs)

    def loop(self, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        assert self.step
        pairs = zip(inputs, self.inputs_have_rows)
        blocks = zip(*(x.split(self.step, -2) if has else itertools.repeat(x) for x, has in pairs))
        columns: list[list[Tensor]] = [[] for _ in self.outputs_have_rows]
        with _torch.DisableAutocast():
            for i, block in enumerate(blocks):
                outputs = self.compute(i * self.step, *block)
                for column, x, has_rows in zip(columns, outputs, self.outputs_have_rows):
                    column.append(x if has_rows or not column else column.pop() + x)
        return tuple(torch.cat(column, -2) if column[1:] else column[0] for column in columns)

    def pullback(self, chosen: Sequence[int]) -> "Blockwise":
        """From the inputs and then the cotangents, to the gradients of the `chosen` inputs."""

        def compute(first: int, *values: Tensor) -> Any:
            function, primals, cotangents = self._of(chosen, first, values)
            return vjp(function, *primals)[1](cotangents, False, _is_recorded(values))

        have_rows = [*self.inputs_have_rows, *self.outputs_have_rows]
        return Blockwise(compute, self.step, have_rows, [have_rows[i] for i in chosen])

    def pushforward(self, chosen: Sequence[int]) -> "Blockwise":
        """From the inputs and then the `chosen` ones' tangents, to the outputs' tangents."""

        def compute(first: int, *values: Tensor) -> Any:
            return jvp(*self._of(chosen, first, values))[1]

        have_rows = [*self.inputs_have_rows, *(self.inputs_have_rows[i] for i in chosen)]
        return Blockwise(compute, self.step, have_rows, self.outputs_have_rows)

    def _of(self, chosen: Sequence[int], first: int, values: tuple[Tensor, ...]) -> Any:
        """One block as a function of the `chosen` inputs, those, and what follows the inputs."""
        count = len(self.inputs_have_rows)

        def function(*variables: Tensor) -> tuple[Tensor, ...]:
            given = dict(zip(chosen, variables))
            return tuple(self.compute(first, *(given.get(i, values[i]) for i in range(count))))

        return function, tuple(values[i] for i in chosen), values[count:]


def _is_recorded(tensors: Sequence[Tensor]) -> bool:
    """A saved tensor still requires grad at its own level, which has ended."""
    return C.derivatives_of([C.as_argument(x) for x in tensors])[0]


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, blockwise: Blockwise, *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.blockwise = blockwise
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*inputs)
        ctx.save_for_forward(*inputs)
        outputs = blockwise.loop(inputs)
        ctx.shapes = [x.shape for x in outputs]
        return outputs

    @staticmethod
    def backward(ctx: Any, *given: Tensor | None) -> Any:
        inputs, needs = ctx.saved_tensors, ctx.needs_input_grad[1:]
        cotangents = (inputs[0].new_zeros(s) if x is None else x for x, s in zip(given, ctx.shapes))
        pullback = ctx.blockwise.pullback([i for i, is_needed in enumerate(needs) if is_needed])
        grads = iter(pullback(*inputs, *cotangents))
        return None, *(next(grads) if is_needed else None for is_needed in needs)

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor | None) -> Any:
        given = {i: x for i, x in enumerate(tangents) if x is not None}
        return ctx.blockwise.pushforward(list(given))(*ctx.saved_tensors, *given.values())
