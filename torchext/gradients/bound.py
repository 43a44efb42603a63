"""Keeps any gradient but the clipped sum from the parameters of a module under `per_example`.

A hook on a parameter gets the total of all that one pass sends it. That is the very tensor that was
marked, unchanged, only if nothing else has sent any.
"""

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from torchext import _torch
from torchext._torch import modules
from torchext.core.transformed import is_differentiable

_MARK = "_version_when_clipped"


def broken(what: str, fix: str) -> RuntimeError:
    return RuntimeError(
        f"per_example: {what}, so one example could move `.grad` by more than max_norm. {fix}."
    )


class _Guard:
    # For `torch.save`, which would warn that it is left out. The next call puts it back.
    __torch_unserializable__ = True

    def __init__(self, name: str) -> None:
        self._name = name

    def __call__(self, grad: Tensor | None) -> None:
        if grad is not None and vars(grad).pop(_MARK, None) != _torch.version_of(grad):
            raise broken(
                f"a gradient reaches {self._name} other than through one call of the module",
                "Use it only inside forward, and leave weight decay to the optimizer",
            )


def mark(total: Tensor) -> Tensor:
    vars(total)[_MARK] = _torch.version_of(total)
    return total


def guard(name: str, parameter: Tensor) -> None:
    """Also one that is frozen for now."""
    if is_lazy(parameter) or not is_differentiable(parameter) or parameter.is_inference():
        return
    if _Guard not in map(type, _torch.hooks_of(parameter).values()):
        is_trained = parameter.requires_grad
        handle = parameter.requires_grad_().register_hook(_Guard(name))
        parameter.requires_grad_(is_trained)
        # The user's hooks may replace the gradient, and so come after.
        hooks = _torch.hooks_of(parameter)
        for key in [key for key in hooks if key != handle.id]:
            hooks[key] = hooks.pop(key)


def release(parameter: Tensor) -> None:
    hooks = _torch.hooks_of(parameter)
    for key in [key for key, hook in hooks.items() if type(hook) is _Guard]:
        del hooks[key]


def check_module(module: nn.Module, params: dict[str, Tensor]) -> None:
    if modules.is_reduced_by_hooks(module):
        raise RuntimeError(
            "per_example: max_norm cannot be used with fully_shard or replicate, which would "
            "average the ranks' clipped sums. Use DistributedDataParallel."
        )
    for name, parameter in params.items():
        if parameter.dtype.to_real().itemsize < 4:
            raise broken(
                f"{name} is {parameter.dtype}, to which its clipped sum would be rounded",
                "Keep trainable parameters in float32, and use autocast",
            )
        guard(name, parameter)
