"""Loops as one kernel, against masks by hand for a small batch, and jitted JAX for a large one."""

from collections.abc import Callable
from functools import partial

import in_jax
from harness import Contest
from paths import Job, chains_job, fixed_points_job, oscillators_job
from workloads import workload

import torchext


def _contest(make: Callable[[int], Job], count: int, cost: float, scale: int = 1) -> Contest:
    """`cost` is the most that our time may be, over the peer's."""
    func, masked, jitted, batches = make(count * scale)
    fused = partial(torchext.vmap(func, fuse=True), *batches)
    assert not any(torchext.explain(fused)().fused.values())
    peers = {"masked by hand": partial(masked, *batches), **jitted}
    name = "JAX" if count > 256 else "masked by hand"
    others = {"not fused": partial(torchext.vmap(func), *batches)} | peers
    return Contest(fused, others.pop(name), 1 / cost, name, others, tolerance=1e-6)


for _name, _make, _costs in (
    ("Van der Pol oscillators", oscillators_job, (0.3, 0.8)),
    ("fixed points", fixed_points_job, (0.3, 1.5)),
    ("Metropolis chains", chains_job, (0.8, 0.4)),
):
    for _count, _cost in zip((256, 16384) if in_jax.INSTALLED else (256,), _costs):
        workload(f"Fused: {_count:,} {_name}")(partial(_contest, _make, _count, _cost))
