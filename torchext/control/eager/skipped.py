"""A backward pass inside `vmap`, through nodes that a loop would run for only some examples.

Those get zeros for the other examples, and may make something of them, as `sqrt`'s makes NaN. Such
a pass can still regroup. Note [Skipped nodes] is about a pass after the `vmap`, which cannot.
"""

import operator
from collections.abc import Callable, Iterable
from functools import reduce
from typing import Any, NoReturn

import torch
from torch import Tensor

from torchext import _torch
from torchext.control.eager.run import Run, Side, active, thread
from torchext.core import frames
from torchext.core.native import C

_ADVICE = "Compute that value inside the branch"
NAN = "a gradient is NaN, perhaps from a value that only the other side of a branch uses", _ADVICE


def _regrouper() -> Callable[[str, str], NoReturn] | None:
    """None unless the examples have parted, and can still be regrouped."""
    if C.subsets_for([]) is None:
        return None
    run = thread.run
    while run and not run.last_fork:
        run = run.outer
    if run:
        return run.regroup
    # `cond` parts them in unconverted code too.
    forked = (x for x in frames.levels(C.VmapLevel) if x.narrowed and x.can_split)
    return next((x.split for x in forked if not (x.follows_first or x.runs_singly)), None)


def check_gradients(roots: Iterable[Any], gradients: Iterable[Tensor | None]) -> None:
    """Regroups if a NaN in them may be one that a loop would not make."""
    regroup = _regrouper()
    if not regroup or not C.has_nan(given := [x for x in gradients if x is not None]):
        return
    with torch.no_grad():
        suspects = [x.sum() for x in given]
        # An example that has diverged has NaN in a loop too.
        for root in (x for x in roots if isinstance(x, Tensor)):
            suspects = [torch.where(root.isfinite().all().to(x.device), x, 0) for x in suspects]
    if C.has_nan(suspects):
        regroup(*NAN)


def _is_readable(value: Any) -> bool:
    """Not so under torch's own `is_grads_batched`."""
    is_dense = isinstance(value, Tensor) and value.layout is torch.strided
    return _torch.has_storage(C.innermost(value)) if is_dense else isinstance(value, Tensor)


def are_zeros(gradients: Iterable[Any]) -> Tensor:
    """For each example, on the CPU. None counts as zeros, and so does what cannot be read."""
    with torch.no_grad():
        found = torch.ones((), dtype=torch.bool, device="cpu")
        for gradient in filter(_is_readable, gradients):
            found = found & (gradient.abs().sum() == 0).cpu()
    return found


def holds_for_any(mask: Tensor) -> bool:
    return C.run_in_frame(None, lambda: bool(C.innermost(mask).any()), ())


def checked(backward: Callable[[], Any], gradients: Any, is_open: list[Tensor]) -> Any:
    """Calls the user's backward or hook. Regroups if it makes anything of an example's zeros."""
    if not (regroup := _regrouper()):
        return backward()
    if not holds_for_any(is_idle := reduce(operator.and_, is_open, are_zeros(gradients))):
        return backward()
    # A side of its own shows what it changes.
    sides = active().sides
    sides.append(side := Side(sides[-1].fork, next(Run.clock), sides[-1].explicit))
    try:
        made = backward()
    finally:
        sides.remove(side)
        side.undo()
    # A hook may write to its gradient instead.
    results = gradients if made is None else made if isinstance(made, list) else [made]
    if side.changes or holds_for_any(is_idle & ~are_zeros(results)):
        regroup("a hook or a custom backward has an effect for examples with no gradient", _ADVICE)
    return made
