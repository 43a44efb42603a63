"""Tensor subclasses keep their class inside a transform.

Note [Subclasses]
A subclass with only a `__torch_function__` lives in Python, above the levels. An argument's wrapper
gets its class and attributes, the class passes them on as it always does, and a result's value gets
them back.

One with a `__torch_dispatch__` is a value, below the levels. Every wrapper that holds one looks
like it, so that its methods and overrides work, but its operators go through the levels first.

Attributes that describe the whole batch, such as the tensor inside a mapped subclass, would be
wrong for one example. Using one splits the batch, as does a `__torch_dispatch__` that meets a
per-example tensor.
"""

import functools
from collections.abc import Callable
from typing import Any, NoReturn

from torch import Tensor
from torch.nn import Parameter

from torchext import _torch
from torchext._torch import FakeTensor, FunctionalTensor
from torchext.core import trees
from torchext.core.native import C

# A tracer's tensors stand for plain ones.
_PLAIN = (Tensor, Parameter, FakeTensor, FunctionalTensor)


def _attributes(tensor: Tensor) -> dict[str, Any]:
    state: Any = object.__getstate__(tensor)
    held, slots = state if isinstance(state, tuple) else (state, None)
    return (held or {}) | (slots or {})


def _set_attributes(tensor: Tensor, attributes: dict[str, Any]) -> Tensor:
    for name, value in attributes.items():
        object.__setattr__(tensor, name, value)
    return tensor


def dispatches(kind: type[Tensor]) -> bool:
    """Whether the class has a `__torch_dispatch__` of its own."""
    return kind not in _PLAIN and kind.__torch_dispatch__ is not Tensor.__torch_dispatch__


def _real_class(tensor: Tensor) -> Any:
    return vars(type(tensor)).get("_torchext_stands_for", type(tensor))


@functools.cache
def _without(kind: Any, names: frozenset[str]) -> Any:
    """A subclass of `kind`, on which using one of these attributes splits the batch."""

    def split(name: str, tensor: Tensor, *_: Any) -> NoReturn:
        reason = f"`{name}` of a mapped {kind.__name__} is used"
        if level := C.mapping_level(tensor):
            level.split(reason, "Use torch operators on it")
        raise RuntimeError(f"vmap: {reason}, where the batch cannot be split. Map a plain tensor.")

    members: dict[str, Any] = {"__module__": kind.__module__, "_torchext_stands_for": kind}
    for name in (*names, "__dict__"):
        members[name] = property(use := functools.partial(split, name), use)
    return type(kind)(kind.__name__, (kind,), members)


def imitate(source: Tensor, dim: int | None, make: Callable[[type], Tensor]) -> None:
    """Makes a new wrapper look like `source`, or like one example of it. `make` gives its class."""
    kind = type(source)
    if kind in _PLAIN:
        return
    if kind is not _real_class(source):
        make(kind)
        return
    attributes = _attributes(source)
    if dim is not None and dispatches(kind):
        make(_without(kind, frozenset(attributes)))
        return
    if dim is not None and source.shape[dim]:
        # The class decides what its examples are.
        example, whole = source.select(dim, 0), attributes
        kind, attributes = type(example), _attributes(example)
        if not trees.are_same(attributes, {x: whole[x] for x in attributes if x in whole}):
            make(_without(kind, frozenset(attributes)))
            return
    _set_attributes(make(kind), attributes)


def like(result: Tensor, value: Tensor, take_out: Callable[[Tensor], Tensor]) -> Tensor:
    """`value`, with the class of the wrapper `result`. `take_out` is for tensor attributes."""
    if type(result) is Tensor or value is result:
        return value
    kind = _real_class(result)
    if kind in _PLAIN or dispatches(kind):
        return value
    if kind is not type(result):
        return value if isinstance(value, kind) else value.as_subclass(kind)
    attributes = trees.map_tensors(take_out, _attributes(result))
    return _set_attributes(value.as_subclass(kind), attributes)


def examples_within(level: C.VmapLevel, result: Tensor) -> list[Tensor] | None:
    """If `result` is a subclass built around per-example tensors, a copy for each example."""
    if not dispatches(type(result)):
        return None
    attributes = _attributes(result)
    if not any(level.peel(x)[1] for x in trees.tensors_in(attributes)):
        return None

    def example(i: int) -> Tensor:
        def part(tensor: Tensor) -> Tensor:
            value, batched = level.peel(tensor)
            return value[i] if batched else value

        made = _torch.make_wrapper_subclass(
            type(result), result.shape, dtype=result.dtype, device=result.device
        )
        return _set_attributes(made, trees.map_tensors(part, attributes))

    return [example(i) for i in range(level.batch_size)]


def dispatch_on_values(func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    """A `__torch_dispatch__` runs below autograd, so the wrappers in it are only their values."""
    lent, keywords = trees.map_tensors(C.lend, (args, kwargs or {}))
    return func(*lent, **keywords)


C.connect_subclasses(imitate)
