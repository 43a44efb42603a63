"""What a sweep concludes about an entry."""

import enum
import warnings

import devices


class Verdict(enum.IntEnum):
    """An entry gets the worst verdict of its samples. Without a vmap, VECTORIZED means right."""

    UNTESTED = 0
    VECTORIZED = 1
    LOOPS = 2
    RAISES = 3
    WRONG = 4


def worst_of(samples, limit=None):
    """Each sample is an iterable of (verdict, detail). One that tests nothing does not count."""
    worst, tested = (Verdict.UNTESTED, ""), 0
    with warnings.catch_warnings(), devices.no_default():
        warnings.simplefilter("ignore")  # The samples include deprecated calls.
        for findings in samples:
            found = max(findings, key=lambda pair: pair[0], default=(Verdict.UNTESTED, ""))
            worst = found if found[0] > worst[0] else worst
            tested += found[0] != Verdict.UNTESTED
            if tested == limit:
                break
    return worst
