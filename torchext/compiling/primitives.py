"""A branch and a loop on traced tensors, which end as torch's own operators in the graph.

Each is a Function over pure functions of flat operands, with a rule for every kind of level. A
graph has fixed shapes, so `vmap` cannot narrow the batch. It fills the idle rows with a copy of a
live example, which makes no NaN, error or endless loop of its own, and skips what no example takes.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from torchext import _torch
from torchext._torch import cond_op, while_loop_op
from torchext.core import frames, graphs, trees
from torchext.core.native import C
from torchext.core.transformed import is_differentiable
from torchext.transforms.autograd.differentiated import Differentiated
from torchext.transforms.autograd.recording import Recording
from torchext.transforms.forward import jvp
from torchext.transforms.reverse import vjp
from torchext.transforms.vmap import vmap

# From tensors and sizes to a tuple of tensors.
Flat = Callable[..., Any]
Values = Sequence[Any]
Dims = Sequence[int | None]


class _Primitive(Function):
    """A Function whose first argument holds the subgraphs. The rest are the operands."""

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], outputs: Any) -> None:
        ctx.functions, *operands = inputs
        ctx.sizes = [None if isinstance(x, Tensor) else x for x in operands]
        tensors = [x for x in operands if isinstance(x, Tensor)]
        ctx.save_for_backward(*tensors)
        ctx.save_for_forward(*tensors)
        ctx.varying = _floating(outputs)
        ctx.output_count = len(outputs)
        # A zero in place of None would make a NaN wherever a derivative is infinite.
        ctx.set_materialize_grads(False)


def _operands(ctx: Any) -> list[Any]:
    tensors = iter(ctx.saved_tensors)
    return [next(tensors) if size is None else size for size in ctx.sizes]


class Branch(_Primitive):
    """`apply((if_true, if_false), pred, *operands)`"""

    @staticmethod
    def forward(sides: tuple[Flat, Flat], pred: Tensor, *operands: Any) -> Any:
        return _below_every_level(partial(_run_branch, sides), pred, *operands)

    @staticmethod
    def vmap(_: Any, in_dims: Dims, sides: tuple[Flat, Flat], pred: Tensor, *operands: Any) -> Any:
        dims = tuple(in_dims[2:])
        if in_dims[1] is None:
            return Branch.apply(tuple(vmap(side, dims) for side in sides), pred, *operands), 0
        if_true, if_false = (partial(_on_all, side, dims) for side in sides)

        def both(taken: Tensor, *values: Any) -> Any:
            first = if_true(taken, *_fill_idle(taken, values, dims))
            second = if_false(taken, *_fill_idle(~taken, values, dims))
            return tuple(map(partial(_select_rows, taken), first, second))

        def not_all(taken: Tensor, *values: Any) -> Any:
            return Branch.apply((both, if_false), taken.any(), taken, *values)

        return Branch.apply((if_true, not_all), pred.all(), pred, *operands), 0

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> Any:
        pred, *operands = _operands(ctx)
        wanted, count = _where_true(ctx.needs_input_grad[2:]), len(operands)
        if not (seeded := _present(cotangents, ctx.varying)):
            return None, None, *[None] * count

        def pull_back(side: Flat, *values: Any) -> Any:
            by_wanted = _restricted(side, values[:count], wanted, seeded)
            return vjp(by_wanted, *_at(values, wanted))[1](values[count:])

        sides = tuple(partial(pull_back, side) for side in ctx.functions)
        grads = Branch.apply(sides, pred, *operands, *_at(cotangents, seeded))
        return None, None, *_replaced([None] * count, wanted, grads)

    @staticmethod
    def jvp(ctx: Any, _: None, __: None, *tangents: Any) -> Any:
        pred, *operands = _operands(ctx)
        moving, count = _present(tangents, _floating(operands)), len(operands)

        def push_forward(side: Flat, *values: Any) -> Any:
            by_moving = _restricted(side, values[:count], moving, ctx.varying)
            return jvp(by_moving, _at(values, moving), values[count:])[1]

        sides = tuple(partial(push_forward, side) for side in ctx.functions)
        found = Branch.apply(sides, pred, *operands, *_at(tangents, moving))
        return _replaced([None] * ctx.output_count, ctx.varying, found)


class Loop(_Primitive):
    """`apply((test, step, count), *operands)`, of which the first `count` are carried."""

    @staticmethod
    def forward(loop: tuple[Flat, Flat, int], *operands: Any) -> Any:
        return _below_every_level(partial(_run_loop, *loop), *operands)

    @staticmethod
    def vmap(info: Any, in_dims: Dims, loop: tuple[Flat, Flat, int], *operands: Any) -> Any:
        values, dims = _batched(operands, in_dims[1:], range(loop[2]), info.batch_size)
        return Loop.apply(_mapped(loop, dims), *values), 0

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> Any:
        if torch.is_grad_enabled():
            raise NotImplementedError(
                "while_loop: in a graph, its gradient cannot be differentiated in turn. Detach "
                "whatever requires grad outside the transform."
            )
        operands, wanted = _operands(ctx), _where_true(ctx.needs_input_grad[1:])
        if not (seeded := _present(cotangents, ctx.varying)):
            return None, *[None] * len(operands)
        test, step, count = ctx.functions
        live = _live(step, operands, seeded, ctx.varying)

        def live_step(*values: Any) -> Any:
            return tuple(x if i in live else x.detach() for i, x in enumerate(step(*values)))

        task = (test, live_step, count), wanted, seeded
        grads = _LoopGradient.apply(task, *operands, *_at(cotangents, seeded))
        return None, *_replaced([None] * len(operands), wanted, grads)

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Any) -> Any:
        (test, step, count), operands = ctx.functions, _operands(ctx)
        seeded = _present(tangents, _floating(operands))
        moving = _with_tangents(step, operands, seeded, ctx.varying)
        # The tangents of what is carried go first, and those of the rest last.
        carried_moving = [i for i in moving if i < count]
        first = len(carried_moving)
        own = slice(first, first + len(operands))

        def dual_step(*values: Any) -> Any:
            by_moving = _restricted(step, values[own], moving, carried_moving, with_all=True)
            given = values[:first] + values[own.stop :]
            _, found, carried = jvp(by_moving, _at(values[own], moving), given, has_aux=True)
            return *found, *carried

        zeros = [torch.zeros_like(operands[i]) if i in ctx.varying else None for i in range(count)]
        if not first:
            return tuple(zeros)
        given = [zeros[i] if tangents[i] is None else tangents[i] for i in moving]
        dual = (lambda *values: test(*values[own])), dual_step, first + count
        found = Loop.apply(dual, *given[:first], *operands, *given[first:])
        return _replaced(zeros, carried_moving, found[:first])


class _LoopGradient(_Primitive):
    """`apply((loop, wanted, varying), *operands, *cotangents)`"""

    @staticmethod
    def forward(task: Any, *values: Any) -> Any:
        loop, wanted, varying = task

        def run(*values: Any) -> Any:
            operands, seeds = values[: -len(varying)], values[-len(varying) :]
            # torch follows no carried value that starts out without a gradient.
            floating = _floating(operands)
            with torch.enable_grad():
                leaves = [x.detach().requires_grad_() for x in _at(operands, floating)]
                operands = _replaced(operands, floating, leaves)
                first = torch.ones((), dtype=torch.bool, device=seeds[0].device)
                results = _at(_run_loop(*_at_least_once(*loop), first, *operands)[1:], varying)
            inputs = _at(operands, wanted)
            return torch.autograd.grad(results, inputs, seeds, materialize_grads=True)

        return _below_every_level(run, *values)

    @staticmethod
    def vmap(info: Any, in_dims: Dims, task: Any, *values: Any) -> Any:
        """Given its own copy of each input, an example's gradient is that of the batch's sum."""
        loop, wanted, varying = task
        count = len(values) - len(varying)
        own = {*range(loop[2]), *wanted, *range(count, len(values))}
        batched, dims = _batched(values, in_dims[1:], own, info.batch_size)
        return _LoopGradient.apply((_mapped(loop, dims[:count]), wanted, varying), *batched), 0


def _live(step: Flat, operands: Values, seeded: list[int], varying: list[int]) -> set[int]:
    """The carried values that a gradient from those `seeded` reaches, in any number of steps."""
    func = _restricted(step, operands, varying, varying)
    inputs = Differentiated("while_loop", func, _at(operands, varying), (*range(len(varying)),))
    recording = Recording("while_loop", func, inputs, {}, False)
    outputs = dict(zip(varying, recording.output))
    places = {id(leaf): i for i, leaf in zip(varying, recording.inputs)}
    live: set[int] = set()
    more = set(seeded)
    while more:
        live |= more
        ends = [outputs[i] for i in more]
        leaves = graphs.leaves_of(graphs.reachable_nodes(graphs.nodes_of(ends)))
        more = {places[id(x)] for x in leaves if id(x) in places} - live
    return live


def _with_tangents(step: Flat, operands: Values, given: list[int], varying: list[int]) -> list[int]:
    """The operands that have a tangent after any number of steps, if those `given` have one."""
    found = set(given)
    moving: list[int] = []

    def note(*some: Tensor) -> Any:
        results = step(*_replaced(operands, moving, some))
        found.update(i for i in varying if C.tangent_of(results[i]) is not None)
        return some

    while not found >= set(varying) and len(moving) < len(found):
        moving[:] = sorted(found)
        jvp(note, _at(operands, moving), _at(operands, moving))
    return sorted(found)


def _below_every_level(function: Flat, *values: Any) -> Any:
    """Calls `function` outside all levels. In a `forward`, none of them batches or records."""
    for level in frames.levels(C.Level):
        values = tuple(level.peel(x)[0] if isinstance(x, Tensor) else x for x in values)

    def run() -> Any:
        with _torch.PreserveKeys():
            # Our front would take torch's operator for the user's, and read its predicate.
            _torch.set_key_included(C.FRONT_KEY, False)
            return function(*values)

    values = trees.map_tensors(C.without_ended_levels, values)
    return C.run_in_frame(None, run, ())


def _run_branch(sides: tuple[Flat, Flat], pred: Tensor, *operands: Any) -> tuple[Tensor, ...]:
    if_true, if_false = map(_copying_results, sides)
    return tuple(cond_op(pred, if_true, if_false, _dense_copies(operands)))


def _run_loop(test: Flat, step: Flat, count: int, *operands: Any) -> tuple[Tensor, ...]:
    own, step = _dense_copies(operands), _copying_results(step)
    return tuple(while_loop_op(lambda *x: test(*x).clone(), step, own[:count], own[count:]))


def _at_least_once(test: Flat, step: Flat, count: int) -> tuple[Flat, Flat, int]:
    """Guards the step, as torch's derivative takes one even where the loop takes none."""
    sides = step, lambda *values: values[:count]

    def guarded_step(first: Tensor, *values: Any) -> Any:
        return torch.zeros_like(first), *Branch.apply(sides, test(*values), *values)

    return lambda first, *values: first | test(*values), guarded_step, count + 1


def _mapped(loop: tuple[Flat, Flat, int], dims: Dims) -> tuple[Flat, Flat, int]:
    test, step, count = vmap(loop[0], dims), vmap(loop[1], dims), loop[2]

    def masked_step(*values: Any) -> Any:
        going = test(*values)
        stepped = step(*_fill_idle(going, values, dims))
        return tuple(map(partial(_select_rows, going), stepped, values))

    return lambda *values: test(*values).any(), masked_step, count


def _batched(values: Values, dims: Dims, places: Any, size: int) -> tuple[list[Any], Dims]:
    """`values` and `dims`, with the shared values among `places` expanded to the batch."""
    shared = [i for i in places if dims[i] is None]
    expanded = [x.expand(size, *x.shape) for x in _at(values, shared)]
    return list(_replaced(values, shared, expanded)), _replaced(dims, shared, [0] * len(shared))


def _on_all(side: Flat, dims: Dims, taken: Tensor, *values: Any) -> Any:
    """Maps `side` over the batch. `taken` gives its size, should no operand be batched."""
    return vmap(lambda _, *own: side(*own), (0, *dims))(taken, *values)


def _fill_idle(live: Tensor, values: Values, dims: Dims) -> list[Any]:
    if not live.numel():
        return list(values)
    first = live.byte().argmax()[None]
    return [
        x if dim is None else _select_rows(live, x, x.detach().index_select(0, first))
        for x, dim in zip(values, dims)
    ]


def _select_rows(rows: Tensor, first: Tensor, second: Tensor) -> Tensor:
    return torch.where(rows.view(*rows.shape, *[1] * (first.dim() - 1)), first, second)


def _dense_copies(values: Values) -> tuple[Any, ...]:
    """Contiguous copies: torch's operators refuse aliases, and strides that differ by path."""
    layout = torch.contiguous_format
    return tuple(x.clone(memory_format=layout) if isinstance(x, Tensor) else x for x in values)


def _copying_results(function: Flat) -> Flat:
    return lambda *values: _dense_copies(function(*values))


def _restricted(
    function: Flat, values: Values, inputs: list[int], outputs: list[int], with_all: bool = False
) -> Flat:
    """`function`, from only the values at `inputs` to only its results at `outputs`."""

    def restricted(*some: Tensor) -> Any:
        results = function(*_replaced(values, inputs, some))
        return (_at(results, outputs), results) if with_all else _at(results, outputs)

    return restricted


def _floating(values: Values) -> list[int]:
    return _where_true(list(map(is_differentiable, values)))


def _present(values: Values, places: list[int]) -> list[int]:
    return [i for i in places if values[i] is not None]


def _where_true(flags: Sequence[bool]) -> list[int]:
    return [i for i, flag in enumerate(flags) if flag]


def _at(values: Values, places: Sequence[int]) -> tuple[Any, ...]:
    return tuple(values[i] for i in places)


def _replaced(values: Values, places: Sequence[int], new: Values) -> tuple[Any, ...]:
    changes = dict(zip(places, new))
    return tuple(changes.get(i, x) for i, x in enumerate(values))
