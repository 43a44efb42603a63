"""The state that an ensemble shares with its optimizers and its submodules.

Pickled ensembles name this module and its classes, so those names must stay.
"""

import contextlib
import threading
import weakref
from collections.abc import Iterator
from typing import Any

from torch import nn

from torchext.ensemble.usage import Usage

# Methods that would take a stacked tensor for one member's, and so misjudge its fan-in.
_FOR_EACH_MEMBER = ("apply", "reset_parameters", "_reset_parameters")


class Roster:
    """The shared state. A copy or a pickle is empty, and its owners register with it again."""

    __slots__ = ("ensemble", "forward", "is_swapped", "lock", "optimizers", "usage")

    def __init__(self) -> None:
        self.ensemble: Any = lambda: None
        self.forward: Any = None
        self.optimizers: weakref.WeakSet[Any] = weakref.WeakSet()
        self.usage = Usage()
        # Held while the modules' tensors are read or swapped.
        self.lock = threading.RLock()
        # Whether the modules hold one member's tensors, and not the stacks.
        self.is_swapped = False

    def __reduce__(self) -> Any:
        return Roster, ()

    @contextlib.contextmanager
    def swapping(self) -> Iterator[None]:
        with self.lock:
            before, self.is_swapped = self.is_swapped, True
            try:
                yield
            finally:
                self.is_swapped = before


class ForEachMember:
    """Shadows a method of a stacked module, and calls it on each member in turn.

    Its references are weak, so that dropping an ensemble frees its tensors at once.
    """

    __slots__ = ("_inner", "_module", "_name", "_roster")

    def __init__(
        self, module: nn.Module, name: str, roster: Roster | None = None, inner: Any = None
    ) -> None:
        """`inner` is the `ForEachMember` that this shadows, in an ensemble of ensembles."""
        self._module, self._name = weakref.ref(module), name
        self._roster, self._inner = roster, inner

    def __reduce__(self) -> Any:
        return ForEachMember, (self._module(), self._name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module, name = self._module(), self._name
        if self._roster and (ensemble := self._roster.ensemble()) is not None:
            with self._roster.lock:
                if not self._roster.is_swapped:
                    ensemble._for_each_member(module, lambda x: getattr(x, name)(*args, **kwargs))
                    return module if name == "apply" else None
        return (self._inner or getattr(type(module), name).__get__(module))(*args, **kwargs)

    @classmethod
    def install(cls, stacked: nn.Module, roster: Roster) -> None:
        cls.remove_from_copy(stacked)
        for module in stacked.modules():
            for name in (name for name in _FOR_EACH_MEMBER if hasattr(type(module), name)):
                held = vars(module).get(name)
                if held is None or (type(held) is cls and held._roster is not roster):
                    vars(module)[name] = cls(module, name, roster, held)

    @classmethod
    def remove_from_copy(cls, copied: nn.Module) -> None:
        for attributes in map(vars, copied.modules()):
            for name in _FOR_EACH_MEMBER:
                if type(attributes.get(name)) is cls and attributes[name]._roster is None:
                    del attributes[name]
