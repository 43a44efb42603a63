"""Lets a backward pass under `vmap` keep its largest gradients as products. See `deferred.py`."""

from collections.abc import Callable, Sequence

from torch import Tensor

from torchext.core.native import C
from torchext.gradients.factors.deferred import Deferred
from torchext.gradients.factors.norms import is_capturing
from torchext.transforms.autograd import recording

Gradients = Sequence[Tensor | None]

# Whether the backward pass that is running may give a dense gradient for a sparse one.
wants_dense = C.Carried("torchext.dense")


def _run_backward(backward: Callable[[], Gradients], keep_deferred: bool) -> Gradients:
    """With `keep_deferred`, a gradient may hold a `Deferred`, for the caller to use."""
    # The caller reads whether the factors are well-conditioned, which a CUDA graph cannot do.
    if keep_deferred and not is_capturing():
        return C.run_deferring(C.Deferral.all, backward)
    # Even a caller who wants tensors gains: a reused weight's gradient is one product.
    grads = C.run_deferring(C.Deferral.where_large, backward)
    return list(map(_built, grads)) if Deferred.alive else grads


def _built(grad: Tensor | None) -> Tensor | None:
    if grad is None or (level := C.level_of(grad)) is None:
        return grad
    value, batched = level.peel(grad)
    if not isinstance(value, Deferred):
        return grad
    return level.wrap(C.run_in_frame(None, value.build, ()), batched)


recording.run_first_order = _run_backward
