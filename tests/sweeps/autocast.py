"""Operators in float32 under autocast, against a loop or plain autograd in the same region."""

import functools

import torch
from devices import DEVICE
from torch.utils import _pytree as pytree

import torchext
from sweeps import batching, samples
from sweeps.verdicts import Verdict, worst_of

# Shares of a result's largest element. Where autocast changes nothing in the loop, a stray cast must
# show, so the first is far below the precision of bfloat16. Elsewhere, batched kernels round in
# other places, a few times over.
UNCAST, CAST = 1e-4, 4 * torch.finfo(torch.bfloat16).eps

# The sweep of derivatives pins that these raise.
NO_FORWARD_MODE = {"nn.functional.ctc_loss", "_segment_reduce"}
if torch.__version__ < "2.12":
    NO_FORWARD_MODE |= {"nn.functional.grid_sample", "grid_sampler_2d", "grid_sampler_3d"}


def _kinds(results):
    leaves = pytree.tree_leaves(results)
    return [(x.dtype, x.shape) if samples.is_tensor(x) else x for x in leaves]


def _distance(got, want, floor):
    """The largest error, as a share of the result's largest element, or of `floor` if greater."""
    worst = 0
    for pair in zip(pytree.tree_leaves(got), pytree.tree_leaves(want), strict=True):
        if samples.is_tensor(pair[1]) and pair[1].numel():
            a, b = (x.detach().to_dense().to(torch.complex128) for x in pair)
            if not torch.equal(a.isfinite(), finite := b.isfinite()):
                return torch.inf
            error, size = (x.where(finite, 0).abs().max().item() for x in (a - b, b))
            worst = max(worst, error / max(size, floor))
    return worst


def _in_region(run):
    with torchext.autocast(DEVICE, torch.bfloat16):
        return run()


def _judge(fx, loop, rival):
    try:
        want = _in_region(loop)
    except Exception:
        return Verdict.UNTESTED, ""

    def differ(got, want):
        if _kinds(got) != _kinds(want):
            return f"{_kinds(got)} for {_kinds(want)}"
        if (distance := _distance(got, want, 0.01)) <= UNCAST:
            return None
        plain = loop()
        if moved := _distance(want, plain, 1):
            # The more the casts move the loop's result, the more a sample magnifies rounding.
            distance, allowed = _distance(got, want, 1), CAST + 2 * min(moved, 0.1)
        else:
            # An ill-conditioned sample is as far off with no autocast. Other sweeps check those.
            allowed = UNCAST + 2 * min(_distance(rival(), plain, 0.01), CAST)
        return f"off by {distance:.2g}" if distance > allowed else None

    return batching.judge(fx, lambda: _in_region(rival), want, differ)


def _unbatched(fx, sample, forward_mode):
    """With no vmap, a derivative takes other routes."""
    tensors, chosen = sample.draws[0], sample.differentiable
    variables = [tensors[i] for i in chosen]

    def outputs(*variables):
        given = dict(zip(chosen, variables))
        result = sample(*(given.get(i, x).clone() for i, x in enumerate(tensors)))
        return samples.floating_outputs(sample.process(result))

    def loss(variables):
        results = outputs(*variables)
        return samples.scalar_of(results), results

    def by_autograd():
        leaves = [x.clone().requires_grad_() for x in variables]
        total, results = loss(leaves)
        return torch.autograd.grad(total, leaves, materialize_grads=True), results

    yield "grad", by_autograd, lambda: fx.grad(loss, has_aux=True)(variables)

    @functools.cache
    def uphill():
        """Along these the slope is a sum of positive terms, which no cancellation spoils."""
        return tuple(x.sgn() for x in _in_region(by_autograd)[0])

    def slope_by_autograd():
        grads, results = by_autograd()
        slope = sum((x * direction).sum() for x, direction in zip(grads, uphill()))
        return results, [x.dtype for x in results], slope.double()

    def slope_by_jvp():
        results, tangents = fx.jvp(outputs, tuple(variables), uphill())
        return results, [x.dtype for x in tangents], samples.scalar_of(tangents)

    if forward_mode:
        yield "jvp", slope_by_autograd, slope_by_jvp


def _findings(fx, mode, sample, forward_mode):
    contests = batching.contests(fx, mode, sample)
    if mode != "vmap":
        contests = [*contests, *_unbatched(fx, sample, forward_mode)]
    for how, loop, rival in contests:
        verdict, detail = _judge(fx, loop, rival)
        yield verdict, f"{mode} {sample} {how}: {detail}"


def check_operator(fx, mode, info, limit=None):
    """`mode` is "vmap" or "vmap(grad)"."""
    smooth = mode != "vmap"
    usable = torch.float32 in info.supported_dtypes(DEVICE)
    if not usable or (smooth and not samples.has_backward(info, torch.float32)):
        return Verdict.UNTESTED, ""
    every = samples.samples_of(info, torch.float32, smooth=smooth)
    drawn = (sample for sample in every if sample.draws[0][0].numel())  # Else nothing is cast.
    forward_mode = info.name not in NO_FORWARD_MODE
    return worst_of((_findings(fx, mode, sample, forward_mode) for sample in drawn), limit)
