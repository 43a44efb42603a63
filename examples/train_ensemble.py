"""Sweeps the learning rate of a small CNN on handwritten digits, by successive halving.

All members train as one `Ensemble`, in bfloat16. The highest rates diverge, and harm no other.
"""

import argparse
import math
import time
from collections import defaultdict

import torch
import torch.nn.functional as F
from digits import load_split, small_cnn
from matplotlib import colormaps
from matplotlib.cm import ScalarMappable
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from torch import Tensor
from tqdm import tqdm

import torchext

VALIDATION_IMAGES = 256


def member_losses(ensemble: torchext.Ensemble, images: Tensor, labels: Tensor) -> Tensor:
    with torchext.autocast(images.device.type, torch.bfloat16):
        logits = ensemble(images)  # members, images, classes
        return F.cross_entropy(logits.mT, labels.expand(len(logits), -1), reduction="none").mean(1)


def sweep(
    rates: list[float], images: Tensor, labels: Tensor, epochs: int
) -> tuple[torch.nn.Module, float, dict[float, Tensor]]:
    """Returns the best member, its rate, and the training losses of each rate while it lasted."""
    validation = images[:VALIDATION_IMAGES], labels[:VALIDATION_IMAGES]
    images, labels = images[VALIDATION_IMAGES:], labels[VALIDATION_IMAGES:]
    rounds, steps = math.ceil(math.log2(len(rates))) + 1, epochs * math.ceil(len(images) / 32)
    ensemble = torchext.Ensemble([small_cnn() for _ in rates]).to(images.device)
    optimizer = ensemble.optimizer(torch.optim.SGD, lr=rates, momentum=0.9, weight_decay=1e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, rounds * steps)
    history = defaultdict(list)
    for _ in range(rounds):
        batches = [b for _ in range(epochs) for b in torch.randperm(len(images)).split(32)]
        seen = []
        for batch in tqdm(batches, f"{len(rates):3} members", unit="step"):
            losses = member_losses(ensemble, images[batch], labels[batch])
            optimizer.zero_grad()
            # A sum gives each member the gradient that it would have alone.
            losses.sum().backward()
            optimizer.step()
            schedule.step()
            seen.append(losses.detach())
        for rate, curve in zip(rates, torch.stack(seen, 1).cpu()):
            history[rate].append(curve)
        with torch.no_grad():
            # `argsort` puts NaN last.
            ranking = member_losses(ensemble, *validation).argsort().tolist()
        better = ranking[: math.ceil(len(rates) / 2)]
        ensemble.select_(better, schedule)
        rates = [rates[i] for i in better]
    return ensemble[0], rates[0], {rate: torch.cat(parts) for rate, parts in history.items()}


def plot(curves: dict[float, Tensor], path: str) -> None:
    figure = Figure(figsize=(9, 4.5), layout="constrained")
    axes = figure.subplots()
    colours = ScalarMappable(LogNorm(min(curves), max(curves)), colormaps["turbo"])
    for rate, losses in curves.items():
        smooth = F.avg_pool1d(F.pad(losses[None], (7, 0), "replicate"), 8, 1)[0]
        axes.plot(smooth, linewidth=0.9, color=colours.to_rgba(rate))
    axes.set(xlabel="step", ylabel="training loss, over 8 steps", yscale="log")
    axes.set(title="Each member's loss, until it is dropped", ylim=(1e-3, 100))
    figure.colorbar(colours, ax=axes, label="learning rate")
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--members", type=int, default=32)
    parser.add_argument("--epochs", type=int, default=2, help="between two halvings")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--plot", metavar="FILE", default="ensemble_losses.png")
    options = parser.parse_args()
    if options.members < 2 or options.epochs < 1:
        parser.error("--members must be at least 2, and --epochs at least 1")
    torch.manual_seed(0)
    # Tensors this small gain nothing from threads, and stall on them when the machine is busy.
    torch.set_num_threads(1)
    images, labels, test_images, test_labels = (x.to(options.device) for x in load_split())
    rates, start = torch.logspace(-3, 3, options.members).tolist(), time.perf_counter()
    best, rate, curves = sweep(rates, images, labels, options.epochs)
    seconds = time.perf_counter() - start
    plot(curves, options.plot)
    diverged = sum(not losses.isfinite().all() for losses in curves.values())
    with torch.no_grad():
        accuracy = (best(test_images).argmax(1) == test_labels).float().mean()
    print(
        f"\n{len(rates)} rates in {seconds:.1f} s on {options.device}, of which {diverged} diverged"
    )
    print(f"Each member's loss is plotted in {options.plot}")
    print(f"The best rate is {rate:.3g}, with a held-out accuracy of {accuracy:.1%}")


if __name__ == "__main__":
    main()
