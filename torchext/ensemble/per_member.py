"""Numbers that differ between members, in a form that torch's update rules take for a float."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchext import _torch
from torchext.core import errors
from torchext.ensemble import state

_WITH_ALPHA = {Tensor.add: Tensor.addcmul, Tensor.add_: Tensor.addcmul_}


def spread(caller: str, name: str, value: Any, size: int, keep_tensors: bool = False) -> list[Any]:
    """One value for each member. A list, or an array with a dimension, has them already."""

    def plain(x: Any) -> Any:
        if keep_tensors and isinstance(x, Tensor):
            return list(x.detach().unbind()) if x.dim() else x
        return x.tolist() if hasattr(x, "tolist") else x

    if not isinstance(value := plain(value), list):
        return [value] * size
    if len(value) != size:
        raise errors.ValueError(
            f"{caller}: {name} has {len(value)} values, but there are {size} members. Give a list "
            "with a value for each, or one value for all."
        )
    return list(map(plain, value))


def vector(values: Sequence[float | Tensor], device: torch.device) -> Tensor:
    """The values as a tensor on `device`, in float64 where it has that.

    The numbers travel as a kernel's arguments. A copy from the host would wait for the device, and
    a CUDA graph could not hold it.
    """
    dtype = torch.float32 if device.type == "mps" else torch.float64
    if all(isinstance(x, Tensor) and x.device == device for x in values):
        return torch.stack(values).to(dtype)  # type: ignore[arg-type]
    result = torch.zeros(len(values), dtype=dtype, device=device)
    entries = result.unbind()
    _torch.foreach_add_(entries, [0.0 if isinstance(x, Tensor) else float(x) for x in values])
    for entry, value in zip(entries, values):
        if isinstance(value, Tensor):
            entry.add_(value)
    return result


def _is_scalar(value: Any) -> bool:
    # A stacked tensor has at least one dimension.
    is_number = isinstance(value, PerMember | int | float)
    return is_number or (isinstance(value, Tensor) and not value.dim())


def _each(apply: Callable[[Any, Any], Any], reflected: bool = False) -> Callable[..., Any]:
    def method(self: "PerMember", other: Any) -> Any:
        if not _is_scalar(other):
            return NotImplemented
        other = other.values if isinstance(other, PerMember) else other
        return PerMember(apply(other, self.values) if reflected else apply(self.values, other))

    return method


class PerMember:
    """A vector that acts as a number. Where it meets a stacked tensor, each row gets its own."""

    def __init__(self, values: Tensor) -> None:
        self.values = values

    __add__, __radd__ = _each(operator.add), _each(operator.add, True)
    __sub__, __rsub__ = _each(operator.sub), _each(operator.sub, True)
    __mul__, __rmul__ = _each(operator.mul), _each(operator.mul, True)
    __truediv__, __rtruediv__ = _each(operator.truediv), _each(operator.truediv, True)
    __pow__ = _each(operator.pow)

    def neg(self) -> "PerMember":
        return PerMember(-self.values)

    __neg__ = neg

    def sqrt(self) -> "PerMember":
        return PerMember(self.values.sqrt())

    # The rules compare a setting with zero, to skip a term. Settings that differ are not all zero.

    def __eq__(self, zero: object) -> bool:
        return False

    def __gt__(self, zero: float) -> bool:
        return True

    def _for(self, stacked: Tensor) -> Tensor:
        return state.broadcastable(self.values.to(stacked.device, stacked.dtype), stacked)

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        first, *rest = args
        kwargs = dict(kwargs or {})
        # With `capturable`, the count of steps is a tensor.
        if _is_scalar(first):
            return PerMember(func(*(x.values if isinstance(x, PerMember) else x for x in args)))
        # `alpha` and `value` must be numbers. These forms round as their kernels do.
        if isinstance(kwargs.get("alpha"), PerMember):
            func = _WITH_ALPHA[func]
            rest.append(kwargs.pop("alpha"))
        elif isinstance(kwargs.get("value"), PerMember):
            rest[0] = rest[0] * kwargs.pop("value")._for(first)
        rest = [x._for(first) if isinstance(x, PerMember) else x for x in rest]
        named = {k: x._for(first) if isinstance(x, PerMember) else x for k, x in kwargs.items()}
        return func(first, *rest, **named)


class TensorRates:
    """Learning rates that were given as tensors. A step takes over each that has changed.

    The groups hold copies, as a scheduler writes to its group's in place: one tensor for all
    members would end with the last one's rate.
    """

    def __init__(self, given: list[Tensor], groups: list[dict[str, Any]]) -> None:
        self.given = given
        self._seen = torch.stack(given).detach()
        dtype = self._seen.dtype if self._seen.is_floating_point() else torch.float32
        self._own = torch.empty_like(self._seen, dtype=dtype)
        self.attach(groups)

    def attach(self, groups: list[dict[str, Any]]) -> None:
        """Makes each group's `lr` a view of one vector, with the value that it has now."""
        self._own.copy_(vector([group["lr"] for group in groups], self._own.device))
        for group, rate in zip(groups, self._own):
            group["lr"] = rate

    def update(self) -> None:
        now = torch.stack(self.given).detach()
        self._own.copy_(torch.where(now != self._seen, now, self._own))
        self._seen.copy_(now)
