"""Workloads for the derivatives that fused attention lacks. The peer holds every score."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from harness import Contest
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from workloads import workload

import torchext


def _contest(is_second: bool, length: int, width: int, scale: int = 1) -> Contest:
    primals, tangents = (tuple(torch.randn(3, scale, 2, length, width)) for _ in range(2))

    def loss(*inputs: Tensor) -> Tensor:
        return F.scaled_dot_product_attention(*inputs).square().sum()

    def derive(fx: Any) -> Any:
        function = fx.grad(loss, (0, 1, 2)) if is_second else F.scaled_dot_product_attention
        return fx.jvp(function, primals, tangents)[1]

    def unfused() -> Any:
        with sdpa_kernel(SDPBackend.MATH):
            return derive(torch.func)

    return Contest(partial(derive, torchext), unfused, 1)


for _length, _width in ((256, 64), (2048, 64), (4096, 16)):
    for _is_second, _name in enumerate(("jvp", "Hessian-vector product")):
        _title = f"Attention: {_name}, 2 heads of {_width}, {_length:,} tokens"
        workload(_title)(partial(_contest, bool(_is_second), _length, _width))
