"""The `ctx` of an `autograd.Function` inside a transform."""

import warnings
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.autograd.function import Function
from torch.utils.hooks import RemovableHandle

from torchext._torch.versions import PortableContext


class Context(PortableContext):
    """What the user's methods see. Each level has a node of its own, which copies this."""

    to_save: Any = ()
    saved_for_forward: Any = ()
    dirty_tensors: Any = ()
    non_differentiable: Any = ()
    saved_tensors: Sequence[Any] = ()
    materialize_grads = True
    requires_grad = True
    _prehooks: Any = None
    _posthooks: Any = None
    # In a backward: the node that is running, and which of the inputs it has edges for.
    _running: Any = None
    _has_edge: Sequence[bool] = ()

    def __init__(self, cls: type[Function], inputs: Sequence[Any]) -> None:
        super().__init__(cls)
        # By position, for each input that is a tensor.
        self._shapes = {
            i: None if x.is_nested else x.shape
            for i, x in enumerate(inputs)
            if isinstance(x, Tensor)
        }
        self.metadata: dict[Any, Any] = {}

    def __copy__(self) -> "Context":
        copied = object.__new__(Context)
        vars(copied).update(vars(self))
        return copied

    def name(self) -> str:
        return f"{self._function.__name__}Backward"

    @property
    def saved_variables(self) -> Sequence[Any]:
        message = "'saved_variables' is deprecated; use 'saved_tensors'"
        warnings.warn(message, DeprecationWarning, stacklevel=2)
        return self.saved_tensors

    def running_node(self, name: str) -> Any:
        if self._running is None:
            raise RuntimeError(
                f"{self._function.__name__}: inside a transform, ctx.{name} exists only in "
                "backward, as each derivative has a graph of its own. Use ctx.needs_input_grad."
            )
        return self._running

    @property
    def next_functions(self) -> tuple[tuple[Any, int], ...]:
        edges = iter(self.running_node("next_functions").next_functions)
        return tuple(next(edges) if self._has_edge[i] else (None, 0) for i in self._shapes)

    def maybe_clear_saved_tensors(self) -> None:
        """Nothing to do: each level's node releases its saved tensors after its backward."""

    def register_prehook(self, hook: Callable[..., Any]) -> RemovableHandle:
        self._prehooks = self._prehooks or OrderedDict()
        return _added(self._prehooks, hook)

    def register_hook(self, hook: Callable[..., Any]) -> RemovableHandle:
        self._posthooks = self._posthooks or OrderedDict()
        return _added(self._posthooks, hook)

    def _reduced(self, place: int, grad: Tensor, shape: Sequence[int]) -> Tensor:
        """A backward may leave it to torch to undo a broadcast, which would sum the wrong
        dimension of a batch.
        """
        sizes = zip(reversed(shape), reversed(grad.shape))
        fits = len(shape) <= grad.dim() and all(own in (1, given) for own, given in sizes)
        if not fits and self.needs_input_grad[place]:
            raise RuntimeError(
                f"{self._function.__name__}.backward returned a gradient of shape "
                f"{list(grad.shape)} for input {place}, which has shape {list(shape)}"
            )
        return grad.sum_to_size(shape) if fits else grad

    def _incoming(self, grads: Sequence[Any]) -> Sequence[Any]:
        """Applies the pre-hooks to the gradients of the outputs."""
        for hook in list(self._prehooks.values()) if self._prehooks else ():
            grads = _replaced(grads, hook(tuple(grads)))
        return grads

    def _outgoing(self, results: list[Any], grads: Sequence[Any]) -> list[Any]:
        """Reduces the inputs' gradients, and applies the hooks, which see only tensor inputs."""
        for i, shape in self._shapes.items():
            if shape is not None and isinstance(grad := results[i], Tensor) and grad.shape != shape:
                results[i] = self._reduced(i, grad, shape)
        for hook in list(self._posthooks.values()) if self._posthooks else ():
            seen = tuple(results[i] for i in self._shapes)
            for i, grad in zip(self._shapes, _replaced(seen, hook(seen, tuple(grads)))):
                results[i] = grad
        return results


def _added(hooks: OrderedDict[int, Any], hook: Callable[..., Any]) -> RemovableHandle:
    handle = RemovableHandle(hooks)
    hooks[handle.id] = hook
    return handle


def _replaced(grads: Sequence[Any], answer: Any) -> Sequence[Any]:
    if answer is not None and not (isinstance(answer, tuple) and len(answer) == len(grads)):
        raise RuntimeError(f"A hook on a ctx must return None, or a tuple of {len(grads)}")
    return grads if answer is None else answer
