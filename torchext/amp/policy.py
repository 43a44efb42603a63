"""`Policy`: the default tables, plus the user's changes."""

import functools
import hashlib
from dataclasses import dataclass, field
from typing import Any, Literal

from torchext._torch import OpOverload, assume_constant_result, schema_of
from torchext.amp import tables
from torchext.core import errors, operators
from torchext.core.native import C
from torchext.core.scopes import check_choice

Cast = Literal[
    "lower_precision",
    "float32",
    "float32_dtype_argument",
    "float32_overload",
    "promote",
    "banned",
    "unchanged",
]

# (device type, overload, cast), sorted.
Moves = tuple[tuple[str, str, str], ...]

_CASTS = C.Cast.__members__


@dataclass(frozen=True, repr=False)
class Policy:
    """Which operators an autocast region casts, and how. `Policy()` is the default.

    It is an immutable value: `move` returns a new one.
    """

    _moves: Moves = field(default=(), kw_only=True)

    def move(self, op: Any, to: Cast, *, device_type: str | None = None) -> "Policy":
        """Returns a policy that casts `op` as `to` says, on one device type or on all.

        `op` is an operator, aten or custom, or its name. Without an overload it stands for all of
        those that write to no argument and can be cast that way.
        """
        moves = _moved(self._moves, op, to, device_type)
        # Rebuilt, as Dynamo cannot guard on the result of `assume_constant_result`.
        return Policy(_moves=tuple([(device, name, cast) for device, name, cast in moves]))

    def table(self, device_type: str) -> dict[str, str]:
        """Every overload that is cast on that device type, and how."""
        check_choice("Policy.table", "device_type", device_type, tables.DEFAULTS)
        moved = {name: cast for device, name, cast in self._moves if device == device_type}
        return tables.DEFAULTS[device_type] | moved

    def __repr__(self) -> str:
        devices: dict[tuple[str, str], list[str]] = {}
        for device, name, cast in self._moves:
            devices.setdefault((name, cast), []).append(device)
        text = "Policy()"
        for (name, cast), where in sorted(devices.items()):
            # The bare name would stand for every overload.
            several = "." not in name and len(operators.overloads_of("Policy", name)) > 1
            start = f'.move("{name}{".default" * several}", "{cast}"'
            if len(where) == len(tables.DEFAULTS):
                text += f"{start})"
            else:
                text += "".join(f'{start}, device_type="{device}")' for device in where)
        return text


def check_policy(caller: str, policy: Any) -> None:
    if not (policy is None or isinstance(policy, Policy)):
        raise errors.TypeError(f"{caller}: policy must be a torchext.amp.Policy, not {policy!r}")


@assume_constant_result
def _moved(before: Moves, op: Any, to: Cast, device_type: str | None) -> Moves:
    check_choice("Policy.move", "to", to, _CASTS)
    if device_type is not None:
        check_choice("Policy.move", "device_type", device_type, tables.DEFAULTS)
    overloads = operators.overloads_of("Policy.move", op)
    obstacles = {overload.name(): _obstacle(overload, to) for overload in overloads}
    names = [name for name, obstacle in obstacles.items() if obstacle is None]
    if not names:
        name, obstacle = next(iter(obstacles.items()))
        raise errors.ValueError(f'Policy.move: cannot move {name} to "{to}", because {obstacle}')
    moves = {(device, name): cast for device, name, cast in before}
    for device in [device_type] if device_type else tables.DEFAULTS:
        moves.update({(device, name): to for name in names})
    return tuple(sorted((*key, cast) for key, cast in moves.items()))


def _obstacle(op: OpOverload, cast: str) -> str | None:
    if schema_of(op).is_mutable:
        return "it writes to an argument, and a cast would send the write to a copy"
    types = {a.name: str(a.real_type) for a in schema_of(op).arguments}
    # The schema of batch norm does not say that it writes.
    if cast in ("lower_precision", "float32", "promote") and "running_mean" in types:
        return "it updates running statistics, and a cast would send the update to a copy"
    if cast == "float32_dtype_argument" and types.get("dtype") != "Optional[ScalarType]":
        return "it has no optional dtype argument"
    if cast == "float32_overload" and _overload_with_dtype(op) is None:
        return "it has no overload that adds a dtype argument"
    return None


def _overload_with_dtype(op: OpOverload) -> str | None:
    def signature(overload: OpOverload) -> list[tuple[str, str]]:
        # `p` is optional in some overloads of `norm` only.
        arguments = schema_of(overload).arguments
        return [(a.name, str(a.type).replace("Optional[number]", "number")) for a in arguments]

    for other in operators.overloads_of("Policy", op.overloadpacket):
        *same, (last, _) = signature(other) or [("", "")]
        if same == signature(op) and last == "dtype":
            return schema_of(other).overload_name
    return None


@functools.lru_cache(maxsize=64)
def compiled(policy: Policy, device_type: str) -> Any:
    """`policy` for one device type, as the native object that the kernel reads."""
    native, table = C.Policy(), policy.table(device_type)
    native.digest = hashlib.blake2s(repr((device_type, sorted(table.items()))).encode()).hexdigest()
    for name, cast in table.items():
        detail = ""
        if cast == "banned":
            detail = tables.BAN_REASONS.get(name, "is banned by this region's policy.")
        elif cast == "float32_overload":
            try:
                detail = _overload_with_dtype(operators.by_name(name)) or ""
            except AttributeError:
                continue  # Not in this torch.
        native.set(name, _CASTS[cast], detail)
    return native


@functools.cache
def compiled_for_export(device_type: str) -> Any:
    """The default policy, less the casts that an exported program would not repeat."""
    native = compiled.__wrapped__(Policy(), device_type)
    for name in tables.NOT_IN_TORCH.get(device_type, ()):
        native.set(
            name,
            _CASTS["banned"],
            "would not be cast in the exported program, which runs under torch.autocast. Trace "
            "the function with make_fx first, which records the casts, and export that.",
        )
    return native
