"""The ways in which a user may name an operator."""

from typing import Any

import torch

from torchext import _torch
from torchext._torch import OpOverload, OpOverloadPacket, library
from torchext.core import errors


def by_name(name: str) -> OpOverload:
    """One overload, from the dispatcher's name for it, such as "aten::add.Tensor"."""
    namespace, _, rest = name.partition("::")
    base, _, overload = rest.partition(".")
    return getattr(getattr(getattr(torch.ops, namespace), base), overload or "default")


def overloads_of(caller: str, op: Any) -> list[OpOverload]:
    """A name or a packet with no overload stands for all of them."""
    found = library.overload_of(op)
    if isinstance(found, str):
        qualified = found if "::" in found else f"aten::{found}"
        try:
            namespace, _, base = qualified.partition("::")
            packet = getattr(getattr(torch.ops, namespace), base.partition(".")[0])
            found = by_name(qualified) if "." in base else packet
        except AttributeError:
            raise errors.ValueError(f"{caller}: there is no operator named {op!r}") from None
    if isinstance(found, OpOverload):
        return [found]
    if isinstance(found, OpOverloadPacket):
        overloads = (getattr(found, name) for name in found.overloads())
        # TorchScript adds overloads that the dispatcher has never heard of.
        if known := [each for each in overloads if _torch.has_kernel(each.name())]:
            return known
        raise errors.ValueError(
            f"{caller}: {op!r} is TorchScript's, and no operator of the dispatcher"
        )
    raise errors.TypeError(
        f'{caller}: op must be an operator such as torch.ops.aten.mm, a name such as "mylib::op" '
        f"or the result of torch.library.custom_op, not {op!r}"
    )


def split_keywords(
    op: OpOverload, values: tuple[Any, ...]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Parts a full list of arguments into positional and keyword-only ones."""
    schema = _torch.schema_of(op).arguments
    keywords = {each.name: value for each, value in zip(schema, values) if each.kwarg_only}
    return values[: len(values) - len(keywords)], keywords


def call(op: OpOverload, values: Any) -> Any:
    """Calls `op` with a full list of arguments."""
    args, kwargs = split_keywords(op, tuple(values))
    return op(*args, **kwargs)
