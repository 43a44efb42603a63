"""First and second derivatives of operators in float64, against finite differences."""

import warnings

import torch

from sweeps import samples
from sweeps.batching import Verdict

NO_FINITE_DIFFERENCES = {
    # They round to a precision far coarser than the step.
    *("bfloat16", "half", "chalf", "float", "cfloat"),
    # The samples repeat indices, for which torch leaves the result unspecified.
    *(f"nn.functional.max_unpool{n}d" for n in (1, 2, 3)),
}


def _surface(sample):
    """A scalar function of two numbers, which move the inputs in two random directions."""
    tensors = sample.draws[0]
    generator = torch.Generator().manual_seed(0)
    directions = {
        i: torch.randn(2, *tensors[i].shape, dtype=tensors[i].dtype, generator=generator)
        for i in sample.differentiable
    }

    def outputs_at(s, t):
        moved = [
            x + s * directions[i][0] + t * directions[i][1] if i in directions else x.clone()
            for i, x in enumerate(tensors)
        ]
        return samples.floating_outputs(sample.process(sample(*moved)))

    # Some outputs, such as a normalization's statistics, are declared to be constants.
    live = [x.requires_grad for x in outputs_at(_number(0.0).requires_grad_(), _number(0.0))]

    def surface(s, t):
        outputs = [x for x, alive in zip(outputs_at(s, t), live) if alive]
        # Bent, so that a linear operator's backward is differentiated too.
        return samples.scalar_of([x + x.atan() for x in outputs])

    return surface


def _number(value):
    return torch.tensor(value, dtype=torch.float64)


def _differences(surface, step):
    def at(s, t):
        return surface(_number(s * step), _number(t * step)).item()

    first = (at(1, 0) - at(-1, 0)) / (2 * step)
    kink = abs(at(1, 0) - 2 * at(0, 0) + at(-1, 0)) / step
    second = (at(1, 1) - at(1, -1) - at(-1, 1) + at(-1, -1)) / (4 * step**2)
    return first, second, kink


def _near(a, b, tolerance):
    return abs(a - b) <= tolerance * (1 + abs(b))


def _compositions(fx, surface):
    zero, one = _number(0.0), _number(1.0)

    def forward(function):
        return fx.jvp(function, (zero,), (one,))[1]

    def reverse(function):
        return fx.vjp(function, zero)[1](one)[0]

    modes = {"jvp": forward, "vjp": reverse}
    for name, mode in modes.items():
        yield name, 0, lambda mode=mode: mode(lambda s: surface(s, zero))
    for outer_name, outer in modes.items():
        for name, inner in modes.items():

            def run(outer=outer, inner=inner):
                return outer(lambda t: inner(lambda s: surface(s, t)))

            yield f"{outer_name}({name})", 1, run


def check_operator(fx, info, limit=None):
    """VECTORIZED stands for right."""
    worst = (Verdict.UNTESTED, "")
    if not info.supports_autograd or torch.float64 not in info.supported_backward_dtypes("cpu"):
        return worst
    if samples.name_of(info) in NO_FINITE_DIFFERENCES:
        return worst
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for sample in samples.samples_of(info, torch.float64, draws=1, limit=limit, smooth=True):
            if not sample.differentiable:
                continue
            try:
                surface = _surface(sample)
                coarse, fine = _differences(surface, 1e-4), _differences(surface, 3e-5)
            except Exception:
                continue
            # Where the two steps disagree, or the slope jumps, there is no derivative to check.
            smooth = fine[2] <= 0.5 * coarse[2] + 1e-7 and _near(coarse[0], fine[0], 1e-5)
            known = [smooth, smooth and _near(coarse[1], fine[1], 1e-3)]
            for name, order, run in _compositions(fx, surface):
                if not known[order]:
                    continue
                try:
                    got = run().item()
                    right = _near(got, fine[order], (1e-4, 1e-2)[order])
                    found = (
                        Verdict.VECTORIZED if right else Verdict.WRONG,
                        f"{got} for {fine[order]}",
                    )
                except Exception as error:
                    found = Verdict.RAISES, repr(error)[:200]
                if found[0] > worst[0]:
                    worst = found[0], f"{name} {sample}: {found[1]}"
    return worst
