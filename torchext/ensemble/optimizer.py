"""One optimizer for all members. Every update is made by the class that the user names.

There is a parameter group for each member's settings, since that is what schedulers change. The
first group also holds the stacked parameters, once, for whatever unscales or clears gradients.

In general each member has an optimizer of its own, over its rows. `cohorts.py` has the shortcut.
"""

import copy
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from torchext._torch import modules, patching
from torchext.core import errors
from torchext.core.compiler import disable_dynamo
from torchext.ensemble import cohorts, scaling, state
from torchext.ensemble.cohorts import MEMBERS
from torchext.ensemble.per_member import TensorRates, spread
from torchext.ensemble.roster import Roster

_PICKLED = ("_cls", "_settings", "_names", "_roster", "_rates", "_running", "overflows")


class EnsembleOptimizer(Optimizer):
    # The optimizer that steps the stacks, and each member's own. Both are made lazily.
    _together: Optimizer | None
    _apart: list[Optimizer]

    def __init__(
        self,
        cls: type[Optimizer],
        named_params: dict[str, Tensor],
        roster: Roster,
        size: int,
        settings: dict[str, Any],
    ) -> None:
        _check_class(cls)
        if settings.get("differentiable"):
            raise errors.ValueError(
                "Ensemble.optimizer: differentiable=True is not supported. Pass the ensemble's "
                "parameters to torch's optimizer directly."
            )
        caller = "Ensemble.optimizer"
        lists = {k: spread(caller, k, v, size, k == "lr") for k, v in settings.items()}
        rates = lists.get("lr", [])
        devices = [rate.device for rate in rates if isinstance(rate, Tensor)]
        if devices:
            lists["lr"] = [rate.item() if isinstance(rate, Tensor) else rate for rate in rates]
        self._cls, self._names, self._roster = cls, list(named_params), roster
        self._settings = [{key: each[i] for key, each in lists.items()} for i in range(size)]
        # The keys of a group in which `cls` has been seen to keep state.
        self._running: set[str] = set()
        self.overflows = scaling.Overflows()
        self._register()
        params = list(named_params.values())
        # These check each member's settings, and supply the defaults.
        apart = [self._own_optimizer(params, i) for i in range(size)]
        groups: list[Any] = [own.param_groups[0] | {"params": []} for own in apart]
        groups[0]["params"] = params
        super().__init__(groups, dict(apart[0].defaults))
        self._rates: TensorRates | None = None
        if devices:
            given = [torch.as_tensor(rate, device=devices[0]) for rate in rates]
            self._rates = TensorRates(given, groups)
        # Some classes fill their state when they are made.
        if cohorts.differing(cls, self.param_groups, self.defaults) is not None:
            self.state.update(self._cls(params, **self._settings[0]).state)
        else:
            self._apart = apart
            for i, param in enumerate(params):
                each = [own.state[own.param_groups[0]["params"][i]] for own in apart]
                self.state[param] = {MEMBERS: each}

    def _register(self) -> None:
        self._together, self._apart = None, []
        # The members whose gradients have overflowed, during a `GradScaler`'s step.
        self.skipping: set[int] = set()
        self._roster.optimizers.add(self)
        patching.install("ensemble optimizer")

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {name: vars(self)[name] for name in _PICKLED}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        # `load_state_dict` calls this too, with only the state and the groups.
        if "_roster" in state:
            self._register()
        if self._rates:
            self._rates.attach(self.param_groups)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if len(self.param_groups) == len(self._settings):
            raise RuntimeError(
                "An ensemble's optimizer has one group for each member, and takes no more. Make "
                "another with ensemble.optimizer(cls, params=...)."
            )
        super().add_param_group(param_group)

    @property
    def _params(self) -> list[Tensor]:
        return self.param_groups[0]["params"]

    def is_stale(self) -> bool:
        """Whether the ensemble's parameters have been replaced since this was made."""
        ensemble = self._roster.ensemble()
        own = set(map(id, self._params if ensemble is None else ensemble.parameters()))
        return not own.issuperset(map(id, self._params))

    # ---- Stepping

    @disable_dynamo
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        if self._rates:
            self._rates.update()
        idle = {
            param: self.skipping | self._roster.usage.without_gradient(name, param.grad)
            for name, param in zip(self._names, self._params)
            if param.grad is not None
        }
        if not idle and self.is_stale():
            raise RuntimeError(
                "Ensemble.optimizer: the ensemble's parameters have been replaced, as by "
                "fully_shard or load_state_dict(assign=True). Make the optimizer after that."
            )
        is_split = any(idle.values()) or any(MEMBERS in self.state[param] for param in idle)
        # Finding cohorts would read the counts of steps from the device, or communicate.
        on_device = self.param_groups[0].get("fused") or self.param_groups[0].get("capturable")
        is_remote = on_device or any(map(state.is_sharded, idle))
        differences = cohorts.differing(self._cls, self.param_groups, self.defaults)
        if differences is None or (is_split and is_remote):
            self._step_apart(idle)
        elif idle:
            self._together = self._together or self._own_optimizer(self._params, 0)
            cohorts.step(self._together, self.state, self.param_groups, differences, idle)
        return loss

    def _own_optimizer(self, params: list[Tensor], member: int) -> Optimizer:
        try:
            return self._cls(_rows_of(params, member), **self._settings[member])
        except Exception as error:
            error.add_note(
                f"In Ensemble.optimizer, member {member} has the settings {self._settings[member]}."
                " Only a list gives each member a value of its own."
            )
            raise

    def _step_apart(self, idle: dict[Tensor, set[int]]) -> None:
        params, size = self._params, len(self.param_groups)
        self._apart = self._apart or [self._own_optimizer(params, i) for i in range(size)]
        states = [cohorts.split(self.state, param) for param in params]
        values = [state.rows(p) for p in params]
        grads = [{} if p.grad is None else state.rows(p.grad) for p in params]
        for member, (own, group) in enumerate(zip(self._apart, self.param_groups)):
            if member in self.skipping:
                continue
            own_group = own.param_groups[0]
            rows = own_group["params"]
            for param, row, value, grad, each in zip(params, rows, values, grads, states):
                # `to` and `load_state_dict` may have replaced either since the last step.
                row.grad = None
                row.data = value.get(member, row)
                row.grad = None if member in idle.get(param, ()) else grad.get(member)
                own.state[row] = each[member]
            given = group | {"params": rows}
            # torch refuses a tensor `lr` with `foreach`, unless it is capturable.
            if self._rates and group.get("foreach") and not group.get("capturable"):
                given["foreach"] = False
            own_group.update(given)
            modules.step_without_global_hooks(own)  # Those run once, for this optimizer.
            # Some classes keep state in the group.
            changes = {k: x for k, x in own_group.items() if k not in given or x is not given[k]}
            group.update(changes)
            self._running.update(changes)
            for row, value, each in zip(rows, values, states):
                each[member], row.grad = own.state[row], None
                if member in value and not row.is_set_to(value[member]):
                    value[member].copy_(row.detach())
        torch.autograd.graph.increment_version(list(idle))

    # ---- When the members change

    def select(self, indices: Sequence[int], new: dict[int, Tensor]) -> Callable[[], None]:
        """Prepares `select_`, and returns a function that commits it. `new` is keyed by old ids."""
        params = [new[id(param)] for param in self._params]
        if self._rates:
            self._rates.update()
        copies = [self._copy_of(i, _rows_of(params, place)) for place, i in enumerate(indices)]
        groups, each, apart = map(list, zip(*copies))
        groups[0]["params"] = params
        states: dict[Tensor, Any] = {}
        for position, (old, param) in enumerate(zip(self._params, params)):
            if MEMBERS in (whole := self.state.get(old, {})):
                states[param] = {MEMBERS: [own[position] for own in each]}
            elif whole:
                states[param] = {
                    key: x[list(indices)] if isinstance(x, Tensor) and x.dim() else x
                    for key, x in whole.items()
                }

        def complete() -> None:
            self.param_groups[:] = groups
            self.state.clear()
            self.state.update(states)
            self._settings = [self._settings[i] for i in indices]
            self._together, self._apart = None, apart if self._apart else []
            self.overflows.select(indices)
            if self._rates:
                self._rates = TensorRates([self._rates.given[i] for i in indices], groups)

        return complete

    def _copy_of(self, member: int, rows: list[Tensor]) -> tuple[Any, Any, Any]:
        """Copies a member's group, its state for each parameter, and its optimizer, onto `rows`."""
        group: Any = self.param_groups[member] | {"params": []}
        each = [self.state.get(p, {}).get(MEMBERS, {member: None})[member] for p in self._params]
        if not self._apart:
            return *copy.deepcopy((group, each)), None
        # `deepcopy` of an optimizer would drop its subclass's attributes.
        own, copied = self._apart[member], object.__new__(self._cls)
        memo: Any = dict(zip(map(id, own.param_groups[0]["params"]), rows)) | {id(own): copied}
        vars(copied).update(copy.deepcopy(vars(own), memo))
        return *copy.deepcopy((group, each), memo), copied

    def restart(self, member: int) -> None:
        """Resets a member's state, and keeps its settings."""
        fresh = self._own_optimizer(self._params, member)
        group, fresh_group = self.param_groups[member], fresh.param_groups[0]
        for param, row in zip(self._params, fresh_group["params"]):
            if self.state.get(param):
                cohorts.split(self.state, param)[member] = fresh.state[row]
        for key in self._running:
            group.pop(key, None)
        group.update({key: fresh_group[key] for key in self._running & fresh_group.keys()})
        if self._apart:
            self._apart[member] = fresh
        self.overflows.select([None if i == member else i for i in range(len(self.param_groups))])


def _check_class(cls: Any) -> None:
    if not (isinstance(cls, type) and issubclass(cls, Optimizer)):
        given = f"an instance of {type(cls).__name__}" if isinstance(cls, Optimizer) else repr(cls)
        raise errors.TypeError(
            f"Ensemble.optimizer: cls must be a class such as torch.optim.AdamW, not {given}"
        )
    closure = inspect.signature(cls.step).parameters.get("closure")
    if closure and closure.default is closure.empty:
        raise errors.ValueError(
            f"Ensemble.optimizer: {cls.__name__} evaluates the loss as often as it likes, so "
            "members cannot step together. Train each ensemble[i] with its own."
        )


def _rows_of(params: list[Tensor], member: int) -> list[Tensor]:
    rows = ((state.all_rows(p) if state.is_sharded(p) else p.detach())[member] for p in params)
    return [row.detach().requires_grad_(p.requires_grad) for row, p in zip(rows, params)]
