"""What modules, optimizers and schedulers keep in private attributes."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.nn.modules.conv import _ConvNd as Convolution  # noqa: F401
from torch.optim import Optimizer

# A container, a key in it, and a value for that key.
Slot = tuple[Any, Any, Any]

# What every module has: its tables, its hooks, its mode, and what `compile` leaves and copies drop.
FIELDS = frozenset([*vars(nn.Module()), "_compiled_call_impl"])
TABLES = _, BUFFERS, CHILDREN = "_parameters", "_buffers", "_modules"
# torch's RNNs rebuild these from their parameters whenever those have changed.
RNN_CACHES = RNN_WEIGHTS, _ = "_flat_weights", "_flat_weight_refs"


def parameters(module: nn.Module) -> dict[str, Any]:
    return module._parameters


def buffers(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def children(module: nn.Module) -> dict[str, Any]:
    return module._modules


def pre_hooks(module: nn.Module) -> dict[int, Any]:
    return module._forward_pre_hooks


def is_optimized_module(module: nn.Module) -> bool:
    return "_orig_mod" in module._modules


def call_target(module: nn.Module) -> Callable[..., Any]:
    """What calling an uncompiled module runs: `forward`, or `_call_impl` if there are hooks."""
    hooks = module._forward_hooks, module._forward_pre_hooks, module._backward_hooks
    hooked = any(hooks) or module._backward_pre_hooks or nn.modules.module._has_any_global_hook()
    return module._call_impl if hooked else module.forward


def find_slots(module: nn.Module, prefix: str, slots: dict[str, Slot]) -> bool:
    """Adds each parameter and buffer by name. Returns whether there is any forward pre-hook."""
    has_hooks = len(module._forward_pre_hooks) > 0
    for table in (module._parameters, module._buffers):
        for key, held in table.items():
            if held is not None:
                slots[prefix + key] = table, key, held
    for key, child in module._modules.items():
        if child is not None:
            has_hooks |= find_slots(child, f"{prefix}{key}.", slots)
    return has_hooks


def ranks_averaging(module: nn.Module) -> int:
    """Over how many ranks the DDP that is calling `module` averages. 1 if there is none."""
    ddp = nn.parallel.DistributedDataParallel._active_ddp_module
    is_inside = ddp is not None and any(x is module for x in ddp.modules())
    return int(ddp.process_group.size()) if ddp is not None and is_inside else 1


def is_reduced_by_hooks(module: nn.Module) -> bool:
    """Whether any part of it is under `fully_shard` or `replicate`, which change its class."""
    homes = "torch.distributed.fsdp", "torch.distributed._composable.replicate"
    kinds = (
        set(map(type, module.modules())) if dist.is_available() and dist.is_initialized() else ()
    )
    return any(base.__module__.startswith(homes) for kind in kinds for base in kind.__mro__)


def slots_given(module: nn.Module, given: Mapping[str, Any]) -> Iterator[Slot]:
    """Where torch's `functional_call` has put `given`, tied names included."""
    ids = {id(tensor) for tensor in given.values() if tensor is not None}
    for prefix, each in module.named_modules(remove_duplicate=False):
        for table in (each._parameters, each._buffers, vars(each)):
            for key, held in table.items():
                if (name := f"{prefix}.{key}".removeprefix(".")) in given or id(held) in ids:
                    yield table, key, given.get(name, held)


def running_ddp_parameters() -> list[Any]:
    """Those that a `DistributedDataParallel` was made with, during its forward."""
    wrapper = nn.parallel.DistributedDataParallel._get_active_ddp_module()
    return [] if wrapper is None else wrapper._module_parameters


def step_without_global_hooks(optimizer: Optimizer) -> None:
    step: Any = type(optimizer).step
    arguments: Any = (optimizer,), {}
    for hook in optimizer._optimizer_step_pre_hooks.values():
        arguments = hook(optimizer, *arguments) or arguments
    (step.__wrapped__ if getattr(step, "hooked", False) else step)(*arguments[0], **arguments[1])
    for after in optimizer._optimizer_step_post_hooks.values():
        after(optimizer, *arguments)
