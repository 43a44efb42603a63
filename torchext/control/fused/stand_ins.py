"""The recording of one loop, with a stand-in for each value of the batch that it meets."""

from collections.abc import Iterable, Iterator
from types import CellType, CodeType, FunctionType
from typing import Any

import torch
from torch import Tensor

from torchext import _torch
from torchext.control.eager import per_example
from torchext.control.eager import run as eager
from torchext.control.eager.foreign import Converted
from torchext.control.eager.per_example import KINDS, PerExampleScalar
from torchext.control.fused import entry, program
from torchext.control.fused.flow import DEAD, Flow
from torchext.control.fused.numbers import Number, Real
from torchext.control.fused.program import Plan, Unfusable, Unfused
from torchext.control.fused.recording import Traced, traced
from torchext.core.containers import UNBOUND, contents
from torchext.core.native import C

# With fewer iterations, a loop takes less time than its recording.
_FEWEST_ROUNDS = 8


class Part(Flow):
    def __init__(self, run: eager.Run, plan: Plan) -> None:
        super().__init__(plan, may_draw=True)
        self.run, self.reads = run, set[Any]()
        # By a buffer: the tensor of the batch that it stands for.
        self.inputs: dict[int, Tensor] = {}
        # By their ids: a value and its stand-in, and what the loop starts with by its stand-in.
        self._met: dict[int, tuple[Any, Any]] = {}
        self.originals: dict[int, Any] = {}

    def given_at_first(self, values: Iterable[Any]) -> list[Any]:
        stand_ins = [*map(self.met, values)]
        self.originals = {id(stand_in): value for value, stand_in in self._met.values()}
        return stand_ins

    def met(self, value: Any, name: str = "") -> Any:
        self.reads.add(name)
        if id(value) not in self._met:
            self._met[id(value)] = value, value  # A container may hold itself.
            self._met[id(value)] = value, self._stand_in(value)
        return self._met[id(value)][1]

    def _stand_in(self, value: Any) -> Any:
        kind = type(value)
        if kind is PerExampleScalar and value.kind:
            return Number(value.kind, self.view_of(self._input(value.tensor)))
        objects = self.run.objects
        if kind in KINDS or id(value) in objects.unordered or objects.aliases.has_others(value):
            raise Unfusable("it uses an object that is another in each example")
        if kind is Converted or value is eager.DEAD:
            return self.met(value.__wrapped__) if kind is Converted else DEAD
        if isinstance(value, Tensor) and C.level_of(value):
            return self._input(value)
        if isinstance(value, dict | set | frozenset) and any(self.met(x) is not x for x in value):
            raise Unfusable("a tensor is used as a key")
        members = C.members_of(C.note_read(value))
        if not (members and any(self.met(x) is not x for x in members)):
            return value
        if kind is dict:
            return {key: self.met(x) for key, x in value.items()}
        if kind is list or (issubclass(kind, tuple) and per_example.is_rebuilt(kind)):
            return per_example.like(value, [*map(self.met, value)])
        raise Unfusable(f"it uses a {kind.__name__} of tensors that differ between the examples")

    def _input(self, tensor: Tensor) -> Any:
        if type(tensor) not in per_example.TENSORS or vars(tensor) or tensor.is_nested:
            raise Unfusable("it uses a tensor of a subclass, or one with attributes")
        info = self.run.merge_info(tensor)
        if tensor.layout is not torch.strided or (
            info and info.invalid & {"requires_grad", "__class__"}
        ):
            raise Unfusable("it uses a tensor that is sparse, or of another kind in each example")
        if not C.varies(tensor):
            return C.innermost(tensor)
        shape, requires_grad = tuple(tensor.shape), tensor.requires_grad
        with _torch.DisableModes():
            view = self.declared("mapped", tensor.dtype, shape)
            (stand_in := traced(view, tensor.device)).requires_grad_(requires_grad)
        stand_in.scope, self.inputs[view.buffer] = None, tensor
        self.buffers[view.buffer].is_joined = bool(info)
        self.devices.add(tensor.device)
        self.has_relaid |= not tensor.is_contiguous() or bool(info and info.noncontiguous)
        return stand_in

    def release(self) -> None:
        """An input that lived on would also forbid writes to a result."""
        super().release()
        self.inputs, self._met, self.originals = {}, {}, {}

    def adapted(self, function: FunctionType) -> FunctionType:
        def cell_for(cell: CellType) -> CellType:
            value = self.met(contents(cell))
            return cell if value is contents(cell) else CellType(value)

        for name in _global_names(function.__code__):
            if self.met(value := function.__globals__.get(name), name) is not value:
                raise Unfusable(f"the global `{name}` differs between the examples")
        closure = function.__closure__ and tuple(map(cell_for, function.__closure__))
        defaults = self.met(function.__defaults__)
        made = FunctionType(function.__code__, function.__globals__, None, defaults, closure)
        made.__kwdefaults__ = self.met(function.__kwdefaults__)
        return made

    def stored(self, value: Any) -> Any:
        """`value`, with an `Output` for each part that the kernel computes."""
        if value is DEAD:
            return Output(eager.DEAD)
        if id(value) in self.originals or type(value) in per_example.SCALARS or value is UNBOUND:
            return Output(self.originals.get(id(value), value))
        if isinstance(value, tuple) and per_example.is_rebuilt(type(value)):
            return per_example.like(value, [*map(self.stored, value)])
        if type(value) is Number and value.kind is not Real:
            return Output(value, entry.kept(self, value.place))
        if type(value) is not Traced:
            raise Unfusable("it leaves an object, or a number whose type differs, in a variable")
        if value.dim() and (self.has_relaid or not program.is_contiguous(value.place)):
            raise Unfusable("it leaves a tensor that may not be contiguous")
        return Output(value, entry.stored(self, value)[0])

    def check(self) -> None:
        if not self.inputs or self.longest < _FEWEST_ROUNDS:
            raise Unfusable("it is too short to gain, or the same for all examples")
        if self.has_relaid and self.has_reshaped:
            raise Unfusable("what is a view may depend on the strides of a tensor")
        if self.has_drawn:
            # If the batch then split, the draws could not be made again.
            raise Unfusable("it draws, and the rest of the function is not fused")
        if step := next((x for x in self.steps if type(x) is Unfused), None):
            raise Unfusable(f"{step.op.name()} cannot be fused, or is too large to gain")


class Output:
    """A variable's value after the loop, with its rows' place if the kernel computes it."""

    def __init__(self, value: Any, place: program.View | None = None) -> None:
        self.value, self.place = value, place


def _global_names(code: CodeType) -> Iterator[str]:
    """Attributes are among them."""
    yield from code.co_names
    for inner in code.co_consts:
        if type(inner) is CodeType:
            yield from _global_names(inner)
