"""Which members have a gradient for each parameter.

The stacked gradient has a row of zeros for a member that took another branch, where the member
alone would have None. An optimizer must tell that from a gradient that is zero, so the users of
each parameter are read from the autograd graph.

A reentrant checkpoint leaves its parameters out of that graph, and reaches them in a nested
backward pass. If all members of a run took the same branches, they are users when that pass reaches
the run's rows. If not, the users are those whose rows of the gradient are not zero.
"""

from collections.abc import Collection, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from torchext import _torch
from torchext.control.eager.autograd import examples_reaching
from torchext.core import graphs, trees
from torchext.core.native import C
from torchext.ensemble.parts import Part

# By a parameter's name: the parameter, and the members for which one output depends on it.
Users = dict[str, tuple[Tensor, set[int]]]


class Usage:
    """The members that each parameter's `.grad` is for."""

    def __init__(self) -> None:
        # By name: the last backward pass, and the users. No entry means all members.
        self._users: dict[str, tuple[int, set[int]]] = {}
        # The parameters that a nested backward pass may reach, through branches that differ.
        self._hidden: set[str] = set()
        self._has_diverged = False

    @property
    def is_tracking(self) -> bool:
        return self._has_diverged or bool(self._users)

    def watch(self, output: Tensor, users: Users, hidden: set[str]) -> None:
        """Records `users` whenever a backward pass reaches `output`."""
        self._has_diverged |= any(0 < len(some) < len(param) for param, some in users.values())
        # A write to a view replaces its node, and keeps that of its base.
        base = _torch.base_of(C.innermost(output))
        if base.grad_fn:
            base.grad_fn.register_prehook(partial(self._before_backward, users, hidden))

    def _before_backward(self, found: Users, hidden: set[str], _: Any) -> None:
        this_pass = _torch.current_graph_task_id()
        for name, (param, members) in found.items():
            last_pass, users = self._users.get(name, (None, set(range(len(param)))))
            if last_pass != this_pass and param.grad is None:
                users = set()
                self._hidden.discard(name)
            self._users[name] = this_pass, users | members
        self._hidden |= hidden

    def add_users(self, name: str, members: Sequence[int], grad: Tensor | None) -> None:
        """A hook on those members' rows of the parameter."""
        if grad is not None and name in self._users:
            self._users[name][1].update(members)

    def without_gradient(self, name: str, grad: Tensor) -> set[int]:
        """The members that alone would have None in place of their row of `grad`."""
        _, users = self._users.get(name, (None, set()))
        everyone, is_hidden = set(range(len(grad))), name in self._hidden
        if users == everyone or not (users or is_hidden):
            self._users.pop(name, None)
            self._hidden.discard(name)
            return set()
        # A gradient may also come another way, as from a penalty.
        nonzero = _nonzero_rows(grad)
        if is_hidden:
            # Some member has this gradient. If it is all zeros, nothing tells which.
            users.update(nonzero if nonzero or users else everyone)
        return everyone.difference(users, nonzero)

    def select(self, indices: Sequence[int]) -> None:
        for name, (last_pass, users) in self._users.items():
            self._users[name] = last_pass, {new for new, i in enumerate(indices) if i in users}

    def drop_gradient(self, name: str, member: int, size: int) -> None:
        last_pass, users = self._users.get(name, (-1, set()))
        if not users and name not in self._hidden:
            users = set(range(size))
        self._users[name] = last_pass, users - {member}


class _Run(NamedTuple):
    part: Part
    # For each parameter and each output: the positions in `part` of the members that connect them.
    reaching: list[list[set[int]]]


class CallUsage:
    """Reads, from the graph of each of a call's runs, which members use each parameter."""

    def __init__(self, usage: Usage, stacks: dict[str, Tensor], names: Collection[str]) -> None:
        self._usage = usage
        trained = (k for k, x in stacks.items() if x.requires_grad and k in names)
        self._params = {name: stacks[name] for name in trained if not C.level_of(stacks[name])}
        self._runs: list[_Run] = []
        self._may_nest = False
        self._hidden: set[str] = set()

    def add_run(self, part: Part, result: Any, own: dict[str, Tensor], inputs: Any) -> None:
        """`own` has the run's tensors, by name."""
        has_forked = part.level and part.level.narrowed
        is_needed = has_forked or not part.is_whole or self._usage.is_tracking
        is_recorded = torch.is_grad_enabled() and not torch.compiler.is_compiling()
        if not (is_needed and is_recorded and self._params):
            return
        # The walk stops at the others too, which may have a long history.
        ends = [own[name] for name in self._params]
        others = [x for name, x in own.items() if name not in self._params]
        ends += [x for x in trees.tensors_in((others, inputs)) if x.requires_grad]
        outputs = trees.tensors_in(result)
        reaching = examples_reaching(outputs, ends, part.level)[: len(self._params)]
        self._runs.append(_Run(part, reaching))
        unreached = [name for name, each in zip(self._params, reaching) if not any(each)]
        if unreached and (has_forked or not part.is_whole) and _has_function(outputs, ends):
            self._may_nest = True
            for name in unreached:
                if has_forked:
                    self._hidden.add(name)
                else:
                    hook = partial(self._usage.add_users, name, part.members())
                    C.run_in_frame(None, C.innermost(own[name]).register_hook, (hook,))

    def watch(self, result: Any) -> None:
        """Has a backward pass through the call's stacked `result` update the `Usage`."""
        if not self._runs or not (self._usage.is_tracking or self._may_nest or self._differ()):
            return
        # A later run replaces one that was abandoned.
        last = {
            member: (run.reaching, place)
            for run in self._runs
            for place, member in enumerate(run.part.members())
        }
        for i, output in enumerate(trees.tensors_in(result)):
            users = {
                name: (param, {m for m, (reaching, at) in last.items() if at in reaching[j][i]})
                for j, (name, param) in enumerate(self._params.items())
            }
            self._usage.watch(output, users, self._hidden)

    def _differ(self) -> bool:
        def fractions(run: _Run) -> list[float]:
            count = run.part.level.batch_size if run.part.level else 1
            return [len(places) / count for of_param in run.reaching for places in of_param]

        first, *others = map(fractions, self._runs)
        return not {0, 1}.issuperset(first) or any(other != first for other in others)


def _has_function(outputs: list[Tensor], ends: list[Tensor]) -> bool:
    """Whether the graph between them has an `autograd.Function`, which may be a checkpoint."""
    nodes = graphs.reachable_nodes(
        graphs.grad_fns(outputs), set(graphs.nodes_of(ends)).__contains__
    )
    return any(isinstance(node, BackwardCFunction) for node in nodes)


def _nonzero_rows(grad: Any) -> list[int]:
    is_nonzero = grad.unsqueeze(-1).flatten(1).ne(0).any(1)
    whole = is_nonzero.full_tensor() if hasattr(is_nonzero, "full_tensor") else is_nonzero
    return whole.nonzero().flatten().tolist()
