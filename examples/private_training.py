"""Trains a classifier of digits with differential privacy, by `per_example` and by Opacus alone.

Both take Opacus's sampler, noise and accountant. The noise comes from torch's ordinary generator,
with a fixed seed. Real data needs a secret one.
"""

import time
import warnings
from typing import Any

import torch
import torch.nn.functional as F
from digits import load_split
from opacus import PrivacyEngine
from opacus.accountants import RDPAccountant
from opacus.data_loader import DPDataLoader
from opacus.optimizers import DPOptimizerFastGradientClipping
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import torchext

NOISE = {"noise_multiplier": 2.5, "max_grad_norm": 1.0}
EPOCHS, DELTA = 28, 1e-5


def with_torchext(model: nn.Module, optimizer: Any, loader: Any) -> tuple[Any, ...]:
    torchext.per_example(model, max_norm=NOISE["max_grad_norm"])
    # The accountant assumes that each image joins each batch independently.
    loader, accountant = DPDataLoader.from_data_loader(loader), RDPAccountant()
    size = int(loader.sample_rate * len(loader.dataset))
    optimizer = DPOptimizerFastGradientClipping(optimizer, **NOISE, expected_batch_size=size)
    optimizer.attach_step_hook(accountant.get_optimizer_hook_fn(loader.sample_rate))
    return model, optimizer, loader, accountant


def with_opacus(model: nn.Module, optimizer: Any, loader: Any) -> tuple[Any, ...]:
    engine = PrivacyEngine(accountant="rdp")
    made = engine.make_private(module=model, optimizer=optimizer, data_loader=loader, **NOISE)
    return *made, engine.accountant


def main() -> None:
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", "Secure RNG turned off|Full backward hook")
    images, labels, test_images, test_labels = load_split()
    for name, make_private in {"torchext": with_torchext, "Opacus": with_opacus}.items():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Flatten(), nn.Linear(64, 48), nn.Tanh(), nn.Linear(48, 10))
        plain = torch.optim.SGD(model.parameters(), lr=1.0)
        batches = DataLoader(TensorDataset(images, labels), batch_size=210)
        model, optimizer, loader, accountant = make_private(model, plain, batches)

        started = time.perf_counter()
        for _ in range(EPOCHS):
            for x, y in loader:
                optimizer.zero_grad()
                F.cross_entropy(model(x), y).backward()
                optimizer.step()
        seconds, epsilon = time.perf_counter() - started, accountant.get_epsilon(DELTA)

        with torch.no_grad():
            accuracy = (model(test_images).argmax(1) == test_labels).float().mean()
        print(
            f"{name:8}  held-out accuracy {accuracy:.1%} at epsilon {epsilon:.2f} "
            f"(delta {DELTA}), in {seconds:.1f} s"
        )


if __name__ == "__main__":
    main()
