"""Learning-rate schedulers, when `select_` changes the groups of their optimizer."""

from collections.abc import Iterator, Sequence
from typing import Any

from torch.optim import Optimizer, lr_scheduler

from torchext import _errors
from torchext.transforms.value.base import describe
from torchext.transforms.value.swaps import Slot

# The lists in which torch's schedulers keep an entry for each group.
_PER_GROUP = (
    *("base_lrs", "_last_lr", "lr_lambdas", "max_lrs", "min_lrs"),
    *("base_momentums", "max_momentums"),
)
# Those that may be as long by chance.
_OTHERS = ("_schedulers", "_milestones", "_schedule_phases")


def selected(
    schedulers: Sequence[Any], optimizers: Sequence[Optimizer], indices: Sequence[int]
) -> list[Slot]:
    """The assignments that make them fit the new groups."""
    for i, scheduler in enumerate(schedulers):
        if not isinstance(scheduler, lr_scheduler.LRScheduler):
            raise _errors.TypeError(
                f"Ensemble.select_: schedulers[{i}] must be one of torch's LRScheduler classes, "
                f"but is {describe(scheduler)}. The ensemble finds its optimizers itself."
            )
        if scheduler.optimizer not in optimizers:
            raise _errors.ValueError(
                f"Ensemble.select_: the optimizer of schedulers[{i}] is stale, or is not this "
                "ensemble's. Make it with ensemble.optimizer."
            )
    for optimizer in optimizers:
        is_scheduled = hasattr(optimizer.step, "_wrapped_by_lr_sched")
        if is_scheduled and all(each.optimizer is not optimizer for each in schedulers):
            raise _errors.ValueError(
                "Ensemble.select_: an optimizer has a scheduler, which would go on with the old "
                "members' rates. Write select_(indices, scheduler)."
            )
    return [slot for scheduler in schedulers for slot in _lists_of(scheduler, indices)]


def _lists_of(scheduler: Any, indices: Sequence[int]) -> Iterator[Slot]:
    size = len(scheduler.optimizer.param_groups)
    for name, value in vars(scheduler).items():
        for inner in value if isinstance(value, list | tuple) else [value]:
            if isinstance(inner, lr_scheduler.LRScheduler):
                yield from _lists_of(inner, indices)
        if not isinstance(value, list) or len(value) != size or name in _OTHERS:
            continue
        if name not in _PER_GROUP and any(x is not value[0] and x != value[0] for x in value):
            raise _errors.ValueError(
                f"Ensemble.select_: cannot tell whether {type(scheduler).__name__}.{name} has an "
                "entry for each member. If so, reorder it yourself; either way, make it a tuple."
            )
        yield vars(scheduler), name, [value[i] for i in indices]
