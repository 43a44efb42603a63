"""Examples that take different paths: plain Python for one example, against masking by hand."""

from collections.abc import Callable
from typing import Any, NamedTuple

import in_jax
import torch
from harness import Contest, Run
from torch import Tensor
from workloads import workload

import torchext

DOUBLE = torch.float64


class Job(NamedTuple):
    # For one example, and for the batch.
    func: Callable[..., Any]
    masked: Callable[..., Any]
    jitted: dict[str, Run]
    batches: tuple[Tensor, ...]


def against_masking(job: Job, cost: float) -> Contest:
    """`cost` is the most that our time may be, over that of the masks."""
    func, masked, jitted, batches = job
    mapped = torchext.loop_fallback("error")(torchext.vmap(func))
    others = {"loop": lambda: torch.stack([func(*example) for example in zip(*batches)])}
    return Contest(
        lambda: mapped(*batches),
        lambda: masked(*batches),
        1 / cost,
        "masked by hand",
        others | jitted,
        tolerance=1e-6,
    )


def fixed_point_problem(count: int) -> tuple[Tensor, Tensor]:
    weight = torch.linalg.qr(torch.randn(16, 16, dtype=DOUBLE)).Q * 0.9
    biases = (
        torch.randn(count, 16, dtype=DOUBLE) * torch.logspace(-0.7, 1, count, dtype=DOUBLE)[:, None]
    )
    return weight, biases


def fixed_points_job(count: int) -> Job:
    weight, biases = fixed_point_problem(count)

    def solve(bias: Tensor) -> Tensor:
        x = torch.zeros_like(bias)
        for _ in range(60):
            new = torch.tanh(weight @ x + bias)
            if (new - x).norm() < 1e-7:
                break
            x = new
        return x

    def masked(bias: Tensor) -> Tensor:
        x, active = torch.zeros_like(bias), torch.ones(len(bias), dtype=torch.bool)
        for _ in range(60):
            new = torch.tanh(x @ weight.T + bias)
            active = active & ((new - x).norm(dim=1) >= 1e-7)
            if not active.any():
                break
            x = torch.where(active[:, None], new, x)
        return x

    return Job(solve, masked, in_jax.fixed_points(weight, biases), (biases,))


@workload("Paths: 1,024 fixed points of a 16x16 tanh map, 5 to 60 steps")
def fixed_points(scale: int = 1) -> Contest:
    return against_masking(fixed_points_job(1024 * scale), 2)


@workload("Paths: 1,024 examples routed through 12 layers of two experts")
def routed_layers(scale: int = 1) -> Contest:
    gates = torch.randn(12, 32, dtype=DOUBLE)
    layers = list(zip(gates, *torch.randn(2, 12, 32, 32, dtype=DOUBLE) / 5))

    def forward(x: Tensor) -> Tensor:
        for gate, left, right in layers:
            x = torch.tanh(left @ x) if gate @ x > 0 else torch.tanh(right @ x)
        return x

    def masked(x: Tensor) -> Tensor:
        for gate, left, right in layers:
            x = torch.where(
                (x @ gate > 0)[:, None], torch.tanh(x @ left.T), torch.tanh(x @ right.T)
            )
        return x

    xs = torch.randn(1024 * scale, 32, dtype=DOUBLE)
    return against_masking(Job(forward, masked, in_jax.routed_layers(layers, xs), (xs,)), 2)


def van_der_pol(y: Tensor, mu: Tensor) -> Tensor:
    position, speed = y[..., 0], y[..., 1]
    return torch.stack([speed, mu * (1 - position * position) * speed - position], -1)


def oscillators_job(count: int) -> Job:
    def integrate(y: Tensor, mu: Tensor) -> Tensor:
        t, h = torch.zeros_like(mu), torch.full_like(mu, 0.1)
        while t < 2:
            h = torch.minimum(h, 2 - t)
            slope = van_der_pol(y, mu)
            euler = y + h * slope
            heun = y + h / 2 * (slope + van_der_pol(euler, mu))
            error = (heun - euler).norm() / 1e-2
            if error <= 1:
                t, y = t + h, heun
            h = h * (0.9 / error.sqrt()).clamp(0.2, 2)
        return y

    def masked(y: Tensor, mu: Tensor) -> Tensor:
        t, h = torch.zeros_like(mu), torch.full_like(mu, 0.1)
        while (active := t < 2).any():
            h = torch.minimum(h, 2 - t)
            slope = van_der_pol(y, mu)
            euler = y + h[:, None] * slope
            heun = y + h[:, None] / 2 * (slope + van_der_pol(euler, mu))
            error = (heun - euler).norm(dim=1) / 1e-2
            accepted = active & (error <= 1)
            t, y = torch.where(accepted, t + h, t), torch.where(accepted[:, None], heun, y)
            h = h * (0.9 / error.sqrt()).clamp(0.2, 2)
        return y

    starts, mus = torch.randn(count, 2, dtype=DOUBLE), torch.linspace(0.1, 4, count, dtype=DOUBLE)
    return Job(integrate, masked, in_jax.oscillators(starts, mus), (starts, mus))


@workload("Paths: 256 Van der Pol oscillators, adaptive Heun steps")
def oscillators(scale: int = 1) -> Contest:
    return against_masking(oscillators_job(256 * scale), 3)


def chains_job(count: int) -> Job:
    def log_density(x: Tensor) -> Tensor:
        return -(x * x).sum(-1) / 2

    # The random numbers are arguments, so that the contenders can be checked against each other.
    def walk(x: Tensor, moves: Tensor, thresholds: Tensor) -> Tensor:
        density = log_density(x)
        for move, threshold in zip(moves, thresholds):
            proposal = x + move
            proposed = log_density(proposal)
            if threshold < proposed - density:
                x, density = proposal, proposed
        return x

    def masked(x: Tensor, moves: Tensor, thresholds: Tensor) -> Tensor:
        density = log_density(x)
        for move, threshold in zip(moves.unbind(1), thresholds.unbind(1)):
            proposal = x + move
            proposed = log_density(proposal)
            accepted = threshold < proposed - density
            x, density = (
                torch.where(accepted[:, None], proposal, x),
                torch.where(accepted, proposed, density),
            )
        return x

    starts, moves = torch.randn(count, 4, dtype=DOUBLE), torch.randn(count, 50, 4, dtype=DOUBLE)
    batches = starts, moves, torch.rand(count, 50, dtype=DOUBLE).log()
    return Job(walk, masked, in_jax.chains(*batches), batches)


@workload("Paths: 256 Metropolis chains of 50 proposals in 4 dimensions")
def chains(scale: int = 1) -> Contest:
    return against_masking(chains_job(256 * scale), 4)


def against_loop(
    func: Callable[..., Tensor], target: float, *batches: Tensor, rejoins: bool
) -> Contest:
    mapped = torchext.loop_fallback("error" if rejoins else "allow")(torchext.vmap(func))
    return Contest(
        lambda: mapped(*batches),
        lambda: torch.stack([func(*x) for x in zip(*batches)]),
        target,
        "loop",
    )


@workload("Paths: torchdiffeq's dopri5 on 256 oscillators")
def dopri5(scale: int = 1) -> Contest:
    from torchdiffeq import odeint

    times = torch.tensor([0.0, 1.0, 2.0], dtype=DOUBLE)

    def solve(start: Tensor, mu: Tensor) -> Tensor:
        return odeint(
            lambda _, y: van_der_pol(y, mu), start, times, rtol=1e-5, atol=1e-7, method="dopri5"
        )

    count = 256 * scale
    return against_loop(
        solve,
        10,
        torch.randn(count, 2, dtype=DOUBLE),
        torch.linspace(0.1, 4, count, dtype=DOUBLE),
        rejoins=True,
    )


@workload("Paths: eight branches that each grow a list, 1,024 examples")
def growing_lists(scale: int = 1) -> Contest:
    def kept_sum(x: Tensor) -> Tensor:
        kept = [x[0]]
        for element in x:
            if element > 0:
                kept.append(element.sin())
        return torch.stack(kept).sum()

    return against_loop(
        kept_sum, 1 / 1.25, torch.randn(1024 * scale, 8, dtype=DOUBLE), rejoins=True
    )


@workload("Paths that regroup: every example calls NumPy, 256 examples")
def numpy_calls(scale: int = 1) -> Contest:
    def normalized(x: Tensor) -> Tensor:
        return (x / float(x.cpu().numpy().max())).tanh().cumsum(0)

    return against_loop(
        normalized, 1 / 1.25, torch.rand(256 * scale, 4, dtype=DOUBLE), rejoins=False
    )
