"""`Ensemble`: a forward and backward pass, and a whole step with a rate for each member."""

import contextlib
import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from harness import Contest, Run
from torch import Tensor, nn
from workloads import cnn, encoder, mlp, workload

import torchext


def digits_cnn() -> nn.Sequential:
    """The demo's network."""
    return nn.Sequential(
        *(nn.Conv2d(1, 8, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(8, 16, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(64, 10)),
    )


def normed_cnn() -> nn.Sequential:
    layers: list[nn.Module] = []
    for layer in cnn():
        layers.append(layer)
        if isinstance(layer, nn.Conv2d):
            layers.append(nn.BatchNorm2d(layer.out_channels))
    return nn.Sequential(*layers)


def summed_loss(logits: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(logits.flatten(0, 1), labels.repeat(len(logits))) * len(logits)


def passes(members: list[nn.Module], x: Tensor, low: bool = False) -> dict[str, Run]:
    """Each contender returns the members' mean loss."""
    labels = torch.randint(10, (len(x),))

    def both_ways(predict: Callable[[], Tensor], params: list[Tensor], autocast: Any) -> Tensor:
        with autocast(x.device.type, torch.bfloat16) if low else contextlib.nullcontext():
            loss = summed_loss(predict(), labels)
        loss.backward()
        for param in params:
            param.grad = None
        return loss.detach() / len(members)

    ensemble = torchext.Ensemble(members)
    params, buffers = torch.func.stack_module_state(members)
    skeleton = copy.deepcopy(members[0])
    by_func = torch.func.vmap(lambda *state: torch.func.functional_call(skeleton, state, (x,)))
    contenders = {
        "torchext": (lambda: ensemble(x), ensemble.parameters(), torchext.autocast),
        "torch.func": (lambda: by_func(params, buffers), params.values(), torch.autocast),
        "loop": (
            lambda: torch.stack([member(x) for member in members]),
            nn.ModuleList(members).parameters(),
            torch.autocast,
        ),
    }
    return {name: partial(both_ways, f, list(p), cast) for name, (f, p, cast) in contenders.items()}


def against_loop(
    make: Callable[[], nn.Module], count: int, shape: tuple[int, ...], scale: int = 1
) -> Contest:
    runs = passes([make() for _ in range(count * scale)], torch.randn(shape))
    return Contest(runs.pop("torchext"), runs.pop("loop"), 1, "loop", others=runs)


@workload("Ensemble: 8 of the demo's CNNs in bfloat16")
def demo(scale: int = 1) -> Contest:
    members, x = [digits_cnn() for _ in range(8 * scale)], torch.randn(32, 1, 8, 8)
    runs = passes(members, x, low=True) | {"torchext in float32": passes(members, x)["torchext"]}
    # bfloat16 has 8 bits, and the contenders round in different places.
    return Contest(
        runs.pop("torchext"), runs.pop("torch.func"), 1 / 0.67, others=runs, tolerance=1e-2
    )


workload("Ensemble: 8 CNNs with BatchNorm, 64 images of 32x32")(
    partial(against_loop, normed_cnn, 8, (64, 3, 32, 32))
)


@workload("Ensemble: Adam on 32 small MLPs with a learning rate each, whole step")
def sweep(scale: int = 1) -> Contest:
    members = [mlp(16, 32, 10) for _ in range(32 * scale)]
    x, labels = torch.randn(32, 16), torch.randint(10, (32,))
    rates = torch.logspace(-4, -2, len(members)).tolist()

    def stepping(make_optimizer: Callable[[Any], torch.optim.Optimizer]) -> Run:
        ensemble = torchext.Ensemble(members)
        optimizer = make_optimizer(ensemble)

        def step() -> Tensor:
            optimizer.zero_grad()
            logits = ensemble(x)
            summed_loss(logits, labels).backward()
            optimizer.step()
            # The first member has the shared rate.
            return logits[0]

        return step

    ours = stepping(lambda ensemble: ensemble.optimizer(torch.optim.Adam, lr=rates))
    shared = stepping(lambda ensemble: torch.optim.Adam(ensemble.parameters(), lr=rates[0]))
    return Contest(ours, shared, 1 / 1.5, "one shared rate")


class Adapted(nn.Module):
    def __init__(self, base: nn.Linear, rank: int) -> None:
        super().__init__()
        self.base = base
        self.down = nn.Linear(base.in_features, rank, bias=False)
        self.up = nn.Linear(rank, base.out_features, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return (self.base(x) + self.up(self.down(x))).relu()


@workload("Ensemble: 16 rank-8 adapters on 6 frozen layers of 1,024, 16 rows")
def adapters(scale: int = 1) -> Contest:
    bases = [nn.Linear(1024, 1024).requires_grad_(False) for _ in range(6)]
    members = [nn.Sequential(*(Adapted(base, 8) for base in bases)) for _ in range(16 * scale)]
    shared, stacked = (torchext.Ensemble(members, share_frozen=x) for x in (True, False))
    x = torch.randn(16, 1024)

    def by_hand() -> Tensor:
        y = x
        for base, layer in zip(bases, shared.children()):
            y = (base(y) + y @ layer.down.weight.mT @ layer.up.weight.mT).relu()
        return y

    def both_ways(predict: Callable[[], Tensor], model: nn.Module) -> Run:
        params = list(model.parameters())

        def run() -> Tensor:
            (output := predict()).square().sum().backward()
            for param in params:
                param.grad = None
            return output.detach()

        return run

    loop = both_ways(lambda: torch.stack([m(x) for m in members]), nn.ModuleList(members))
    others = {
        "by hand": both_ways(by_hand, shared),
        "a base each": both_ways(lambda: stacked(x), stacked),
    }
    return Contest(both_ways(lambda: shared(x), shared), loop, 1 / 0.4, "loop", others=others)


_SIZES = {
    "2 small CNNs, 32 images of 8x8": (digits_cnn, 2, (32, 1, 8, 8)),
    "64 small CNNs, 32 images of 8x8": (digits_cnn, 64, (32, 1, 8, 8)),
    "8 CNNs with BatchNorm, 8 images of 32x32": (normed_cnn, 8, (8, 3, 32, 32)),
    "32 CNNs with BatchNorm, 16 images of 32x32": (normed_cnn, 32, (16, 3, 32, 32)),
    "4 CNNs, 16 images of 128x128": (cnn, 4, (16, 3, 128, 128)),
    "64 MLPs 32-64-10, 8 rows": (partial(mlp, 32, 64, 10), 64, (8, 32)),
    "16 MLPs 64-256-256-10, 4,096 rows": (partial(mlp, 64, 256, 256, 10), 16, (4096, 64)),
    "8 MLPs 784-2048-2048-10, 64 rows": (partial(mlp, 784, 2048, 2048, 10), 8, (64, 784)),
    "8 Transformers of 64, 16 x 32 tokens": (partial(encoder, 64, 4, 2), 8, (16, 32, 64)),
    "8 Transformers of 128, 64 x 128 tokens": (partial(encoder, 128, 4, 1), 8, (64, 128, 128)),
}
for _title, _size in _SIZES.items():
    workload(f"Ensemble, other size: {_title}", optional=True)(partial(against_loop, *_size))
