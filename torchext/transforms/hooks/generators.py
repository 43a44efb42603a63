"""The global generators of Python and NumPy, which follow `randomness` as torch's do.

They have no batched draw, so under `"different"` each example runs alone.
"""

import random
import sys
from typing import Any

from torchext._native import C
from torchext.transforms.batching import draws


def install() -> None:
    shared = random._inst
    C.hook_python_draws(lambda which: draws.will_draw("Python's") if which is shared else None)
    shared.__class__ = _PythonGenerator
    if "numpy" in sys.modules:
        _watch_numpy()


class _PythonGenerator(random.Random):
    """`gauss` makes two numbers at a time, and hands out the second with no draw."""

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "gauss_next" and vars(self).get(name) is not None:
            draws.will_draw("Python's")
        super().__setattr__(name, value)


class _Lock:
    """Stands for a bit generator and its lock, which NumPy takes for every draw."""

    def __init__(self, bits: Any) -> None:
        self.capsule, self.lock, self._real = bits.capsule, self, bits.lock

    def __enter__(self) -> None:
        draws.will_draw("NumPy's")
        self._real.acquire()

    def __exit__(self, *_: Any) -> None:
        self._real.release()


def _watch_numpy() -> None:
    import numpy

    shared: Any = numpy.random.mtrand._rand
    bits, state = shared._bit_generator, shared.get_state(legacy=False)
    # It keeps the lock that it is made with.
    shared.__init__(_Lock(bits))
    shared._bit_generator = bits
    shared.set_state(state)
