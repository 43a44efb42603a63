"""A check of values that raises from a graph.

Inductor compiles torch's own assertion into a kernel. On the CPU it may then throw inside an OpenMP
region, which ends the process. An operator that Inductor does not know runs between the kernels.
"""

import torch
from torch import Tensor

from torchext._native import C


@torch.library.custom_op("torchext::require", mutates_args=())
def _require(condition: Tensor, message: str) -> None:
    if not condition.all():
        raise RuntimeError(message)


_require.register_fake(lambda condition, message: None)
torch.fx.node.has_side_effect(torch.ops.torchext.require.default)


def require(condition: Tensor, message: str) -> None:
    """For every example of every level, as a loop would stop if any failed."""
    C.run_in_frame(None, _require, (C.innermost(condition), message))
