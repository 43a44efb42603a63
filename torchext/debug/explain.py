"""`explain`: where a transformed function is not vectorized."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torchext.core.transformed import Transformed
from torchext.transforms.batching import loops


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


@dataclass
class BuiltGradients:
    """A parameter whose per-example gradients `example_grads` or `clipped_grad` had to build."""

    parameter: str
    cause: str
    bytes: int = 0


@dataclass(repr=False)
class Report:
    """What the function returned, how long it took, and its findings, costliest first."""

    result: Any
    seconds: float
    findings: list[Finding]
    built: list[BuiltGradients] = field(default_factory=list)
    # Under `fuse=True`, by a file and a line: None for a loop that was fused, or else why not.
    fused: dict[tuple[str, int], str | None] = field(default_factory=dict)

    def __repr__(self) -> str:
        return "\n".join([*self._on_findings(), *self._on_fusing(), *self._on_gradients()])

    def _on_fusing(self) -> list[str]:
        return [
            f"  {file}:{line}: {f'not fused, because {reason}' if reason else 'fused'}"
            for (file, line), reason in self.fused.items()
        ]

    def _on_gradients(self) -> list[str]:
        if not self.built:
            return []
        by_cause: dict[str, list[BuiltGradients]] = {}
        for each in self.built:
            by_cause.setdefault(each.cause, []).append(each)
        lines = [f"Built {_bytes_of(self.built)} of per-example gradients:"]
        for cause, group in by_cause.items():
            more = f" and {len(group) - 3} more" if len(group) > 3 else ""
            names = ", ".join(each.parameter for each in group[:3])
            lines.append(f"  {_bytes_of(group)} because {cause}: {names}{more}")
        return lines

    def _on_findings(self) -> list[str]:
        if not self.findings:
            return [f"Ran in {self.seconds * 1e3:.1f} ms, fully vectorized."]
        together = all(finding.rejoined for finding in self.findings)
        verdict = "vectorized, with branches" if together else "not fully vectorized"
        lines = [f"Ran in {self.seconds * 1e3:.1f} ms, {verdict}:"]
        for finding in self.findings:
            times = "once" if finding.count == 1 else f"{finding.count} times"
            what = f"{finding.cause} looped {times}"
            if finding.rejoined:
                what = f"the batch split {times}, and rejoined"
            elif finding.kind == "split":
                examples = "1 example" if finding.alone == 1 else f"{finding.alone} examples"
                alone = f"; {examples} ran alone" if finding.alone else ""
                what = f"the batch split {times}, because {finding.cause}{alone}"
            site = f"{finding.file}:{finding.line}"
            lines.append(f"  {site}: {what} ({finding.seconds * 1e3:.1f} ms)")
            if not finding.rejoined:
                lines.append(f"    {finding.advice}.")
        return lines


def _bytes_of(built: list[BuiltGradients]) -> str:
    total = sum(each.bytes for each in built)
    return f"{total / 1e6:,.1f} MB" if total >= 1e5 else f"{total:,} bytes"


def explain(func: Callable[..., Any]) -> Callable[..., Report]:
    """Returns a function that runs `func` and reports what looped or split, in place of warning.

    It also lists the per-example gradients that `example_grads` or `clipped_grad` built, and
    which loops `fuse=True` fused, or why not.
    The time of a split is that of its joins, or of the reruns that it caused. No time is in two
    findings.
    """
    return Explained("explain", func)


class Explained(Transformed):
    def __call__(self, *args: Any, **kwargs: Any) -> Report:
        findings: dict[Any, Finding] = {}
        built: dict[Any, BuiltGradients] = {}
        fused: dict[tuple[str, int], str | None] = {}
        # When each event began, and how long it took, unless it lay inside a later one.
        counted: list[tuple[float, float]] = []

        def observe(event: loops.Event, seconds: float) -> None:
            if event.kind == "fusing":
                fused[event.site] = event.cause or None
                return
            if event.kind == "built":
                key = event.parameter, event.cause
                built.setdefault(key, BuiltGradients(*key)).bytes += event.bytes
                return
            rejoined = bool(event.rejoined)
            first = Finding(event.kind, event.cause, *event.site, event.advice, rejoined=rejoined)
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
        largest_first = sorted(built.values(), key=lambda each: -each.bytes)
        return Report(result, time.perf_counter() - started, costliest_first, largest_first, fused)
