"""One optimizer for all members. Every update is made by the class that the user names.

There is a parameter group for each member's settings, since that is what schedulers change. The
first group also holds the stacked parameters, once, for whatever unscales or clears gradients.

In general each member has an optimizer of its own, over its rows. Where the update treats every
element alike, one optimizer steps the stacked tensors instead, with `PerMember` settings.
"""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, optim
from torch.optim import Optimizer

from torchext import _errors
from torchext._compiler import never_compiled
from torchext._native import C
from torchext.ensemble import state
from torchext.ensemble.per_member import PerMember, beside, spread

# The elementwise rules, and the settings of each that reach neither its branches nor a state that
# is one number for the whole tensor.
_MAY_DIFFER: dict[type, tuple[str, ...]] = {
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
# In a parameter's state: a list of each member's, once they have stepped apart.
_MEMBERS = "members"


class EnsembleOptimizer(Optimizer):
    def __init__(
        self, cls: type[Optimizer], params: list[Tensor], size: int, settings: dict[str, Any]
    ) -> None:
        _check_class(cls)
        if settings.get("differentiable"):
            raise _errors.ValueError(
                "Ensemble.optimizer: differentiable=True is not supported. Pass the ensemble's "
                "parameters to torch's optimizer directly."
            )
        lists = {k: spread("Ensemble.optimizer", k, v, size) for k, v in settings.items()}
        self._cls = cls
        self._settings = [{key: each[i] for key, each in lists.items()} for i in range(size)]
        self._together: Optimizer | None = None
        self._apart: list[Optimizer] = []
        # These check each member's settings, and supply the defaults.
        apart = [self._own_optimizer(params, i) for i in range(size)]
        groups: list[Any] = [own.param_groups[0] | {"params": []} for own in apart]
        groups[0]["params"] = params
        super().__init__(groups, dict(apart[0].defaults))
        # Some classes fill their state when they are made.
        if self._stacked_settings() is not None:
            self.state.update(self._stacked_optimizer().state)
        else:
            self._apart = apart
            for i, param in enumerate(params):
                each = [own.state[own.param_groups[0]["params"][i]] for own in apart]
                self.state[param] = {_MEMBERS: each}

    def __getstate__(self) -> dict[str, Any]:
        made_from = {"_cls": self._cls, "_settings": self._settings}
        return super().__getstate__() | made_from | {"_together": None, "_apart": []}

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

    @never_compiled
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        if (settings := self._stacked_settings()) is None:
            self._step_apart()
        else:
            together = self._stacked_optimizer()
            together.state, together.param_groups = self.state, [settings]
            together.step()
        return loss

    def _stacked_optimizer(self) -> Optimizer:
        if self._together is None:
            self._together = self._cls(self._params, **self._settings[0])
        return self._together

    def _stacked_settings(self) -> dict[str, Any] | None:
        """One group that stands for all the members' own, if there is one."""
        params, groups = self._params, self.param_groups
        if (
            self._cls not in _MAY_DIFFER
            or not C.takes(C.Shortcut.stacked_step)
            or any(_MEMBERS in own for own in self.state.values())
        ):
            return None
        merged, differs = dict(groups[0]), False
        for key in self.defaults:
            values: list[Any] = [group.get(key) for group in groups]
            if values.count(values[0]) < len(values):
                # Momentum of zero is another rule, with no buffer and no dampening.
                if key not in _MAY_DIFFER[self._cls] or (key == "momentum" and 0 in values):
                    return None
                columns = list(map(list, zip(*values))) if key == "betas" else [values]
                if not all(isinstance(x, int | float) for column in columns for x in column):
                    return None
                numbers = [PerMember(x) if len(set(x)) > 1 else x[0] for x in columns]
                merged[key], differs = tuple(numbers) if key == "betas" else numbers[0], True
        if not differs:
            return merged
        # A tensor of another dtype would round the settings.
        plain = all(p.dtype in (torch.float32, torch.float64) for p in params)
        needs_numbers = merged.get("fused") or merged.get("capturable")
        return merged | {"foreach": False} if plain and not needs_numbers else None

    def _own_optimizer(self, params: list[Tensor], member: int) -> Optimizer:
        rows = [_row(p, member).requires_grad_(p.requires_grad) for p in params]
        try:
            return self._cls(rows, **self._settings[member])
        except Exception as error:
            error.add_note(
                f"In Ensemble.optimizer, member {member} has the settings {self._settings[member]}."
                " Only a list gives each member a value of its own."
            )
            raise

    def _step_apart(self) -> None:
        params, size = self._params, len(self.param_groups)
        self._apart = self._apart or [self._own_optimizer(params, i) for i in range(size)]
        for param in params:
            if _MEMBERS not in (whole := self.state[param]):
                self.state[param] = {_MEMBERS: [_state_of(whole, i) for i in range(size)]}
        values = [_rows(p) for p in params]
        grads = [{} if p.grad is None else _rows(p.grad) for p in params]
        for member, (own, group) in enumerate(zip(self._apart, self.param_groups)):
            own_group = own.param_groups[0]
            rows = own_group["params"]
            for param, row, value, grad in zip(params, rows, values, grads):
                # `to` and `load_state_dict` may have replaced either since the last step.
                row.grad = None
                row.data = value.get(member, row)
                row.grad = grad.get(member)
                own.state[row] = self.state[param][_MEMBERS][member]
            own_group.update(group, params=rows)
            own.step()
            # Some classes keep state in the group.
            group.update(own_group, params=group["params"])
            for param, row, value in zip(params, rows, values):
                self.state[param][_MEMBERS][member], row.grad = own.state[row], None
                if member in value and not row.is_set_to(value[member]):
                    value[member].copy_(row.detach())
        torch.autograd.graph.increment_version([p for p in params if p.grad is not None])


def _check_class(cls: Any) -> None:
    if not (isinstance(cls, type) and issubclass(cls, Optimizer)):
        given = f"an instance of {type(cls).__name__}" if isinstance(cls, Optimizer) else repr(cls)
        raise _errors.TypeError(
            f"Ensemble.optimizer: cls must be a class such as torch.optim.AdamW, not {given}"
        )
    closure = inspect.signature(cls.step).parameters.get("closure")
    if closure and closure.default is closure.empty:
        raise _errors.ValueError(
            f"Ensemble.optimizer: {cls.__name__} evaluates the loss as often as it likes, so "
            "members cannot step together. Train each ensemble[i] with its own."
        )


def _rows(stacked: Tensor) -> dict[int, Tensor]:
    """Views of the rows that this process holds, by member."""
    if not state.is_sharded(stacked):
        return dict(enumerate(stacked.detach().unbind()))
    sharded: Any = stacked.detach()
    if not all(where.is_replicate() or where.is_shard(0) for where in sharded.placements):
        raise RuntimeError(
            "Ensemble.optimizer: these settings need each member whole on one process. Shard "
            "along dimension 0, as fully_shard does by default."
        )
    numbers: Any = beside(torch.arange(len(stacked), device=stacked.device), stacked)
    held = numbers.redistribute(placements=sharded.placements).to_local().flatten().tolist()
    return dict(zip(held, sharded.to_local().unbind()))


def _row(stacked: Tensor, member: int) -> Tensor:
    """For a member that another process holds, a stand-in that takes no memory."""
    if not state.is_sharded(stacked):
        return stacked.detach()[member].detach()
    absent = torch.zeros((), dtype=stacked.dtype, device=stacked.device).expand(stacked.shape[1:])
    return _rows(stacked).get(member, absent).detach()


def _state_of(whole: dict[str, Any], member: int) -> dict[str, Any]:
    """From the state of an elementwise rule, where a tensor with no dimensions is everyone's."""
    return {
        key: (_row(x, member) if x.dim() else x).clone() if isinstance(x, Tensor) else x
        for key, x in whole.items()
    }
