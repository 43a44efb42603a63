"""Proxies for values that are costly to make and may never be needed."""

import copy
import dataclasses
import math
import operator
import threading
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable
from types import BuiltinFunctionType
from typing import Any, Generic, TypeVar, final

from torchext.amp.region import casting
from torchext.core import rerun
from torchext.core.native import C

T = TypeVar("T")

# Libraries and notebooks probe any object for names like these, which must not build it.
_PROBES = ("__", "_repr_", "_ipython_")

# An OrderedDict keeps an order of its own, so it comes before dict.
_BUILT_IN: tuple[Any, ...] = (OrderedDict, dict, list, tuple)


class _Cell:
    """The cache that a proxy shares with its copies. It is built once `factory` is None."""

    def __init__(self, factory: Callable[[], Any], source: str) -> None:
        # Every use shares the value, so a first use under `no_grad` must not cost it its history.
        states = rerun.grad_modes(), rerun.default_device(), casting()
        self.factory: Callable[[], Any] | None = rerun.bind(factory, *states)
        self.source = source
        # The first use may be inside a transform, but the value belongs to the caller of `lazy`.
        self.frame = C.current_frame()
        self.value: Any = None
        self.building = False
        self.lock = threading.RLock()

    def get(self) -> Any:
        if self.factory is not None:
            with self.lock:
                if self.factory is not None:
                    self.value = self._build(self.factory)
                    self.factory = self.frame = None
        return self.value

    def _build(self, factory: Callable[[], Any]) -> Any:
        if self.building:
            raise RecursionError(f"the factory of {self.source!r} needs its own value")
        try:
            self.building = True
            here = C.current_frame() is None and self.frame is None
            value = factory() if here else C.run_in_frame(self.frame, factory, ())
            if isinstance(value, Lazy):
                self.factory = value.realize  # If the inner one fails, only it is retried.
                value = value.realize()
            return value
        except Exception as error:
            # Not the factory's own type: `hasattr` swallows an AttributeError, a loop a
            # StopIteration, and a tensor's operators a TypeError.
            raise RuntimeError(
                f"could not build the lazy value {self.source!r}: {type(error).__name__}: {error}"
            ) from error
        finally:
            self.building = False


def _value_of(x: Any) -> Any:
    return x.realize() if isinstance(x, Lazy) else x


def _forward(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *operands: function(*map(_value_of, operands))


def _reflect(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda right, left: function(_value_of(left), right.realize())


def _binary(name: str) -> tuple[Callable[..., Any], Callable[..., Any], Callable[..., Any]]:
    plain, in_place = getattr(operator, f"__{name}__"), getattr(operator, f"__i{name}__")
    return _forward(plain), _reflect(plain), _forward(in_place)


@final
class Lazy(Generic[T]):
    """What `lazy` returns. Nearly any use builds the value and forwards to it."""

    __slots__ = ("__weakref__", "_lazy_cell")
    _lazy_cell: _Cell

    def __init__(self, factory: Callable[[], T], *, source: str) -> None:
        if isinstance(factory, Lazy) or not callable(factory):
            raise TypeError(
                "lazy: factory must be a function of no arguments, such as `lambda: value`, "
                f"but has type {type(factory).__name__}"
            )
        if not isinstance(source, str) or not source.strip():
            raise (ValueError if isinstance(source, str) else TypeError)(
                "lazy: source must be a non-empty string that describes the value, such as "
                f"source='weights.pt', but is {source!r}"
            )
        object.__setattr__(self, "_lazy_cell", _Cell(factory, source))

    @property
    def source(self) -> str:
        """The description given to `lazy`."""
        return self._lazy_cell.source

    def realize(self) -> T:
        """The value, built now if no call on any thread has built it yet."""
        return self._lazy_cell.get()

    def is_realized(self) -> bool:
        return self._lazy_cell.factory is None

    def unwrap(self) -> "T | Lazy[T]":
        """The value if it is built, and otherwise this proxy."""
        return self.realize() if self.is_realized() else self

    def __repr__(self) -> str:
        state = f"built: {type(self.realize()).__name__}" if self.is_realized() else "not built"
        return f"<lazy {self.source!r}, {state}>"

    def __copy__(self) -> "Lazy[T]":
        copied = object.__new__(Lazy)
        object.__setattr__(copied, "_lazy_cell", self._lazy_cell)
        return copied

    def __deepcopy__(self, memo: dict[int, Any]) -> T:
        return copy.deepcopy(self.realize(), memo)

    def __reduce__(self) -> tuple[Any, ...]:
        # Unpickles as the value itself, so the reader needs neither the factory nor torchext.
        return operator.getitem, ((self.realize(),), 0)

    def __getattr__(self, name: str) -> Any:
        # `torch.as_tensor` asks for no override, but does look for DLPack.
        if name.startswith(_PROBES) and not name.startswith("__dlpack"):
            raise AttributeError(f"{self!r} does not forward {name}: use .realize().{name}")
        return getattr(self.realize(), name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(Lazy):
            raise AttributeError(f"{name} belongs to {self!r}: set .realize().{name} instead")
        setattr(self.realize(), name, value)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return _value_of(self)(*args, **kwargs)

    def __setitem__(self, key: Any, item: Any) -> None:
        _value_of(self)[_value_of(key)] = item

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        import numpy

        return (numpy.array if copy else numpy.asarray)(self.realize(), dtype)

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        args, kwargs = realize_all((args, kwargs or {}))
        return func(*args, **kwargs)

    # Python looks these up on the type, so `__getattr__` never sees them.
    __add__, __radd__, __iadd__ = _binary("add")
    __sub__, __rsub__, __isub__ = _binary("sub")
    __mul__, __rmul__, __imul__ = _binary("mul")
    __matmul__, __rmatmul__, __imatmul__ = _binary("matmul")
    __truediv__, __rtruediv__, __itruediv__ = _binary("truediv")
    __floordiv__, __rfloordiv__, __ifloordiv__ = _binary("floordiv")
    __mod__, __rmod__, __imod__ = _binary("mod")
    __lshift__, __rlshift__, __ilshift__ = _binary("lshift")
    __rshift__, __rrshift__, __irshift__ = _binary("rshift")
    __and__, __rand__, __iand__ = _binary("and")
    __or__, __ror__, __ior__ = _binary("or")
    __xor__, __rxor__, __ixor__ = _binary("xor")
    __pow__, __rpow__, __ipow__ = _forward(pow), _reflect(pow), _forward(operator.ipow)
    __divmod__, __rdivmod__ = _forward(divmod), _reflect(divmod)
    __eq__, __ne__, __hash__ = _forward(operator.eq), _forward(operator.ne), _forward(hash)
    __lt__, __le__ = _forward(operator.lt), _forward(operator.le)
    __gt__, __ge__ = _forward(operator.gt), _forward(operator.ge)
    __neg__, __pos__ = _forward(operator.neg), _forward(operator.pos)
    __abs__, __invert__ = _forward(abs), _forward(operator.invert)
    __bool__, __int__, __index__ = _forward(bool), _forward(int), _forward(operator.index)
    __float__, __complex__ = _forward(float), _forward(complex)
    __round__, __trunc__ = _forward(round), _forward(math.trunc)
    __floor__, __ceil__ = _forward(math.floor), _forward(math.ceil)
    __str__, __format__ = _forward(str), _forward(format)
    __len__, __contains__ = _forward(len), _forward(operator.contains)
    __iter__, __next__, __reversed__ = _forward(iter), _forward(next), _forward(reversed)
    __getitem__, __delitem__ = _forward(operator.getitem), _forward(operator.delitem)
    __delattr__ = _forward(delattr)
    __enter__ = _forward(lambda value: value.__enter__())
    __exit__ = _forward(lambda value, *error: value.__exit__(*error))


# torch unpacks a sequence before it looks for `__torch_function__`. So `x[rows]`, with a proxy
# for a short tensor, would mean `x[rows[0], rows[1], ...]` and give a wrong result.
C.deny_being_a_sequence(Lazy)


def lazy(factory: Callable[[], T], *, source: str) -> Lazy[T]:
    """A proxy for `factory()`, which is called at most once with success, at first use.

    `source` describes the value in messages.
    """
    return Lazy(factory, source=source)


def _is_container(x: Any) -> bool:
    return isinstance(x, _BUILT_IN) or dataclasses.is_dataclass(type(x))


class _Node:
    """A container, read and copied without its own methods, which may check or derive things."""

    def __init__(self, original: Any) -> None:
        self.original = original
        self.base: Any
        self.base = next((b for b in _BUILT_IN if isinstance(original, b)), None)
        self.items: list[Any] = []
        if isinstance(original, dict):
            self.items = [part for pair in self.base.items(original) for part in pair]
        elif self.base:
            self.items = list(self.base.__iter__(original))
        # Python's default state is slow to ask for, and these types have none.
        plain = type(original) in (dict, list, tuple)
        state: Any = None if plain else object.__getstate__(original)
        attributes, slots = state if isinstance(state, tuple) else (state, None)
        self.attributes: dict[str, Any] = dict(attributes or {})
        self.slots: dict[str, Any] = slots or {}

    def children(self) -> Iterable[Any]:
        return (*self.items, *self.attributes.values(), *self.slots.values())

    def allocate(self, *contents: Any) -> Any:
        cls = type(self.original)
        constructors = (vars(base).get("__new__") for base in cls.__mro__)
        return next(c for c in constructors if isinstance(c, BuiltinFunctionType))(cls, *contents)

    def fill(self, new: Any, replace: Callable[[Any], Any]) -> None:
        if self.attributes:
            vars(new).update({name: replace(x) for name, x in self.attributes.items()})
        for name, x in self.slots.items():
            object.__setattr__(new, name, replace(x))
        if isinstance(new, defaultdict):
            object.__setattr__(new, "default_factory", self.original.default_factory)
        if isinstance(new, dict):
            for key, x in zip(self.items[::2], self.items[1::2]):
                self.base.__setitem__(new, replace(key), replace(x))
        elif isinstance(new, list):
            list.extend(new, map(replace, self.items))


def _containers_to_copy(tree: Any) -> dict[int, _Node]:
    """Builds every proxy in `tree`. Returns the containers that lead to one, by id."""
    nodes: dict[int, _Node] = {}
    parents: defaultdict[int, list[int]] = defaultdict(list)
    affected = []
    waiting = [tree]
    while waiting:
        container = waiting.pop()
        if (key := id(container)) in nodes:
            continue
        nodes[key] = _Node(container)
        found = []
        for child in nodes[key].children():
            if isinstance(child, Lazy):
                affected.append(key)
                child = child.realize()
            if _is_container(child):
                parents[id(child)].append(key)
                found.append(child)
        waiting += reversed(found)
    to_copy = {}
    while affected:
        if (key := affected.pop()) not in to_copy:
            to_copy[key] = nodes[key]
            affected += parents[key]
    return to_copy


def realize_all(tree: Any) -> Any:
    """`tree` with each proxy replaced by its value, inside those values too.

    Looks into lists, tuples, dicts and dataclasses. Those that lead to a proxy are copied, once
    each. Everything else is returned as it is, and nothing is modified.
    """
    tree = _value_of(tree)
    if not _is_container(tree):
        return tree
    to_copy = _containers_to_copy(tree)
    # Empty copies come first, so that a cycle has something to point to.
    copies = {key: node.allocate() for key, node in to_copy.items() if node.base is not tuple}

    def replace(x: Any) -> Any:
        value = _value_of(x)
        # No copy exists yet only on a cycle of tuples alone, which needs its proxy to close.
        return copies.get(id(value), x) if id(value) in to_copy else value

    # A tuple cannot be filled later, so the tuples inside it are made before it.
    started = set()
    waiting = [(key, False) for key in to_copy]
    while waiting:
        key, ready = waiting.pop()
        if ready:
            copies[key] = to_copy[key].allocate([replace(x) for x in to_copy[key].items])
        elif key in to_copy and key not in copies and key not in started:
            started.add(key)
            waiting.append((key, True))
            waiting += [(id(_value_of(x)), False) for x in to_copy[key].items]
    # Dicts come last, since hashing a key may read its fields.
    for key in sorted(to_copy, key=lambda key: isinstance(copies[key], dict)):
        to_copy[key].fill(copies[key], replace)
    return replace(tree)
