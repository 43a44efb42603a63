"""Trains an ensemble of small CNNs on handwritten digits, in bfloat16, and plots their losses."""

import argparse
import copy
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from digits import load_split, small_cnn
from matplotlib.figure import Figure
from torch import Tensor, nn
from tqdm import tqdm

import torchext


class Contender(NamedTuple):
    # From a batch of images to every member's logits.
    predict: Callable[[Tensor], Tensor]
    optimizer: torch.optim.Optimizer
    autocast: Any


def with_torchext(members: list[nn.Module]) -> Contender:
    ensemble = torchext.Ensemble(members)
    return Contender(ensemble, ensemble.optimizer(torch.optim.Adam), torchext.autocast)


def with_a_loop(members: list[nn.Module]) -> Contender:
    own = nn.ModuleList(copy.deepcopy(members))

    def predict(images: Tensor) -> Tensor:
        return torch.stack([member(images) for member in own])

    return Contender(predict, torch.optim.Adam(own.parameters()), torch.autocast)


def with_torch_func(members: list[nn.Module]) -> Contender:
    params, _ = torch.func.stack_module_state(members)
    skeleton = copy.deepcopy(members[0]).to("meta")
    mapped = torch.func.vmap(lambda own, x: torch.func.functional_call(skeleton, own, x), (0, None))
    return Contender(lambda x: mapped(params, x), torch.optim.Adam(params.values()), torch.autocast)


def train(contender: Contender, images: Tensor, labels: Tensor, batches: Any) -> Tensor:
    """Returns each member's loss at each step."""
    predict, optimizer, autocast = contender
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.02, total_steps=len(batches))
    history = []
    for batch in batches:
        with autocast("cpu", torch.bfloat16):
            logits = predict(images[batch])  # members, images, classes
            targets = labels[batch].expand(len(logits), -1)
            losses = F.cross_entropy(logits.mT, targets, reduction="none").mean(1)
        optimizer.zero_grad()
        # A sum gives each member the gradient that it would have alone.
        losses.sum().backward()
        optimizer.step()
        schedule.step()
        history.append(losses.detach())
    return torch.stack(history)


def plot(losses: Tensor, path: str) -> None:
    figure = Figure(figsize=(8, 4), layout="constrained")
    axes = figure.subplots()
    axes.plot(losses, linewidth=0.8, label=[f"member {i}" for i in range(losses.shape[1])])
    axes.set(xlabel="step", ylabel="training loss", yscale="log", title="Each member's loss")
    if losses.shape[1] <= 10:
        axes.legend(ncols=2)
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--members", type=int, default=8)
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--plot", metavar="FILE", default="ensemble_losses.png")
    options = parser.parse_args()
    if options.members < 1 or options.epochs < 1:
        parser.error("--members and --epochs must be at least 1")
    torch.manual_seed(0)
    # Tensors this small gain nothing from threads, and stall on them when the machine is busy.
    torch.set_num_threads(1)
    members = [small_cnn() for _ in range(options.members)]
    images, labels, test_images, test_labels = load_split()
    batches = [b for _ in range(options.epochs) for b in torch.randperm(len(images)).split(32)]
    ways = {"torchext": with_torchext, "Python loop": with_a_loop, "torch.func": with_torch_func}
    lines, losses = [], {}
    for name, prepare in ways.items():
        # The first steps choose kernels for each shape, so a spare copy takes them untimed.
        train(prepare(members), images, labels, batches[-10:])
        contender, start = prepare(members), time.perf_counter()
        losses[name] = train(contender, images, labels, tqdm(batches, f"{name:<11}", unit="step"))
        seconds = time.perf_counter() - start
        with torch.no_grad(), contender.autocast("cpu", torch.bfloat16):
            logits = contender.predict(test_images)
        accuracy = (logits.softmax(-1).mean(0).argmax(-1) == test_labels).float().mean()
        # torch.func takes layers apart before autocast sees them, and so may not use bfloat16.
        lines.append(
            f"{name:<12} held-out accuracy {accuracy:.1%} in {seconds:.1f} s, "
            f"logits in {logits.dtype}"
        )
    print(f"\n{options.members} CNNs, {options.epochs} epochs", *lines, sep="\n")
    plot(losses["torchext"], options.plot)
    print(f"Each member's loss is plotted in {options.plot}")


if __name__ == "__main__":
    main()
