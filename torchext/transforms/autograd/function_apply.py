"""`autograd.Function` under transforms.

`Function.apply` is not an operator. Left alone, it would record at the innermost level only, and
every other level would lose its gradient. Our hook runs `forward` once with no level recording, and
then gives each level a node of its own.
"""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import Function
from torch.nn import Parameter
from torch.utils.checkpoint import CheckpointFunction, checkpoint

from torchext import _torch
from torchext._torch.versions import CHECKPOINT_INPUTS
from torchext.control.eager import entry
from torchext.control.eager.run import new
from torchext.core import errors, frames, trees
from torchext.core.native import C
from torchext.core.transformed import is_differentiable
from torchext.transforms import subclasses
from torchext.transforms.autograd.context import Context
from torchext.transforms.autograd.function_nodes import (
    ForwardState,
    InnerVmap,
    Node,
    as_tuple,
    named_like,
)
from torchext.transforms.batching.afterwards import Deferred
from torchext.transforms.batching.user_rules import VmapInfo, move_to_front


def apply(cls: Any, args: tuple[Any, ...], kwargs: dict[str, Any] | None) -> Any:
    if _torch.is_in_functorch():
        # This node is torch.func's own. Its forward applies the user's Function again, below it.
        return C.unhooked_apply(cls, args)
    if cls is CHECKPOINT_INPUTS:
        with _torch.set_fwd_grad_enabled(False):
            return C.run_with_adapted_hooks(lambda: C.unhooked_apply(cls, args))
    is_recorded = (isinstance(x, Tensor) and x.requires_grad for x in args)
    if cls is CheckpointFunction and (frames.levels(C.DerivativeLevel) or any(is_recorded)):
        # The reentrant form sends its parameters' gradients only to `.grad`, so use the other.
        function, preserve, *inputs = args
        options = {"use_reentrant": False, "preserve_rng_state": preserve}
        return entry.converted(checkpoint)(function, *inputs, **options)
    if kwargs or _has_setup_context(cls):
        args = _by_position(cls, args, kwargs or {})
    application = _Application(cls, args)
    subsets = application.subsets
    return subsets.run(application.run, ()) if subsets else application.run()


def _by_position(cls: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
    context = () if _has_setup_context(cls) else (None,)
    bound = inspect.signature(cls.forward).bind(*context, *args, **kwargs)
    if not context:
        bound.apply_defaults()  # `setup_context` expects every input.
    if unplaced := [name for name in bound.kwargs if name in kwargs]:
        raise errors.TypeError(
            f"{cls.__name__}.apply: `{unplaced[0]}` has no position among the inputs. Make it a "
            "positional parameter of forward, and pass every argument before it."
        )
    return bound.args[len(context) :]


def _has_setup_context(cls: Any) -> bool:
    return cls.setup_context is not Function.setup_context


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
            peeled.values.append([_without_ended(value, levels) for value, _ in pairs])
            peeled.batched.append([batched for _, batched in pairs])
        return peeled


def _without_ended(value: Any, levels: Sequence[Any]) -> Any:
    """In a backward pass a vmap runs again, and its tensors may hold those of an ended level."""
    level = C.level_of(value) if isinstance(value, Tensor) else None
    if isinstance(level, C.DerivativeLevel) and not level.running and level not in levels:
        return _without_ended(level.peel(value)[0], levels)
    return value


class _Application:
    """One call of `apply`. Depth 0 is the innermost level, and the last depth is plain autograd."""

    def __init__(self, cls: Any, args: tuple[Any, ...]) -> None:
        self.cls = cls
        self.args = tuple(C.as_argument(x) if isinstance(x, Tensor) else x for x in args)
        self.tensors = [x for x in self.args if isinstance(x, Tensor)]
        self.subsets = C.subsets_for(self.tensors)
        self.context = new(Context(cls, self.args))
        # By depth: one more input, so that the backward runs for what the forward has captured.
        self.anchors: dict[int, Tensor] = {}
        # With no jvp of its own, its backward gives the tangents too.
        modes = 2 if cls.jvp is Function.jvp else 1
        self.is_differentiated = any(C.derivatives_of(self.tensors))
        self.context.needs_input_grad = tuple(
            self.is_differentiated and isinstance(x, Tensor) and any(C.derivatives_of([x])[:modes])
            for x in self.args
        )

    def run(self) -> Any:
        if not self.is_differentiated and self.cls.vmap is Function.vmap:
            return C.run_without_autograd(self._call_forward)
        stack = frames.outward_from(C.current_frame())
        self.frames = [*stack, None]
        self.levels: list[Any] = [frame.level for frame in stack]
        self.modes = [(torch.is_grad_enabled(), _torch.is_fwd_grad_enabled())]
        for frame in stack:
            grad, forward = self.modes[-1]
            self.modes.append((grad and frame.grad_mode, forward and frame.fw_grad_mode))
        self.inputs = _Peeled.of(self.args, self.levels)
        mapped = [depth for depth, batched in enumerate(self.inputs.batched) if any(batched)]
        if mapped and self.cls.vmap is not Function.vmap and _has_setup_context(self.cls):
            # The Function's own rule applies it again, at the levels below.
            depths = range(mapped[0] + 1)
            self._narrow([])
            result = self._run_own_rule(mapped[0])
        else:
            depths = range(len(self.frames))
            result = self._run_forward()
            # Under `functionalize`, the nodes need the values from before the write.
            functional = any(isinstance(x, C.FunctionalizeLevel) for x in self.levels)
            if self.context.dirty_tensors and not functional:
                # A written input may have gained its batch dimension, and with it a new value.
                self.inputs = _Peeled.of(self.args, self.levels)
        if not any(map(self._records_at, depths)):
            return result
        if self.cls.jvp is Function.jvp and self._has_tangents_at(len(self.levels)):
            raise NotImplementedError(
                f"{self.cls.__name__} has no jvp, which torch.autograd.forward_ad needs. Give it "
                "one, or use torchext.jvp, which derives it from the backward."
            )
        self.forward_state = ForwardState(self.context.to_save, self.args)
        produced = self._narrow(as_tuple(result))
        # Asked here, since no tangent shows while autograd is off.
        has_tangents = any(map(self._has_tangents_at, range(len(self.frames))))
        outputs = C.run_without_autograd(lambda: self._own_outputs(produced, has_tangents))
        C.run_with_adapted_hooks(lambda: self._attach(outputs, depths))
        return tuple(outputs) if isinstance(result, tuple) else outputs[0]

    def _narrow(self, outputs: Sequence[Any]) -> Sequence[Any]:
        """Inside a branch, narrows the inputs, saved tensors and outputs to its subset."""
        context = self.context
        if self.subsets is None:
            return outputs
        if any(map(C.is_wider, context.dirty_tensors)):
            level = next(x for x in self.levels if isinstance(x, C.VmapLevel) and x.narrowed)
            reason = f"{self.cls.__name__} writes to a tensor from before its branch"
            level.split(reason, "Write to a clone()")
        fields = "to_save", "saved_for_forward", "non_differentiable"
        groups = self.args, outputs, *(getattr(context, name) for name in fields)
        wide = {id(x): x for group in groups for x in group if isinstance(x, Tensor)}
        narrow = dict(zip(wide, C.narrowed(list(wide.values()))))
        for key in map(id, outputs):
            if key in narrow and C.is_wider(narrow[key]) and all(key != id(x) for x in self.args):
                narrow[key] = narrow[key].clone()  # It is about to be given history.
        self.args, outputs, *rest = (tuple(narrow.get(id(x), x) for x in each) for each in groups)
        vars(context).update(zip(fields, rest))
        self.inputs = _Peeled.of(self.args, self.levels)
        return outputs

    def _call_forward(self) -> Any:
        if not _has_setup_context(self.cls):
            return entry.converted(self.cls.forward)(self.context, *self.args)
        result = entry.converted(self.cls.forward)(*self.args)
        entry.converted(self.cls.setup_context)(self.context, self.args, result)
        return result

    def _run_forward(self) -> Any:
        """Runs it unrecorded, and fills `anchors`. See Note [Captured tensors]."""
        forward = partial(C.run_without_autograd, self._call_forward)
        if torch.compiler.is_compiling() or not any(map(self._records_at, range(len(self.frames)))):
            return forward()
        result, captured = C.watch_forward(forward, self.tensors)
        for tensor in captured:
            level = C.level_of(tensor)
            # A subclass such as DTensor makes leaves by no operator, which would pass for older.
            is_temporary = subclasses.dispatches(type(tensor)) and not isinstance(tensor, Parameter)
            if level is None and tensor.requires_grad and not (is_temporary and tensor.is_leaf):
                # Not the tensor itself, whose hooks would run once more.
                self.anchors[len(self.levels)] = torch.empty(0, requires_grad=True)
            is_tracked = tensor.requires_grad or C.tangent_of(tensor) is not None
            if is_tracked and isinstance(level, C.DerivativeLevel) and level in self.levels:
                self.anchors.setdefault(self.levels.index(level), tensor)
        return result

    def _run_own_rule(self, depth: int) -> Any:
        level = self.levels[depth]
        leaves, structure = trees.flatten(self.args)
        peeled = _Peeled.of(leaves, self.levels[: depth + 1])
        in_dims = trees.unflatten(structure, [0 if b else None for b in peeled.batched[-1]])

        def run_rule() -> tuple[list[Any], list[bool], trees.Structure]:
            info = VmapInfo(level.batch_size, level.randomness.name)
            args = trees.unflatten(structure, peeled.values[-1])
            answer = self.cls.vmap(info, in_dims, *args)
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
        with torch.set_grad_enabled(grad), _torch.set_fwd_grad_enabled(forward):
            return C.run_in_frame(self.frames[depth], body, ())

    def _is_transparent(self, depth: int) -> bool:
        return depth < len(self.levels) and not isinstance(self.levels[depth], C.DerivativeLevel)

    def _variables_at(self, depth: int) -> list[Tensor | None]:
        """The inputs that may have history at `depth`. To a derivative, outsiders are constants."""
        values = self.inputs.values[depth]
        anchor = [self.anchors[depth]] if depth in self.anchors else []
        if depth == len(self.levels) or self._is_transparent(depth):
            return [x if isinstance(x, Tensor) else None for x in (*values, *anchor)]
        pairs = zip(values, self.inputs.values[depth + 1])
        return [*(None if x is below else x for x, below in pairs), *anchor]

    def _has_tangents_at(self, depth: int) -> bool:
        if not self.modes[depth][1] or self._is_transparent(depth):
            return False
        return any(x is not None and C.tangent_of(x) is not None for x in self._variables_at(depth))

    def _records_at(self, depth: int) -> bool:
        reverse = any(x is not None and x.requires_grad for x in self._variables_at(depth))
        return (reverse and self.modes[depth][0]) or self._has_tangents_at(depth)

    def _own_outputs(self, outputs: Sequence[Any], has_tangents: bool) -> list[Any]:
        """Makes each output a tensor that can be given history at every level."""
        context = self.context
        saved = _Peeled.of([*context.to_save, *context.saved_for_forward, *outputs], self.levels)

        owned = [self._own(output, saved, has_tangents) for output in outputs]
        pairs, inputs = list(zip(outputs, owned)), set(map(id, self.args))
        new = {id(old): now for old, now in pairs if id(old) not in inputs}
        context.to_save = [new.get(id(x), x) for x in context.to_save]
        context.saved_for_forward = [new.get(id(x), x) for x in context.saved_for_forward]
        constant = set(map(id, context.non_differentiable))
        context.non_differentiable = [now for old, now in pairs if id(old) in constant]
        return owned

    def _own(self, output: Any, saved: _Peeled, has_tangents: bool) -> Any:
        if not is_differentiable(output) or any(output is x for x in self.context.dirty_tensors):
            return output
        if any(output is x for x in self.args):
            output = output.view_as(output)
        layers = _Peeled.of([output], self.levels)
        for depth, level in enumerate(self.levels):
            # A custom backward may treat each example's gradient in its own way.
            in_use = any(self.inputs.batched[depth]) or any(saved.batched[depth])
            if in_use and not layers.batched[depth][0]:
                if subclasses.dispatches(type(output)):
                    # The subclass may hold per-example tensors, and refuse a plain one.
                    reason = f"{self.cls.__name__} returns a {type(output).__name__}"
                    level.split(reason, "Make it outside the function")
                ones = partial(torch.ones, level.batch_size, dtype=torch.bool, device=output.device)
                everywhere = level.wrap(self._at_depth(depth + 1, ones), True)
                return self._own(torch.where(everywhere, output, output), saved, has_tangents)
        outsider = any(a[0] is b[0] for a, b in zip(layers.values, layers.values[1:]))
        return output.clone() if outsider or (has_tangents and _torch.is_view(output)) else output

    def _attach(self, outputs: list[Any], depths: range) -> None:
        context = self.context
        results = _Peeled.of(outputs, self.levels)
        saved = _Peeled.of(context.to_save, self.levels)
        for_forward = _Peeled.of(context.saved_for_forward, self.levels)
        constant = [any(y is x for x in context.non_differentiable) for y in outputs]
        dirty = [any(y is x for x in context.dirty_tensors) for y in outputs]
        views = self._functional_views(results, dirty)
        # From here on the nodes hold these, and release them after the backward pass.
        context.to_save = context.saved_for_forward = ()
        context.dirty_tensors = context.non_differentiable = ()
        columns = (each.batched for each in (self.inputs, results, saved, for_forward))
        mappings = list(map(InnerVmap, self.levels, *columns))
        deferred = Deferred()
        # Outermost first: an inner level's jvp may use an output, with its outer tangents.
        for depth in reversed(depths):
            if not self._records_at(depth):
                continue
            between = [m for m in reversed(mappings[:depth]) if any(m.inputs + m.outputs + m.saved)]
            node = Node(self.cls, context, between, self.inputs.values[depth], deferred)
            node.outputs, node.constant, node.dirty = results.values[depth], constant, dirty
            node.saved, node.saved_for_forward = saved.values[depth], for_forward.values[depth]
            node.forward_state, node.subsets = self.forward_state, self.subsets
            level = self.levels[depth] if depth < len(self.levels) else None
            node.derivative = level if isinstance(level, C.DerivativeLevel) else None
            node.has_captured = depth in self.anchors
            above = [m.level for m in mappings[:depth] if m not in between]
            node.summed = any(isinstance(x, C.VmapLevel) and x.batch_size > 1 for x in above)
            self._at_depth(depth, partial(self._attach_node, depth, node))
            node.forget_tensors()
        if len(depths) == len(self.frames):
            deferred.watch(outputs, is_own=True)
        for depth, view in views:
            self._at_depth(depth, partial(_write_to_base, view))

    def _attach_node(self, depth: int, node: Node) -> None:
        inputs, has_tangents = self._variables_at(depth), self._has_tangents_at(depth)
        duals = enumerate(inputs if has_tangents else ())
        node.crossed_no_grad = [i for i, x in duals if x is not None and C.has_crossed_no_grad(x)]
        with _torch.set_fwd_grad_enabled(has_tangents):
            C.unhooked_apply(named_like(self.cls.__name__), (node, *inputs))
        if has_tangents and node.derivative:
            # A tangent derived from the backward has raised if it used such an input.
            inherits = bool(node.crossed_no_grad) and self.cls.jvp is not Function.jvp
            node.derivative.note_function(trees.tensors_in(node.outputs), inherits)

    def _functional_views(self, results: _Peeled, dirty: list[bool]) -> list[tuple[int, Tensor]]:
        """The views that were written under `functionalize`, and the depth of that level."""
        views = [
            (depth, output)
            for depth, level in reversed(list(enumerate(self.levels)))
            if isinstance(level, C.FunctionalizeLevel)
            for output, written in zip(results.values[depth], dirty)
            if written and _torch.is_view(output)
        ]
        if views and any(map(self._has_tangents_at, range(len(self.frames)))):
            self.levels[views[0][0]].refuse(
                f"functionalize: {self.cls.__name__} writes to a view, and forward mode cannot "
                "pass its tangent on to the base. Apply it to a clone(), and copy_() that back."
            )
        return views


def _write_to_base(view: Tensor) -> None:
    """Under `functionalize` a view has its own value, and only a write reaches its base."""
    view.copy_(view.clone())
