"""Takes a NumPy operator from a lost gradient to a derivative and a batching rule."""

import warnings
from typing import Any

import numpy as np
import torch
from torch import Tensor

import torchext

torch.library.define("example::softplus", "(Tensor x) -> Tensor")


@torch.library.impl("example::softplus", "cpu")
def softplus_kernel(x: Tensor) -> Tensor:
    return torch.as_tensor(np.logaddexp(0, x.detach().numpy()))


softplus = torch.ops.example.softplus


def loss(x: Tensor) -> Tensor:
    return (softplus(x) + x).sum()


def save_input(ctx: Any, inputs: tuple[Tensor], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def backward(ctx: Any, grad: Tensor) -> Tensor:
    (x,) = ctx.saved_tensors
    return grad * x.sigmoid()


def batching_rule(info: Any, in_dims: tuple[int], x: Tensor) -> tuple[Tensor, int]:
    # Pointwise, so the batch dimension stays where it is.
    return softplus(x), in_dims[0]


def main() -> None:
    x = torch.linspace(-1, 1, 3, requires_grad=True)
    right = x.detach().sigmoid() + 1
    print(f"The right gradient is {right}")

    print('\n1. With no derivative, "warn" points to the forward call:')
    with torchext.autograd_fallback_mode("warn"):
        value = loss(x)
    with warnings.catch_warnings(record=True, action="always") as caught:
        (gradient,) = torch.autograd.grad(value, x)
    print(f"   {caught[0].message}\n   The gradient is {gradient}")

    print('\n2. "error" lets the forward pass run, and stops backward:')
    with torchext.autograd_fallback_mode("error"):
        value = loss(x)
    try:
        value.backward()
    except RuntimeError as error:
        print(f"   {error}")

    print("\n3. With a derivative, the fallback leaves the operator alone:")
    torch.library.register_autograd("example::softplus", backward, setup_context=save_input)
    with torchext.autograd_fallback_mode("error"):
        (gradient,) = torch.autograd.grad(loss(x), x)
    torch.testing.assert_close(gradient, right)
    print(f"   The gradient is {gradient}")

    print("\n4. With a batching rule, per-example gradients need no loop:")
    torchext.register_vmap("example::softplus", batching_rule)
    rows = torch.linspace(-2, 2, 6).view(2, 3)
    with torchext.loop_fallback("error"):
        gradients = torchext.vmap(torchext.grad(loss))(rows)
    torch.testing.assert_close(gradients, rows.sigmoid() + 1)
    print(gradients)


if __name__ == "__main__":
    main()
