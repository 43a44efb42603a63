"""The data and the network that the examples share.

The images are scikit-learn's copy of the UCI Optical Recognition of Handwritten Digits data, by
E. Alpaydin and C. Kaynak: 1,797 images of 8x8 pixels.
"""

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn


def load() -> tuple[Tensor, Tensor]:
    data = load_digits()
    images = torch.tensor(data.images, dtype=torch.float32)[:, None] / 8 - 1
    return images, torch.tensor(data.target, dtype=torch.long)


def load_split() -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Training images and labels, then a held-out fifth."""
    images, labels = load()
    order = torch.randperm(len(images), generator=torch.Generator().manual_seed(0))
    test, train = order[: len(order) // 5], order[len(order) // 5 :]
    return images[train], labels[train], images[test], labels[test]


def small_cnn() -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(1, 8, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(8, 16, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(64, 10)),
    )
