"""What an operator's schema says of it, and the layouts of a call's results. All is cached."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchext import _torch
from torchext._torch import OpOverload
from torchext.control.fused import operators, program
from torchext.control.fused.program import NUMBERS, Unfusable
from torchext.core import trees

aten = torch.ops.aten

# "power" stands for an exponent, unless it is a usual one.
_ALSO_PASSED: dict[Any, set[Any]] = {
    "pow": {"power"},
    aten.randint.default: {0},
    aten.randint.low: {0, 1},
}
_INDEXING = ("index", "gather", "scatter", "embedding")


class Facts(NamedTuple):
    refusal: str
    lower: Callable[..., str] | None
    reshapes: bool
    is_composite: bool
    is_view: bool
    writes: bool
    draws: bool
    # The form of an in-place operator that returns a new tensor.
    functional: _torch.OpOverloadPacket | None
    # The position of the flag under which it writes, though its schema does not say so.
    updates: int | None
    # The positions and names of the arguments whose numbers the kernel is passed.
    passed: frozenset[Any]


@functools.cache
def facts_of(op: OpOverload) -> Facts:
    name, overload, schema = (
        _torch.base_name_of(op),
        _torch.overload_name_of(op),
        _torch.schema_of(op),
    )
    names = [x.name for x in schema.arguments]
    written = [x.name for x in schema.arguments if x.alias_info and x.alias_info.is_write]
    refusal = ""
    if op.namespace not in ("aten", "prims") or written not in ([], names[:1]):
        refusal = f"{op.name()} may have effects of its own"
    elif name.startswith("as_strided"):
        refusal = f"{op.name()} reads a tensor's layout"
    kinds = "Tensor", "number", "Optional[number]", "float"
    takes_number = [str(x.type) in kinds and x.name != "ord" for x in schema.arguments]
    passed = {key for i, x in enumerate(names) if takes_number[i] for key in (i, x)}
    stem = f"__{name[3:]}" if name.startswith("__i") else name[:-1]
    functional = getattr(aten, stem, None) if written else None
    return Facts(
        refusal,
        operators.LOWERINGS.get(f"{name}.{overload}", operators.LOWERINGS.get(name))
        if op.namespace == "aten"
        else None,
        torch.Tag.inplace_view in op.tags,
        op.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd),
        (op.is_view and name != "lift_fresh") or name == "_unsafe_view",
        bool(written),
        torch.Tag.nondeterministic_seeded in op.tags,
        functional,
        names.index("training") if "training" in names and "running_mean" in names else None,
        frozenset(passed | _ALSO_PASSED.get(op if name == "randint" else name, set())),
    )


def is_passed(key: Any, value: Any, passed: frozenset[Any]) -> bool:
    is_special = key == 1 and "power" in passed and value in operators.POWERS
    return key in passed and type(value) in NUMBERS and not is_special


class _Like(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]


def signature_of(values: Any, passed: frozenset[Any] = frozenset()) -> tuple[Any, ...]:
    """All that the results' layouts depend on, of arguments or of pairs with their names."""
    found: list[Any] = []
    for key, value in enumerate(values):
        if isinstance(value, Tensor):
            found.append(_Like(value.dtype, value.shape, value.stride()))
        elif type(value) in (list, tuple):
            is_named = type(value) is tuple and len(value) == 2 and value[0] in passed
            own = is_named and type(value[0]) is str and is_passed(value[0], value[1], passed)
            found.append((value[0], _rough(value[1])) if own else signature_of(value))
        elif type(value) in NUMBERS:
            found.append(
                _rough(value) if is_passed(key, value, passed) else _Exactly(type(value), value)
            )
        else:
            found.append(value)
    return tuple(found)


def _rough(number: float) -> tuple[type, bool, int]:
    """Enough of a number to tell whether it fits in a dtype."""
    bits = number.bit_length() if type(number) is int else math.frexp(number)[1]
    return type(number), number < 0, max(bits, 7)


class _Exactly(NamedTuple):
    """1 and 1.0 are equal, and promote differently."""

    kind: type
    value: Any


def _stand_in(value: Any, fill: int = 1, device: str = "cpu") -> Any:
    if type(value) is _Like:
        size = program.extent(value.shape, value.strides)
        return torch.full((size,), fill, dtype=value.dtype, device=device).as_strided(*value[1:])
    if type(value) is _Exactly:
        return value.value
    if type(value) is torch.device:
        return torch.device(device)
    return tuple(_stand_in(x, fill, device) for x in value) if type(value) is tuple else value


@functools.lru_cache(4096)
def viewed(op: OpOverload, args: Any, kwargs: Any) -> tuple[list[Any], bool]:
    given = _stand_in(args, device="meta")
    result = op(*given, **dict(_stand_in(kwargs)))
    views = trees.tensors_in(result)
    if any(x.dtype != given[0].dtype or x.is_neg() for x in views):
        raise Unfusable(f"{op.name()} reads a tensor's bits in another way")
    return [(tuple(x.shape), x.stride(), x.storage_offset()) for x in views], result is not views[0]


@functools.lru_cache(4096)
def check_write(op: OpOverload, args: Any, kwargs: Any) -> None:
    """A copy would accept a wider result, which an in-place operator refuses."""
    with _torch.DisableModes():
        op(*_stand_in(args, device="meta"), **dict(_stand_in(kwargs, device="meta")))


class Call:
    """Equal to any other with its signature."""

    def __init__(self, signature: Any, args: Any, kwargs: Any) -> None:
        self.signature, self.args, self.kwargs = signature, args, kwargs

    def __hash__(self) -> int:
        return hash(self.signature)

    def __eq__(self, other: Any) -> bool:
        return bool(self.signature == other.signature)


@functools.lru_cache(4096)
def results_of(op: OpOverload, call: Call) -> tuple[list[_Like], bool, int]:
    """Their layouts, whether there are several, and the work. torch's kernel checks the call."""
    args, pairs = signature_of(call.args), signature_of(tuple(call.kwargs.items()))
    call.args = call.kwargs = None
    if {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {
        *op.tags
    } and "index" not in op.name():
        raise Unfusable(f"{op.name()} reads a value that differs between the examples")
    fill = 0 if any(word in op.name() for word in _INDEXING) else 1
    device = "cpu" if facts_of(op).lower else "meta"
    given = _stand_in(args, fill, device)
    with torch.random.fork_rng([]):
        result = op(*given, **dict(_stand_in(pairs, fill, device)))
    results = result if isinstance(result, tuple | list) else [] if result is None else [result]
    if not all(isinstance(x, Tensor) for x in results):
        raise Unfusable(f"{op.name()} returns what is no tensor")
    # Indexing touches only what it picks.
    touched = results if fill == 0 else [*results, *trees.tensors_in(given)]
    work = max(x.numel() for x in touched)
    if op.name().endswith("mm"):
        work = results[0].numel() * given[-1].shape[-2]
    layouts = [_Like(x.dtype, tuple(x.shape), x.stride()) for x in results]
    return layouts, results is result, work
