"""The nodes that give an `autograd.Function`'s outputs their history, one for each level."""

import copy
import functools
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import Function

from torchext import _torch
from torchext._torch.versions import takes_boxed_grads
from torchext.control.eager import entry, skipped
from torchext.control.eager.run import new
from torchext.core import frames, swap_record, swaps
from torchext.core.compiler import eagerly
from torchext.core.native import C
from torchext.core.transformed import is_differentiable
from torchext.transforms.autograd.context import Context
from torchext.transforms.autograd.linearity import run_if_linear
from torchext.transforms.autograd.tangents import transpose
from torchext.transforms.batching.afterwards import Deferred, open_examples


def as_tuple(value: Any) -> tuple[Any, ...]:
    return value if isinstance(value, tuple) else (value,)


@dataclass(frozen=True)
class InnerVmap:
    """A vmap level between a node and the user's code, and what it had batched."""

    level: Any
    inputs: list[bool]
    outputs: list[bool]
    saved: list[bool]
    saved_for_forward: list[bool]


class ForwardState:
    """The swapped parameters and the inputs, for a backward that recomputes the forward.

    It then reaches its inputs through a module or a closure, and asks for their gradients by the
    saved tensors. So both ways must lead to one tensor.
    """

    def __init__(self, saved: Sequence[Any], inputs: Sequence[Any]) -> None:
        self._slots = swaps.present(swap_record.in_force())
        given = {id(x) for x in inputs if isinstance(x, Tensor) and x.requires_grad}
        # Weak: only those that something else holds can be reached another way.
        self._inputs = {i: weakref.ref(x) for i, x in enumerate(saved) if id(x) in given}

    def call(self, backward: Callable[[], Any], context: Context) -> Any:
        saved = list(context.saved_tensors)
        leaves: dict[int, Tensor] = {}
        swapped = {id(value) for _, _, value in self._slots}
        for i, reference in self._inputs.items():
            if (original := reference()) is None:
                continue
            level = C.level_of(original)
            if level is not None and level.running and level is C.level_of(saved[i]):
                saved[i] = original
            elif id(original) in swapped:
                saved[i] = leaves.setdefault(id(original), _with_history(saved[i]))
        context.saved_tensors = tuple(saved)
        if not self._slots:
            return backward()
        with swaps.swapped([(table, key, leaves.get(id(x), x)) for table, key, x in self._slots]):
            return backward()


def _with_history(tensor: Tensor) -> Tensor:
    """The value of a wrapper whose level has ended, as a tensor that requires grad."""
    value = C.without_ended_levels(tensor)
    return value if value.requires_grad else value.detach().requires_grad_()


class Node:
    """Runs the user's derivatives for one level, inside the vmap levels that were above it."""

    outputs: list[Any]
    constant: list[bool]
    dirty: list[bool]
    has_edge: list[bool]
    saved: list[Any]
    saved_for_forward: list[Any]
    forward_state: ForwardState
    subsets: C.Subsets | None
    # Whether a vmap above has already summed its examples' gradients.
    summed: bool
    # The derivative that it belongs to, if any, and whether the forward has captured one of its
    # tensors. See Note [Captured tensors].
    derivative: C.DerivativeLevel | None
    has_captured: bool
    # The positions of the inputs whose tangents were computed under `no_grad`.
    crossed_no_grad: list[int]

    def __init__(
        self,
        cls: Any,
        context: Context,
        between: list[InnerVmap],
        inputs: list[Any],
        deferred: Deferred,
    ) -> None:
        self.cls = cls
        self.context = context
        self.between = between
        self.inputs = inputs
        self._deferred = deferred

    def forget_tensors(self) -> None:
        del self.inputs, self.outputs, self.saved, self.saved_for_forward

    def _context_with(
        self, saved: Sequence[Any], needs: Sequence[bool], convert: Any = None
    ) -> Context:
        """A copy of the `ctx`. `convert` maps its attributes' values, which may be tensors."""
        context = new(copy.copy(self.context))
        if convert:
            vars(context).update(zip(vars(self.context), convert(vars(self.context).values())))
        context.saved_tensors, context.needs_input_grad = tuple(saved), tuple(needs)
        return context

    def _user_backward(self, context: Context, grads: Any) -> list[Any]:
        incoming = grads = context._incoming(grads)
        cls, needs = self.cls, context.needs_input_grad
        method = cls.backward if cls.vjp is Function.vjp else cls.vjp
        if takes_boxed_grads(cls):
            grads = [list(grads)]

        def invoke() -> Any:
            return self._deferred.call(f"{cls.__name__}.backward", method, context, *grads)

        call = functools.partial(self.forward_state.call, invoke, context)
        if level := self.derivative:
            call = functools.partial(C.watch_backward, call, level, cls.__name__, self.has_captured)
        results = as_tuple(call())
        if len(results) < len(needs) or any(x is not None for x in results[len(needs) :]):
            raise RuntimeError(
                f"{cls.__name__}.backward returned {len(results)} gradients for {len(needs)} inputs"
            )
        return context._outgoing(list(results[: len(needs)]), incoming)

    def backward(self, ctx: Any, grads: Any) -> list[Any]:
        saved, needs = ctx.saved_tensors, ctx.needs_input_grad[1 : 1 + len(self.has_edge)]
        is_open = open_examples()

        def body(saved: Any, grads: Any) -> list[Any]:
            context = self._context_with(saved, needs)
            context._running, context._has_edge = ctx, self.has_edge
            call = functools.partial(self._user_backward, context, grads)
            results = self._deferred.unless_skipped(is_open, grads, call) or [None] * len(needs)
            results = [result if need else None for result, need in zip(results, needs)]
            return _not_kept(results, [*saved, *vars(self.context).values()])

        def run(grads: Any) -> list[Any]:
            args = self.between, {"saved": saved, "outputs": grads}, "inputs", body
            return self.subsets.run(_inside, args) if self.subsets else _inside(*args)

        if self.summed:
            return run_if_linear(self.cls.__name__, run, grads)
        return skipped.checked(functools.partial(run, grads), grads, is_open)

    def jvp(self, tangents: Sequence[Any]) -> list[Any]:
        def primals(values: Sequence[Any]) -> list[Any]:
            return [_primal(x) if is_differentiable(x) else x for x in values]

        needs = [tangent is not None for tangent in tangents]
        live = [is_differentiable(y) and not c for y, c in zip(self.outputs, self.constant)]

        def own(saved: Any, tangents: Any) -> Any:
            context = self._context_with(saved, needs, primals)
            return as_tuple(entry.converted(self.cls.jvp)(context, *tangents))

        def derived(saved: Any, tangents: Any, outputs: Any) -> Any:
            context = self._context_with(saved, needs, primals)

            def backward(seeds: list[Tensor]) -> list[Any]:
                given = iter(seeds)
                rest = [torch.zeros_like(y) if isinstance(y, Tensor) else None for y in outputs]
                grads = [next(given) if alive else zero for alive, zero in zip(live, rest)]
                return self._user_backward(copy.copy(context), grads)

            roots = [y for y, alive in zip(outputs, live) if alive]
            name = self.cls.__name__
            pushed = iter(transpose(name, backward, roots, tangents, self.crossed_no_grad))
            return [next(pushed) if alive else None for alive in live]

        # torch switches tangents off here, but the levels below need theirs.
        with _torch.set_fwd_grad_enabled(True):
            if self.cls.jvp is Function.jvp:
                given = {"saved": primals(self.saved), "inputs": tangents}
                found = _inside(self.between, given | {"outputs": self.outputs}, "outputs", derived)
                return [self._in_place(*pair, tangents) for pair in zip(self.outputs, found)]
            if self.context.materialize_grads:
                tangents = [
                    torch.zeros_like(x) if t is None and isinstance(x, Tensor) else t
                    for x, t in zip(self.inputs, tangents)
                ]
            given = {"saved_for_forward": primals(self.saved_for_forward), "inputs": tangents}
            return _inside(self.between, given, "outputs", own)

    def _in_place(self, output: Any, found: Any, tangents: Sequence[Any]) -> Any:
        """torch wants the tangent of an input that was written to be written too."""
        for x, tangent in zip(self.inputs, tangents):
            if x is output and tangent is not None and found is not None:
                return tangent.copy_(found)
        return found


def _primal(tensor: Tensor) -> Tensor:
    """An attribute of `ctx` may still be a dual tensor of a level above this node's."""
    level = C.level_of(tensor)
    if isinstance(level, C.DerivativeLevel) and level not in frames.levels(C.Level):
        return _primal(level.peel(tensor)[0])
    return _torch.primal_of(tensor)


def _not_kept(grads: list[Any], kept: list[Any]) -> list[Any]:
    """Copies each gradient that aliases one of `kept`, which a later pass may read again."""
    memory = {C.memory_identity(x) for x in kept if isinstance(x, Tensor)}
    return [
        x.clone() if isinstance(x, Tensor) and C.memory_identity(x) in memory else x for x in grads
    ]


@eagerly
def _inside(
    between: list[InnerVmap], groups: dict[str, Any], result_group: str, body: Callable[..., Any]
) -> list[Any]:
    """Calls `body` on logical values. Each group is batched as the field of its name says."""
    if not between:
        return list(body(*groups.values()))
    mapping, level = between[0], between[0].level
    wrapped = {
        name: [
            level.wrap_input(x, 0) if batched and x is not None else x
            for x, batched in zip(values, getattr(mapping, name))
        ]
        for name, values in groups.items()
    }
    results = level.run(_inside, (between[1:], wrapped, result_group, body), {})

    def physical(result: Tensor, wanted_batched: bool) -> Tensor:
        value, batched = level.peel(result)
        if not batched:
            value = value.expand(level.batch_size, *value.shape)
        # What the examples shared gets the sum of their gradients.
        return value if wanted_batched else value.sum(0)

    wanted = getattr(mapping, result_group)
    return [None if x is None else physical(x, b) for x, b in zip(results, wanted)]


class _AtOneLevel(Function):
    """Gives history to outputs that have already been computed.

    One more input than the Function's may follow, so that they have some though none of those does.
    """

    @staticmethod
    def forward(ctx: Any, node: Node, *inputs: Tensor | None) -> Any:
        ctx.node = node
        node.has_edge = [x is not None for x in inputs[: len(node.inputs)]]
        ctx.save_for_backward(*node.saved)
        ctx.set_materialize_grads(node.context.materialize_grads)
        ctx.mark_non_differentiable(*(y for y, c in zip(node.outputs, node.constant) if c))
        node.context.declare_grad_dtypes(ctx)
        written = (y for y, dirty in zip(node.outputs, node.dirty) if dirty)
        ctx.mark_dirty(*(y for y in written if any(y is x for x in inputs)))
        return tuple(node.outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        return None, *ctx.node.backward(ctx, grads), None

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Any) -> Any:
        return tuple(ctx.node.jvp(tangents[: len(ctx.node.has_edge)]))


@functools.cache
def named_like(name: str) -> type[_AtOneLevel]:
    """`_AtOneLevel` under the user's name, which profiles show and module hooks check."""
    function: Any = type(name, (_AtOneLevel,), {})
    _torch.backward_class_of(function).__getattr__ = _users_attribute
    return function


def _users_attribute(ctx: Any, name: str) -> Any:
    """In torch, an output's `grad_fn` is the very `ctx` that the forward filled."""
    if (node := vars(ctx).get("node")) is None or name.startswith("__"):
        raise AttributeError(name)
    if name not in vars(node.context):
        raise AttributeError(f"{type(ctx).__name__!r} object has no attribute {name!r}")
    return vars(node.context)[name]
