"""Which members have a gradient for each parameter.

The stacked gradient has a row of zeros for a member that took another branch, where the member
alone would have None. An optimizer must tell that from a gradient that is zero.
"""

from collections.abc import Collection, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torchext import _torch
from torchext.control.eager.autograd import examples_reaching
from torchext.core import trees
from torchext.core.native import C
from torchext.ensemble.parts import Part

# By a parameter's name: it, and the members for which one output depends on it.
Reach = dict[str, tuple[Tensor, set[int]]]


class Usage:
    def __init__(self) -> None:
        # By name: the last backward pass, and the members that `.grad` is for. No entry means all.
        self._users: dict[str, tuple[int, set[int]]] = {}
        self._has_diverged = False

    @property
    def is_tracking(self) -> bool:
        return self._has_diverged or bool(self._users)

    def watch(self, output: Tensor, reach: Reach) -> None:
        self._has_diverged |= any(0 < len(users) < len(param) for param, users in reach.values())
        # A write to a view replaces its node, and keeps that of its base.
        base = _torch.base_of(C.innermost(output))
        if base.grad_fn:
            base.grad_fn.register_prehook(partial(self._note, reach))

    def _note(self, reach: Reach, _: Any) -> None:
        """It runs before this pass adds to any parameter's `.grad`."""
        this_pass = _torch.current_graph_task_id()
        for name, (param, members) in reach.items():
            last_pass, users = self._users.get(name, (None, set(range(len(param)))))
            if last_pass != this_pass and param.grad is None:
                users = set()
            self._users[name] = this_pass, users | members

    def without_gradient(self, name: str, grad: Tensor) -> set[int]:
        _, users = self._users.get(name, (None, ()))
        # A gradient may also come another way, as from a penalty or a reentrant checkpoint.
        if not users or len(users) == len(grad):
            self._users.pop(name, None)
            return set()
        return set(range(len(grad))).difference(users, _nonzero_rows(grad))

    def select(self, indices: Sequence[int]) -> None:
        for name, (last_pass, users) in self._users.items():
            self._users[name] = last_pass, {new for new, i in enumerate(indices) if i in users}

    def drop_gradient(self, name: str, member: int, size: int) -> None:
        last_pass, users = self._users.get(name, (-1, set()))
        self._users[name] = last_pass, (users or set(range(size))) - {member}


class Reaches:
    """Reads, from the graph of each of a call's runs, which members use each parameter."""

    def __init__(self, usage: Usage, stacks: dict[str, Tensor], names: Collection[str]) -> None:
        self._usage = usage
        trained = (k for k, x in stacks.items() if x.requires_grad and k in names)
        self._params = {name: stacks[name] for name in trained if not C.level_of(stacks[name])}
        self._runs: list[tuple[Part, list[list[set[int]]]]] = []

    def note(self, part: Part, result: Any, own: dict[str, Tensor], inputs: Any) -> None:
        has_diverged = not part.is_whole or (part.level and part.level.narrowed)
        is_recorded = torch.is_grad_enabled() and not torch.compiler.is_compiling()
        if (has_diverged or self._usage.is_tracking) and is_recorded and self._params:
            # The walk stops at the others too, which may have a long history.
            ends = [own[name] for name in self._params]
            others = [x for name, x in own.items() if name not in self._params]
            ends += [x for x in trees.tensors_in((others, inputs)) if x.requires_grad]
            reaching = examples_reaching(trees.tensors_in(result), ends, part.level)
            self._runs.append((part, reaching[: len(self._params)]))

    def watch(self, result: Any) -> None:
        if not self._runs or not (self._usage.is_tracking or self._differ()):
            return
        # A later run replaces one that was abandoned.
        last = {
            member: (run, place)
            for run in self._runs
            for place, member in enumerate(run[0].members())
        }
        for i, output in enumerate(trees.tensors_in(result)):
            reach = {
                name: (param, {m for m, (run, place) in last.items() if place in run[1][j][i]})
                for j, (name, param) in enumerate(self._params.items())
            }
            self._usage.watch(output, reach)

    def _differ(self) -> bool:
        def shares(part: Part, reaching: Any) -> list[float]:
            count = part.level.batch_size if part.level else 1
            return [len(places) / count for of_param in reaching for places in of_param]

        first, *others = (shares(*run) for run in self._runs)
        return not {0, 1}.issuperset(first) or any(other != first for other in others)


def _nonzero_rows(grad: Any) -> list[int]:
    is_nonzero = grad.unsqueeze(-1).flatten(1).ne(0).any(1)
    whole = is_nonzero.full_tensor() if hasattr(is_nonzero, "full_tensor") else is_nonzero
    return whole.nonzero().flatten().tolist()
