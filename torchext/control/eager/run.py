"""What one converted run has made and changed. See Note [Rejoining]."""

import itertools
import weakref
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn, TypeVar

from torch import Tensor

from torchext.core.call_site import CallSite
from torchext.core.containers import Marker, contents, refill
from torchext.core.native import C

T = TypeVar("T")


# The value of a variable that these examples will never read.
DEAD = Marker("anything")
# The key under which a merged tensor's `grad_fn.metadata` has its fork.
MERGE = Marker("merge")


class Change(NamedTuple):
    container: Any
    # The object whose attributes `container` has, or else `container` itself.
    owner: Any
    old: Any


@dataclass(slots=True)
class Side:
    """A scope whose changes can be undone: one side of a fork, or the whole run."""

    fork: C.Fork | None
    started: int
    # From `cond` or `while_loop`, whose functions the user promises to be pure.
    explicit: bool = False
    # By the container's id.
    changes: dict[int, Change] = field(default_factory=dict)
    is_open: bool = True

    def undo(self) -> None:
        for container, _, old in self.changes.values():
            refill(container, old)


@dataclass
class Log:
    """A list from outside that the run appends to. It gets each example's entries at the end."""

    target: list[Any]
    length: int
    # For each entry: the side that made it, and its value for each example there.
    entries: list[tuple[Side, list[Any]]] = field(default_factory=list)


class MergeInfo(NamedTuple):
    """What a tensor from a join cannot reproduce of its sources."""

    tensor: weakref.ref[Tensor]
    # The attributes that would differ from the sources'.
    invalid: set[str]
    # Sources that `contiguous` would copy. While they live, a write to the merged tensor regroups.
    noncontiguous: list[Tensor]


class Run:
    clock = itertools.count()

    def __init__(self, level: C.VmapLevel, outer: "Run | None") -> None:
        self.level, self.outer = level, outer
        self.sides = [Side(None, next(self.clock))]
        # The creation time of each object that the run made, by id. An object that reuses a dead
        # one's id is newer still, so there is no need to keep any alive.
        self.created_at: dict[int, int] = outer.created_at if outer else {}
        self.merges: dict[int, MergeInfo] = outer.merges if outer else {}
        # The leaves, by id, whose `.grad` a loop would have left None in some examples.
        self.partly_reached: dict[int, Tensor] = outer.partly_reached if outer else {}
        # The ids of containers where a change would have to reach another: those that were merged,
        # their sources, and a log's entries.
        self.frozen: set[int] = outer.frozen if outer else set()
        # By the list's id. None if appends are not logged in this run.
        self.logs: dict[int, Log] | None = None
        # For each iterator that only some examples have advanced, by id: the side that did so.
        self.advanced: dict[int, Side] = outer.advanced if outer else {}
        self.has_per_example: bool = bool(outer and outer.has_per_example)
        self.has_forked = False
        # Whether it was abandoned at code that cannot be converted, as every rerun would be.
        self.hit_unconvertible = False
        # The latest fork of the whole batch.
        self.last_fork: C.Fork | None = None
        # The count and the time of the joins at each line. None unless `explain` observes the run.
        self.rejoined: dict[CallSite, tuple[int, float]] | None = None
        # A cache of whether reading an attribute of a type runs the user's Python.
        self.lookups: dict[tuple[type, str], Any] = {}

    def mark_new(self, made: Any) -> None:
        self.created_at[id(made)] = next(self.clock)
        self.frozen.discard(id(made))
        self.advanced.pop(id(made), None)

    def merge_info(self, value: Any) -> MergeInfo | None:
        found = self.merges.get(id(value))
        return found if found and found.tensor() is value else None

    def has_joins(self) -> bool:
        return bool(self.has_forked or self.merges or (self.outer and self.outer.has_joins()))

    def check_attribute(self, tensor: Tensor, name: str) -> None:
        """Regroups if a join has made this attribute of `tensor` differ from a loop's."""
        if (found := self.merge_info(tensor)) and name in found.invalid:
            self.regroup(f"`{name}` of a tensor that was merged is used", "Use it in the branch")
        if name == "grad" and id(tensor) in self.partly_reached and tensor.grad is not None:
            self.regroup("a `.grad` is None for only some examples", "Use torchext.grad")

    def check_identity(self, *values: Any) -> None:
        """Regroups if any of `values` was merged, and so has lost its identity."""
        for value in values:
            if self.merge_info(value) if isinstance(value, Tensor) else id(value) in self.frozen:
                reason = "the identity of a value that was merged is used"
                self.regroup(reason, "Keep a flag that says which it is")

    def check_keys(self, *values: Any) -> None:
        """`check_identity` for those that hash and compare by identity, as tensors do."""
        if self.merges or self.frozen:
            plain = object.__eq__, Tensor.__eq__
            self.check_identity(*(x for x in values if type(x).__eq__ in plain))

    def is_newer(self, value: Any, than: Side) -> bool:
        return self.created_at.get(id(value), -1) > than.started

    def will_change(self, container: Any, owner: Any) -> None:
        if id(owner) in self.frozen:
            reason = f"a {type(owner).__name__} that is another in each example is changed"
            self.regroup(reason, "Make a new one, and leave that as it is")
        side = self.sides[-1]
        if id(container) not in side.changes and not self.is_newer(owner, side):
            side.changes[id(container)] = Change(container, owner, contents(container))

    def will_advance(self, iterator: Any) -> None:
        """Advancing cannot be undone, so an iterator that a side advances serves no other side."""
        if (last := self.advanced.get(id(iterator))) and not last.is_open:
            reason = "an iterator is used that only some examples have advanced"
            self.regroup(reason, "Index a list of its items")
        if (side := self.innermost_branch()) and not self.is_newer(iterator, side):
            if not self.is_newer(iterator, self.sides[0]):
                self.abandon_if_in_branch("advances an iterator from outside the function")
            self.advanced[id(iterator)] = side

    def adopt(self, inner: Side) -> None:
        """Makes what `inner` changed part of the side that is now the innermost."""
        side = self.sides[-1]
        for key, change in inner.changes.items():
            if not self.is_newer(change.owner, side):
                side.changes.setdefault(key, change)

    def innermost_branch(self) -> Side | None:
        """The innermost side of a fork, if any is open."""
        side = self.sides[-1]
        return side if side.fork else self.outer.innermost_branch() if self.outer else None

    def abandon_if_in_branch(self, what: str) -> None:
        """`what` may change something unseen, which matters only if some examples skip it."""
        if (side := self.innermost_branch()) and side.fork and not side.explicit:
            side.fork.split(f"a branch {what}", "Do that before the branch, or after it")

    def regroup(self, reason: str, hint: str, alone: bool = False) -> NoReturn:
        if not alone and (side := self.innermost_branch()) and side.fork:
            side.fork.split(reason, hint)
        # Examples that agreed there may have nothing to merge, and so stay together.
        if self.last_fork and not alone:
            self.last_fork.split(reason, hint)
        self.level.split(reason, hint)


# On a GPU, the hooks and `backward` methods of a run are called on the device's thread.
class _Thread(C.Carried):
    # The converted run, or None: a converted generator may be resumed after its run.
    run: Run | None = property(C.Carried.get, C.Carried.set)  # type: ignore[assignment]


thread = _Thread("torchext.run")


def new(made: T) -> T:
    """Records that the run created `made`, so that changes to it need no undoing."""
    if run := thread.run:
        run.mark_new(made)
    return made


def abandon_if_in_branch(what: str) -> None:
    if run := thread.run:
        run.abandon_if_in_branch(what)
