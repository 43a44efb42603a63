"""The workloads. Each builds a `Contest` on the default device; `scale` multiplies its batch."""

import copy
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from harness import Contest, Run
from torch import Tensor, nn

import torchext

WORKLOADS: dict[str, Callable[..., Contest]] = {}
# These run only when asked for, by name or with --all.
OPTIONAL: set[str] = set()


def workload(title: str, optional: bool = False) -> Callable[..., Any]:
    if optional:
        OPTIONAL.add(title)
    return lambda build: WORKLOADS.setdefault(title, build)


def both(prepare: Callable[[Any], Callable[[], Any]], target: float | None, **more: Any) -> Contest:
    return Contest(prepare(torchext), prepare(torch.func), target, **more)


def mapped(func: Callable[..., Any], *args: Any) -> Callable[[Any], Callable[[], Any]]:
    def prepare(fx: Any) -> Callable[[], Any]:
        prepared = fx.vmap(func)
        return lambda: prepared(*args)

    return prepare


def mlp(*widths: int, activation: type[nn.Module] = nn.ReLU) -> nn.Sequential:
    layers = [m for a, b in zip(widths, widths[1:]) for m in (nn.Linear(a, b), activation())]  # noqa: RUF007
    return nn.Sequential(*layers[:-1])


def cnn() -> nn.Sequential:
    return nn.Sequential(
        *(nn.Conv2d(3, 32, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(32, 64, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(64, 64, 3, padding=1), nn.ReLU(), nn.AdaptiveAvgPool2d(1)),
        *(nn.Flatten(), nn.Linear(64, 10)),
    )


class Pooled(nn.Module):
    """A sequence model with a classifier on its mean output."""

    def __init__(self, body: nn.Module, width: int) -> None:
        super().__init__()
        self.body, self.head = body, nn.Linear(width, 10)

    def forward(self, x: Tensor) -> Tensor:
        output = self.body(x)
        return self.head((output[0] if isinstance(output, tuple) else output).mean(1))


def stacked(model: nn.Module, losses: Iterable[Tensor]) -> dict[str, Tensor]:
    """Per-sample gradients by a loop."""
    names, params = zip(*model.named_parameters())
    rows = [torch.autograd.grad(loss, params) for loss in losses]
    return {name: torch.stack(column) for name, column in zip(names, zip(*rows))}


def with_opacus(model: nn.Module, summed_loss: Callable[[nn.Module], Tensor]) -> Run:
    from opacus import GradSampleModule

    twin = copy.deepcopy(model).train()
    wrapped = GradSampleModule(twin, loss_reduction="sum", strict=False)

    def run() -> Any:
        summed_loss(wrapped).backward()
        grads = {name: p.grad_sample for name, p in twin.named_parameters()}
        wrapped.zero_grad(set_to_none=True)
        return grads

    return run


def gradients_by(fx: Any, model: nn.Module) -> Callable[..., Any]:
    def loss(params: Any, x: Tensor, y: Tensor) -> Tensor:
        return F.cross_entropy(fx.functional_call(model, params, (x[None],)), y[None])

    return fx.vmap(fx.grad(loss), in_dims=(None, 0, 0))


def per_sample(model: nn.Module, x: Tensor, target: float | None, *references: str) -> Contest:
    params = {name: p.detach() for name, p in model.named_parameters()}
    y = torch.randint(10, (len(x),))

    def prepare(fx: Any) -> Run:
        return partial(gradients_by(fx, model), params, x, y)

    others: dict[str, Run] = {
        "plain gradient": lambda: torch.autograd.grad(
            F.cross_entropy(model(x), y), list(model.parameters())
        )
    }
    if "loop" in references:
        others["loop"] = lambda: stacked(
            model, (F.cross_entropy(model(a[None]), b[None]) for a, b in zip(x, y))
        )
    if "Opacus" in references:
        others["Opacus"] = with_opacus(model, lambda m: F.cross_entropy(m(x), y, reduction="sum"))
    if "output alone" in references:
        others["output alone"] = lambda: [torch.ones(len(x), *p.shape) for p in params.values()]
    return both(prepare, target, others=others, unchecked=("plain gradient", "output alone"))


def encoder(width: int, heads: int, layers: int) -> nn.Module:
    layer = nn.TransformerEncoderLayer(width, heads, 2 * width, dropout=0.0, batch_first=True)
    return Pooled(nn.TransformerEncoder(layer, layers, enable_nested_tensor=False), width)


# ---- Overhead


@workload("One call of vmap(torch.sin), 8x4")
def one_call(scale: int = 1) -> Contest:
    x = torch.randn(8 * scale, 4)
    return both(mapped(torch.sin, x), 5, others={"by hand": x.sin})


@workload("100 tiny pointwise operators")
def pointwise_chain(scale: int = 1) -> Contest:
    def chain(x: Tensor, y: Tensor) -> Tensor:
        for _ in range(25):
            x = (x * y + y).sin() - x
        return x

    x, y = torch.rand(2, 8 * scale, 4) / 4
    return both(mapped(chain, x, y), 1.3, others={"by hand": lambda: chain(x, y)})


@workload("125 tiny pointwise and reduction operators")
def mixed_chain(scale: int = 1) -> Contest:
    def chain(x: Tensor, y: Tensor) -> Tensor:
        for _ in range(25):
            x = (x * y + y).sin()
            x = x - x.sum(-1, keepdim=True)
        return x

    x, y = torch.rand(2, 8 * scale, 4) / 8
    return both(mapped(chain, x, y), 1.5, others={"by hand": lambda: chain(x, y)})


# ---- Per-sample gradients


@workload("Per-sample gradients, MLP 16-32-32-32-10, batch 16")
def small_mlp(scale: int = 1) -> Contest:
    return per_sample(mlp(16, 32, 32, 32, 10), torch.randn(16 * scale, 16), 2.5, "Opacus")


@workload("Per-sample gradients, MLP 784-256-256-10, batch 128")
def large_mlp(scale: int = 1) -> Contest:
    return per_sample(mlp(784, 256, 256, 10), torch.randn(128 * scale, 784), 0.95, "output alone")


@workload("Per-sample gradients, 3 convolutions, 64 images of 32x32")
def convolutions(scale: int = 1) -> Contest:
    return per_sample(cnn(), torch.randn(64 * scale, 3, 32, 32), 1.15)


@workload("Per-sample gradients, 2 Transformer layers, batch 64")
def transformer(scale: int = 1) -> Contest:
    return per_sample(encoder(64, 4, 2), torch.randn(64 * scale, 32, 64), 1.3)


@workload("Per-sample gradients, LSTM 32 to 64, length 32, batch 64")
def lstm(scale: int = 1) -> Contest:
    model = Pooled(nn.LSTM(32, 64, batch_first=True), 64)
    return per_sample(model, torch.randn(64 * scale, 32, 32), 5, "loop")


@workload("Per-sample gradients, embedding 1000x32, 64 x 16 tokens")
def embedding(scale: int = 1) -> Contest:
    return per_sample(
        Pooled(nn.Embedding(1000, 32), 32), torch.randint(1000, (64 * scale, 16)), None
    )


@workload("vmap(grad) of grid_sample, 64 images of 32x32")
def warping(scale: int = 1) -> Contest:
    def loss(grid: Tensor, image: Tensor) -> Tensor:
        return F.grid_sample(image, grid, align_corners=False).square().sum()

    grids, images = torch.rand(64 * scale, 1, 32, 32, 2), torch.randn(64 * scale, 1, 3, 32, 32)
    return both(lambda fx: mapped(fx.grad(loss), grids, images)(fx), None)


@workload("vmap(grad) of bilinear upsampling, 64 images of 16x16")
def upsampling(scale: int = 1) -> Contest:
    def loss(image: Tensor) -> Tensor:
        return F.interpolate(image, scale_factor=2, mode="bilinear").square().sum()

    images = torch.randn(64 * scale, 1, 8, 16, 16)
    return both(lambda fx: mapped(fx.grad(loss), images)(fx), None)


# ---- Ensembles, Hessians and branches


def training(members: list[nn.Module], x: Tensor, target: float | None) -> Contest:
    params, _ = torchext.stack_module_state(members)
    skeleton = copy.deepcopy(members[0])
    y = torch.randint(10, (len(x),))

    def prepare(fx: Any) -> Callable[[], Any]:
        losses = fx.vmap(lambda own: F.cross_entropy(fx.functional_call(skeleton, own, (x,)), y))
        return lambda: torch.autograd.grad(losses(params).sum(), list(params.values()))

    def loop() -> Any:
        return [
            torch.autograd.grad(F.cross_entropy(m(x), y), list(m.parameters())) for m in members
        ]

    return both(prepare, target, others={"loop": loop}, unchecked=("loop",))


@workload("Training step of 16 CNNs, 16 images of 16x16")
def ensemble(scale: int = 1) -> Contest:
    return training([cnn() for _ in range(16 * scale)], torch.randn(16, 3, 16, 16), 1.1)


def curvature(widths: tuple[int, int, int], points: int, target: float | None) -> Contest:
    model = mlp(*widths, 1, activation=nn.Tanh).requires_grad_(False)
    x = torch.randn(points, widths[0])
    first, _, second, _, last = model

    def by_hand() -> Tensor:
        a = first(x).tanh()
        b = second(a).tanh()
        of_b = last.weight * (1 - b * b)
        inner = (first.weight.T * (1 - a * a)[:, None]) @ second.weight.T
        bend_a, bend_b = (of_b @ second.weight) * -2 * a * (1 - a * a), of_b * -2 * b
        return (first.weight.T * bend_a[:, None]) @ first.weight + (
            inner * bend_b[:, None]
        ) @ inner.mT

    def prepare(fx: Any) -> Run:
        return mapped(fx.hessian(lambda point: model(point)[0]), x)(fx)

    return both(prepare, target, others={"by hand": by_hand})


@workload("vmap(hessian), tanh MLP 3-32-32-1, 256 points")
def hessians(scale: int = 1) -> Contest:
    return curvature((3, 32, 32), 256 * scale, 2.5)


@workload("Two-branch MLP, 1,024 examples")
def branches(scale: int = 1) -> Contest:
    left, right = (mlp(16, 64, 64, 4).requires_grad_(False) for _ in range(2))
    x = torch.randn(1024 * scale, 16)

    def route(row: Tensor) -> Tensor:
        return left(row) if row.sum() > 0 else right(row)

    ours = torchext.loop_fallback("allow")(mapped(route, x)(torchext))
    return Contest(ours, lambda: torch.stack([route(row) for row in x]), 20, "loop")


def _against_loop(func: Callable[[Tensor], Tensor], x: Tensor) -> Contest:
    ours = torchext.loop_fallback("allow")(mapped(func, x)(torchext))
    return Contest(ours, lambda: torch.stack([func(row) for row in x]), 1 / 1.25, "loop")


@workload("Every example reads another value")
def all_differ(scale: int = 1) -> Contest:
    return _against_loop(lambda row: row / row.abs().max().item(), torch.randn(256 * scale, 4))


@workload("A while loop of another length in each")
def long_loops(scale: int = 1) -> Contest:
    def count_down(n: Tensor) -> Tensor:
        total = n * 0
        while n > 0:
            n, total = n - 1, total + n
        return total

    return _against_loop(count_down, torch.arange(100.0 * scale))


@workload("grad of a deep MLP, 24 layers of 256, 2,048 rows")
def deep_gradient(scale: int = 1) -> Contest:
    model, x = mlp(*[256] * 25, activation=nn.Tanh), torch.randn(2048 * scale, 256)
    params = {name: p.detach() for name, p in model.named_parameters()}
    gradient = torchext.grad(lambda own: torchext.functional_call(model, own, (x,)).mean())

    def plain() -> Any:
        return dict(zip(params, torch.autograd.grad(model(x).mean(), list(model.parameters()))))

    return Contest(lambda: gradient(params), plain, None, "plain autograd")


# ---- Autocast and the autograd fallback


def _against_torch_autocast(step: Callable[[], Any], target: float, **more: Any) -> Contest:
    def inside(autocast: Any) -> Callable[[], Any]:
        return autocast(torch.get_default_device().type, torch.bfloat16)(step)

    ours, peer = inside(torchext.autocast), inside(torch.autocast)
    return Contest(ours, peer, target, "torch.autocast", **more)


@workload("Autocast: 32 calls of a frozen MLP, 6 layers of 1024, 4 rows")
def frozen_inference(scale: int = 1) -> Contest:
    model, x = mlp(*[1024] * 7).requires_grad_(False), torch.randn(4 * scale, 1024)
    converted = copy.deepcopy(model).bfloat16()
    by_hand = {"converted by hand": lambda: [converted(x.bfloat16()) for _ in range(32)]}
    return _against_torch_autocast(lambda: [model(x) for _ in range(32)], 1.7, others=by_hand)


@workload("Autocast: training step, 4 layers of 512, 256 rows")
def training_step(scale: int = 1) -> Contest:
    model, x = mlp(*[512] * 5), torch.randn(256 * scale, 512)
    contest = _against_torch_autocast(lambda: model(x).float().square().mean(), 0.97)

    def with_backward(forward: Callable[[], Tensor]) -> Callable[[], Any]:
        return lambda: torch.autograd.grad(forward(), list(model.parameters()))

    contest.ours, contest.peer = with_backward(contest.ours), with_backward(contest.peer)
    return contest


@workload("1,000 tiny aten operators in an autograd fallback block")
def fallback_block(scale: int = 1) -> Contest:
    x = torch.rand(4 * scale)

    def chain() -> Tensor:
        y = x
        for _ in range(500):
            y = (y * x).sin()
        return y

    return Contest(torchext.autograd_fallback_mode("warn")(chain), chain, 1 / 1.1, "no block")
