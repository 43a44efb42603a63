"""Costs that must not grow: faster than the batch, with time, or for code that is not ours."""

import contextlib
import gc
import os
import resource
import statistics
import subprocess
import sys
import time
import weakref
from collections.abc import Callable
from typing import Any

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


def _chain_of_slices(size: int) -> None:
    def last(x: torch.Tensor) -> torch.Tensor:
        while len(x) > 1:
            x = x[1:]
        return x.sum()

    torchext.vmap(last)(torch.ones(2, size))


def _backward_on_rows_with_history(size: int) -> None:
    def step(row: torch.Tensor) -> torch.Tensor:
        row.square().sum().backward()
        return row.detach()

    torchext.vmap(step)(torch.ones(size, 64, requires_grad=True) + 1)


def _functionalize_many_arguments(size: int) -> None:
    tensors = [torch.zeros(2) for _ in range(size)]
    torchext.functionalize(lambda tensors: [t.add_(1) for t in tensors])(tensors)


def _backward_after_running_alone(size: int) -> None:
    x = torch.arange(size * 256.0).view(size, 256).requires_grad_()
    with torchext.loop_fallback("allow"):
        torchext.vmap(lambda row: row * row[0].item())(x).sum().backward()


def _backward_after_many_chunks(size: int) -> None:
    x = torch.ones(size, 256, requires_grad=True)
    torchext.vmap(torch.sin, chunk_size=2)(x).sum().backward()


def growth_with_the_program() -> None:
    def seconds(run: Callable[[int], None], size: int) -> float:
        # The process's own time, which other work on the machine does not add to.
        start = time.process_time()
        run(size)
        return time.process_time() - start

    sizes = {
        _chain_of_slices: 4000,
        _backward_on_rows_with_history: 2000,
        _functionalize_many_arguments: 1500,
        _backward_after_running_alone: 4000,
        _backward_after_many_chunks: 4000,
    }
    for run, size in sizes.items():
        small, large = (min(seconds(run, n) for _ in range(3)) for n in (size // 10, size))
        peak = peak_bytes(lambda run=run, size=size: run(size))
        print(
            f"{run.__name__[1:]}, {size // 10} to {size}: time x{large / small:.1f}, "
            f"to {large * 1e3:.1f} ms and {peak / 1e6:.1f} MB of tensors"
        )


class _Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> torch.Tensor:
        return 2 * grad * ctx.saved_tensors[0]


def memory_held_by_cycles() -> None:
    calls = {
        "vjp": lambda x: torchext.vjp(torch.sin, x),
        "grad through a Function": torchext.grad(lambda x: _Square.apply(x).sum()),
    }
    for label, call in calls.items():
        call(torch.ones(1))
        gc.disable()
        inputs = []
        for _ in range(60):
            call(x := torch.ones(250_000))
            inputs.append(weakref.ref(x.untyped_storage()))
        del x
        held = sum(memory() is not None for memory in inputs)
        gc.enable()
        print(f"60 calls of {label}, with no cycle collector: {held} inputs are still held")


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
    growth_with_the_program()
    memory_held_by_cycles()
    chunks_bound_memory()
    plain_code_beside_torchext()
