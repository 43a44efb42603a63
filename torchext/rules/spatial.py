"""Pooling and sampling grids. The common ones are in C++."""

from typing import Any

from torch import Tensor

from torchext import _torch
from torchext.rules.registry import rule
from torchext.rules.support import Call, fold


@rule("fractional_max_pool2d fractional_max_pool3d")
def fractional_max_pool(call: Call, _: Any, kernel_size: Any, output_size: Any, __: Any) -> Any:
    # The random samples have a batch dimension even if no image has.
    spatial = 2 if _torch.base_name_of(call.op).endswith("2d") else 3
    call.check_rank(0, spatial + 1, spatial + 2)
    images, samples = call.batched(0), call.batched(3)
    if call.rank(0) == spatial + 1:
        return call.run((images, kernel_size, output_size, samples[:, 0].contiguous()))
    samples = fold(samples[:, : images.shape[1]]).contiguous()
    return call.run_folded((fold(images), kernel_size, output_size, samples))


@rule("affine_grid_generator")
def affine_grid(call: Call, theta: Tensor, size: list[int], align_corners: bool) -> Any:
    call.check_rank(0, 3, 3)
    return call.run_folded((fold(theta), [call.size * size[0], *size[1:]], align_corners))
