"""Learning-rate schedulers, when `select_` changes the groups of their optimizer."""

import gc
from collections.abc import Container, Iterator, Sequence
from typing import Any

from torch.optim import Optimizer, lr_scheduler

from torchext._torch.modules import Slot
from torchext.core import errors
from torchext.core.transformed import describe

# The lists in which torch's schedulers keep an entry for each group.
_PER_GROUP = (
    *("base_lrs", "_last_lr", "lr_lambdas", "max_lrs", "min_lrs"),
    *("base_momentums", "max_momentums"),
)
# Lists that may have that length by chance.
_OTHERS = ("_schedulers", "_milestones", "_schedule_phases")


def selected(
    schedulers: Sequence[Any], optimizers: Sequence[Optimizer], indices: Sequence[int]
) -> list[Slot]:
    """The assignments that reorder the schedulers' lists to fit the selected members."""
    for i, scheduler in enumerate(schedulers):
        if not isinstance(scheduler, lr_scheduler.LRScheduler):
            raise errors.TypeError(
                f"Ensemble.select_: schedulers[{i}] must be one of torch's LRScheduler classes, "
                f"but is {describe(scheduler)}. The ensemble finds its optimizers itself."
            )
        if scheduler.optimizer not in optimizers:
            raise errors.ValueError(
                f"Ensemble.select_: the optimizer of schedulers[{i}] is stale, or is not this "
                "ensemble's. Make it with ensemble.optimizer."
            )
    given = {id(part): part for scheduler in schedulers for part in _parts(scheduler)}
    if _others(optimizers, given):
        gc.collect()
        for name in _others(optimizers, given):
            raise errors.ValueError(
                f"Ensemble.select_: an optimizer has a {name}, which would go on with the old "
                "members' rates. Pass every scheduler: select_(indices, *schedulers)."
            )
    return [slot for part in given.values() for slot in _lists_of(part, indices)]


def _others(optimizers: Sequence[Optimizer], given: Container[int]) -> list[str]:
    """The classes of the schedulers not `given`. Only the garbage collector can find them."""
    objects = gc.get_objects() if optimizers else []
    kinds = {x for x in set(map(type, objects)) if issubclass(x, lr_scheduler.LRScheduler)}
    found = (x for x in objects if type(x) in kinds and id(x) not in given) if kinds else ()
    return [type(x).__name__ for x in found if vars(x).get("optimizer") in optimizers]


def _parts(scheduler: Any) -> Iterator[Any]:
    yield scheduler
    for value in vars(scheduler).values():
        for inner in value if isinstance(value, list | tuple) else [value]:
            if isinstance(inner, lr_scheduler.LRScheduler):
                yield from _parts(inner)


def _lists_of(scheduler: Any, indices: Sequence[int]) -> Iterator[Slot]:
    size = len(scheduler.optimizer.param_groups)
    for name, value in vars(scheduler).items():
        if not isinstance(value, list) or len(value) != size or name in _OTHERS:
            continue
        if name not in _PER_GROUP and any(x is not value[0] and x != value[0] for x in value):
            raise errors.ValueError(
                f"Ensemble.select_: cannot tell whether {type(scheduler).__name__}.{name} has an "
                "entry for each member. If so, reorder it yourself; either way, make it a tuple."
            )
        yield vars(scheduler), name, [value[i] for i in indices]
