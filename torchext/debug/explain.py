"""`explain`: where a transformed function is not vectorized."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torchext.transforms.batching import loops
from torchext.transforms.value.base import Transformed


@dataclass
class Finding:
    """An operator that looped at one line, or a line that split the batch."""

    kind: str
    cause: str
    file: str
    line: int
    advice: str
    count: int = 0
    seconds: float = 0.0
    # For a split: whether the examples came together again, and if not, how many ran alone.
    rejoined: bool = False
    alone: int = 0


@dataclass(repr=False)
class Report:
    """What the function returned, how long it took, and its findings, costliest first."""

    result: Any
    seconds: float
    findings: list[Finding]

    def __repr__(self) -> str:
        if not self.findings:
            return f"Ran in {self.seconds * 1e3:.1f} ms, fully vectorized."
        together = all(finding.rejoined for finding in self.findings)
        verdict = "vectorized, with branches" if together else "not fully vectorized"
        lines = [f"Ran in {self.seconds * 1e3:.1f} ms, {verdict}:"]
        for finding in self.findings:
            times = "once" if finding.count == 1 else f"{finding.count} times"
            what = f"{finding.cause} looped {times}"
            if finding.rejoined:
                what = f"the batch split {times}, and rejoined"
            elif finding.kind == "split":
                alone = {0: "", 1: "; 1 example ran alone"}.get(
                    finding.alone, f"; {finding.alone} examples ran alone"
                )
                what = f"the batch split {times}, because {finding.cause}{alone}"
            lines.append(
                f"  {finding.file}:{finding.line}: {what} ({finding.seconds * 1e3:.1f} ms)"
            )
            if not finding.rejoined:
                lines.append(f"    {finding.advice}.")
        return "\n".join(lines)


def explain(func: Callable[..., Any]) -> Callable[..., Report]:
    """Returns a function that runs `func` and reports what looped or split, in place of warning.

    The time of a split is that of its joins, or of the reruns that it caused. No time is in two
    findings.
    """
    return Explained("explain", func)


class Explained(Transformed):
    def __call__(self, *args: Any, **kwargs: Any) -> Report:
        findings: dict[Any, Finding] = {}
        # When each event began, and how long it took, unless it lay inside a later one.
        counted: list[tuple[float, float]] = []

        def observe(event: loops.Event, seconds: float) -> None:
            first = Finding(
                event.kind, event.cause, *event.site, event.advice, rejoined=bool(event.rejoined)
            )
            finding = findings.setdefault((event.cause, event.site), first)
            finding.count += event.rejoined or 1
            finding.alone += event.alone
            finding.seconds += seconds
            while not event.rejoined and counted and counted[-1][0] >= event.started:
                finding.seconds -= counted.pop()[1]
            counted.append((event.started, seconds))

        observers = (*loops.settings().observers, observe)
        restore = loops.change_settings(mode="allow", observers=observers)
        started = time.perf_counter()
        try:
            result = self._func(*args, **kwargs)
        finally:
            restore()
        costliest_first = sorted(findings.values(), key=lambda finding: -finding.seconds)
        return Report(result, time.perf_counter() - started, costliest_first)
