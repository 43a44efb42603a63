"""Costs that must not grow: faster than the batch, with time, or for code that is not ours."""

import contextlib
import os
import resource
import subprocess
import sys

import torch
from harness import Contest, measure, peak_bytes
from workloads import convolutions, hessians, lstm, mlp, small_mlp, transformer

import torchext

_PLAIN_CODE = """
import timeit, torch
x = torch.ones(4)
def best(): return min(timeit.repeat(lambda: (x * x).sin_().sum(), number=2000, repeat=50))
before = best()
import torchext
torchext.vmap(torch.sin)(x)
print(f"{best() / before:.2f}")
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


if __name__ == "__main__":
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    # First, while the process's peak is still its present size.
    memory_over_many_calls()
    growth_with_the_batch()
    chunks_bound_memory()
    ratio = subprocess.check_output([sys.executable, "-c", _PLAIN_CODE], text=True).strip()
    print(f"plain torch code after importing and using torchext: {ratio} times the time")
