"""Appending to a list from outside the function, which ends up with every example's entries."""

from typing import Any

from torchext.control.eager import per_example
from torchext.control.eager.run import Log, Run
from torchext.core import frames
from torchext.core.native import C


def try_to_log(run: Run, target: list[Any], entry: Any) -> bool:
    """Logs an append for each example. Returns False, with nothing done, for an ordinary one."""
    if run.logs is None or run.is_newer(target, run.sides[0]):
        return False
    if not per_example.is_data(entry) or id(target) in run.frozen:
        return False
    if id(target) not in run.logs:
        # A list that the function also empties or rewrites is its scratch space.
        is_scratch = any(id(target) in side.changes for side in run.sides)
        if is_scratch or not (run.innermost_branch() or per_example.occurs_in(entry)):
            return False
    _check_is_outermost(run)
    masks = [side.fork.mask for side in run.sides[-1:] if side.fork]
    examples, entries = per_example.unbatch(entry, run.level.each_example(), *masks)
    if examples.padded:
        return False
    log = run.logs.setdefault(id(target), Log(target, len(target)))
    log.entries.append((run.sides[-1], entries))
    _freeze(run, entry)
    # So that every call from now on looks for the log among its arguments.
    run.has_per_example = True
    # The function itself may look at what it has just appended.
    target.append(entry)
    return True


def _check_is_outermost(run: Run) -> None:
    """A list from outside this vmap may belong to each example of an enclosing one."""
    for level in frames.levels(C.VmapLevel):
        if level.id < run.level.id:
            level.split("an inner vmap appends to a list from outside it", "Return the value")


def _freeze(run: Run, entry: Any) -> None:
    """Forbids changes to `entry`, which the examples' copies of it would miss."""
    if isinstance(entry, list | dict):
        run.frozen.add(id(entry))
    if isinstance(entry, tuple | list | dict):
        for item in entry.values() if isinstance(entry, dict) else entry:
            _freeze(run, item)


def _refuse_to_read(run: Run) -> None:
    # In a loop it would hold the earlier examples' entries too.
    hint = "Keep what it needs in a variable of its own"
    run.regroup("the function reads a list from outside that it appends to", hint, alone=True)


def check_unread(run: Run | None, value: Any, deep: bool = True) -> None:
    """Regroups if `value` is a logged list or, with `deep`, holds one."""
    if run and run.logs:
        if id(value) in run.logs:
            _refuse_to_read(run)
        if deep and isinstance(value, tuple | list | dict):
            for item in value.values() if isinstance(value, dict) else value:
                check_unread(run, item)


def check_item_is_own(run: Run, value: Any, index: Any) -> None:
    """Regroups at a read from a logged list, unless of an entry that this example appended."""
    if run.logs and (log := run.logs.get(id(value))):
        is_recent = type(index) is int and -len(log.entries) <= index < 0
        if not (is_recent and all(side.is_open for side, _ in log.entries[index:])):
            _refuse_to_read(run)


def finish(run: Run, keep: bool) -> None:
    for log in (run.logs or {}).values():
        del log.target[log.length :]
        if keep:
            log.target.extend(entry for _, entries in log.entries for entry in entries)
