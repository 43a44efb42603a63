"""Random generators. The global ones of Python and NumPy follow `randomness`, as torch's do.

Those have no batched draw, so under `"different"` each example runs alone. Unlike a comparison of
their states, a patch tells which thread drew.
"""

import random
import sys
from collections.abc import Callable
from typing import Any

import torch

from torchext._torch.patching import Patch
from torchext.core.native import C
from torchext.patches.probes import in_vmap, rows
from torchext.transforms.batching import draws
from torchext.transforms.vmap import vmap


def _seeded_draws_agree() -> bool:
    def draw(_: Any) -> Any:
        return torch.rand((), generator=torch.Generator().manual_seed(0))

    return len(set(vmap(draw, randomness="different")(rows()).tolist())) == 1


Patch(
    "transform",
    reason="A generator that the function seeds gives every example the same numbers",
    probe=_seeded_draws_agree,
).installs("torch:Generator.manual_seed", "torch:Generator.set_state", "torch:Generator.get_state")(
    C.hook_seeding
)


def _is_refused(draw: Callable[[], Any]) -> bool:
    return isinstance(in_vmap(lambda _: draw()), RuntimeError)


@Patch(
    "transform",
    reason="Draws from Python's global generator must follow `randomness`",
    probe=lambda: _is_refused(random.random),
).installs("random:Random.random", "random:Random.getrandbits", "random:_inst.__class__")
def _watch_python() -> None:
    shared = random._inst
    C.hook_python_draws(lambda which: draws.will_draw("Python's") if which is shared else None)
    shared.__class__ = _PythonGenerator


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


numpy_draws = Patch(
    "transform",
    reason="Draws from NumPy's global generator must follow `randomness`, and each takes this lock",
    probe=lambda: _is_refused(sys.modules["numpy"].random.rand),
)


@numpy_draws.installs("numpy:random.mtrand._rand.lock")
def _watch_numpy() -> None:
    import numpy

    shared: Any = numpy.random.mtrand._rand
    bits, state = shared._bit_generator, shared.get_state(legacy=False)
    # It keeps the lock that it is made with.
    shared.__init__(_Lock(bits))
    shared._bit_generator = bits
    shared.set_state(state)


@numpy_draws.replaces("numpy.random:set_bit_generator")
def _set_bit_generator(*args: Any, **kwargs: Any) -> None:
    _set_bit_generator.original(*args, **kwargs)
    _watch_numpy()
