"""Solves Poisson's equation on the unit square with a network, trained through vmap(hessian).

The equation is -laplacian(u) = 2 pi^2 sin(pi x) sin(pi y), with u = 0 on the boundary. Its solution
is sin(pi x) sin(pi y), which training never sees.
"""

import torch
from torch import Tensor, nn

import torchext


def exact(points: Tensor) -> Tensor:
    return (torch.pi * points).sin().prod(-1)


def main() -> None:
    torch.manual_seed(0)
    torch.set_num_threads(1)
    net = nn.Sequential(nn.Linear(2, 24), nn.Tanh(), nn.Linear(24, 24), nn.Tanh(), nn.Linear(24, 1))

    def u(point: Tensor) -> Tensor:
        # The factor makes it vanish on the boundary.
        return net(point)[0] * 16 * point[0] * (1 - point[0]) * point[1] * (1 - point[1])

    hessians = torchext.vmap(torchext.hessian(u))
    optimizer = torch.optim.Adam(net.parameters(), 0.01)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps := 400)
    for step in range(1, steps + 1):
        points = torch.rand(128, 2)
        laplacians = hessians(points).diagonal(0, 1, 2).sum(1)
        loss = (laplacians + 2 * torch.pi**2 * exact(points)).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        if step % 100 == 0:
            print(f"step {step}: mean squared residual {loss:.4f}")

    grid = torch.cartesian_prod(*[torch.linspace(0, 1, 41)] * 2)
    with torch.no_grad():
        print(f"largest error {(torchext.vmap(u)(grid) - exact(grid)).abs().max():.4f}")


if __name__ == "__main__":
    main()
