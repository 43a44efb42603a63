"""Maps torchdiffeq's adaptive solver, unmodified, over oscillators that each take their own steps.

Writes adaptive_solver.png, or the file named on the command line.
"""

import sys
import time

import torch
from matplotlib.figure import Figure
from torch import Tensor
from torchdiffeq import odeint

import torchext

TIMES = torch.linspace(0, 12, 60, dtype=torch.float64)


def trajectory(damping: Tensor) -> tuple[Tensor, Tensor]:
    """One Van der Pol oscillator's positions, and how often the solver evaluated its equation."""
    evaluations = 0

    def slope(_: Tensor, state: Tensor) -> Tensor:
        nonlocal evaluations
        evaluations += 1
        position, speed = state
        return torch.stack([speed, damping * (1 - position**2) * speed - position])

    start = torch.tensor([2.0, 0.0], dtype=torch.float64)
    states = odeint(slope, start, TIMES, rtol=1e-4, atol=1e-6, method="dopri5")
    return states[:, 0], torch.tensor(evaluations)


def main() -> None:
    dampings = torch.linspace(0.1, 5, 256, dtype=torch.float64)
    started = time.perf_counter()
    with torchext.loop_fallback("error"):
        positions, evaluations = torchext.vmap(trajectory)(dampings)
    mapped = time.perf_counter() - started

    started = time.perf_counter()
    some = torch.stack([trajectory(damping)[0] for damping in dampings[::32]])
    looped = (time.perf_counter() - started) * 32
    print(f"vmap took {mapped:.1f} s, and a loop would take about {looped:.1f} s")
    print(f"{evaluations.min()} to {evaluations.max()} evaluations for each oscillator")
    print(f"largest difference from the loop {(positions[::32] - some).abs().max():.12f}")

    figure = Figure(figsize=(10, 4), layout="constrained")
    left, right = figure.subplots(1, 2)
    image = left.pcolormesh(TIMES, dampings, positions, cmap="RdBu_r")
    figure.colorbar(image, label="position")
    left.set(xlabel="time", ylabel="damping", title="256 oscillators in one vmap")
    right.plot(dampings, evaluations)
    right.set(xlabel="damping", ylabel="evaluations", title="Each takes its own steps")
    figure.savefig(sys.argv[1] if len(sys.argv) > 1 else "adaptive_solver.png")


if __name__ == "__main__":
    main()
