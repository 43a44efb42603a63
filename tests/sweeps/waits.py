"""No rule reads a value or copies from the host where one example's call does not.

Each of those waits for the device, and a CUDA graph cannot hold it. The CPU has none to count.
"""

import devices

import torchext
from sweeps import batching, samples
from sweeps.verdicts import Verdict, worst_of


def _findings(mode, sample):
    for dims, loop, rival in batching.contests(torchext, mode, sample):
        try:
            with torchext.loop_fallback("error"):
                looped, mapped = devices.count_waits(loop), devices.count_waits(rival)
        except Exception:  # The other sweeps judge that.
            continue
        # An operator that waits at all cannot be captured anyway.
        verdict = Verdict.WRONG if mapped and not looped else Verdict.VECTORIZED
        yield verdict, f"{mode} {sample} in_dims={dims}: waits {mapped} times"


def check_operator(info, limit=None):
    dtype = samples.best_dtype(info)
    modes = ["vmap", "vmap(grad)"][: 1 + samples.has_backward(info, dtype)]
    each = (
        worst_of(
            (_findings(x, s) for s in samples.samples_of(info, dtype, smooth=x != "vmap")), limit
        )
        for x in modes
    )
    return max(each, key=lambda pair: pair[0])
