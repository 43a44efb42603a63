"""Python numbers in which the members differ, such as a dropout rate or a running average.

The stacked module holds a `Scalars` in the number's place, which may be in a container or an
object such as a config. A run gets a `PerExampleScalar` there, so the number stays a Python number.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

from torchext.control.eager.per_example import identity


def _refuse(*_: Any, **__: Any) -> NoReturn:
    raise RuntimeError(
        "Ensemble: a number in which the members differ is used outside their call, where it has "
        "no one value. In forward, read it into a variable for a hook to use; elsewhere, use "
        "ensemble.map or ensemble.apply, or list() it."
    )


class Scalars:
    """One value for each member. A member's code may meet it, and must not take it for a number."""

    __slots__ = ("values",)

    def __init__(self, values: Sequence[Any]) -> None:
        self.values = tuple(values)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.values)

    def __repr__(self) -> str:
        return f"one for each member: {list(self.values)}"

    __eq__ = __lt__ = __le__ = __gt__ = __ge__ = _refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __pow__ = __rpow__ = _refuse
    __truediv__ = __rtruediv__ = __neg__ = __bool__ = __float__ = __index__ = _refuse
    __torch_function__ = classmethod(_refuse)


def collapsed(values: Sequence[Any]) -> Any:
    """The members' common value, or else a `Scalars`."""
    alike = all(x is values[0] for x in values) or len(set(map(identity, values))) == 1
    return values[0] if alike else Scalars(values)


def of_each(value: Any, size: int) -> list[Any]:
    return list(value) if type(value) is Scalars else [value] * size
