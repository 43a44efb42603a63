"""Python values that differ between the examples. See Note [Rejoining]."""

import array
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from torchext.control.eager.run import thread
from torchext.core.native import C

# The types that a `PerExampleScalar` may hold.
SCALARS = (bool, int, float, complex, str, type(None))
TENSORS = (Tensor, nn.Parameter)

_CODES = {bool: ("b", torch.bool), int: ("q", torch.int64), float: ("d", torch.float64)}
_KINDS = {dtype: kind for kind, (_, dtype) in _CODES.items()}


class PerExampleValue:
    """A value that is not the same in every example. `numbers.py` gives it Python's operators.

    Code that cannot be converted and asks for the value itself gets it if the examples agree, and
    otherwise splits the batch.
    """

    __slots__ = ()
    # So that NumPy leaves an operation to us.
    __array_ufunc__ = None

    def concretize(self) -> Any:
        raise NotImplementedError


class PerExampleScalar(PerExampleValue):
    """A number, a string or None. Operations on it are Python's own, made once for each example."""

    __slots__ = ("table", "tensor")

    def __init__(self, tensor: Tensor, table: Sequence[Any] | None = None) -> None:
        """`tensor` has no dimensions. It holds the values, or else their indices in `table`."""
        self.tensor, self.table = tensor, table
        if run := thread.run:
            run.has_per_example = True

    @property
    def kind(self) -> type | None:
        """The Python type of the values if the tensor holds them, and None if `table` does."""
        return _KINDS[self.tensor.dtype] if self.table is None else None

    def column(self, examples: C.Examples, position: int) -> list[Any]:
        held = examples.read(position)
        return held if self.table is None else list(map(self.table.__getitem__, held))

    def values(self) -> list[Any]:
        return self.column(C.examples_of([self.tensor]), 0)

    def concretize(self) -> Any:
        if self.table is None:
            return self.tensor.item()
        examples = C.examples_of([self.tensor])
        firsts: dict[Any, int] = {}
        values = self.column(examples, 0)
        groups = [firsts.setdefault(identity(x), i) for i, x in enumerate(values)]
        return values[int(_tensor_of(examples, int, groups))]

    def __bool__(self) -> bool:
        return bool(self.tensor) if self.table is None else bool(apply(bool, self))


class PerExampleChoice(PerExampleValue):
    """One of a few values that cannot be merged. A use of it forks again."""

    __slots__ = ("options", "which")

    def __init__(self, which: PerExampleScalar, options: Sequence[Any]) -> None:
        self.which, self.options = which, options

    def concretize(self) -> Any:
        option = self.options[self.which.concretize()]
        return option.concretize() if isinstance(option, PerExampleValue) else option


def is_scalar(value: Any) -> bool:
    return type(value) is PerExampleScalar or isinstance(value, SCALARS)


def is_integer(value: Any) -> bool:
    return type(value) is int or (type(value) is PerExampleScalar and value.kind is int)


def identity(scalar: Any) -> Any:
    """A key that tells apart all distinguishable scalars, such as 1 and 1.0, or 0.0 and -0.0."""
    return type(scalar), repr(scalar)


def read(tensor: Tensor) -> Any:
    """`tensor.item()`, as a `PerExampleScalar` if it may differ between the examples."""
    is_representable = not tensor.is_complex() and tensor.dtype is not torch.uint64
    if tensor.numel() != 1 or not is_representable or not C.varies(tensor):
        return tensor.item()
    kind = float if tensor.is_floating_point() else bool if tensor.dtype is torch.bool else int
    constant = tensor.detach().reshape(()) if tensor.dim() else tensor.detach()
    return PerExampleScalar(constant.to("cpu", _CODES[kind][1], copy=True))


def constant(scalar: Any) -> PerExampleScalar:
    """A `PerExampleScalar` that is `scalar` in every example."""
    if (kind := type(scalar)) in _CODES and (kind is not int or abs(scalar) < 1 << 63):
        return PerExampleScalar(torch.scalar_tensor(scalar, dtype=_CODES[kind][1], device="cpu"))
    return PerExampleScalar(torch.zeros((), dtype=torch.int64, device="cpu"), [scalar])


def _tensor_of(examples: C.Examples, kind: type, values: Any) -> Tensor:
    code, dtype = _CODES[kind]
    return examples.wrap(lambda: torch.frombuffer(array.array(code, values), dtype=dtype))


def gathered(examples: C.Examples, results: list[Any]) -> Any:
    """The value that is `results[i]` in example i."""
    first, kinds = results[0], set(map(type, results))
    kind = type(first) if len(kinds) == 1 else None
    agree = (x is first or (kind in (int, str) and x == first) for x in results)
    # A float stays per example, so that a log gets an entry from each.
    if kind is not float and all(agree):
        return first
    if kind in _CODES and (kind is not int or max(map(abs, results)) < 1 << 63):
        return PerExampleScalar(_tensor_of(examples, kind, results))
    if all(issubclass(each, SCALARS) for each in kinds):
        return PerExampleScalar(indices(examples).tensor, results)
    if kind in (tuple, list) and len(set(map(len, results))) == 1:
        return kind(gathered(examples, list(column)) for column in zip(*results))
    assert thread.run
    reason = f"a call gives another {type(first).__name__} in each example"
    thread.run.regroup(reason, "Compute it with torch operators")


def indices(examples: C.Examples) -> PerExampleScalar:
    """0 in the first example, 1 in the next, and so on."""
    return PerExampleScalar(_tensor_of(examples, int, range(examples.count)))


def has_slots(kind: type) -> bool:
    return any(vars(each).get("__slots__") for each in kind.__mro__)


def is_data(value: Any, *other_kinds: type) -> bool:
    """Whether `value` is made of scalars and `other_kinds`, in tuples, lists and dicts."""
    if isinstance(value, tuple | list | dict):
        items = value.values() if isinstance(value, dict) else value
        return all(is_data(item, *other_kinds) for item in items)
    return isinstance(value, (PerExampleScalar, *SCALARS, *other_kinds))


def per_example_in(value: Any) -> Iterator[PerExampleValue]:
    """Yields the per-example values in nested tuples, lists, dicts and slices."""
    waiting, seen = [value], set()
    while waiting:
        value = waiting.pop()
        if isinstance(value, PerExampleValue):
            yield value
        elif isinstance(value, tuple | list | dict) and id(value) not in seen:
            seen.add(id(value))
            waiting += reversed(value.values() if isinstance(value, dict) else value)
        elif type(value) is slice:
            waiting += (value.start, value.stop, value.step)


def occurs_in(value: Any) -> bool:
    return next(per_example_in(value), None) is not None


def substituted(value: Any, replace: Callable[[Any], Any]) -> Any:
    """`value`, with `replace` applied to each `PerExampleValue`. Only their parents are copied."""
    if isinstance(value, PerExampleValue):
        return replace(value)
    if not occurs_in(value):
        return value
    if type(value) is slice:
        return slice(*substituted((value.start, value.stop, value.step), replace))
    if isinstance(value, dict):
        return {key: substituted(item, replace) for key, item in value.items()}
    return like(value, [substituted(item, replace) for item in value])


def like(sequence: Any, items: list[Any]) -> Any:
    """`items` in a tuple, a named tuple or a list of the type of `sequence`."""
    return sequence._make(items) if hasattr(sequence, "_make") else type(sequence)(items)


def unbatch(value: Any, *also: Tensor) -> tuple[C.Examples, list[Any]]:
    """The examples of `value` and `also`, and `value` in each. It must hold no choice."""
    found: list[Any] = list(per_example_in(value))
    examples = C.examples_of([*(x.tensor for x in found), *also])
    columns = {id(x): x.column(examples, i) for i, x in enumerate(found)}

    def for_example(i: int) -> Any:
        return substituted(value, lambda x: columns[id(x)][i])

    return examples, list(map(for_example, range(examples.count)))


def apply(function: Callable[..., Any], *args: Any) -> Any:
    """Calls `function` for each example. The arguments are `PerExampleScalar`s and constants."""
    found = [x for x in args if type(x) is PerExampleScalar]
    examples = C.examples_of([x.tensor for x in found])
    columns = (x.column(examples, i) for i, x in enumerate(found))
    given = [next(columns) if type(x) is PerExampleScalar else itertools.repeat(x) for x in args]
    try:
        results = list(map(function, *given))
    except Exception:
        examples.note_error()
        raise
    return gathered(examples, results)


def of_first(value: Any) -> Any:
    """`value` as the first example has it, for the message of an error."""

    def pick(x: Any) -> Any:
        if type(x) is not PerExampleScalar:
            return of_first(x.options[pick(x.which)])
        # If the error is caught, each example must see its own.
        C.examples_of([x.tensor]).note_error()
        return x.values()[0]

    return substituted(value, pick)


def concretize(value: Any) -> Any:
    """`value` with plain values for per-example ones. Splits the batch if the examples disagree."""
    return substituted(value, lambda x: concretize(x.concretize()))


def resolve_choice(value: Any) -> Any:
    return concretize(value) if type(value) is PerExampleChoice else value
