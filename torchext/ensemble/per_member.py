"""Numbers that differ between members, in a form that torch's update rules take for a float."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchext import _errors
from torchext.ensemble import state

_WITH_ALPHA = {Tensor.add: Tensor.addcmul, Tensor.add_: Tensor.addcmul_}


def spread(caller: str, name: str, value: Any, size: int) -> list[Any]:
    """One value for each member. A list, or an array with a dimension, has them already."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if not isinstance(value, list):
        return [value] * size
    if len(value) != size:
        raise _errors.ValueError(
            f"{caller}: {name} has {len(value)} values, but there are {size} members. Give a list "
            "with a value for each, or one value for all."
        )
    return [x.tolist() if hasattr(x, "tolist") else x for x in value]


def beside(values: Tensor, stacked: Tensor) -> Tensor:
    """A vector with an entry for each member, in a form that broadcasts with `stacked`."""
    column = values.view(-1, *[1] * (stacked.dim() - 1))
    if not state.is_sharded(stacked):
        return column
    # It is replicated by default.
    return type(stacked).from_local(column, stacked.device_mesh)  # type: ignore[attr-defined]


def _each(apply: Callable[[Any, Any], Any], reflected: bool = False) -> Callable[..., Any]:
    def method(self: "PerMember", other: Any) -> Any:
        if not isinstance(other, PerMember | int | float):
            return NotImplemented
        others = other.values if isinstance(other, PerMember) else [other] * len(self.values)
        pair = (others, self.values) if reflected else (self.values, others)
        return PerMember(list(map(apply, *pair)))

    return method


class PerMember:
    """Arithmetic on it is Python's. Where it meets a stacked tensor, each row gets its own."""

    def __init__(self, values: list[float]) -> None:
        self.values = values

    __add__, __radd__ = _each(operator.add), _each(operator.add, True)
    __sub__, __rsub__ = _each(operator.sub), _each(operator.sub, True)
    __mul__, __rmul__ = _each(operator.mul), _each(operator.mul, True)
    __truediv__, __rtruediv__ = _each(operator.truediv), _each(operator.truediv, True)
    __pow__ = _each(operator.pow)

    def __neg__(self) -> "PerMember":
        return PerMember([-x for x in self.values])

    # The rules compare a setting with zero to skip a term. If any member has the term, all do.

    def __ne__(self, other: object) -> bool:
        return any(x != other for x in self.values)

    def __eq__(self, other: object) -> bool:
        return not self != other

    def __gt__(self, other: float) -> bool:
        return any(x > other for x in self.values)

    def _for(self, stacked: Tensor) -> Tensor:
        return beside(
            torch.tensor(self.values, dtype=stacked.dtype, device=stacked.device), stacked
        )

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        first, *rest = args
        kwargs = dict(kwargs or {})
        # `alpha` and `value` must be numbers. These forms round as their kernels do.
        if isinstance(kwargs.get("alpha"), PerMember):
            func = _WITH_ALPHA[func]
            rest.append(kwargs.pop("alpha"))
        elif isinstance(kwargs.get("value"), PerMember):
            rest[0] = rest[0] * kwargs.pop("value")._for(first)
        rest = [x._for(first) if isinstance(x, PerMember) else x for x in rest]
        named = {k: x._for(first) if isinstance(x, PerMember) else x for k, x in kwargs.items()}
        return func(first, *rest, **named)
