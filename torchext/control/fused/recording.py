"""Tensors with no values, and the mode that turns their operators into steps."""

import math
from typing import Any

import torch
from torch import Tensor

from torchext import _torch
from torchext._torch import OpOverload
from torchext.control.eager.per_example import is_borrowed
from torchext.control.fused import operators, program, source
from torchext.control.fused.program import (
    NUMBERS,
    Buffer,
    Compute,
    Plan,
    Replan,
    Unfusable,
    Unfused,
    View,
)
from torchext.control.fused.signatures import (
    Call,
    Facts,
    check_write,
    facts_of,
    is_passed,
    results_of,
    signature_of,
    viewed,
)
from torchext.core import trees
from torchext.core.native import C

aten = torch.ops.aten

# Elements or multiplications in one operator, beyond which torch's batched kernel is quicker.
_MOST_WORK = 1 << 14
# The compiler takes about a second for every few hundred.
_MOST_STEPS = 1500
_MOST_IN_REGISTERS = 16
_AT_AN_INDEX = aten.select.int, aten.slice.Tensor


class Traced(Tensor):
    """One example's tensor, or a constant that the function has made."""

    place: View
    scope: object
    __torch_function__ = _torch.no_torch_function

    @classmethod
    def __torch_dispatch__(cls, *_: Any, **__: Any) -> Any:
        raise Unfusable("a tensor is used where its operators are not recorded")

    def __repr__(self) -> str:  # type: ignore[override]
        raise Unfusable("a tensor is printed")


def traced(view: View, device: torch.device) -> Traced:
    tensor: Traced = _torch.wrapper_subclass(
        Traced, view.shape, view.strides, dtype=view.dtype, device=device
    )
    tensor.place, tensor.scope = view, thread.recording.scope
    return tensor


def in_memory(data: Tensor) -> Tensor:
    """With the values in its memory, as a lazy zero's or negation's are not."""
    if not (data.is_neg() or _torch.is_zero_tensor(data)):
        return data
    with _torch.DisableModes():
        return torch.empty(data.shape, dtype=data.dtype, device=data.device).copy_(data.detach())


# On a GPU, a backward pass is recorded on the device's thread.
class _Thread(C.Carried):
    recording: "Recording" = property(C.Carried.get, C.Carried.set)  # type: ignore[assignment]


thread = _Thread("torchext.recording")


class Recording(_torch.EagerDispatchMode):
    def __init__(self, plan: Plan, may_draw: bool) -> None:
        super().__init__()
        self.plan, self._may_draw = plan, may_draw
        self.buffers: list[Buffer] = []
        self.steps: list[Any] = []
        self.block = self.steps
        self.has_drawn = self.has_written = False
        # Whether a tensor has other strides than in a loop, and whether they could decide that
        # one tensor is a view of another.
        self.has_relaid = self.has_reshaped = False
        # An object may be changed only in the stretch of the function that has made it.
        self.scope = object()
        self.made: dict[int, tuple[Any, object]] = {}
        self.devices: set[torch.device] = set()
        # The loops and branches that are open, and among them the loops that repeat a block.
        self.open: list[Any] = []
        self.rolled: list[Any] = []
        self._captured: dict[int, tuple[Tensor, View]] = {}
        self._joins: list[tuple[int, int]] = []
        self._count = 0

    def owns(self, value: Any) -> bool:
        scope = value.scope if type(value) is Traced else self.made.get(id(value), (0, 0))[1]
        return scope is self.scope

    def release(self) -> None:
        """It is in cycles, which must keep no tensor alive."""
        self.buffers, self.made, self._captured = [], {}, {}

    # ---- Buffers

    def add(self, step: Any) -> None:
        self._count += 1
        if self._count > _MOST_STEPS:
            raise Unfusable(f"it has over {_MOST_STEPS:,} operators, too many to compile")
        self.block.append(step)

    def _declare(self, buffer: Buffer, shape: Any, strides: Any) -> View:
        if buffer.dtype not in program.C_TYPES:
            raise Unfusable(f"it has a tensor of {buffer.dtype}")
        self.buffers.append(buffer)
        return View(len(self.buffers) - 1, buffer.dtype, shape, strides)

    def new(self, dtype: torch.dtype, shape: Any = (), strides: Any = None) -> View:
        strides = program.dense_strides(shape) if strides is None else strides
        size, loops = program.extent(shape, strides), tuple(self.rolled)
        return self._declare(Buffer("local", dtype, size, None, loops, self.scope), shape, strides)

    def declared(self, kind: program.Kind, dtype: torch.dtype, shape: Any) -> View:
        """Contiguous, and with no data as yet."""
        buffer = Buffer(kind, dtype, math.prod(shape))
        return self._declare(buffer, shape, program.dense_strides(shape))

    def given(self, kind: program.Kind, data: Tensor, skipped: int = 0) -> View:
        """For a real tensor, without its first `skipped` dimensions."""
        if type(data) not in (Tensor, torch.nn.Parameter) or data.layout is not torch.strided:
            raise Unfusable(f"it uses a {type(data).__name__} of layout {data.layout}")
        if data.is_nested or C.level_of(data):
            raise Unfusable("it uses a nested tensor, or one from a transform")
        data = in_memory(data)
        self.devices.add(data.device)
        shape, strides = tuple(data.shape[skipped:]), data.stride()[skipped:]
        size = data.stride(0) if skipped else program.extent(shape, strides)
        return self._declare(Buffer(kind, data.dtype, size, data), shape, strides)

    def view_of(self, value: Any) -> View:
        if type(value) is Traced:
            return value.place
        if isinstance(value, Tensor):
            if id(value) not in self._captured:
                self._captured[id(value)] = value, self.given("shared", value)
            return self._captured[id(value)][1]
        if type(value) not in NUMBERS or (type(value) is int and not -(2**63) <= value < 2**63):
            raise Unfusable(
                f"it computes with a number of type {type(value).__name__}, or a huge one"
            )
        self.buffers.append(Buffer("number", dtype := NUMBERS[type(value)], 1, value))
        return View(len(self.buffers) - 1, dtype, is_number=True)

    def is_constant(self, tensor: Tensor) -> bool:
        if type(tensor) is not Traced:
            return True
        is_shared = self.buffers[tensor.place.buffer].kind == "shared"
        return is_shared and self.plan.folds and not tensor.place.shifts

    def will_join(self, copy: View, source: View) -> None:
        for buffer in (self.buffers[copy.buffer], self.buffers[source.buffer]):
            if buffer.written_in in self.rolled:
                raise Unfusable("a tensor that a loop writes in place is also chosen or carried")
            buffer.is_joined = True
        self.has_relaid |= not program.is_contiguous(source)
        self._joins.append((copy.buffer, source.buffer))

    def joined_groups(self) -> list[int]:
        """For each buffer, a number that it shares with all that joins connect it to."""
        groups = list(range(len(self.buffers)))
        for a, b in self._joins:
            groups = [groups[a] if x == groups[b] else x for x in groups]
        return groups

    def _will_write(self, target: Any, tensors: list[Tensor]) -> None:
        buffer = self.buffers[target.place.buffer] if type(target) is Traced else None
        if buffer is None or buffer.loops is None:
            raise Unfusable("it writes to an argument, or to a tensor from outside")
        if buffer.is_joined:
            raise Unfusable(
                "it writes in place to a tensor that a branch chooses or a loop carries"
            )
        is_unseen = buffer.is_picked or buffer.scope is not self.scope
        if is_unseen and torch.is_grad_enabled() and any(x.requires_grad for x in tensors):
            # Autograd would take the write for every example's, made once, or not see it at all.
            raise Unfusable("a derivative is needed through a write in place")
        self.has_written = True
        if newer := [loop for loop in self.rolled if loop not in buffer.loops]:
            buffer.written_in = newer[0]
            if buffer.is_folded:
                self.plan.folds = False
                raise Replan
        buffer.kind = "copied" if buffer.kind == "shared" else buffer.kind

    # ---- Operators

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        facts, kwargs = facts_of(op), kwargs or {}
        tensors = [x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)]
        tensors += [
            x for each in args if type(each) in (list, tuple) for x in each if isinstance(x, Tensor)
        ]
        if facts.refusal or (facts.updates is not None and args[facts.updates]):
            raise Unfusable(facts.refusal or "it updates running statistics")
        if facts.reshapes:
            return self._reshape(op, facts, args, kwargs)
        if facts.is_composite or op in operators.DECOMPOSITIONS:
            with self:
                return operators.DECOMPOSITIONS.get(op, op.decompose)(*args, **kwargs)
        if facts.is_view and type(args[0]) is Traced:
            return self._view(op, args, kwargs)
        # A tensor that shares an array's memory is from outside too.
        if facts.is_view or (op is aten.lift_fresh.default and is_borrowed(args[0])):
            view = op(*args, **kwargs)
            self.made[id(view)] = view, self.scope
            return view
        if facts.draws and not (self._may_draw and kwargs.get("generator") is None):
            raise Unfusable("it draws from a generator of its own, or with randomness='error'")
        if facts.writes:
            self._will_write(args[0], tensors)
        elif not facts.draws and all(map(self.is_constant, tensors)):
            return self._fold(op, args, kwargs)
        return self._record(op, facts, args, kwargs, tensors)

    def _view(self, op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        base = args[0].place
        layouts, is_list = viewed(op, signature_of(args), signature_of(tuple(kwargs.items())))
        views = [
            View(base.buffer, base.dtype, shape, strides, base.offset + offset, base.shifts)
            for shape, strides, offset in layouts
        ]
        buffer = self.buffers[base.buffer]
        is_large = buffer.kind == "local" and buffer.size > _MOST_IN_REGISTERS
        if op in _AT_AN_INDEX and (is_large or buffer.kind == "mapped"):
            # The index is passed to the kernel, so that another compiles nothing.
            shift = self.view_of(layouts[0][2]).buffer, 1
            views = [views[0]._replace(offset=base.offset, shifts=(*base.shifts, shift))]
        results = [traced(view, args[0].device) for view in views]
        return results if is_list else results[0]

    def _reshape(self, op: OpOverload, facts: Facts, args: Any, kwargs: Any) -> Tensor:
        """In place, as torch's composites do with a result that they have just made."""
        tensor, last = args[0], self.block[-1] if self.block else None
        is_new = type(last) is Compute and last.outputs[0] not in last.args
        made = [view.buffer for view in last.outputs] if is_new else ()  # type: ignore[union-attr]
        viewing: Any = getattr(facts.functional, _torch.overload_name_of(op), None)
        if not (
            viewing and viewing.is_view and type(tensor) is Traced and tensor.place.buffer in made
        ):
            raise Unfusable(f"{op.name()} changes a tensor's layout")
        view = tensor.place = self._view(viewing, args, kwargs).place
        with _torch.DisableModes():
            return tensor.as_strided_(view.shape, view.strides)

    def _fold(self, op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        def real(tensor: Tensor) -> Tensor:
            if type(tensor) is not Traced:
                return tensor
            (buffer := self.buffers[tensor.place.buffer]).is_folded = True
            return program.as_strided(buffer.data, tensor.place)

        def constant(result: Tensor) -> Tensor:
            view = self.given("shared", result)
            buffer = self.buffers[-1]
            buffer.loops, buffer.scope = tuple(self.rolled), self.scope
            self.add(
                Compute(source.restart, (View(view.buffer, view.dtype, (buffer.size,), (1,)),), ())
            )
            return traced(view, result.device)

        args, kwargs = trees.map_tensors(real, (args, kwargs))
        return trees.map_tensors(constant, op(*args, **kwargs))

    def _record(self, op: OpOverload, facts: Facts, args: Any, kwargs: Any, tensors: Any) -> Any:
        if facts.writes and not facts.lower:
            if facts.functional is None or facts.draws:
                raise Unfusable(f"{op.name()} cannot be fused")
            with self:
                check_write(op, signature_of(args), signature_of(tuple(kwargs.items())))
                return aten.copy_.default(args[0], facts.functional(*args, **kwargs))
        decomposition = None if facts.lower else _torch.decomposition_of(op)
        if decomposition and not facts.draws:
            with self:
                if (result := decomposition(*args, **kwargs)) is not NotImplemented:
                    return result
        pairs = tuple(kwargs.items())
        passed = facts.passed if facts.lower else frozenset()
        signature = (
            signature_of(args, passed),
            signature_of(pairs, passed),
            torch.get_default_dtype(),
        )
        layouts, is_list, work = results_of(op, Call(signature, args, kwargs))
        is_fused = facts.lower and work <= _MOST_WORK
        if not is_fused and (self.open or facts.writes or facts.draws):
            why = "is too large to gain" if facts.lower else "cannot be fused"
            raise Unfusable(f"{op.name()} {why}")
        self.has_drawn |= facts.draws
        if is_fused and (found := _MATRICES.get(op)):
            args = _laid_out(args, *found)
        target = args[0].place.buffer if facts.writes else None

        def operand(key: Any, value: Any) -> Any:
            if type(value) in (list, tuple):
                return tuple([operand(None, x) for x in value])
            if not (isinstance(value, Tensor) or (is_fused and is_passed(key, value, passed))):
                return value
            view = self.view_of(value)
            overlaps = key != 0 and view.buffer == target
            return self.copy_of(view) if overlaps or (view.shifts and not is_fused) else view

        given = tuple([operand(i, x) for i, x in enumerate(args)])
        named = tuple([(key, operand(key, x)) for key, x in pairs])
        outputs = given[:1] if facts.writes else tuple([self.new(*layout) for layout in layouts])
        step: Any = Compute if is_fused else Unfused
        self.add(step(facts.lower if is_fused else op, outputs, given, named))
        if facts.writes:
            return args[0]
        devices = (x.device for x in tensors if not x.is_cpu)
        self.devices.add(device := kwargs.get("device") or next(devices, _CPU))
        results = [traced(view, device) for view in outputs]
        return tuple(results) if is_list else results[0] if results else None

    def copy_of(self, view: View) -> View:
        self.add(Compute(operators.copy, (own := self.new(view.dtype, view.shape),), (view,)))
        return own


_CPU = torch.device("cpu")
# For a product: the position of a matrix, and its dimension that the result's rows run along.
_MATRICES = {aten.mv.default: (0, 0), aten.addmv.default: (1, 0)}
_MATRICES |= {aten.mm.default: (1, 1), aten.addmm.default: (2, 1)}


def _laid_out(args: Any, position: int, dim: int) -> Any:
    """With a captured matrix copied so that this dimension is contiguous."""
    if type(matrix := args[position]) is Traced or matrix.stride(dim) == 1:
        return args
    matrix = matrix.transpose(dim, 1).contiguous().transpose(dim, 1)
    return *args[:position], matrix, *args[position + 1 :]
