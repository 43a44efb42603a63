"""Random operators whose parameters differ between examples.

Under `randomness="same"` these draw once, for the shape of one example, and combine that with each
example's parameters.
"""

from typing import Any

import torch
from torch import Tensor

from torchext.core.checks import require
from torchext.rules.registry import decomposition, rule
from torchext.rules.support import Call


def _noise(draw: Any, like: Tensor, generator: Any = None, shape: Any = None) -> Tensor:
    is_wide = like.dtype in (torch.float64, torch.complex128, torch.complex64)
    dtype = like.dtype if is_wide else torch.float32
    size = like.shape if shape is None else shape
    return draw(size, dtype=dtype, device=like.device, generator=generator)


@decomposition("bernoulli.Tensor")
def bernoulli_like(self: Tensor, p: Tensor, generator: Any) -> Tensor:
    require(((p >= 0) & (p <= 1)).all(), "bernoulli: p must be between 0 and 1")
    return (_noise(torch.rand, self, generator) < p.expand_as(self)).to(self.dtype)


@decomposition("bernoulli.p")
def bernoulli_scalar(self: Tensor, p: float, generator: Any) -> Tensor:
    return _noise(torch.rand, self).bernoulli_(p, generator=generator).to(self.dtype)


decomposition("bernoulli")(lambda p, generator: bernoulli_like(p, p, generator))
decomposition("bernoulli_.Tensor")(lambda self, *rest: self.copy_(bernoulli_like(self, *rest)))


@decomposition("normal.Tensor_Tensor normal.Tensor_float normal.float_Tensor")
def normal(mean: Any, std: Any, generator: Any) -> Tensor:
    tensors = [x for x in (mean, std) if isinstance(x, Tensor)]
    require(
        (std if isinstance(std, Tensor) else torch.full((), std, device="cpu")).ge(0).all(),
        "normal: std must not be negative",
    )
    shape = torch.broadcast_shapes(*(x.shape for x in tensors))
    # A draw has no derivative.
    draws = (mean + std * _noise(torch.randn, tensors[0], generator, shape)).detach()
    return draws.to(tensors[0].dtype)


@decomposition("native_dropout")
def dropout(x: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
    return fused_dropout(x, 1 - p, None, torch.bool)


@decomposition("_fused_dropout")
def fused_dropout(x: Tensor, keep: float, generator: Any, dtype: Any = torch.uint8) -> Any:
    mask = _noise(torch.rand, x, generator) < keep
    return x * mask * (1 / keep if keep else 0), mask.to(dtype)


@decomposition("multinomial")
def multinomial(weights: Tensor, count: int, replacement: bool, generator: Any) -> Tensor:
    if weights.dim() not in (1, 2) or count <= 0 or (not replacement and count > weights.shape[-1]):
        raise RuntimeError(f"multinomial: cannot draw {count} from shape {list(weights.shape)}")
    usable = (weights >= 0).all() & weights.isfinite().all() & (weights.sum(-1) > 0).all()
    require(usable, "multinomial: weights must be finite, not negative and not all 0")
    if replacement:
        totals = weights.detach().double().cumsum(-1)
        points = _noise(torch.rand, totals, generator, (*weights.shape[:-1], count))
        return torch.searchsorted(totals / totals[..., -1:], points, right=True)
    # Each class arrives after an exponential time, at the rate of its weight.
    waits = -torch.log1p(-_noise(torch.rand, weights, generator)) + 1e-30
    return (weights.detach() / waits).topk(count).indices


@decomposition("rrelu_with_noise")
def rrelu(
    x: Tensor, noise: Tensor, lower: Any, upper: Any, training: bool, generator: Any
) -> Tensor:
    if not training:
        return torch.nn.functional.leaky_relu(x, (lower + upper) / 2)
    slopes = torch.where(x > 0, 1, lower + (upper - lower) * _noise(torch.rand, x, generator))
    return x * noise.copy_(slopes).clone()


@decomposition("rrelu_with_noise_")
def rrelu_in_place(x: Tensor, *arguments: Any) -> Tensor:
    return x.copy_(rrelu(x.clone(), *arguments))


@rule("randperm randperm.generator")
def randperm(call: Call, n: int, *options: Any) -> Tensor:
    *generator, dtype, _, device, _ = options
    dtype = dtype or torch.long
    exact = 2 / torch.finfo(dtype).eps if dtype.is_floating_point else torch.iinfo(dtype).max
    if n - 1 > exact:
        raise RuntimeError(f"randperm: n is {n}, which is too large for {dtype}")
    source = generator[0] if generator else None
    keys = torch.rand(call.size, n, dtype=torch.float64, device=device, generator=source)
    return keys.argsort().to(dtype)
