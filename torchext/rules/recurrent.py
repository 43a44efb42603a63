"""Recurrent layers, step by step. The fused kernels take one set of weights and no tangent."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchext._torch import OpOverload, base_name_of, pack_padded_sequence
from torchext.rules import lstm
from torchext.rules.registry import decomposition, differentiable_form

State = tuple[Tensor, ...]
# From the projections of the input and of the hidden state, and the old state, to the new state.
Cell = Callable[[Tensor, Tensor, State], State]


def lstm_cell(from_input: Tensor, from_hidden: Tensor, state: State) -> State:
    input_gate, forget_gate, cell_gate, output_gate = (from_input + from_hidden).chunk(4, -1)
    memory = torch.addcmul(forget_gate.sigmoid() * state[1], input_gate.sigmoid(), cell_gate.tanh())
    return output_gate.sigmoid() * memory.tanh(), memory


def gru_cell(from_input: Tensor, from_hidden: Tensor, state: State) -> State:
    size = state[0].shape[-1]
    x_gates, x_new = from_input.split([2 * size, size], -1)
    h_gates, h_new = from_hidden.split([2 * size, size], -1)
    reset, update = (x_gates + h_gates).sigmoid().chunk(2, -1)
    new = (x_new + reset * h_new).tanh()
    return (new + update * (state[0] - new),)


_CELLS: dict[str, Cell] = {
    "lstm": lstm_cell,
    "gru": gru_cell,
    "rnn_tanh": lambda from_input, from_hidden, state: ((from_input + from_hidden).tanh(),),
    "rnn_relu": lambda from_input, from_hidden, state: ((from_input + from_hidden).relu(),),
}
_PADDED = "lstm.input gru.input rnn_tanh.input rnn_relu.input"
_PACKED = "lstm.data gru.data rnn_tanh.data rnn_relu.data"


def _direction(
    cell: Cell, x: Tensor, lengths: list[int], state: State, weights: Sequence[Any], reverse: bool
) -> tuple[Tensor, State]:
    """One layer in one direction, over packed rows: step t has the first `lengths[t]` sequences."""
    w_input, w_hidden, b_input, b_hidden, projection = weights
    if b_hidden is not None and cell is not gru_cell:
        b_input, b_hidden = b_input + b_hidden, None
    from_input = F.linear(x, w_input, b_input)
    even = lengths and lengths[0] == lengths[-1] == len(state[0])
    is_plain_lstm = cell is lstm_cell and even and projection is None
    if is_plain_lstm and lstm.applies(from_input, *state, w_hidden):
        steps = from_input.unflatten(0, (len(lengths), lengths[0]))
        steps = steps.flip(0) if reverse else steps
        hidden, memory = lstm.Recurrence.apply(_lstm_stepwise, steps, *state, w_hidden)
        return (hidden.flip(0) if reverse else hidden).flatten(0, 1), (hidden[-1], memory)
    recurrent = w_hidden, b_hidden, projection
    return _stepwise(cell, from_input.split(lengths), state, recurrent, reverse)


def _lstm_stepwise(steps: Tensor, h: Tensor, c: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    hidden, state = _stepwise(lstm_cell, steps.unbind(), (h, c), (weight, None, None), False)
    return hidden.unflatten(0, steps.shape[:2]), state[1]


def _stepwise(
    cell: Cell, steps: Sequence[Tensor], state: State, weights: Sequence[Any], reverse: bool
) -> tuple[Tensor, State]:
    w_hidden, b_hidden, projection = weights
    # Transposed once, so that the steps' gradients are summed before they are transposed back.
    recurrent = w_hidden.t()
    outputs = []
    for step in reversed(steps) if reverse else steps:
        count = step.shape[0]
        whole = count == state[0].shape[0]
        active = state if whole else tuple(part[:count] for part in state)
        from_hidden = active[0] @ recurrent
        new = cell(step, from_hidden if b_hidden is None else from_hidden + b_hidden, active)
        if projection is not None:
            new = (F.linear(new[0], projection), *new[1:])
        outputs.append(new[0])
        state = new if whole else tuple(torch.cat([a, b[count:]]) for a, b in zip(new, state))
    return torch.cat(outputs[::-1] if reverse else outputs), state


def _layers(op: OpOverload, x: Tensor, lengths: list[int], hidden: Any, *options: Any) -> State:
    params, has_biases, layers, dropout, training, bidirectional = options
    initial = tuple(hidden) if isinstance(hidden, list) else (hidden,)
    cell, directions = _CELLS[base_name_of(op)], 1 + bidirectional
    per_cell = len(params) // (layers * directions)
    finals = []
    for layer in range(layers):
        outputs = []
        for reverse in range(directions):
            i = layer * directions + reverse
            own = params[i * per_cell : (i + 1) * per_cell]
            biases = own[2:4] if has_biases else (None, None)
            weights = (*own[:2], *biases, own[-1] if per_cell % 2 else None)
            state = tuple(part[i] for part in initial)
            output, state = _direction(cell, x, lengths, state, weights, bool(reverse))
            outputs.append(output)
            finals.append(state)
        x = torch.cat(outputs, -1) if bidirectional else outputs[0]
        if layer < layers - 1:
            x = F.dropout(x, dropout, training)
    return x, *(torch.stack(parts) for parts in zip(*finals))


@decomposition(_PADDED, takes_op=True)
@differentiable_form(_PADDED, replaces="forward", takes_op=True)
def padded(op: OpOverload, x: Tensor, hidden: Any, *options: Any) -> State:
    batch_first = options[-1]
    x = x.transpose(0, 1) if batch_first else x
    steps, sequences = x.shape[:2]
    output, *finals = _layers(op, x.flatten(0, 1), [sequences] * steps, hidden, *options[:-1])
    output = output.unflatten(0, (steps, sequences))
    return output.transpose(0, 1) if batch_first else output, *finals


@decomposition(_PACKED, takes_op=True)
@differentiable_form(_PACKED, replaces="forward", takes_op=True)
def packed(op: OpOverload, x: Tensor, lengths: Tensor, hidden: Any, *options: Any) -> State:
    return _layers(op, x, lengths.tolist(), hidden, *options)


@decomposition("_pack_padded_sequence")
def pack_padded(x: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, Tensor]:
    x = x.transpose(0, 1) if batch_first else x
    # torch checks the lengths, and counts the sequences at each step.
    shell = torch.empty(x.shape[:2], device="cpu")
    sizes = pack_padded_sequence(shell, torch.tensor(lengths.tolist(), device="cpu"), False)[1]
    steps = zip(x.unbind(), sizes.tolist())
    return torch.cat([step[:size] for step, size in steps]), sizes
