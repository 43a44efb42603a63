"""Steps many members with one call of an update rule that treats every element alike.

A parameter's state is *whole*, with stacked tensors, while all members have taken the same steps.
After that it is a list of each member's, and those whose counts agree step as a *cohort*.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, optim
from torch.optim import Optimizer

from torchext import _torch
from torchext._torch.modules import step_without_global_hooks
from torchext.core.native import C
from torchext.ensemble import state
from torchext.ensemble.per_member import PerMember, vector

# The elementwise rules, and the settings of each that reach neither its branches nor a state that
# is one number for the whole tensor.
MAY_DIFFER: dict[type, tuple[str, ...]] = {
    optim.SGD: ("lr", "weight_decay", "momentum", "dampening"),
    optim.Adam: ("lr", "weight_decay", "eps", "betas"),
    optim.AdamW: ("lr", "weight_decay", "eps", "betas"),
    optim.Adamax: ("lr", "weight_decay", "eps", "betas"),
    optim.NAdam: ("lr", "weight_decay", "eps"),
    optim.RAdam: ("lr", "weight_decay", "eps"),
    optim.RMSprop: ("lr", "weight_decay", "eps", "alpha", "momentum"),
    optim.Adagrad: ("lr", "weight_decay", "eps", "lr_decay"),
    optim.Adadelta: ("lr", "weight_decay", "eps", "rho"),
    optim.ASGD: (),
    optim.Rprop: (),
}
# The states that are one number for the whole tensor.
_COUNTERS = ("step", "mu_product", "eta", "mu")
# The key, in a parameter's state, of the list of each member's state.
MEMBERS = "members"

Group = dict[str, Any]


def _same(a: Any, b: Any) -> bool:
    """Compares tensors by identity, since reading them would synchronize a device."""
    if isinstance(a, tuple | list) and isinstance(b, tuple | list):
        return len(a) == len(b) and all(map(_same, a, b))
    return a is b or (not (isinstance(a, Tensor) or isinstance(b, Tensor)) and a == b)


def _differ(values: Sequence[Any]) -> bool:
    first = values[0]
    return not all(x is first or _same(x, first) for x in values)


def differing(cls: type, groups: Sequence[Group], settings: Iterable[str]) -> list[str] | None:
    """The settings in which the members differ, or None if they cannot step together."""
    if cls not in MAY_DIFFER or not C.takes(C.Shortcut.stacked_step):
        return None
    keys = [key for key in settings if _differ([group.get(key) for group in groups])]
    first = groups[0]
    can_merge = not keys or (
        set(keys) <= set(MAY_DIFFER[cls])
        # `betas` may be tensors too, but only a rate can be without being read.
        and not any(isinstance(x[key], Tensor) for key in keys if key != "lr" for x in groups)
        # Momentum of zero is another rule, with no buffer and no dampening.
        and not ("momentum" in keys and any(x["momentum"] == 0 for x in groups))
        # A tensor of another dtype would round the settings.
        and all(p.dtype in (torch.float32, torch.float64) for p in first["params"])
        # A fused rule keeps its count on the device, where only a capturable one leaves it unread.
        # Adamax's writes the rate into that count.
        and (cls is not optim.Adamax if first.get("capturable") else not first.get("fused"))
    )
    return keys if can_merge else None


def _merged(groups: Sequence[Group], keys: Sequence[str], params: list[Tensor]) -> Group:
    def number(values: Sequence[Any]) -> Any:
        return PerMember(vector(values, params[0].device)) if _differ(values) else values[0]

    merged = groups[0] | {"params": params}
    for key in keys:
        values = [group[key] for group in groups]
        merged[key] = tuple(map(number, zip(*values))) if key == "betas" else number(values)
    return merged | {"foreach": False, "fused": False} if keys else merged


def split(states: dict[Tensor, Any], param: Tensor) -> list[dict[str, Any]]:
    """Converts the parameter's state to a list of each member's, if need be, and returns it."""
    if MEMBERS not in (whole := states[param]):
        each: list[dict[str, Any]] = [{} for _ in range(len(param))]
        _write_rows(whole, each)
        states[param] = {MEMBERS: each}
    return states[param][MEMBERS]


def _write_rows(whole: dict[str, Any], each: list[dict[str, Any]]) -> None:
    for key, value in whole.items():
        if not isinstance(value, Tensor):
            rows = [value] * len(each)
        else:
            rows = [value] * len(each) if key in _COUNTERS else state.all_rows(value)
            if all(isinstance(own.get(key), Tensor) for own in each):
                _torch.foreach_copy_([own[key] for own in each], rows)
                continue
            # A view would keep the other members' rows alive.
            rows = [row.clone() for row in rows]
        for own, row in zip(each, rows):
            own[key] = row


def _joined(each: list[dict[str, Any]]) -> dict[str, Any]:
    def join(key: str, first: Any) -> Any:
        if not isinstance(first, Tensor):
            return first
        return first.clone() if key in _COUNTERS else torch.stack([own[key] for own in each])

    return {key: join(key, first) for key, first in each[0].items()}


def _cohorts(each: list[dict[str, Any]], idle: set[int]) -> list[tuple[int, ...]]:
    found = defaultdict(list)
    for member, own in enumerate(each):
        if member not in idle:
            counts = (float(x) if key in _COUNTERS else x is None for key, x in own.items())
            found[frozenset(zip(own, counts))].append(member)
    return list(map(tuple, found.values()))


def step(
    rule: Optimizer,
    states: dict[Tensor, Any],
    groups: list[Group],
    keys: Sequence[str],
    idle: dict[Tensor, set[int]],
) -> None:
    """Steps all cohorts. `idle` maps each parameter with a gradient to the members that skip it."""
    everyone = tuple(range(len(groups)))
    stepped: dict[tuple[int, ...], list[Tensor]] = defaultdict(list)
    rule.state = defaultdict(dict)
    gathered = []
    for param, members in idle.items():
        if members or MEMBERS in states[param]:
            each = split(states, param)
            if (cohorts := _cohorts(each, members)) != [everyone]:
                values, grads = param.detach().unbind(), param.grad.unbind()  # type: ignore[union-attr]
                for cohort in cohorts:
                    rows, own = [values[i] for i in cohort], [each[i] for i in cohort]
                    stack = torch.stack(rows)
                    stack.grad = torch.stack([grads[i] for i in cohort])
                    rule.state[stack] = _joined(own)
                    stepped[cohort].append(stack)
                    gathered.append((stack, rows, own))
                continue
            states[param] = _joined(each)
        rule.state[param] = states[param]
        stepped[everyone].append(param)
    rule.param_groups = [
        _merged([groups[i] for i in cohort], keys, params) for cohort, params in stepped.items()
    ]
    step_without_global_hooks(rule)
    for stack, rows, own in gathered:
        _torch.foreach_copy_(rows, stack.unbind())
        _write_rows(rule.state[stack], own)
    rule.state, rule.param_groups = defaultdict(dict), []
