"""Signal processing. The FFTs themselves work along dimensions, and have their rule in C++."""

from typing import Any

from torch import Tensor

from torchext._torch import OpOverload
from torchext.rules.registry import decomposition
from torchext.rules.support import IMPLICIT, run_kernel


@decomposition("stft stft.center", takes_op=True)
def stft(op: OpOverload, signal: Tensor, *arguments: Any) -> Tensor:
    # The kernel cuts its frames with `as_strided`, which needs each example's memory to itself.
    return run_kernel(op, signal.contiguous(), *arguments, key=IMPLICIT)
