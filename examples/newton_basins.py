"""Runs Newton's method for z**3 = 1 from a million starts, as one kernel, and plots its basins.

Writes newton_basins.png, or the file named on the command line.
"""

import sys
import time

import torch
from matplotlib.figure import Figure
from torch import Tensor

import torchext

SIDE, REACH = 1000, 1.5


def residual(z: Tensor) -> Tensor:
    x, y = z
    return torch.stack([x**3 - 3 * x * y**2 - 1, 3 * x**2 * y - y**3])


def newton(z: Tensor) -> tuple[Tensor, Tensor]:
    """The root that one start leads to, and the steps that it takes."""
    steps = 0
    while (error := residual(z)).norm() > 1e-9 and steps < 100:
        z = z - torch.linalg.solve(torchext.jacfwd(residual)(z), error)
        steps += 1
    return z, torch.tensor(steps)


def main() -> None:
    axis = torch.linspace(-REACH, REACH, SIDE, dtype=torch.float64)
    starts = torch.cartesian_prod(axis, axis)
    report = torchext.explain(torchext.vmap(newton, fuse=True))(starts)
    print(report)

    started = time.perf_counter()
    roots, steps = torchext.vmap(newton, fuse=True)(starts)
    print(f"{len(starts):,} starts took {time.perf_counter() - started:.2f} s, once compiled")
    some = torch.stack([newton(start)[0] for start in starts[::9973]])
    print(f"largest difference from a loop {(roots[::9973] - some).abs().max():.12f}")

    # A colour for each root, darker where it takes longer to reach.
    which = (roots[:, 1].atan2(roots[:, 0]) * 1.5 / torch.pi).round().long() % 3
    colours = torch.tensor([[1.0, 0.75, 0.2], [0.35, 0.7, 1.0], [0.3, 0.9, 0.65]])
    image = colours[which] * (-steps[:, None] / 20).exp()
    figure = Figure(figsize=(7, 7), layout="constrained")
    axes = figure.subplots()
    axes.imshow(
        image.view(SIDE, SIDE, 3).transpose(0, 1), origin="lower", extent=(-REACH, REACH) * 2
    )
    axes.set(xlabel="real part", ylabel="imaginary part", title="The root that each start reaches")
    figure.savefig(sys.argv[1] if len(sys.argv) > 1 else "newton_basins.png", dpi=150)


if __name__ == "__main__":
    main()
