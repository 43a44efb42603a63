"""Workloads for `example_grads`."""

import copy
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from harness import Contest, Run
from torch import Tensor, nn
from workloads import mlp, workload

import torchext


def factors(model: nn.Module, x: Tensor, y: Tensor) -> Iterator[tuple[str, Tensor, Tensor]]:
    """Each linear layer's name, input and output gradient."""
    names, inputs, outputs = [], [], []
    for name, layer in model.named_children():
        before, x = x, layer(x)
        if isinstance(layer, nn.Linear):
            names.append(name)
            inputs.append(before.detach())
            outputs.append(x)
    return zip(names, inputs, torch.autograd.grad(F.cross_entropy(x, y, reduction="sum"), outputs))


class Problem:
    def __init__(self, scale: int) -> None:
        self.model = mlp(784, 512, 512, 10)
        self.x, self.y = torch.randn(128 * scale, 784), torch.randint(10, (128 * scale,))
        self.params = {name: p.detach() for name, p in self.model.named_parameters()}
        self._compute = torchext.example_grads(self._loss, (None, 0, 0))

    def _loss(self, params: Any, x: Tensor, y: Tensor) -> Tensor:
        return F.cross_entropy(torchext.functional_call(self.model, params, (x,)), y)

    def grads(self) -> torchext.ExampleGrads:
        return self._compute(self.params, self.x, self.y)

    def fisher_by_hand(self) -> dict[str, Tensor]:
        diagonal = {}
        for name, x, grad in factors(self.model, self.x, self.y):
            squares = grad.square()
            diagonal |= {f"{name}.weight": squares.T @ x.square(), f"{name}.bias": squares.sum(0)}
        return diagonal

    def gram_by_hand(self) -> Any:
        return sum(
            (x @ x.T + 1) * (grad @ grad.T) for _, x, grad in factors(self.model, self.x, self.y)
        )

    def fisher_by_backpack(self) -> Run:
        from backpack import backpack, extend
        from backpack.extensions import SumGradSquared

        model = extend(copy.deepcopy(self.model))
        loss = extend(nn.CrossEntropyLoss(reduction="sum"))

        def run() -> Any:
            model.zero_grad()
            with backpack(SumGradSquared()):
                loss(model(self.x), self.y).backward()
            return {name: p.sum_grad_squared for name, p in model.named_parameters()}

        return run


@workload("Fisher diagonal, MLP 784-512-512-10, batch 128, against factors by hand")
def fisher(scale: int = 1) -> Contest:
    problem = Problem(scale)
    return Contest(lambda: problem.grads().square_sum(), problem.fisher_by_hand, 1 / 1.5, "by hand")


@workload("Fisher diagonal, MLP 784-512-512-10, batch 128, against BackPACK")
def fisher_against_backpack(scale: int = 1) -> Contest:
    problem = Problem(scale)
    peer = problem.fisher_by_backpack()
    return Contest(lambda: problem.grads().square_sum(), peer, 1, "BackPACK")


@workload("Gram matrix, MLP 784-512-512-10, batch 128, against factors by hand")
def gram(scale: int = 1) -> Contest:
    problem = Problem(scale)
    return Contest(lambda: problem.grads().gram(), problem.gram_by_hand, 1 / 1.5, "by hand")
