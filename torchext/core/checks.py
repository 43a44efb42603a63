"""A check of values that waits for no device, and also raises from a graph."""

import torch
from torch import Tensor

from torchext import _torch
from torchext.core.native import C


def require(condition: Tensor, message: str) -> None:
    """The message may hold no double quote or backslash: Inductor pastes it into its code."""
    is_compiled = _torch.TracingContext.try_get() is not None and not torch.compiler.is_exporting()
    if condition.is_cpu and is_compiled:
        # For every example of every level, as a loop would stop if any failed.
        C.run_in_frame(None, _require, (C.innermost(condition), message))
    else:
        _torch.assert_async(condition, message)


# Inductor compiles torch's own assertion into a kernel. On the CPU it may then throw inside an
# OpenMP region, which ends the process. An operator that it does not know runs between the kernels.
@torch.library.custom_op("torchext::require", mutates_args=())
def _require(condition: Tensor, message: str) -> None:
    if not condition.all():
        raise RuntimeError(message)


_require.register_fake(lambda condition, message: None)
torch.fx.node.has_side_effect(torch.ops.torchext.require.default)
