"""Trains a classifier of digits with differential privacy: our clipping, and Opacus's accountant.

The noise comes from torch's ordinary generator, with a fixed seed. Real data needs a secret one.
"""

from typing import Any

import torch
import torch.nn.functional as F
from digits import load_split
from opacus.accountants import RDPAccountant
from torch import Tensor, nn

import torchext

MAX_NORM, NOISE_MULTIPLIER, SAMPLE_RATE, STEPS, DELTA = 1.0, 2.5, 0.15, 200, 1e-5


def main() -> None:
    torch.manual_seed(0)
    torch.set_num_threads(1)
    images, labels, test_images, test_labels = load_split()
    model = nn.Sequential(nn.Flatten(-3), nn.Linear(64, 48), nn.Tanh(), nn.Linear(48, 10))
    params = {name: p.detach() for name, p in model.named_parameters()}

    def loss(params: Any, image: Tensor, label: Tensor) -> Tensor:
        return F.cross_entropy(torchext.functional_call(model, params, (image,)), label)

    clipped_sum = torchext.clipped_grad(loss, MAX_NORM, in_dims=(None, 0, 0))
    accountant = RDPAccountant()
    for _ in range(STEPS):
        # The accountant assumes that each image joins each batch independently.
        chosen = torch.rand(len(images)) < SAMPLE_RATE
        for name, total in clipped_sum(params, images[chosen], labels[chosen]).items():
            noisy = total + torch.randn_like(total) * NOISE_MULTIPLIER * MAX_NORM
            params[name] -= noisy / (SAMPLE_RATE * len(images))
        accountant.step(noise_multiplier=NOISE_MULTIPLIER, sample_rate=SAMPLE_RATE)

    accuracy = (model(test_images).argmax(1) == test_labels).float().mean()
    epsilon = accountant.get_epsilon(DELTA)
    print(f"held-out accuracy {accuracy:.1%} at epsilon {epsilon:.2f} (delta {DELTA})")


if __name__ == "__main__":
    main()
