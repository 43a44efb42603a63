"""The operators behind fused optimizers and `GradScaler`."""

from typing import Any

import torch
from torch import Tensor

from torchext._torch import is_in_torch_dispatch_mode
from torchext.core import call_site
from torchext.rules.registry import decomposition, rule
from torchext.rules.support import Call, argument_names
from torchext.transforms.batching import loops


@rule("""
    _fused_sgd_ _fused_sgd_.tensor_lr _fused_adagrad_ _fused_adagrad_.tensor_lr
    _fused_adam_ _fused_adam_.tensor_lr _fused_adamw_ _fused_adamw_.tensor_lr
""")
def fused_step(call: Call, *arguments: Any) -> None:
    """The kernels are elementwise, and so take the batch as it is, once it is contiguous.

    They ignore strides, and a batch may be laid out otherwise than its examples would be.
    """
    names = argument_names(call.op)
    lists = (i for i, x in enumerate(arguments) if isinstance(x, list))
    state = [i for i in lists if names[i] != "state_steps"]
    given = list(arguments)
    for i in state:
        given[i] = [x.contiguous() for x in arguments[i]]
    others = {i: dims for i, dims in enumerate(call.dims) if i not in state}
    # Adagrad's schema claims to write the counts, which therefore always arrive batched.
    for i in (i for i in others if names[i] == "state_steps" and None not in call.dims[i]):
        agree = (torch.equal(x, x[:1].expand_as(x)) for x in arguments[i])
        if not is_in_torch_dispatch_mode() and all(agree):
            given[i], others[i] = [x[0] for x in arguments[i]], [None] * len(arguments[i])
    if any(dims == 0 or (isinstance(dims, list) and 0 in dims) for dims in others.values()):
        _step_each(call, given, [others.get(i, dims) for i, dims in enumerate(call.dims)])
    else:
        call.run(given)
    for i in state:
        for original, stepped in zip(arguments[i], given[i]):
            if stepped is not original:
                original.copy_(stepped)


def _step_each(call: Call, arguments: list[Any], in_dims: list[Any]) -> None:
    """Loops over the examples: a kernel takes one rate, scale and step count for a tensor."""

    def part(value: Any, dims: Any, i: int) -> Any:
        if isinstance(dims, list):
            return [part(x, dim, i) for x, dim in zip(value, dims)]
        return value if dims is None else value[i]

    cause = f"{call.op.name()} with a rate, a scale or a count of steps for each example"
    event = loops.Event("loop", cause, call_site.find(), "Pass fused=False")
    loops.announce(event)
    for i in range(call.size):
        call.run([part(value, dims, i) for value, dims in zip(arguments, in_dims)])
    loops.conclude(event)


@decomposition("_amp_foreach_non_finite_check_and_unscale_")
def unscale(grads: list[Tensor], found_inf: Tensor, inverse_scale: Tensor) -> None:
    for grad in grads:
        found_inf.masked_fill_(~grad.isfinite().all(), 1)
        # The product is in float32 at least, where a small scale does not vanish.
        precise = torch.promote_types(grad.dtype, torch.float32)
        grad.copy_(grad.to(precise) * inverse_scale.reshape(()))


@decomposition("_amp_update_scale_")
def update_scale(
    scale: Tensor, streak: Tensor, found_inf: Tensor, growth: float, backoff: float, interval: int
) -> Tensor:
    failed, longer = found_inf.reshape(()) != 0, streak.reshape(()) + 1
    grown, shrunk = ((scale.double() * factor).float() for factor in (growth, backoff))
    due = longer == interval
    kept = torch.where(due & grown.isfinite(), grown, scale)
    streak.copy_(torch.where(failed | due, 0, longer))
    return scale.copy_(torch.where(failed, shrunk, kept))
