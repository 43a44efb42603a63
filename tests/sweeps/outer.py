"""Operators that only an outer level differentiates, against plain autograd.

torch picks some kernels by `requires_grad`, which shows the innermost level alone.
"""

import functools

import torch
from devices import DEVICE

from sweeps import samples
from sweeps.batching import judge
from sweeps.verdicts import Verdict, worst_of


def _inner_levels(fx):
    """Each returns `compute()`, from within a transform that follows none of its inputs."""
    one = torch.ones((), dtype=torch.float64, device=DEVICE)
    return {
        "grad": lambda compute: fx.grad(lambda w: compute() * w)(one),
        "jvp": lambda compute: fx.jvp(lambda w: compute() * w, (one,), (one,))[1],
        "vmap": lambda compute: fx.vmap(lambda w: compute() * w)(one.expand(2)).mean(),
    }


def _by_autograd(function, variables):
    leaves = [x.clone().requires_grad_() for x in variables]
    return torch.autograd.grad(function(leaves), leaves, materialize_grads=True)


def _findings(fx, sample, chosen):
    tensors = sample.draws[0]
    variables = [tensors[i] for i in chosen]

    def loss(variables):
        given = dict(zip(chosen, variables))
        # A clone made inside a transform belongs to it, and hides what tracks the original.
        inputs = [given.get(i, x).clone() for i, x in enumerate(tensors)]
        return samples.scalar_of(sample.process(sample(*inputs)))

    def within(inner, variables):
        return inner(lambda: loss(variables))

    try:
        want = _by_autograd(loss, variables)
    except Exception:
        return
    if not all(x.isfinite().all() for x in want):
        return  # There is no derivative here.
    outers = {"autograd": _by_autograd, "grad": lambda function, at: fx.grad(function)(at)}
    for inner_name, inner in _inner_levels(fx).items():
        for name, outer in outers.items():
            run = functools.partial(outer, functools.partial(within, inner), variables)
            verdict, detail = judge(fx, run, want)
            yield verdict, f"{name}({inner_name}) for {chosen} of {sample}: {detail}"


def _each_choice(fx, sample):
    every = sample.differentiable
    for chosen in [every, *([i] for i in every[:4] if len(every) > 1)]:
        yield from _findings(fx, sample, chosen)


def check_operator(fx, info, limit=None):
    dtype = samples.best_dtype(info)
    if not samples.has_backward(info, dtype):
        return Verdict.UNTESTED, ""
    drawn = samples.samples_of(info, dtype, draws=1, smooth=True)
    return worst_of((_each_choice(fx, sample) for sample in drawn), limit)
