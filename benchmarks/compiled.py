"""Transforms under `torch.compile`, with its default backend."""

from collections.abc import Callable
from functools import partial
from typing import Any

import in_jax
import paths
import torch
from harness import Contest, Run
from statistics_of_gradients import factors
from torch import Tensor, nn
from workloads import encoder, gradients_by, mlp, workload

import torchext


def compiled(build: Callable[[Any], Any], others: dict[str, Run], *args: Any) -> Contest:
    torch.compiler.reset()
    eager = build(torchext)
    ours, peer = (torch.compile(x, fullgraph=True) for x in (eager, build(torch.func)))
    others = {"not compiled": partial(eager, *args), **others}
    return Contest(partial(ours, *args), partial(peer, *args), 1, "compiled torch.func", others)


def per_sample(model: nn.Module, twin: Any, x: Tensor, y: Tensor) -> Contest:
    args = {name: p.detach() for name, p in model.named_parameters()}, x, y
    return compiled(partial(gradients_by, model=model), in_jax.per_sample(twin, *args), *args)


def _small_problem(scale: int) -> tuple[nn.Module, Tensor, Tensor]:
    return mlp(16, 32, 32, 32, 10), torch.randn(16 * scale, 16), torch.randint(10, (16 * scale,))


@workload("Compiled: per-sample gradients, MLP 16-32-32-32-10, batch 16", optional=True)
def small_mlp(scale: int = 1) -> Contest:
    model, x, y = _small_problem(scale)
    return per_sample(model, in_jax.mlp, x, y)


@workload("Compiled: the same, against factors by hand in eager torch", optional=True)
def small_mlp_against_factors(scale: int = 1) -> Contest:
    model, x, y = _small_problem(scale)

    def by_hand() -> dict[str, Tensor]:
        grads = {}
        for name, inputs, grad in factors(model, x, y):
            grads |= {f"{name}.weight": grad[:, :, None] * inputs[:, None], f"{name}.bias": grad}
        return grads

    return Contest(per_sample(model, in_jax.mlp, x, y).ours, by_hand, 1 / 0.8, "by hand")


@workload("Compiled: per-sample gradients, 2 Transformer layers, batch 64", optional=True)
def transformer(scale: int = 1) -> Contest:
    x, y = torch.randn(64 * scale, 32, 64), torch.randint(10, (64 * scale,))
    return per_sample(encoder(64, 4, 2), in_jax.encoder, x, y)


@workload("Compiled: vmap(hessian), tanh MLP 3-32-32-1, 256 points", optional=True)
def hessians(scale: int = 1) -> Contest:
    model = mlp(3, 32, 32, 1, activation=nn.Tanh).requires_grad_(False)
    points = torch.randn(256 * scale, 3)
    others = in_jax.hessians(dict(model.named_parameters()), points)
    return compiled(lambda fx: fx.vmap(fx.hessian(lambda x: model(x)[0])), others, points)


@workload("Compiled: 1,024 fixed points by while_loop", optional=True)
def fixed_points(scale: int = 1) -> Contest:
    weight, biases = paths.fixed_point_problem(1024 * scale)

    def solve(bias: Tensor) -> Tensor:
        return torchext.while_loop(
            lambda steps, x, new: (steps < 60) & ((new - x).norm() >= 1e-7),
            lambda steps, _, new: (steps + 1, new, torch.tanh(weight @ new + bias)),
            (torch.tensor(0), torch.zeros_like(bias), bias.tanh()),
        )[1]

    torch.compiler.reset()
    eager, others = torchext.vmap(solve), in_jax.fixed_points(weight, biases)
    ours = torch.compile(eager, fullgraph=True)
    return Contest(partial(ours, biases), partial(eager, biases), None, "not compiled", others)
