"""Signal processing. The FFTs themselves work along dimensions, and have their rule in C++."""

from typing import Any

from torch import DispatchKey, Tensor

from torchext.rules.registry import decomposition
from torchext.rules.support import aten, composite_kernel


def _on_contiguous_signal(name: str, op: Any) -> None:
    """These cut their frames with `as_strided`, which needs each example's memory to itself."""
    kernel = composite_kernel(op, DispatchKey.CompositeImplicitAutograd)

    @decomposition(name)
    def run(signal: Tensor, *arguments: Any) -> Tensor:
        return kernel(signal.contiguous(), *arguments)


_on_contiguous_signal("stft", aten.stft.default)
_on_contiguous_signal("stft.center", aten.stft.center)
