"""Trains a classifier of handwritten digits in float32, in bfloat16, and in scaled float16."""

import argparse

import torch
import torch.nn.functional as F
from digits import load_split
from torch import nn
from tqdm import tqdm

import torchext


def train(dtype: torch.dtype, device: str, epochs: int) -> float:
    """Returns the held-out accuracy."""
    # The same start and the same batches for every dtype.
    torch.manual_seed(0)
    # No convolutions: on a CPU without float16 instructions they are very slow.
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10)).to(device)
    images, labels, test_images, test_labels = (part.to(device) for part in load_split())
    batches = [batch for _ in range(epochs) for batch in torch.randperm(len(images)).split(32)]
    optimizer = torch.optim.Adam(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.02, total_steps=len(batches))

    region = torchext.autocast(device, dtype, enabled=dtype != torch.float32)
    # Small gradients underflow in float16. bfloat16 has the range of float32.
    scaler = torch.amp.GradScaler(device, init_scale=2.0**10, enabled=dtype == torch.float16)
    for batch in tqdm(batches, desc=f"{dtype!s:<14}", unit="step"):
        with region:
            loss = F.cross_entropy(model(images[batch]), labels[batch])
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        schedule.step()

    with torch.no_grad(), region:
        logits = model(test_images)
    assert logits.dtype == dtype
    return (logits.argmax(-1) == test_labels).float().mean().item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    options = parser.parse_args()
    if options.epochs < 1:
        parser.error("--epochs must be at least 1")
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda needs a GPU, and torch finds none")
    dtypes = (torch.float32, torch.bfloat16, torch.float16)
    results = {dtype: train(dtype, options.device, options.epochs) for dtype in dtypes}
    for dtype, accuracy in results.items():
        print(f"{dtype!s:<14} held-out accuracy {accuracy:.1%}")


if __name__ == "__main__":
    main()
