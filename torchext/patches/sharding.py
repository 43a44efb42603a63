"""Modules under FSDP2's `fully_shard`.

FSDP puts its own parameters into a module, frees their memory, and reduces their gradients from
hooks, none of which a level can follow. So inside a transform its hooks only cast, and each
parameter is gathered from whatever the module holds, by a Function.
"""

import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from torchext._torch import versions
from torchext._torch.modules import Slot
from torchext._torch.patching import Patch
from torchext.control.eager.run import abandon_if_in_branch
from torchext.core import frames, swap_record, swaps, trees
from torchext.core.compiler import inline_only
from torchext.core.native import C
from torchext.transforms.batching import collectives

_PACKAGE = "torch.distributed.fsdp"

sharding = Patch(
    "transform",
    reason="FSDP's hooks replace parameters and free their memory, which no level can follow",
    # A real call would need a group of processes.
    probe=lambda: hasattr(sys.modules[_PACKAGE].FSDPModule, "_call_impl"),
)


@sharding.installs(f"{_PACKAGE}:FSDPModule._call_impl")
def _intercept_calls() -> None:
    mixin = sys.modules[_PACKAGE].FSDPModule

    @inline_only
    def _call_impl(self: Any, *args: Any, **kwargs: Any) -> Any:
        call = super(mixin, self)._call_impl
        if torch.compiler.is_dynamo_compiling() or not collectives.must_keep_in_step():
            return call(*args, **kwargs)
        return _call_gathered(self, call, args, kwargs)

    mixin._call_impl = _call_impl


@sharding.replaces(f"{_PACKAGE}._fully_shard._fsdp_param_group:FSDPParamGroup.pre_forward")
def _pre_forward(*args: Any, **kwargs: Any) -> Any:
    if (frame := C.current_frame()) is not None:
        frames.refuse(
            f"{frame.level.name}: a method from register_fsdp_forward_method cannot run inside "
            "a transform. Call the module itself."
        )
    return _pre_forward.original(*args, **kwargs)


def _call_gathered(module: Any, call: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    # From here, its forward is not converted.
    abandon_if_in_branch("calls a module under fully_shard")
    state = module._get_fsdp_state()
    policy = state._mp_policy
    input_dtype = policy.param_dtype if policy.cast_forward_inputs else None
    before = state._pre_forward_hook_handle, module._forward_pre_hooks
    after = state._post_forward_hook_handle, module._forward_hooks
    hooks = _in_place_of(*before, lambda _, *arguments: _cast(arguments, input_dtype))
    hooks += _in_place_of(*after, lambda _, __, output: _cast(output, policy.output_dtype))
    with swaps.swapped([*hooks, *_gathered(state, set(module.modules()))]):
        return call(*args, **kwargs)


def _in_place_of(handle: Any, hooks: dict[int, Any], hook: Any) -> list[Slot]:
    """Modules that were sharded as a list share one handle."""
    return [(hooks, x.id, hook) for x in getattr(handle, "handles", [handle]) if x.id in hooks]


def _cast(tree: Any, dtype: torch.dtype | None) -> Any:
    if dtype is None:
        return tree
    return trees.map_tensors(lambda x: x.to(dtype) if x.is_floating_point() else x, tree)


def _gathered(state: Any, within: set[nn.Module]) -> Iterator[Slot]:
    for group in versions.fsdp_groups(state):
        for managed in group.fsdp_params:
            info = managed._module_info
            owners = [info.module, *info.shared_modules]
            names = [info.param_name, *info.shared_param_names]
            whole: dict[int, Tensor] = {}
            for owner, name in zip(owners, names):
                if owner in within and (held := owner._parameters.get(name)) is not None:
                    if id(held) not in whole:
                        whole[id(held)] = _whole(held, managed, group)
                    yield owner._parameters, name, whole[id(held)]


def _whole(held: Any, managed: Any, group: Any) -> Tensor:
    from torch.distributed.tensor import DTensor

    # No hook would reduce a gradient that reached one of FSDP's temporary parameters.
    temporary = ("_unsharded_param", "_sharded_post_forward_param")
    if any(held is getattr(managed, name, None) for name in temporary):
        held = managed.sharded_param
    if isinstance(held, DTensor):
        _check_supported(managed, group)
        mesh = held.device_mesh
        if mesh.size() > 1:
            collectives.note_collective()
        layout = mesh, held.placements, group.gradient_divide_factor or mesh.size()
        if C.level_of(held) is None:
            is_own = held is managed.sharded_param
            held = C.run_in_frame(None, _Gather.apply, (held, layout))
            if is_own and held.grad_fn and group.reshard_after_backward:
                held.grad_fn.register_prehook(lambda _: _reshard_after_this_pass(group))
        else:
            held = _Gather.apply(held, layout)
    return _cast(held, managed.mp_policy.param_dtype)


def _reshard_after_this_pass(group: Any) -> None:
    """An ordinary call may have left it whole. The next would then miss an optimizer's step."""

    def reshard() -> None:
        # A `functional_call` that is running would put the freed parameters back.
        if not swap_record.in_force():
            C.run_in_frame(None, group.reshard, ())

    torch.autograd.Variable._execution_engine.queue_callback(reshard)


def _check_supported(managed: Any, group: Any) -> None:
    local = managed.sharded_param._local_tensor
    for feature, is_used in {
        "tensor parallelism": managed.is_dtensor,
        "CPUOffloadPolicy": managed.offload_to_cpu and group.device.type != "cpu",
        "set_all_reduce_hook": group._all_reduce_hook is not None,
        "fsdp_pre_all_gather": hasattr(local, "fsdp_pre_all_gather"),
    }.items():
        if is_used:
            frames.refuse(
                f"torchext: a module under fully_shard with {feature} cannot be called inside a "
                "transform. Use an unsharded copy, or call the transform inside its forward."
            )


class _Linear(torch.autograd.Function):
    """`apply(tensor, (mesh, placements, divisor))`"""

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.layout = inputs[1]


class _Gather(_Linear):
    """The whole of a sharded tensor. As in FSDP, its gradient is the mean over the processes."""

    @staticmethod
    def forward(shards: Any, layout: Any) -> Tensor:
        # A copy, since with one process this would be the shard's own memory.
        return shards.full_tensor().clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return _Reduce.apply(gradient, ctx.layout), None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, _: None) -> Any:
        return _Gather.apply(tangent, ctx.layout)

    @staticmethod
    def vmap(_: Any, in_dims: Any, shards: Tensor, layout: Any) -> Any:
        return _Gather.apply(shards.movedim(in_dims[0], 0), _batched(layout)), 0


class _Reduce(_Linear):
    """The mean over the processes, in shards."""

    @staticmethod
    def forward(whole: Tensor, layout: Any) -> Any:
        from torch.distributed.tensor import DTensor, Partial

        mesh, placements, divisor = layout
        parts = DTensor.from_local((whole / divisor).contiguous(), mesh, [Partial()] * mesh.ndim)
        return parts.redistribute(placements=placements)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        mesh, _, divisor = ctx.layout
        return _Gather.apply(gradient, ctx.layout) * (mesh.size() / divisor), None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, _: None) -> Any:
        return _Reduce.apply(tangent, ctx.layout)

    @staticmethod
    def vmap(_: Any, in_dims: Any, whole: Tensor, layout: Any) -> Any:
        if layout[0].size() > 1:
            frames.refuse(
                "vmap: a gradient for each example by parameters under fully_shard would be "
                "averaged with other processes' examples. Give functional_call their full_tensor()."
            )
        return _Reduce.apply(whole.movedim(in_dims[0], 0), _batched(layout)), 0


def _batched(layout: Any) -> Any:
    mesh, placements, divisor = layout
    return mesh, tuple(type(x)(x.dim + 1) if x.is_shard() else x for x in placements), divisor
