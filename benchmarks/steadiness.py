"""Costs that must not grow: faster than the batch, with time, or for code that is not ours."""

import contextlib
import os
import resource
import statistics
import subprocess
import sys

import torch
from harness import Contest, measure, peak_bytes
from workloads import convolutions, hessians, lstm, mlp, small_mlp, transformer

import torchext

# Times itself whenever it reads a line.
_PLAIN_CODE = """
import sys, timeit, torch
x = torch.ones(4)
if sys.argv[1] == "with":
    import torchext
    torchext.vmap(torch.sin)(x)
for _ in sys.stdin:
    print(timeit.timeit(lambda: (x * x).sin_().sum(), number=2000), flush=True)
"""


def growth_with_the_batch() -> None:
    for build in (small_mlp, convolutions, transformer, lstm, hessians):
        small, large = build(1), build(10)
        # For scale: large tensors leave the caches, whoever computes with them.
        plain = next(iter(small.others))
        others = {"plain small": small.others[plain], "plain large": large.others[plain]}
        contest = Contest(large.ours, small.ours, None, "small", others, ("torchext", *others))
        times = measure(contest, 2)
        print(
            f"{build.__name__}, batch x10: time x{times['torchext'] / times['small']:.1f} "
            f"({plain} x{times['plain large'] / times['plain small']:.1f}), "
            f"memory x{peak_bytes(large.ours) / peak_bytes(small.ours):.1f}"
        )


def chunks_bound_memory() -> None:
    model = mlp(64, 1024, 1024, 1).requires_grad_(False)
    for size in (1024, 10240):
        x = torch.randn(size, 64)
        peak = peak_bytes(lambda x=x: torchext.vmap(model, chunk_size=256)(x))
        print(f"chunk_size=256, batch {size}: peak {peak / 1e6:.1f} MB")


def memory_over_many_calls() -> None:
    x = torch.randn(4, 3)
    for label, func in {"": torch.sum, ", each raising": lambda row: row.sin() + "text"}.items():
        call, peaks = torchext.vmap(torchext.grad(func)), []
        for count in (5_000, 100_000):
            for _ in range(count):
                with contextlib.suppress(TypeError):
                    call(x)
            peaks.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
        print(f"100,000 calls{label}: the process grew by {peaks[1] - peaks[0]} KiB")


def plain_code_beside_torchext() -> None:
    def start(which: str) -> subprocess.Popen[str]:
        command = [sys.executable, "-c", _PLAIN_CODE, which]
        return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def turn(process: subprocess.Popen[str]) -> float:
        print(file=process.stdin, flush=True)
        return float(process.stdout.readline())

    # A process's memory layout alone moves its speed by a few percent, so there are several pairs.
    ratios = []
    for _ in range(5):
        with start("with") as ours, start("without") as plain:
            ratios += [turn(ours) / turn(plain) for _ in range(100)]
    print(f"plain torch code after using torchext: {statistics.median(ratios):.2f} times the time")


if __name__ == "__main__":
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    # First, while the process's peak is still its present size.
    memory_over_many_calls()
    growth_with_the_batch()
    chunks_bound_memory()
    plain_code_beside_torchext()
