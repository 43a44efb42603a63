"""Changing what a module's `forward` does, and not its class, its state dict or its signature."""

import inspect
from collections.abc import Callable
from typing import Any

from torch import nn

from torchext.core import errors

Forward = Callable[..., Any]


def check_module(name: str, module: Any) -> None:
    if not isinstance(module, nn.Module):
        raise errors.TypeError(f"{name}: module must be a torch.nn.Module, not {module!r}")


class ForwardWrapper:
    """Replaces `module.forward`. Unlike a closure, it survives `deepcopy` and pickling."""

    def __init__(self, module: nn.Module) -> None:
        self.replaced: Forward | None = self._without_own_kind(vars(module).get("forward"))
        self.module = module
        vars(module)["forward"] = self

    def _without_own_kind(self, forward: Forward | None) -> Forward | None:
        """A second wrapper of a kind replaces the first."""
        if not isinstance(forward, ForwardWrapper):
            return forward
        forward.replaced = self._without_own_kind(forward.replaced)
        return forward.replaced if type(forward) is type(self) else forward

    @property
    def _forward(self) -> Forward:
        return self.replaced or type(self.module).forward.__get__(self.module)

    @property
    def __signature__(self) -> inspect.Signature:
        # The class's may be a descriptor that depends on the module, as an ensemble's is.
        own = inspect.getattr_static(type(self.module), "forward").__get__(self.module)
        return inspect.signature(self.replaced or own)
