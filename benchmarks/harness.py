"""Checks that contenders agree, and then times them in turn, so that all meet the same noise."""

import gc
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.testing import assert_close

Run = Callable[[], Any]


@dataclass
class Contest:
    """`ours` against `peer`. The ratio is the peer's time over ours, and should reach `target`."""

    ours: Run
    peer: Run
    target: float | None = None
    peer_name: str = "torch.func"
    # Timed for reference. Those that compute something else are named in `unchecked`.
    others: dict[str, Run] = field(default_factory=dict)
    unchecked: tuple[str, ...] = ()
    tolerance: float = 1e-3

    def contenders(self) -> dict[str, Run]:
        return {"torchext": self.ours, self.peer_name: self.peer, **self.others}


def check(contest: Contest) -> None:
    want = contest.peer()
    for name, run in contest.contenders().items():
        if name != contest.peer_name and name not in contest.unchecked:
            assert_close(
                run(),
                want,
                rtol=contest.tolerance,
                atol=contest.tolerance,
                msg=lambda text, name=name: f"{name} disagrees with {contest.peer_name}: {text}",
            )


def _seconds(run: Run, repeats: int) -> float:
    def now() -> float:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        return time.perf_counter()

    start = now()
    for _ in range(repeats):
        run()
    return (now() - start) / repeats


def measure(contest: Contest, budget: float) -> dict[str, float]:
    """The median seconds for one call of each contender, in about `budget` seconds."""
    check(contest)
    runs = contest.contenders()
    # Each turn lasts 20 ms or one call, whichever is longer.
    repeats = {name: max(1, int(0.02 / _seconds(run, 2))) for name, run in runs.items()}
    times: dict[str, list[float]] = {name: [] for name in runs}
    deadline = time.perf_counter() + budget
    gc.collect()
    while time.perf_counter() < deadline or len(times["torchext"]) < 5:
        for name, run in runs.items():
            times[name].append(_seconds(run, repeats[name]))
    return {name: statistics.median(samples) for name, samples in times.items()}


def peak_bytes(run: Run) -> int:
    """The most tensor memory that one call holds at once, beyond what was held before it."""
    if torch.cuda.is_initialized():
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        run()
        return torch.cuda.max_memory_allocated() - before
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
        run()
    changes = [e for e in profile.kineto_results.events() if e.name() == "[memory]"]
    held = peak = 0
    for event in sorted(changes, key=lambda event: event.start_ns()):
        held += event.nbytes()
        peak = max(peak, held)
    return peak
