"""Shards an ensemble across processes. Each trains its members in one vmap, and then all vote.

torchrun --nproc-per-node=2 --master-addr=127.0.0.1 examples/distributed.py
"""

import argparse
import copy
import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from digits import load_split, small_cnn
from torch import Tensor, nn

import torchext


def new_member(number: int) -> nn.Module:
    # Seeded by member and not by rank, so the ensemble is the same on any number of processes.
    torch.manual_seed(number)
    return small_cnn()


def train_and_vote(
    members: list[nn.Module], images: Tensor, labels: Tensor, test_images: Tensor, epochs: int
) -> Tensor:
    """Returns the class probabilities of the test images, summed over these members."""
    params, _ = torchext.stack_module_state(members)
    skeleton = copy.deepcopy(members[0]).to("meta")

    def logits(params: dict[str, Tensor], images: Tensor) -> Tensor:
        return torchext.functional_call(skeleton, params, (images,))

    def loss(params: dict[str, Tensor], images: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(logits(params, images), labels)

    losses = torchext.vmap(loss, in_dims=(0, None, None))
    optimizer = torch.optim.Adam(params.values(), lr=0.01)
    order = torch.Generator().manual_seed(0)
    for _ in range(epochs):
        for batch in torch.randperm(len(images), generator=order).split(32):
            optimizer.zero_grad()
            # A sum gives each member the gradient that it would have alone.
            losses(params, images[batch], labels[batch]).sum().backward()
            optimizer.step()
    with torch.no_grad():
        return torchext.vmap(logits, in_dims=(0, None))(params, test_images).softmax(-1).sum(0)


def main() -> None:
    parser = argparse.ArgumentParser(description="Shards an ensemble across processes.")
    parser.add_argument("--members", type=int, default=8)
    parser.add_argument("--epochs", type=int, default=4)
    options = parser.parse_args()
    if "WORLD_SIZE" not in os.environ:
        parser.error("start this with torchrun, for instance with --nproc-per-node=2")
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    if options.members < ranks or options.epochs < 1:
        parser.error("each process needs at least one member, and --epochs must be at least 1")

    images, labels, test_images, test_labels = load_split()
    members = [new_member(number) for number in range(rank, options.members, ranks)]
    votes = train_and_vote(members, images, labels, test_images, options.epochs)
    # Members share nothing while they train, so this is the only communication. A group made before
    # the first optimizer would outlive `destroy_process_group`, and its threads can abort the exit.
    dist.init_process_group("gloo")
    dist.all_reduce(votes)
    if rank == 0:
        accuracy = (votes.argmax(-1) == test_labels).float().mean()
        loss = F.nll_loss((votes / options.members).log(), test_labels)
        print(
            f"{options.members} CNNs on {ranks} processes: "
            f"held-out accuracy {accuracy:.1%}, loss {loss:.4f}"
        )
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
