"""The main workloads at other shapes, to show that no choice was fitted to one size."""

from collections.abc import Callable

import torch
from harness import Contest
from torch import nn
from workloads import Pooled, cnn, curvature, encoder, mlp, per_sample, training, workload


def _gradients(model: Callable[[], nn.Module], batch: int, *shape: int) -> Callable[..., Contest]:
    return lambda scale: per_sample(model(), torch.randn(batch * scale, *shape), None)


def _convolutions(channels: int, kernel: int, **options: int) -> Callable[[], nn.Module]:
    return lambda: nn.Sequential(
        *(nn.Conv2d(channels, channels, kernel, **options), nn.Tanh()),
        *(nn.Conv2d(channels, channels, kernel, **options), nn.AdaptiveAvgPool2d(1)),
        *(nn.Flatten(), nn.Linear(channels, 10)),
    )


def _lstm(*sizes: int) -> Callable[[], nn.Module]:
    return lambda: Pooled(nn.LSTM(*sizes, batch_first=True), sizes[1])


_SHAPES = {
    "MLP 8-8-10, batch 4,096": _gradients(lambda: mlp(8, 8, 10), 4096, 8),
    "MLP 128-128-128-10, batch 32": _gradients(lambda: mlp(128, 128, 128, 10), 32, 128),
    "MLP 2048-2048-10, batch 4": _gradients(lambda: mlp(2048, 2048, 10), 4, 2048),
    "3x3 convolutions of 8, 16 images of 96x96": _gradients(_convolutions(8, 3), 16, 8, 96, 96),
    "3x3 convolutions of 256, 16 images of 7x7": _gradients(_convolutions(256, 3), 16, 256, 7, 7),
    "1x1 convolutions of 128, 32 images of 14x14": _gradients(
        _convolutions(128, 1), 32, 128, 14, 14
    ),
    "5x5 strided convolutions of 32, 32 images of 33x33": _gradients(
        _convolutions(32, 5, stride=2), 32, 32, 33, 33
    ),
    "depthwise convolutions of 64, 32 images of 20x20": _gradients(
        _convolutions(64, 3, groups=64), 32, 64, 20, 20
    ),
    "Transformer of 256, length 128, batch 8": _gradients(lambda: encoder(256, 8, 1), 8, 128, 256),
    "Transformer of 32, length 4, batch 256": _gradients(lambda: encoder(32, 2, 2), 256, 4, 32),
    "LSTM 8 to 16, length 100, batch 8": _gradients(_lstm(8, 16), 8, 100, 8),
    "LSTM 128 to 256, 2 layers, length 8, batch 16": _gradients(_lstm(128, 256, 2), 16, 8, 128),
    "4 CNNs, 64 images of 32x32": lambda scale: training(
        [cnn() for _ in range(4 * scale)], torch.randn(64, 3, 32, 32), None
    ),
    "64 MLPs 32-64-10, 8 rows": lambda scale: training(
        [mlp(32, 64, 10) for _ in range(64 * scale)], torch.randn(8, 32), None
    ),
    "Hessians of 24-128-128-1, 64 points": lambda scale: curvature(
        (24, 128, 128), 64 * scale, None
    ),
}

for _title, _build in _SHAPES.items():
    workload(f"Other size: {_title}", optional=True)(_build)
