"""First and second derivatives of operators in double precision, against finite differences."""

import functools
import itertools

import torch
from devices import DEVICE

from sweeps import samples
from sweeps.verdicts import Verdict, worst_of

# They round to a precision far coarser than any step.
NO_FINITE_DIFFERENCES = {"bfloat16", "half", "chalf", "float", "cfloat"}

STEPS = (3e-4, 1e-4, 3e-5, 1e-5, 3e-6, 1e-6)
# For each order, how closely the differences at two successive steps must agree to be believed.
# A derivative may be ten times as far from them, since their rounding errors can agree by chance.
AGREEMENT = (1e-7, 1e-5)

FIRST, SECOND = ("jvp", "vjp"), ("jvp(jvp)", "jvp(vjp)", "vjp(jvp)", "vjp(vjp)")


def _surface(sample, by_s, by_t, bent):
    """A scalar function of two numbers, each of which moves some inputs in a random direction."""
    tensors = sample.draws[0]
    generator = torch.Generator().manual_seed(0)
    directions = {
        i: torch.randn(2, *x.shape, dtype=x.dtype, generator=generator).to(x)
        for i, x in ((i, tensors[i]) for i in sample.differentiable)
    }

    def outputs_at(s, t):
        moved = [x + s * directions[i][0] if i in by_s else x for i, x in enumerate(tensors)]
        moved = [x + t * directions[i][1] if i in by_t else x.clone() for i, x in enumerate(moved)]
        return samples.floating_outputs(sample.process(sample(*moved)))

    # Some outputs, such as a normalization's statistics, are declared to be constants.
    origin = _number(0.0).requires_grad_()
    live = [x.requires_grad for x in outputs_at(origin, origin)]

    def surface(s, t):
        outputs = [x for x, alive in zip(outputs_at(s, t), live) if alive]
        return samples.scalar_of([x + x.atan() for x in outputs] if bent else outputs)

    return surface


def _surfaces(sample):
    """The arguments of `_surface`, and the compositions to try on it."""
    every = sample.differentiable
    # Bent, so that a linear operator's backward is differentiated too.
    yield (every, every, True), FIRST + SECOND
    for i in every[:4]:
        # torch gives the constants, and here the incoming gradient, a tangent of immutable zeros.
        yield ([i], [i], False), ("jvp(vjp)",)
        if others := [j for j in every if j != i]:
            yield (others, [i], True), ("jvp(vjp)", "vjp(vjp)")


def _number(value):
    return torch.tensor(value, dtype=torch.float64, device=DEVICE)


def _near(a, b, tolerance):
    return abs(a - b) <= tolerance * (1 + abs(b))


def _differences(surface):
    """The derivative along s, and that along s and t. None for one that no step pins down."""

    @functools.cache
    def at(s, t):
        return surface(_number(s), _number(t)).item()

    def first(h):
        return (at(h, 0) - at(-h, 0)) / (2 * h)

    def second(h):
        return (at(h, h) - at(h, -h) - at(-h, h) + at(-h, -h)) / (4 * h**2)

    def kink(h):
        sides = (at(h, 0) + at(-h, 0), at(h, h) + at(-h, -h))
        return max(abs(both - 2 * at(0, 0)) for both in sides) / h

    def settled(difference, order):
        for coarse, fine in itertools.pairwise(STEPS):
            value, agreement = difference(fine), AGREEMENT[order]
            rounding = torch.finfo(torch.float64).eps * abs(at(0, 0)) / fine ** (order + 1)
            # Where the slope jumps, the steps may agree, and yet there is no derivative.
            if (
                _near(difference(coarse), value, agreement)
                and _near(value + rounding, value, agreement)
                and kink(fine) <= 0.5 * kink(coarse) + 1e-7
            ):
                return value
        return None

    slope = settled(first, 0)
    return slope, None if slope is None else settled(second, 1)


def _derivative(fx, composition, surface):
    zero, one = _number(0.0), _number(1.0)
    modes = {
        "jvp": lambda function: fx.jvp(function, (zero,), (one,))[1],
        "vjp": lambda function: fx.vjp(function, zero)[1](one)[0],
    }
    if composition in modes:
        return modes[composition](lambda s: surface(s, zero))
    outer, inner = composition.removesuffix(")").split("(")
    return modes[outer](lambda t: modes[inner](lambda s: surface(s, t)))


def _findings(fx, sample):
    for arguments, compositions in _surfaces(sample):
        try:
            surface = _surface(sample, *arguments)
            known = _differences(surface)
        except Exception:  # torch refuses the sample, or the step leaves the operator's domain.
            continue
        for composition in compositions:
            order = composition in SECOND
            if (want := known[order]) is None:
                continue
            where = f"{composition} along {arguments[0]} and {arguments[1]} of {sample}"
            try:
                got = _derivative(fx, composition, surface).item()
            except Exception as error:
                yield Verdict.RAISES, f"{where}: {error!r:.200}"
                continue
            if not _near(got, want, 10 * AGREEMENT[order]):
                yield Verdict.WRONG, f"{where}: {got} for {want}"
            elif order:  # First derivatives alone do not earn the verdict.
                yield Verdict.VECTORIZED, ""


def check_operator(fx, info, limit=None):
    dtype = samples.best_dtype(info)
    if not samples.has_backward(info, dtype) or samples.name_of(info) in NO_FINITE_DIFFERENCES:
        return Verdict.UNTESTED, ""
    drawn = samples.samples_of(info, dtype, draws=1, smooth=True)
    return worst_of((_findings(fx, sample) for sample in drawn), limit)
