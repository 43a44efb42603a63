"""Every sweep of the operators, by name."""

from sweeps import autocast, batching, derivatives, outer, waits


def check_operator(fx, mode, info, limit=None):
    """The verdict of at most `limit` samples, and the sample that earned it."""
    if mode == "derivatives":
        return derivatives.check_operator(fx, info, limit)
    if mode == "waits":
        return waits.check_operator(info, limit)
    if mode == "outer":
        return outer.check_operator(fx, info, limit)
    if mode.startswith("autocast"):
        return autocast.check_operator(fx, mode.replace("autocast", "vmap"), info, limit)
    return batching.check_operator(fx, mode, info, limit)
