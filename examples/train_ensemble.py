"""Trains an ensemble of small CNNs on handwritten digits: one vmap, in bfloat16."""

import argparse
import copy
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from digits import load_split, small_cnn
from torch import Tensor, nn
from tqdm import tqdm

import torchext

# From a batch of images to every member's logits, and the tensors to train.
Ensemble = tuple[Callable[[Tensor], Tensor], list[Tensor]]


def mapped(members: list[nn.Module], vmap: Any) -> Ensemble:
    params, buffers = torchext.stack_module_state(members)
    skeleton = copy.deepcopy(members[0]).to("meta")

    def one_member(params: Any, buffers: Any, images: Tensor) -> Tensor:
        return torchext.functional_call(skeleton, (params, buffers), (images,))

    all_members = vmap(one_member, in_dims=(0, 0, None))
    return lambda images: all_members(params, buffers, images), list(params.values())


def looped(members: list[nn.Module]) -> Ensemble:
    own = copy.deepcopy(members)
    params = [p for member in own for p in member.parameters()]
    return lambda images: torch.stack([member(images) for member in own]), params


def train(name: str, ensemble: Ensemble, autocast: Any, epochs: int) -> str:
    """Returns a line with the held-out accuracy and the time that training took."""
    predict, params = ensemble
    images, labels, test_images, test_labels = load_split()
    order = torch.Generator().manual_seed(0)
    batches = [
        batch
        for _ in range(epochs)
        for batch in torch.randperm(len(images), generator=order).split(32)
    ]
    optimizer = torch.optim.Adam(params)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.02, total_steps=len(batches))
    start = time.perf_counter()
    for batch in tqdm(batches, desc=f"{name:<11}", unit="step"):
        with autocast("cpu", torch.bfloat16):
            logits = predict(images[batch])  # members, images, classes
            loss = F.cross_entropy(logits.flatten(0, 1), labels[batch].repeat(len(logits)))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
    seconds = time.perf_counter() - start
    with torch.no_grad(), autocast("cpu", torch.bfloat16):
        votes = predict(test_images).softmax(-1).mean(0)
    accuracy = (votes.argmax(-1) == test_labels).float().mean()
    # torch.func takes layers apart before autocast sees them, and so may not compute in bfloat16.
    return (
        f"{name:<12} held-out accuracy {accuracy:.1%} in {seconds:.1f} s, logits in {logits.dtype}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--members", type=int, default=8)
    parser.add_argument("--epochs", type=int, default=4)
    options = parser.parse_args()
    if options.members < 1 or options.epochs < 1:
        parser.error("--members and --epochs must be at least 1")
    torch.manual_seed(0)
    # Tensors this small gain nothing from threads, and stall on them when the machine is busy.
    torch.set_num_threads(1)
    members = [small_cnn() for _ in range(options.members)]
    contenders = {
        "torchext": (mapped(members, torchext.vmap), torchext.autocast),
        "Python loop": (looped(members), torch.autocast),
        "torch.func": (mapped(members, torch.func.vmap), torch.autocast),
    }
    lines = [train(name, *parts, options.epochs) for name, parts in contenders.items()]
    print(f"\n{options.members} CNNs, {options.epochs} epochs", *lines, sep="\n")


if __name__ == "__main__":
    main()
