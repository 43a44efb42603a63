"""Whole programs that are written for one problem, with no thought of `vmap`, against a loop."""

import time
from collections.abc import Callable
from typing import Any

import torch
from harness import Contest
from paths import DOUBLE, against_loop, van_der_pol
from torch import Tensor
from workloads import workload


def program(title: str, count: int) -> Callable[..., Any]:
    """Registers a function that takes a count, and returns the program and its batches."""

    def register(make: Callable[[int], tuple[Any, ...]]) -> None:
        @workload(f"Program: {title}, {count} problems")
        def build(scale: int = 1) -> Contest:
            func, *batches = make(count * scale)
            return against_loop(func, 1, *batches, rejoins=False)

    return register


def randn(*shape: int) -> Tensor:
    return torch.randn(*shape, dtype=DOUBLE)


def classified(count: int) -> tuple[Tensor, Tensor]:
    inputs = randn(count, 40, 5)
    return inputs, ((inputs @ randn(count, 5, 1))[..., 0] + randn(count, 40) > 0).to(DOUBLE)


def logistic_loss(weight: Tensor, inputs: Tensor, labels: Tensor) -> Tensor:
    loss = torch.nn.functional.binary_cross_entropy_with_logits(inputs @ weight, labels)
    return loss + 0.01 * weight.square().sum()


@program("torchdiffeq's bosh3, and its gradient", 64)
def sensitivities(count: int) -> tuple[Any, ...]:
    from torchdiffeq import odeint

    def slope(start: Tensor, mu: Tensor) -> Tensor:
        mu = mu.detach().requires_grad_()
        times = torch.tensor([0.0, 1.0], dtype=DOUBLE)
        path = odeint(lambda _, y: van_der_pol(y, mu), start, times, rtol=1e-3, method="bosh3")
        return torch.autograd.grad(path[-1].square().sum(), mu)[0]

    return slope, randn(count, 2), torch.linspace(0.1, 3, count, dtype=DOUBLE)


@program("`generate` of a small GPT-2, until it ends", 32)
def generation(count: int) -> tuple[Any, ...]:
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"vocab_size": 24, "n_embd": 32, "n_layer": 2, "n_head": 2, "initializer_range": 0.5}
    model = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)).double().eval()

    def complete(prompt: Tensor) -> Tensor:
        tokens = model.generate(
            prompt[None], max_new_tokens=10, eos_token_id=[0, 1, 2], pad_token_id=0
        )[0]
        return torch.nn.functional.pad(tokens, (0, 14 - len(tokens)))

    return complete, torch.randint(3, 24, (count, 4))


@program("`LBFGS` with a line search, on a logistic loss", 64)
def lbfgs(count: int) -> tuple[Any, ...]:
    def fit(inputs: Tensor, labels: Tensor) -> Tensor:
        weight = torch.zeros(5, dtype=DOUBLE, requires_grad=True)
        optimizer = torch.optim.LBFGS([weight], tolerance_grad=1e-5, line_search_fn="strong_wolfe")

        def closure() -> Tensor:
            optimizer.zero_grad()
            loss = logistic_loss(weight, inputs, labels)
            loss.backward()
            return loss

        optimizer.step(closure)
        return weight.detach()

    return fit, *classified(count)


@program("SGD with momentum, stopped early", 64)
def early_stopping(count: int) -> tuple[Any, ...]:
    def fit(inputs: Tensor, labels: Tensor) -> Tensor:
        weight = torch.zeros(5, dtype=DOUBLE, requires_grad=True)
        optimizer = torch.optim.SGD([weight], lr=0.5, momentum=0.5)
        best = float("inf")
        for _ in range(60):
            optimizer.zero_grad()
            loss = logistic_loss(weight, inputs, labels)
            if loss.item() > best - 1e-4:
                break
            best = loss.item()
            loss.backward()
            optimizer.step()
        return weight.detach()

    return fit, *classified(count)


@program("Conjugate gradients, with a history and a clock", 256)
def conjugate_gradients(count: int) -> tuple[Any, ...]:
    def solve(matrix: Tensor, target: Tensor) -> Tensor:
        deadline = time.monotonic() + 60
        x, residual, direction = torch.zeros_like(target), target, target
        history = [residual @ residual]
        while history[-1] > 1e-10 and time.monotonic() < deadline:
            product = matrix @ direction
            step = history[-1] / (direction @ product)
            x, residual = x + step * direction, residual - step * product
            history.append(residual @ residual)
            direction = residual + history[-1] / history[-2] * direction
        return x

    factors = randn(count, 24, 24) * torch.logspace(-2, -0.5, count, dtype=DOUBLE)[:, None, None]
    return solve, factors @ factors.mT + torch.eye(24), randn(count, 24)


@program("Levenberg-Marquardt fits of a decay", 128)
def curve_fits(count: int) -> tuple[Any, ...]:
    times = torch.linspace(0, 3, 20, dtype=DOUBLE)

    def fit(data: Tensor) -> Tensor:
        guess, damping = torch.ones(2, dtype=DOUBLE), 0.1
        for _ in range(30):
            decay = torch.exp(-guess[1] * times)
            errors = guess[0] * decay - data
            jacobian = torch.stack([decay, -guess[0] * times * decay], 1)
            if (jacobian.T @ errors).norm() < 1e-6:
                break
            system = jacobian.T @ jacobian + damping * torch.eye(2, dtype=DOUBLE)
            trial = guess - torch.linalg.solve(system, jacobian.T @ errors)
            if (trial[0] * torch.exp(-trial[1] * times) - data).norm() < errors.norm():
                guess, damping = trial, damping / 3
            else:
                damping *= 4
        return guess

    heights, rates = torch.rand(2, count, 1, dtype=DOUBLE) * 3 + 0.3
    return fit, heights * torch.exp(-rates * times) + 0.02 * randn(count, 20)


@program("Hamiltonian Monte Carlo on `torch.distributions`", 64)
def hamiltonian(count: int) -> tuple[Any, ...]:
    def energy(x: Tensor, data: Tensor) -> tuple[Tensor, Tensor]:
        x = x.detach().requires_grad_()
        value = -torch.distributions.StudentT(4.0, x[0], x[1].exp()).log_prob(data).sum()
        return value.detach(), torch.autograd.grad(value, x)[0]

    # The random numbers are arguments, so that the loop can be checked against it.
    def sample(data: Tensor, kicks: Tensor, thresholds: Tensor) -> Tensor:
        x = torch.zeros(2, dtype=DOUBLE)
        for kick, threshold in zip(kicks, thresholds):
            before, force = energy(x, data)
            trial, momentum = x, kick
            for _ in range(3):
                momentum = momentum - 0.125 * force
                trial = trial + 0.25 * momentum
                after, force = energy(trial, data)
                momentum = momentum - 0.125 * force
            if threshold < before - after + (kick @ kick - momentum @ momentum) / 2:
                x = trial
        return x

    return sample, randn(count, 12), randn(count, 4, 2), torch.rand(count, 4, dtype=DOUBLE).log()


@program("A line fit that drops its outliers by a mask", 256)
def trimmed_fits(count: int) -> tuple[Any, ...]:
    def fit(x: Tensor, y: Tensor) -> Tensor:
        kept = torch.ones_like(x, dtype=torch.bool)
        for _ in range(5):
            slope = (x[kept] * y[kept]).sum() / x[kept].square().sum()
            errors = (y - slope * x).abs()
            inliers = errors < 2.5 * errors[kept].mean()
            if torch.equal(inliers, kept):
                break
            kept = inliers
        return slope

    x = randn(count, 20)
    return fit, x, 2 * x + 0.1 * randn(count, 20) ** 3


@program("Greedy suppression of overlapping intervals", 128)
def suppression(count: int) -> tuple[Any, ...]:
    def total(centers: Tensor, scores: Tensor) -> Tensor:
        order, kept = scores.argsort(descending=True), []
        while len(order) > 0:
            kept.append(order[0])
            order = order[1:][(centers[order[1:]] - centers[order[0]]).abs() > 0.5]
        return scores[torch.stack(kept)].sum()

    return total, randn(count, 16), randn(count, 16)


@program("SciPy's `brentq` on a function in torch", 64)
def roots(count: int) -> tuple[Any, ...]:
    from scipy.optimize import brentq

    def threshold(scores: Tensor) -> Tensor:
        found = brentq(lambda t: (scores - t).sigmoid().mean().item() - 0.25, -20, 20)
        return torch.tensor(found, dtype=DOUBLE)

    return threshold, randn(count, 32)
