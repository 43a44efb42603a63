"""`autograd.Function` under transforms.

`Function.apply` is not an operator. Left alone, it would record at the innermost level only, and
every other level would lose its gradient. So we hook it, the one torch function that we do. The
hook runs `forward` once with no level recording, and then gives each level a node of its own.
"""

import copy
import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.autograd.function import Function, FunctionCtx, _SingleLevelFunction
from torch.utils import checkpoint

from torchext._native import C
from torchext.rules.registry import VmapInfo, move_to_front
from torchext.transforms import trees
from torchext.transforms.base import is_differentiable
from torchext.transforms.tangents import transpose

# Older versions of `checkpoint` keep their inputs on this node, which no gradient ever crosses.
_CHECKPOINT_INPUTS = getattr(checkpoint, "_NoopSaveInputs", None)


def install() -> None:
    # `Function.apply` ends by calling this, so references to `apply` taken earlier get here too.
    _SingleLevelFunction.apply = classmethod(_apply)  # type: ignore[attr-defined]


def _torch_apply(cls: Any, *args: Any, **kwargs: Any) -> Any:
    return super(_SingleLevelFunction, cls).apply(*args, **kwargs)


def _apply(cls: Any, *args: Any, **kwargs: Any) -> Any:
    frame = C.current_frame()
    if frame is None:
        return _torch_apply(cls, *args, **kwargs)
    if torch._C._are_functorch_transforms_active():
        raise RuntimeError(
            "An autograd.Function cannot be used where transforms of torchext and of torch.func "
            "are nested. Use torchext for every transform in the nest."
        )
    if cls is _CHECKPOINT_INPUTS:
        held = []
        with forward_ad._set_fwd_grad_enabled(False):
            C.run_with_adapted_hooks(lambda: held.append(_torch_apply(cls, *args, **kwargs)))
        return held[0]
    if kwargs:
        context = () if _has_setup_context(cls) else (None,)
        bound = inspect.signature(cls.forward).bind(*context, *args, **kwargs)
        bound.apply_defaults()
        args = bound.args[len(context) :]
    return _Application(cls, frame, args).run()


def _has_setup_context(cls: Any) -> bool:
    return cls.setup_context is not _SingleLevelFunction.setup_context


def _as_tuple(value: Any) -> tuple[Any, ...]:
    return value if isinstance(value, tuple) else (value,)


class _Context(FunctionCtx):
    """The `ctx` that the user's methods see. The nodes copy what they need from it."""

    to_save: Any = ()
    saved_for_forward: Any = ()
    dirty_tensors: Any = ()
    non_differentiable: Any = ()
    saved_tensors: Sequence[Any] = ()
    needs_input_grad: Sequence[bool] = ()
    materialize_grads = True


@dataclass(frozen=True)
class _Peeled:
    """Some values at each depth of the stack, and which of them each level had batched."""

    values: list[list[Any]]
    batched: list[list[bool]]

    @staticmethod
    def of(values: Sequence[Any], levels: Sequence[Any]) -> "_Peeled":
        peeled = _Peeled([list(values)], [])
        for level in levels:
            pairs = [
                level.peel(x) if isinstance(x, Tensor) else (x, False) for x in peeled.values[-1]
            ]
            peeled.values.append([value for value, _ in pairs])
            peeled.batched.append([batched for _, batched in pairs])
        return peeled


@dataclass(frozen=True)
class _Mapping:
    """A vmap level between a node and the user's code, and what it had batched."""

    level: Any
    inputs: list[bool]
    outputs: list[bool]
    saved: list[bool]
    saved_for_forward: list[bool]


class _Application:
    """One call of `apply`. Depth 0 is the innermost level, and the last depth is plain autograd."""

    def __init__(self, cls: Any, frame: Any, args: tuple[Any, ...]) -> None:
        self.cls = cls
        self.frames = [frame]
        self.modes = [(torch.is_grad_enabled(), torch._C._is_fwd_grad_enabled())]
        while frame is not None:
            grad, forward = self.modes[-1]
            self.modes.append((grad and frame.grad_mode, forward and frame.fw_grad_mode))
            self.frames.append(frame := frame.parent)
        self.levels = [frame.level for frame in self.frames[:-1]]
        self.args = tuple(C.settled(x) if isinstance(x, Tensor) else x for x in args)
        self.inputs = _Peeled.of(self.args, self.levels)
        self.context = _Context()
        self.context.needs_input_grad = tuple(
            isinstance(x, Tensor) and C.derivatives_of([x])[0] for x in self.args
        )

    def run(self) -> Any:
        mapped = [depth for depth, batched in enumerate(self.inputs.batched) if any(batched)]
        if mapped and self.cls.vmap is not Function.vmap and _has_setup_context(self.cls):
            # The levels below are the business of the Function's own rule.
            depths = range(mapped[0] + 1)
            result = self._run_own_rule(mapped[0])
        else:
            depths = range(len(self.frames))
            result = C.run_without_autograd(self._run_forward)
            if self.context.dirty_tensors and all(x.kind != "functionalize" for x in self.levels):
                # A written input may have gained its batch dimension, and with it a new value.
                self.inputs = _Peeled.of(self.args, self.levels)
        if not any(map(self._records_at, depths)):
            return result
        outputs = C.run_without_autograd(lambda: self._own_outputs(_as_tuple(result)))
        C.run_with_adapted_hooks(lambda: self._attach(outputs, depths))
        return tuple(outputs) if isinstance(result, tuple) else outputs[0]

    def _run_forward(self) -> Any:
        if not _has_setup_context(self.cls):
            return self.cls.forward(self.context, *self.args)
        result = self.cls.forward(*self.args)
        self.cls.setup_context(self.context, self.args, result)
        return result

    def _run_own_rule(self, depth: int) -> Any:
        level = self.levels[depth]
        leaves, structure = trees.flatten(self.args)
        peeled = _Peeled.of(leaves, self.levels[: depth + 1])
        in_dims = trees.unflatten(structure, [0 if b else None for b in peeled.batched[-1]])

        def run_rule() -> tuple[list[Any], list[bool], trees.Structure]:
            info = VmapInfo(level.batch_size, level.randomness.name)
            answer = self.cls.vmap(info, in_dims, *trees.unflatten(structure, peeled.values[-1]))
            return move_to_front(f"{self.cls.__name__}.vmap", answer, level.batch_size)

        values, batched, result_structure = self._at_depth(depth + 1, run_rule)
        for upper in reversed(self.levels[: depth + 1]):
            values = [
                upper.wrap(x, b and upper is level) if isinstance(x, Tensor) else x
                for x, b in zip(values, batched)
            ]
        result = trees.unflatten(result_structure, values)
        C.run_without_autograd(lambda: self.cls.setup_context(self.context, self.args, result))
        return result

    def _at_depth(self, depth: int, body: Callable[[], Any]) -> Any:
        grad, forward = self.modes[depth]
        with torch.set_grad_enabled(grad), forward_ad._set_fwd_grad_enabled(forward):
            return C.run_in_frame(self.frames[depth], body, ())

    def _is_transparent(self, depth: int) -> bool:
        return depth < len(self.levels) and self.levels[depth].kind in ("vmap", "functionalize")

    def _variables_at(self, depth: int) -> list[Tensor | None]:
        """The inputs that may have history at `depth`. To a derivative, outsiders are constants."""
        values = self.inputs.values[depth]
        if depth == len(self.levels) or self._is_transparent(depth):
            return [x if isinstance(x, Tensor) else None for x in values]
        return [
            None if x is below else x for x, below in zip(values, self.inputs.values[depth + 1])
        ]

    def _has_tangents_at(self, depth: int) -> bool:
        return (
            self.modes[depth][1]
            and not self._is_transparent(depth)
            and any(
                x is not None and C.tangent_of(x) is not None for x in self._variables_at(depth)
            )
        )

    def _records_at(self, depth: int) -> bool:
        reverse = any(x is not None and x.requires_grad for x in self._variables_at(depth))
        return (reverse and self.modes[depth][0]) or self._has_tangents_at(depth)

    def _own_outputs(self, outputs: Sequence[Any]) -> list[Any]:
        """Makes each output a tensor that can be given history at every level."""
        context = self.context
        saved = _Peeled.of([*context.to_save, *context.saved_for_forward, *outputs], self.levels)
        has_tangents = any(map(self._has_tangents_at, range(len(self.frames))))

        def own(output: Any) -> Any:
            if not is_differentiable(output) or any(output is x for x in context.dirty_tensors):
                return output
            if any(output is x for x in self.args):
                output = output.view_as(output)
            layers = _Peeled.of([output], self.levels)
            for depth, level in enumerate(self.levels):
                # A custom backward may treat each example's gradient in its own way.
                in_use = any(self.inputs.batched[depth]) or any(saved.batched[depth])
                if in_use and not layers.batched[depth][0]:
                    everywhere = self._at_depth(
                        depth + 1,
                        lambda level=level: torch.ones(  # type: ignore[misc]
                            level.batch_size, dtype=torch.bool, device=output.device
                        ),
                    )
                    return own(torch.where(level.wrap(everywhere, True), output, output))
            outsider = any(a[0] is b[0] for a, b in zip(layers.values, layers.values[1:]))
            return output.clone() if outsider or (has_tangents and output._is_view()) else output

        owned = [own(output) for output in outputs]
        new = {
            id(old): now for old, now in zip(outputs, owned) if all(old is not x for x in self.args)
        }
        context.to_save = [new.get(id(x), x) for x in context.to_save]
        context.saved_for_forward = [new.get(id(x), x) for x in context.saved_for_forward]
        context.non_differentiable = [
            now
            for old, now in zip(outputs, owned)
            if any(old is x for x in context.non_differentiable)
        ]
        return owned

    def _attach(self, outputs: list[Any], depths: range) -> None:
        context = self.context
        results = _Peeled.of(outputs, self.levels)
        saved = _Peeled.of(context.to_save, self.levels)
        for_forward = _Peeled.of(context.saved_for_forward, self.levels)
        constant = [any(y is x for x in context.non_differentiable) for y in outputs]
        dirty = [any(y is x for x in context.dirty_tensors) for y in outputs]
        # From here on the nodes hold these, and release them after the backward pass.
        context.to_save = context.saved_for_forward = ()
        context.dirty_tensors = context.non_differentiable = ()
        mappings = [
            _Mapping(
                level, *(peeled.batched[d] for peeled in (self.inputs, results, saved, for_forward))
            )
            for d, level in enumerate(self.levels)
        ]
        # Outermost first: an inner level's jvp may use an output, with its outer tangents.
        for depth in reversed(depths):
            if not self._records_at(depth):
                continue
            between = [m for m in reversed(mappings[:depth]) if any(m.inputs + m.outputs + m.saved)]
            node = _Node(self.cls, context, between, self.inputs.values[depth])
            node.outputs, node.constant, node.dirty = results.values[depth], constant, dirty
            node.saved, node.saved_for_forward = saved.values[depth], for_forward.values[depth]

            def attach(depth: int = depth, node: _Node = node) -> None:
                with forward_ad._set_fwd_grad_enabled(self._has_tangents_at(depth)):
                    _torch_apply(_named_like(self.cls.__name__), node, *self._variables_at(depth))

            self._at_depth(depth, attach)
            node.forget_tensors()


class _Node:
    """Runs the user's derivatives for one level, inside the vmap levels that were above it."""

    outputs: list[Any]
    constant: list[bool]
    dirty: list[bool]
    saved: list[Any]
    saved_for_forward: list[Any]

    def __init__(
        self, cls: Any, context: _Context, between: list[_Mapping], inputs: list[Any]
    ) -> None:
        self.cls = cls
        self.context = context
        self.between = between
        self.inputs = inputs

    def forget_tensors(self) -> None:
        del self.inputs, self.outputs, self.saved, self.saved_for_forward

    def _context_with(
        self, saved: Sequence[Any], needs: Sequence[bool], convert: Any = None
    ) -> _Context:
        """`convert` is for the list of attributes, which may hold tensors too."""
        context = copy.copy(self.context)
        if convert:
            vars(context).update(zip(vars(self.context), convert(vars(self.context).values())))
        context.saved_tensors, context.needs_input_grad = tuple(saved), tuple(needs)
        return context

    def _user_backward(self, context: _Context, grads: Any) -> list[Any]:
        cls, needs = self.cls, context.needs_input_grad
        method = cls.backward if cls.vjp is Function.vjp else cls.vjp
        results = _as_tuple(method(context, *grads))
        if len(results) < len(needs) or any(x is not None for x in results[len(needs) :]):
            raise RuntimeError(
                f"{cls.__name__}.backward returned {len(results)} gradients for {len(needs)} inputs"
            )
        return list(results[: len(needs)])

    def backward(self, saved: Sequence[Any], needs: Sequence[bool], grads: Any) -> list[Any]:
        def body(saved: Any, grads: Any) -> list[Any]:
            results = self._user_backward(self._context_with(saved, needs), grads)
            return [result if need else None for result, need in zip(results, needs)]

        return _inside(self.between, {"saved": saved, "outputs": grads}, "inputs", body)

    def jvp(self, tangents: Sequence[Any]) -> list[Any]:
        def primals(values: Sequence[Any]) -> list[Any]:
            return [torch.ops.aten._fw_primal(x, 0) if is_differentiable(x) else x for x in values]

        needs = [tangent is not None for tangent in tangents]
        live = [is_differentiable(y) and not c for y, c in zip(self.outputs, self.constant)]

        def own(saved: Any, tangents: Any) -> Any:
            return _as_tuple(self.cls.jvp(self._context_with(saved, needs, primals), *tangents))

        def derived(saved: Any, tangents: Any, outputs: Any) -> Any:
            context = self._context_with(saved, needs, primals)

            def backward(seeds: list[Tensor]) -> list[Any]:
                given = iter(seeds)
                rest = [torch.zeros_like(y) if isinstance(y, Tensor) else None for y in outputs]
                grads = [next(given) if alive else zero for alive, zero in zip(live, rest)]
                return self._user_backward(copy.copy(context), grads)

            roots = [y for y, alive in zip(outputs, live) if alive]
            pushed = iter(transpose(self.cls.__name__, backward, roots, tangents))
            return [next(pushed) if alive else None for alive in live]

        # torch switches tangents off here, but the levels below need theirs.
        with forward_ad._set_fwd_grad_enabled(True):
            if self.cls.jvp is Function.jvp:
                given = {"saved": primals(self.saved), "inputs": tangents}
                return _inside(self.between, given | {"outputs": self.outputs}, "outputs", derived)
            if self.context.materialize_grads:
                tangents = [
                    torch.zeros_like(x) if t is None and isinstance(x, Tensor) else t
                    for x, t in zip(self.inputs, tangents)
                ]
            given = {"saved_for_forward": primals(self.saved_for_forward), "inputs": tangents}
            return _inside(self.between, given, "outputs", own)


def _inside(
    between: list[_Mapping], groups: dict[str, Any], result_group: str, body: Callable[..., Any]
) -> list[Any]:
    """Calls `body` on logical values. Each group is batched as the `_Mapping` field of its name."""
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
    """Gives history to outputs that have already been computed."""

    @staticmethod
    def forward(ctx: Any, node: _Node, *inputs: Tensor | None) -> Any:
        ctx.node = node
        ctx.save_for_backward(*node.saved)
        ctx.set_materialize_grads(node.context.materialize_grads)
        ctx.mark_non_differentiable(*(y for y, c in zip(node.outputs, node.constant) if c))
        written = (y for y, dirty in zip(node.outputs, node.dirty) if dirty)
        ctx.mark_dirty(*(y for y in written if any(y is x for x in inputs)))
        return tuple(node.outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        return None, *ctx.node.backward(ctx.saved_tensors, ctx.needs_input_grad[1:], grads)

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Any) -> Any:
        return tuple(ctx.node.jvp(tangents))


@functools.cache
def _named_like(name: str) -> type[_AtOneLevel]:
    """Profiles show a node's name, and torch's module hooks check it."""
    return type(name, (_AtOneLevel,), {})
