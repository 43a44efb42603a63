"""What one converted run has made and changed. See Note [Rejoining]."""

import itertools
import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from types import GeneratorType
from typing import Any, NamedTuple, NoReturn, TypeVar

from torch import Tensor

from torchext.control.eager.aliases import Aliases
from torchext.control.eager.changes import Change, in_order
from torchext.control.eager.cost import Cost
from torchext.control.eager.viewers import Viewers
from torchext.core.containers import Marker
from torchext.core.native import C

T = TypeVar("T")


# The value of a variable that these examples will never read.
DEAD = Marker("anything")
# The key under which a merged tensor's `grad_fn.metadata` has its fork.
MERGE = Marker("merge")


@dataclass(slots=True, eq=False)
class Side:
    """A scope whose changes can be undone: one side of a fork, or the whole run."""

    fork: C.Fork | None
    started: int
    # From `cond` or `while_loop`, whose functions the user promises to be pure.
    explicit: bool = False
    changes: dict[Hashable, Change] = field(default_factory=dict)
    is_open: bool = True

    def undo(self) -> None:
        for change in self.changes.values():
            change.left = change.get()
        for _, change in in_order(self.changes):
            if change.left is not change.old:
                change.set(change.old)


class MergeInfo(NamedTuple):
    """What a tensor from a join cannot reproduce of its sources."""

    tensor: weakref.ref[Tensor]
    # The attributes that would differ from the sources'.
    invalid: set[str]
    # Sources that `contiguous` would copy. While they live, a write to the merged tensor regroups.
    noncontiguous: list[Tensor]


@dataclass
class Objects:
    """What is known of Python's objects, by their ids. A run shares it with those inside it."""

    # An object that reuses a dead one's id is newer still, so there is no need to keep any alive.
    created_at: dict[int, int] = field(default_factory=dict)
    merges: dict[int, MergeInfo] = field(default_factory=dict)
    aliases: Aliases = field(default_factory=Aliases)
    # For a merged tensor and for each of its sources: all those that may be one tensor in a loop.
    tensor_aliases: dict[int, list[weakref.ref[Tensor]]] = field(default_factory=dict)
    # The leaves whose `.grad` a loop would have left None in some examples.
    partly_reached: dict[int, Tensor] = field(default_factory=dict)
    # State that torch has room for only one case of: a `.grad`, or a generator's. With its change.
    shadows: dict[int, tuple[Any, Any]] = field(default_factory=dict)
    # For each iterator that only some examples have advanced: the side that did so.
    advanced: dict[int, Side] = field(default_factory=dict)
    # The same iterators, so that none which the run does not see made can take the id of one.
    held: dict[int, Any] = field(default_factory=dict)
    # The generators that a loop has left inside a branch of theirs, while its body runs.
    suspended: set[int] = field(default_factory=set)
    viewers: Viewers = field(default_factory=Viewers)
    # Those that go through a copy instead, since the container was uneven.
    copy_viewers: Viewers = field(default_factory=Viewers)
    # The dicts whose keys are in another order in some examples.
    unordered: set[int] = field(default_factory=set)
    # The containers that have been read, and the names of the attributes that have.
    reads: set[int | str] = field(default_factory=set)


class Run:
    clock = itertools.count()

    def __init__(self, level: C.VmapLevel, outer: "Run | None") -> None:
        self.level, self.outer = level, outer
        self.sides = [Side(None, next(self.clock))]
        self.objects: Objects = outer.objects if outer else Objects()
        self.reads, self.created_at = self.objects.reads, self.objects.created_at
        # By a change's key: how the run has written to that place outside. See `outside.py`.
        self.writes: dict[Hashable, Any] = {}
        # By their ids: the lists that it has put there while they were empty.
        self.stored_empty: dict[int, list[Any]] = {}
        # At its end: the tensors that it leaves there.
        self.left_outside: list[Tensor] = []
        self.has_per_example: bool = bool(outer and outer.has_per_example)
        self.has_forked = False
        # Whether it was abandoned at code that cannot be converted, as every rerun would be.
        self.hit_unconvertible = False
        # Whether the first example has run already, and so has printed and logged.
        self.repeats_first = False
        # False for that example, if so.
        self.is_due: Any = True
        # The latest fork of the whole batch.
        self.last_fork: C.Fork | None = None
        self.cost: Cost = outer.cost if outer else Cost(level)
        # Under `fuse=True`: what may run a loop in this back end's place. See Note [Fusing].
        self.fuser: Any = outer and outer.fuser

    def release(self) -> None:
        """At its end. A hook or a backward may keep the run, which must keep nothing else alive."""
        self.sides[0].changes, self.writes, self.stored_empty, self.last_fork = {}, {}, {}, None
        self.objects, self.left_outside = Objects(), []
        self.reads, self.created_at = self.objects.reads, self.objects.created_at

    def is_newer(self, value: Any, than: Side) -> bool:
        return self.created_at.get(id(value), -1) > than.started

    def merge_info(self, value: Any) -> MergeInfo | None:
        found = self.objects.merges.get(id(value))
        return found if found and found.tensor() is value else None

    def check_attribute(self, tensor: Tensor, name: str) -> None:
        """Regroups if a join has made this attribute of `tensor` differ from a loop's."""
        if (found := self.merge_info(tensor)) and name in found.invalid:
            self.regroup(f"`{name}` of a tensor that was merged is used", "Use it in the branch")

    def check_identity(self, *values: Any) -> None:
        """Regroups if any of `values` was merged, and so has lost its identity."""
        objects = self.objects
        for value in values if objects.merges or objects.aliases.groups else ():
            if self.merge_info(value) or objects.aliases.has_others(value):
                reason = "the identity of a value that was merged is used"
                self.regroup(reason, "Keep a flag that says which it is")

    def check_is_unaliased(self, tensor: Tensor) -> None:
        """Before a change to the object itself, which no merged copy or source of it would get."""
        alive = [
            x for ref in self.objects.tensor_aliases.get(id(tensor), ()) if (x := ref()) is not None
        ]
        if len(set(map(id, alive))) > 1 and any(x is tensor for x in alive):
            reason = "the attributes of a tensor that is another in each example are changed"
            self.regroup(reason, "Change those of a detach() of it")

    def will_be_uneven(self, container: Any) -> None:
        """Before a list's length, or a dict's keys, come to differ."""
        if self.objects.viewers.see(container):
            reason = "a container comes to differ while an iterator or a view has it"
            self.regroup(reason, "Loop over a copy, or take the view where it is used")

    def check_is_uncopied(self, container: Any) -> None:
        """Before a change that an iterator over a copy would miss."""
        if self.objects.copy_viewers.pairs and self.objects.copy_viewers.see(container):
            reason = (
                "a container whose members differ is changed while an iterator or a view has it"
            )
            self.regroup(reason, "Loop over a copy")

    def records(self, owner: Any) -> bool:
        """Whether a change to `owner`, which is about to be made, must be recorded."""
        if self.objects.aliases.groups and self.objects.aliases.has_others(owner):
            reason = f"a {type(owner).__name__} that is another in each example is changed"
            self.regroup(reason, "Make a new one, and leave that as it is")
        if issubclass(type(owner), Tensor):
            return C.predates_branch(owner)
        return self.created_at.get(id(owner), -1) <= self.sides[-1].started

    def record(self, change: Change) -> None:
        side = self.sides[-1]
        if not (side.fork or change.is_undone_with_run or self.innermost_branch()):
            return
        if (earlier := side.changes.setdefault(change.key(), change)) is not change:
            earlier.cover(change)

    def will_change(self, change: Change) -> None:
        if self.records(change.owner):
            self.record(change)

    def will_advance(self, iterator: Any) -> None:
        """Advancing cannot be undone, so an iterator that a side advances serves no other side."""
        if not (self.has_forked or self.outer):
            return
        last = self.objects.advanced.get(id(iterator))
        if (last and not last.is_open) or id(iterator) in self.objects.suspended:
            reason = "an iterator is used that only some examples have advanced"
            self.regroup(reason, "Index a list of its items")
        if self.created_at.get(id(iterator), -1) > self.sides[-1].started:
            return
        if (side := self.innermost_branch()) and not self.is_newer(iterator, side):
            if not self.is_newer(iterator, self.outermost().sides[0]):
                self.abandon_if_in_branch("advances an iterator from outside the function")
            advanced, key = self.objects.advanced, id(iterator)
            advanced[key] = side
            # A generator's clean-up must not wait, and other iterators take no weak reference.
            if type(iterator) is GeneratorType:
                iterator = weakref.ref(iterator, lambda _: advanced.pop(key, None))
            self.objects.held[key] = iterator

    def outermost(self) -> "Run":
        return self.outer.outermost() if self.outer else self

    def innermost_branch(self) -> Side | None:
        """The innermost side of a fork, if any is open."""
        side = self.sides[-1]
        return side if side.fork else self.outer.innermost_branch() if self.outer else None

    def check_is_innermost(self, side: Side | None) -> None:
        """An exception leaves the sides that it passes open, and their other sides never run."""
        if (last := self.sides[-1]) is not side and last.fork:
            reason = "an exception from a branch is caught, or a generator stops inside one"
            last.fork.split(reason, "Test for the case with `if`, and build a list")

    def abandon_if_in_branch(self, what: str) -> None:
        """`what` may change something unseen, which matters only if some examples skip it."""
        if (side := self.innermost_branch()) and side.fork and not side.explicit:
            side.fork.split(f"a branch {what}", "Do that before the branch, or after it")

    def unconverted(self, what: str, hint: str = "Do that outside the function") -> None:
        """`what` runs the user's Python as it is, which would also mistake per-example values."""
        side = self.innermost_branch()
        if self.has_per_example or (side and not side.explicit):
            self.hit_unconvertible = self.has_per_example
            self.regroup(what, hint)

    def regroup(self, reason: str, hint: str) -> NoReturn:
        if (side := self.innermost_branch()) and side.fork:
            side.fork.split(reason, hint)
        # Examples that agreed there may have nothing to merge, and so stay together.
        if self.last_fork:
            self.last_fork.split(reason, hint)
        self.level.split(reason, hint)


class _Idle(Run):
    """For a converted generator that is resumed after its run. There is nothing to record."""

    def records(self, owner: Any) -> bool:
        return False


# On a GPU, the hooks and `backward` methods of a run are called on the device's thread.
class _Thread(C.Carried):
    run: Run | None = property(C.Carried.get, C.Carried.set)  # type: ignore[assignment]


thread = _Thread("torchext.run")
# The run, or else one that records nothing.
active: Callable[[], Run] = thread.getter(lambda: _Idle(None, None))  # type: ignore[arg-type]


def new(made: T) -> T:
    """Records that the run created `made`, so that changes to it need no undoing."""
    if (run := active()).level:
        run.created_at[id(made)] = next(Run.clock)
        if run.objects.advanced:
            run.objects.advanced.pop(id(made), None)
    return made


def viewing(container: Any, viewer: T) -> T:
    """Records a new iterator over a list, or a new view of a dict."""
    return active().objects.viewers.add(new(viewer), container)


def viewing_copy(viewer: T, *containers: Any) -> T:
    return active().objects.copy_viewers.add(viewer, *containers)


def abandon_if_in_branch(what: str) -> None:
    active().abandon_if_in_branch(what)
