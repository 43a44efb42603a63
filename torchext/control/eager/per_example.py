"""Python values that differ between the examples. See Note [Rejoining]."""

import copy
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from torchext.control.eager.changes import Entry
from torchext.control.eager.run import active, new
from torchext.core.containers import UNBOUND
from torchext.core.native import C

# The types that a `PerExampleScalar` may hold.
SCALARS = (bool, int, float, complex, str, type(None))
TENSORS = (Tensor, nn.Parameter)

_DTYPES = {bool: torch.bool, int: torch.int64, float: torch.float64}
_KINDS = {dtype: kind for kind, dtype in _DTYPES.items()}


class PerExampleValue:
    """A value that is not the same in every example. `numbers.py` gives it Python's operators.

    C code that asks for the value itself gets it if the examples agree, and otherwise splits the
    batch.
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
        active().has_per_example = True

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
        which, cases = cases_of(self)
        return cases[int(which)]

    def __bool__(self) -> bool:
        return bool(self.tensor) if self.table is None else bool(apply(bool, self))


class PerExampleChoice(PerExampleValue):
    """One of some values that cannot be merged. Each is valid only for the examples that have it.

    In a dict, an option of `UNBOUND` means that those examples lack the key.
    """

    __slots__ = ("is_partial", "options", "which")

    def __init__(self, which: PerExampleScalar, options: Sequence[Any]) -> None:
        self.which, self.options = which, options
        self.is_partial = id(UNBOUND) in map(id, options)

    def concretize(self) -> Any:
        return resolved(bound(self.options[self.which.concretize()]))


class OptionalItems(PerExampleValue):
    """Stands last in a list for items that only some examples have. It is never changed."""

    __slots__ = ("entries",)

    def __init__(self, entries: Sequence[tuple[Any, Any]]) -> None:
        """Each entry is whether an example has the item, and the item."""
        self.entries = entries

    def cases(self) -> tuple[Any, list[list[Any]]]:
        """The distinct lists of items that the examples have, and each example's index in those."""
        masks = list({id(x): x for x, _ in self.entries if x is not True}.values())
        examples = C.examples_of([x.tensor for x in masks])
        patterns = list(zip(*(examples.read(i) for i in range(len(masks)))))
        which, distinct = numbered(examples, patterns)
        having = ({id(x) for x, has in zip(masks, pattern) if has} for pattern in distinct)
        return which, [[x for m, x in self.entries if m is True or id(m) in has] for has in having]

    def concretize(self) -> Any:
        which, cases = self.cases()
        return cases[int(which)]


KINDS = frozenset((PerExampleScalar, PerExampleChoice, OptionalItems))
# What a tuple, a list, a deque, a dict or a slice holds, or None; and all that it holds at any
# depth other than those, which then count as read.
members_of, leaves_of = C.members_of, C.leaves_of
# Whether it is a list or a deque whose length differs between the examples.
is_ragged = C.is_ragged


def bound(value: Any) -> Any:
    if value is UNBOUND:
        reason = "a variable is read that only some examples have assigned"
        active().regroup(reason, "Assign it before the branch")
    return value


def entries_of(items: list[Any]) -> list[tuple[Any, Any]]:
    """For each item that any example has: whether an example has it, and the item."""
    if not is_ragged(items):
        return [(True, item) for item in items]
    return [*((True, item) for item in items[:-1]), *items[-1].entries]


def from_entries(entries: list[tuple[Any, Any]]) -> list[Any]:
    entries = [entry for entry in entries if entry[0] is not False]
    certain = next((i for i, (has, _) in enumerate(entries) if has is not True), len(entries))
    items = [item for _, item in entries[:certain]]
    return [*items, OptionalItems(entries[certain:])] if entries[certain:] else items


def is_borrowed(tensor: Tensor) -> bool:
    """Whether the examples share it, and an array or a file may: a write there is no operator."""
    if C.varies(tensor) or type(plain := C.innermost(tensor)) not in TENSORS:
        return False
    return plain.is_cpu and not plain.untyped_storage().resizable()


def is_scalar(value: Any) -> bool:
    return type(value) is PerExampleScalar or issubclass(type(value), SCALARS)


def is_integer(value: Any) -> bool:
    return type(value) is int or (type(value) is PerExampleScalar and value.kind is int)


def identity(scalar: Any) -> Any:
    """A key that tells apart all distinguishable scalars, such as 1 and 1.0, or 0.0 and -0.0."""
    return type(scalar), repr(scalar)


def read(tensor: Tensor) -> Any:
    """`tensor.item()`, as a `PerExampleScalar` if it differs between the examples."""
    if tensor.numel() != 1 or not C.varies(tensor) or not active().level:
        return tensor.item()
    examples = C.examples_of([tensor])
    return gathered(examples, examples.read(0))


def held_kind(scalar: Any) -> type | None:
    """The type of a scalar, if a tensor holds it or could."""
    if (kind := type(scalar)) is PerExampleScalar:
        return scalar.kind
    return kind if kind in _DTYPES and (kind is not int or abs(scalar) < 1 << 63) else None


def gathered(examples: C.Examples, results: list[Any]) -> Any:
    """The value that is `results[i]` in example i."""
    first, kinds = results[0], set(map(type, results))
    kind = type(first) if len(kinds) == 1 else None
    if kind in (bool, int, float, str, bytes):
        is_signed_zero = kind is float and not first and len(set(map(repr, results))) > 1
        if results.count(first) == len(results) and not is_signed_zero:
            return first
        if kind in _DTYPES and (kind is not int or max(map(abs, results)) < 1 << 63):
            return PerExampleScalar(examples.wrap(results))
    if all(x is first for x in results):
        return first
    if all(issubclass(each, SCALARS) for each in kinds):
        return PerExampleScalar(indices(examples).tensor, results)
    if kind in (tuple, list) and len(set(map(len, results))) == 1:
        return new(kind(gathered(examples, list(column)) for column in zip(*results)))
    which, options = numbered(examples, results, id)
    return PerExampleChoice(which, options)


def indices(examples: C.Examples) -> PerExampleScalar:
    """0 in the first example, 1 in the next, and so on."""
    return PerExampleScalar(examples.wrap(list(range(examples.count))))


def numbered(examples: C.Examples, values: list[Any], key: Any = None) -> tuple[Any, list[Any]]:
    """Each example's index among the distinct ones of `values`, and those."""
    keys = list(map(key, values)) if key else values
    distinct = dict(zip(keys, values))
    if len(distinct) == 1:
        return 0, values[:1]
    places = dict(zip(distinct, itertools.count()))
    which = PerExampleScalar(examples.wrap(list(map(places.__getitem__, keys))))
    return which, list(distinct.values())


def cases_of(value: Any) -> tuple[Any, list[Any]]:
    """`numbered`, for what a `PerExampleValue` is in the examples of the open subset."""
    if type(value) is OptionalItems:
        return value.cases()
    scalar = value.which if type(value) is PerExampleChoice else value
    examples = C.examples_of([scalar.tensor])
    key = None if scalar.kind in (int, bool) else identity
    which, cases = numbered(examples, scalar.column(examples, 0), key)
    return which, cases if scalar is value else [value.options[i] for i in cases]


def selected(which: Any, options: list[Any]) -> Any:
    """`options[which]`, where `which` may differ."""
    if type(which) is int:
        return options[which]
    if all(issubclass(type(x), SCALARS) for x in options):
        return apply(options.__getitem__, which)
    return options[0] if all(x is options[0] for x in options) else PerExampleChoice(which, options)


def has_slots(kind: type) -> bool:
    return any(vars(each).get("__slots__") for each in kind.__mro__)


def is_data(value: Any, *other_kinds: type) -> bool:
    """Whether `value` is made of scalars and `other_kinds`, in containers."""
    kinds = PerExampleScalar, *SCALARS, *other_kinds
    return all(issubclass(type(x), kinds) for x in leaves_of(value))


def per_example_in(value: Any) -> list[PerExampleValue]:
    return [x for x in leaves_of(value) if type(x) in KINDS]


def occurs_in(value: Any) -> bool:
    return not KINDS.isdisjoint(map(type, leaves_of(value)))


def substituted(value: Any, replace: Callable[[Any], Any]) -> Any:
    """`value`, with `replace` applied to each `PerExampleValue`. Only their parents are copied.

    It may give a list of items for `OptionalItems`, and `UNBOUND` for a dict's missing entry.
    """
    if type(value) in KINDS:
        return bound(replace(value))
    if type(value) in TENSORS or not occurs_in(value):
        return value
    if isinstance(value, dict):
        copied = copy.copy(value)
        for key, item in dict.items(value):
            own = replace(item) if type(item) in KINDS else substituted(item, replace)
            Entry(copied, key, copied).set(own)
        return new(copied)
    members: Any = members_of(value)
    items = [substituted(item, replace) for item in members]
    if type(members[-1]) is OptionalItems and items[-1] is not members[-1]:
        items[-1:] = items[-1]
    return slice(*items) if type(value) is slice else like(value, items)


def is_rebuilt(kind: type) -> bool:
    """Whether `like` can make a tuple of this type."""
    return kind is tuple or hasattr(kind, "_make") or hasattr(kind, "n_fields")


def like(sequence: Any, items: list[Any]) -> Any:
    """`items` in a tuple, a named tuple or a list of the type of `sequence`."""
    return sequence._make(items) if hasattr(sequence, "_make") else type(sequence)(items)


def unbatch(value: Any, *also: Tensor) -> tuple[C.Examples, list[Any]]:
    """The examples of `value` and `also`, and `value` in each. It must hold no choice."""
    found: list[Any] = per_example_in(value)
    examples = C.examples_of([*(x.tensor for x in found), *also])
    columns = {id(x): x.column(examples, i) for i, x in enumerate(found)}

    def for_example(i: int) -> Any:
        return substituted(value, lambda x: columns[id(x)][i])

    return examples, list(map(for_example, range(examples.count)))


def apply(function: Callable[..., Any], *args: Any) -> Any:
    """Calls `function` for each example. The arguments are `PerExampleScalar`s and constants."""
    places = [i for i, x in enumerate(args) if type(x) is PerExampleScalar]
    examples = C.examples_of([args[i].tensor for i in places])
    given: list[Any] = list(map(itertools.repeat, args))
    for position, i in enumerate(places):
        given[i] = args[i].column(examples, position)
    try:
        results = list(map(function, *given))
    except Exception:
        examples.note_error()
        raise
    return gathered(examples, results)


def of_first(value: Any) -> Any:
    """`value` as the first example has it, for the message of an error."""

    def pick(x: Any) -> Any:
        which, cases = cases_of(x)
        if type(which) is not int:
            # If the error is caught, each example must see its own.
            C.examples_of([which.tensor]).note_error()
        return of_first(cases[0])

    return substituted(value, pick)


def concretize(value: Any) -> Any:
    """`value` with plain values for per-example ones. Splits the batch if the examples disagree."""
    return substituted(value, lambda x: concretize(x.concretize()))


def resolved(value: Any) -> Any:
    """The same, but not for what `value` holds."""
    return value.concretize() if type(value) in KINDS else value
