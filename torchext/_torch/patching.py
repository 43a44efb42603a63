"""How a patch of torch or CPython is declared and installed. The declarations are in `patches/`.

Nothing is patched at import: a layer calls `install` when it is first used. Nor is a module
imported just to be patched. Its patch waits until something else imports it.
"""

import functools
import importlib.util
import sys
import threading
from collections.abc import Callable
from typing import Any, Literal, TypeVar

from torchext.build.versions import naming_the_version

F = TypeVar("F", bound=Callable[..., Any])
When = Literal["transform", "autocast region", "fallback mode", "ensemble optimizer", "compilation"]

declared: list["Patch"] = []
_reached: set[When] = set()
_lock = threading.RLock()
# By the name of a module: what to do once it has been imported.
_waiting: dict[str, list[Callable[[], None]]] = {}


class Patch:
    """One change to torch, in one or more places. Each target is written `module:Class.name`."""

    def __init__(self, *when: When, reason: str, probe: Callable[[], object]) -> None:
        """It is installed at the first of `when`. `probe` returns whether it has its effect."""
        self.when, self.reason, self.probe = when, reason, probe
        self.targets: list[str] = []
        # Those that have not begun: the module that each needs, and the function.
        self.steps: list[tuple[str, Callable[[], None]]] = []
        declared.append(self)

    def installs(self, *targets: str) -> Callable[[F], F]:
        """Decorates a function that changes `targets`."""

        def declare(function: F) -> F:
            self.targets += targets
            self.steps.append((targets[0].partition(":")[0], function))
            return function

        return declare

    def replaces(self, target: str) -> Callable[[Any], Any]:
        """Decorates what takes the place of `target`, and finds that in its own `original`."""

        def declare(replacement: Any) -> Any:
            @self.installs(target)
            def replace() -> None:
                module, _, path = target.partition(":")
                *owners, name = path.split(".")
                owner = functools.reduce(getattr, owners, sys.modules[module])
                original, is_static = getattr(owner, name), vars(owner).get(name)
                functools.update_wrapper(replacement, original).original = original  # type: ignore[attr-defined]
                wrap = staticmethod if isinstance(is_static, staticmethod) else lambda x: x
                setattr(owner, name, wrap(replacement))

            return replacement

        return declare

    def names(self) -> list[str]:
        """Short names of the targets, for display: `Class.name` or `module.name`."""
        parts = (target.partition(":") for target in self.targets)
        return [x if "." in x else f"{module.rpartition('.')[2]}.{x}" for module, _, x in parts]

    def is_waiting(self) -> bool:
        return any(target.partition(":")[0] in _waiting for target in self.targets)


def install(when: When) -> None:
    if when in _reached:
        return
    with _lock, naming_the_version():
        for patch in declared:
            while when in patch.when and patch.steps:
                _after_import(*patch.steps[0])
                del patch.steps[0]
        _reached.add(when)


def _after_import(module: str, step: Callable[[], None]) -> None:
    if module in sys.modules:
        importlib.import_module(module)  # Another thread may be in the middle of it.
        return step()
    if _hook not in sys.meta_path:
        sys.meta_path.insert(0, _hook)
    _waiting.setdefault(module, []).append(step)


class _ImportHook(threading.local):
    """Leaves finding a module to the other finders, and runs the waiting steps after its code."""

    is_searching = False

    def find_spec(self, name: str, *_: Any) -> Any:
        if name not in _waiting or self.is_searching:
            return None
        self.is_searching = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self.is_searching = False
        if spec is not None:
            execute = spec.loader.exec_module

            def execute_and_patch(module: Any) -> None:
                execute(module)
                with naming_the_version():
                    for step in _waiting.pop(module.__name__, ()):
                        step()

            spec.loader.exec_module = execute_and_patch
        return spec


_hook = _ImportHook()
