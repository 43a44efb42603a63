"""Appending to a list from outside the function, which ends up with every example's entries."""

from typing import Any

from torch import Tensor

from torchext.transforms.rejoining import varying
from torchext.transforms.rejoining.run import Log, Run
from torchext.transforms.rejoining.varying import SCALARS, Varying


def _is_plain_data(entry: Any) -> bool:
    if isinstance(entry, tuple | list | dict):
        return all(map(_is_plain_data, entry.values() if isinstance(entry, dict) else entry))
    return isinstance(entry, (Varying, *SCALARS))


def try_to_log(run: Run, target: list[Any], entry: Any) -> bool:
    """Returns False, with nothing done, if this is an append like any other."""
    if run.logs is None or run.is_newer(target, run.sides[0]) or not _is_plain_data(entry):
        return False
    if id(target) not in run.logs:
        # A list that the function also empties or rewrites is its scratch space.
        is_scratch = any(id(target) in side.changes for side in run.sides)
        if is_scratch or not (run.region() or any(True for _ in varying.differing_in(entry))):
            return False
    examples, entries = varying.for_each(entry, _every_example(run), *_open_masks(run))
    if examples.padded:
        return False
    log = run.logs.setdefault(id(target), Log(target, len(target)))
    log.entries.append((run.sides[-1], entries))
    # For the function itself, which may look at what it has just appended.
    target.append(entry)
    return True


def _every_example(run: Run) -> Tensor:
    return run.level.each_example()


def _open_masks(run: Run) -> list[Tensor]:
    return [side.fork.mask for side in run.sides[-1:] if side.fork]


def check_unread(run: Run, value: Any, index: Any = None) -> None:
    """In a loop a log holds the earlier examples' entries too, so only its own last ones can be read."""
    if not run.logs:
        return
    if log := run.logs.get(id(value)):
        own = type(index) is int and -len(log.entries) <= index < 0
        if not (own and all(side.is_open for side, _ in log.entries[index:])):
            run.regroup(
                "the function reads a list from outside that it appends to",
                "Keep what it needs in a variable of its own",
            )
    elif isinstance(value, tuple | list | dict) and index is None:
        for item in value.values() if isinstance(value, dict) else value:
            if type(item) in (list, tuple):
                check_unread(run, item if id(item) in run.logs else None)


def finish(run: Run, keep: bool) -> None:
    for log in (run.logs or {}).values():
        del log.target[log.length :]
        if keep:
            log.target.extend(entry for _, entries in log.entries for entry in entries)
