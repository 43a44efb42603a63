"""One example is filled with NaN, or with inf, and the others' results must not change by a bit.

Here VECTORIZED means that they did not, or that the poison raises in a loop as well.
"""

import dataclasses
import itertools

import torch
from devices import DEVICE, IS_SIMULATED
from torch.utils import _pytree as pytree

import torchext
from sweeps import batching, layers, samples
from sweeps.verdicts import Verdict, worst_of
from torchext import _shortcuts

DTYPES = (torch.float32, torch.bfloat16, torch.float16)
WAYS = ("if_it_pays", "never", "always")

# Of three examples the middle one is poisoned, so that it has a neighbour on each side.
OTHERS = torch.tensor([0, 2], device="cpu")


def _is_inexact(x):
    return x.is_floating_point() or x.is_complex()


def _poisoned(sample, poison):
    first, middle, last = sample.draws
    middle = [torch.full_like(x, poison) if _is_inexact(x) else x for x in middle]
    return dataclasses.replace(sample, draws=[first, middle, last])


def _squared(sample):
    """With a loss that is not linear, the poison enters the backward pass from above too."""

    def process(result):
        return [x.double().square() for x in samples.floating_outputs(sample.process(result))]

    return dataclasses.replace(sample, process=process)


def _statistics(sample, dims):
    """What `example_grads` tells about each example's gradient by the shared tensors."""
    shared = [i for i in sample.differentiable if dims[i] is None]
    tensors = batching.tensors_of(sample, dims)
    weights = [tensors[i] for i in shared]
    grads = torchext.example_grads(batching.loss_of(sample, shared), (None, *dims))(
        weights, *tensors
    )
    gram = grads.gram()[:, OTHERS]
    return grads.norms(), grads.dot(weights), grads.project(8), gram, grads.dense()


def _contest(mode, sample, dims):
    if mode != "example_grads":
        return batching.contest(torchext, mode, sample, dims)
    loop, _ = batching.contest(torchext, "vmap(grad)", sample, dims)
    return loop, lambda: _statistics(sample, dims)


def _of_the_others(result, mode, sample, dims):
    leaves = [x for x in pytree.tree_leaves(result) if samples.is_tensor(x)]
    leaves = [x.cfloat() if x.dtype == torch.chalf else x for x in leaves]  # It has few operators.
    # After a backward pass, the gradient of a shared tensor is rightly the sum of all examples'.
    along = [dims[i] for i in sample.differentiable] if mode == "backward" else [0] * len(leaves)
    return [x.movedim(dim, 0)[OTHERS] for x, dim in zip(leaves, along) if dim is not None]


def _raises(loop):
    try:
        loop()
    except Exception:
        return True
    return False


def _change(got, want, mode):
    """Returns what differs, or None."""
    # `example_grads` sets the poisoned example apart, and sums the others in another order.
    slack = 1e-5 if mode == "example_grads" else 0
    for x, y in zip(got, want, strict=True):
        if x.shape != y.shape:
            return f"the shape {list(y.shape)} became {list(x.shape)}"
        changed = (x != y) & ~(x.isnan() & y.isnan())
        if slack and changed.any():
            changed &= ~((x - y).abs() <= slack * y.nan_to_num(0, 0, 0).abs().max())
        if changed.any():
            return f"{y[changed][0]} became {x[changed][0]}"
    return None


def _outcomes(mode, versions, dims):
    """`versions` has the sample as it is, and then with each poison."""
    want = None
    for poison, sample in versions.items():
        loop, rival = _contest(mode, sample, dims)
        try:
            got = _of_the_others(rival(), mode, sample, dims)
        except Exception as error:
            if not _raises(loop):
                yield Verdict.RAISES, f"with {poison}: {error!r:.300}"
            elif want is not None:
                yield Verdict.VECTORIZED, f"with {poison}: a loop raises too"
            if want is None:
                return
            continue
        if want is None:
            want = got
        elif any(x.numel() for x in want):
            change = _change(got, want, mode)
            yield Verdict.WRONG if change else Verdict.VECTORIZED, f"with {poison}: {change}"


def _fails_in_torch(mode, sample):
    """Whether the kernel fails on plain tensors too, so that not even a loop would pass."""
    options = [x for x in sample.leaves if not samples.is_tensor(x)]
    # NaN ends the process in eigvals, and in the backward of bilinear sampling without zeros.
    if sample.name == "nn.functional.grid_sample":
        return mode != "vmap" and "bilinear" in options and "zeros" not in options
    if sample.name == "grid_sampler_2d":
        return mode != "vmap" and options[0] == 0 and options[1] != 0
    return sample.name == "linalg.eigvals"


def _is_worth_running(mode, sample, dims):
    if mode == "example_grads" and all(dims[i] is not None for i in sample.differentiable):
        return False
    return any(dim is not None and _is_inexact(x) for x, dim in zip(sample.draws[0], dims))


def _findings(sample, modes, ways):
    sample = _squared(sample)
    versions = {"no poison": sample} | {x: _poisoned(sample, x) for x in (torch.nan, torch.inf)}
    for dims, mode, way in itertools.product(batching.patterns_of(sample), modes, ways):
        if _is_worth_running(mode, sample, dims) and not _fails_in_torch(mode, sample):
            with _shortcuts.taken(way), torchext.loop_fallback("allow"):
                outcomes = list(_outcomes(mode, versions, dims))
            for verdict, detail in outcomes:
                yield verdict, f"{mode}, shortcuts {way}, {sample} in_dims={dims}, {detail}"


def _worst(groups, limit, ways):
    """Each group is a dtype, the modes to run, and the samples for them."""
    results = [(Verdict.UNTESTED, "")]
    for dtype, modes, drawn in groups:
        verdict, detail = worst_of((_findings(sample, modes, ways) for sample in drawn), limit)
        results.append((verdict, f"{dtype}, {detail}"))
    return max(results, key=lambda pair: pair[0])


def dtypes_of(info):
    supported = info.supported_dtypes(DEVICE)
    # Its low precision is the CPU's, without the rules' care for that.
    supported = supported - set(DTYPES[1:]) if IS_SIMULATED else supported
    real = [dtype for dtype in DTYPES if dtype in supported]
    return real or [dtype for dtype in (torch.float64, torch.complex64) if dtype in supported]


def check_operator(info, limit=None, dtypes=None, ways=WAYS):
    """The verdict of at most `limit` samples in each dtype, and the sample that earned it."""
    groups = []
    for dtype in dtypes or dtypes_of(info):
        groups.append((dtype, ["vmap"], samples.samples_of(info, dtype)))
        if samples.has_backward(info, dtype):
            smooth = samples.samples_of(info, dtype, smooth=True)
            groups.append((dtype, ["vmap(grad)", "backward"], smooth))
    return _worst(groups, limit, ways)


def check_layer(name, limit=None, dtypes=DTYPES, ways=WAYS):
    modes = ["vmap", "vmap(grad)", "backward", "example_grads"]
    return _worst([(dtype, modes, layers.entries()[name](dtype)) for dtype in dtypes], limit, ways)
