"""Training under DDP and FSDP2. As a script, it is one rank and saves what it learned."""

import contextlib
import itertools
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import torchext


class Model(nn.Module):
    def __init__(self, vmap):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.middle, self.last = nn.Linear(4, 8), nn.Linear(8, 8), nn.Linear(8, 2)
        self.vmap = vmap

    def forward(self, x):
        # `first` runs twice, so that its cast comes from the cache the second time.
        hidden = self.first(x).tanh() + self.first(x.flip(-1))
        return self.last(self.vmap(lambda row: self.middle(row).tanh())(hidden))


def train(model, autocast, shards):
    """Takes steps on the mean loss of these halves of each batch."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    data = torch.Generator().manual_seed(1)
    for _ in range(3):
        x, y = torch.randn(2, 6, 4, generator=data), torch.randn(2, 6, 2, generator=data)
        optimizer.zero_grad()
        for shard in shards:
            with autocast():
                output = model(x[shard])
            (F.mse_loss(output.float(), y[shard]) / len(shards)).backward()
        optimizer.step()


def sharded(model):
    from torch.distributed.fsdp import fully_shard

    mesh = dist.init_device_mesh("cpu", (2,))
    # `middle` belongs to the root, so it is gathered before the transform starts.
    for module in (model.first, model.last, model):
        fully_shard(module, mesh=mesh)
    return model


# Adam steps all members together, and Adafactor each apart.
OPTIMIZERS = {"Adam": torch.optim.Adam, "Adafactor": torch.optim.Adafactor}
RATES = [0.1, 0.01, 0.03]


def members():
    """Three, so that the shards differ in size. Each has a parameter of its own at the root."""
    torch.manual_seed(0)
    made = [nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 2)) for _ in RATES]
    for member in made:
        member.shift = nn.Parameter(torch.randn(2))
        member.register_forward_hook(lambda module, _, output: output + module.shift)
    return [member.double() for member in made]


def train_clipped(model, optimizer, clip, shards):
    data, norms = torch.Generator().manual_seed(1), []
    for _ in range(3):
        x = torch.randn(2, 6, 4, generator=data).double()
        optimizer.zero_grad()
        for shard in shards:
            (model(x[shard]).sin().sum() / len(shards)).backward()
        norms.append(clip(1.0))
        optimizer.step()
    return torch.stack(norms, -1)


def train_ensembles(rank):
    from torch.distributed.fsdp import fully_shard

    mesh = dist.init_device_mesh("cpu", (2,))
    wrappers = {"ddp": DistributedDataParallel, "fsdp": lambda x: fully_shard(x, mesh=mesh)}
    for (name, wrap), rule in itertools.product(wrappers.items(), OPTIMIZERS):
        model = wrap(ensemble := torchext.Ensemble(members()))
        optimizer = ensemble.optimizer(OPTIMIZERS[rule], lr=RATES)
        norms = train_clipped(model, optimizer, ensemble.clip_grad_norm_, [rank])
        yield (name, rule), list(zip(norms, (member.state_dict() for member in ensemble)))


def steer(model, optimizer, replace, shards):
    """Initializes anew and replaces the last member, between two spells of training."""
    train_clipped(model, optimizer, lambda _: torch.zeros(()), shards)
    for module in model.modules():
        if isinstance(module, nn.Linear):
            module.apply(lambda layer: nn.init.constant_(layer.bias, 1 / len(layer.weight)))
    model, optimizer = replace(model, optimizer)
    train_clipped(model, optimizer, lambda _: torch.zeros(()), shards)
    return model


def steer_ensembles(rank):
    from torch.distributed.fsdp import fully_shard

    def replace(model, optimizer):
        ensemble[2] = members()[0]
        return model, optimizer

    mesh = dist.init_device_mesh("cpu", (2,))
    wrappers = {"fsdp": lambda x: fully_shard(x, mesh=mesh), "ddp": DistributedDataParallel}
    for name, wrap in wrappers.items():
        model = wrap(ensemble := torchext.Ensemble(members()))
        steer(model, ensemble.optimizer(torch.optim.Adam, lr=RATES), replace, [rank])
        states = [member.state_dict() for member in ensemble]
        try:
            ensemble.select_([1, 0])
            model(torch.ones(4).double())
        except RuntimeError as error:
            yield (name, "steered"), (states, str(error))


def private_batches():
    """For each step, each rank's rows. In the second, a rank has none."""
    data = torch.Generator().manual_seed(1)
    sizes = [(3, 5), (0, 2), (4, 4)]
    return [[torch.randn(n, 4, generator=data).double() for n in pair] for pair in sizes]


class Checkpointed(nn.Sequential):
    def forward(self, x):
        return checkpoint(self[0], x.requires_grad_(), use_reentrant=True)


def clip_examples(rank):
    """The gradients after each step, which accumulate. The first is not reduced."""
    for order in ("inside", "around", "checkpoint"):
        member, found = members()[0][:], []
        if order == "inside":
            model = DistributedDataParallel(torchext.per_example(member, 0.3))
        elif order == "checkpoint":
            model = DistributedDataParallel(Checkpointed(torchext.per_example(member, 0.3)))
        else:
            model = torchext.per_example(DistributedDataParallel(member), 0.3)
        for step, shards in enumerate(private_batches()):
            with contextlib.nullcontext() if step else model.no_sync():
                model(shards[rank]).sin().sum(1).mean().backward()
            found.append([p.grad.clone() for p in member.parameters()])
        yield ("ddp", "clipped", order), found[1:]
    try:
        sharded(torchext.per_example(Model(torchext.vmap), 0.3))(torch.ones(2, 4))
    except RuntimeError as error:
        yield ("fsdp", "clipped"), str(error)


def main(folder):
    dist.init_process_group("gloo")
    rank, results = dist.get_rank(), {}
    for name, wrap in {"ddp": DistributedDataParallel, "fsdp": sharded}.items():
        for span in ("step", "run"):
            model = Model(torchext.vmap)
            # One region around the whole run keeps casts while collectives rewrite the weights.
            with torchext.autocast("cpu", torch.bfloat16, enabled=span == "run"):
                train(wrap(model), lambda: torchext.autocast("cpu", torch.bfloat16), [rank])
            results[name, span] = {
                key: value.full_tensor() if name == "fsdp" else value
                for key, value in model.state_dict().items()
            }
    results.update(train_ensembles(rank))
    results.update(steer_ensembles(rank))
    results.update(clip_examples(rank))
    torch.save(results, folder / f"{rank}.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
