"""Operators and modules under vmap, against a loop."""

import contextlib
import copy
import dataclasses
import warnings

import devices
import torch
from devices import DEVICE
from torch.testing import assert_close
from torch.utils import _pytree as pytree

import torchext
from sweeps import samples
from sweeps.verdicts import Verdict, worst_of


@contextlib.contextmanager
def _torch_without_loop():
    torch._C._functorch._set_vmap_fallback_enabled(False)
    try:
        yield
    finally:
        torch._C._functorch._set_vmap_fallback_enabled(True)


def _without_loop(fx):
    return torchext.loop_fallback("error") if fx is torchext else _torch_without_loop()


def _close(got, want):
    """Returns what differs, or None."""
    got, want = pytree.tree_leaves(got), pytree.tree_leaves(want)
    single = any(getattr(x, "dtype", None) in (torch.float32, torch.complex64) for x in want)
    # The order of summation differs, and some samples are ill-conditioned.
    tolerance = 1e-3 if single else 1e-6
    if any(samples.is_tensor(x) and x.itemsize == 1 for x in want[:1]):
        tolerance = 0
    try:
        assert_close(got, want, rtol=tolerance, atol=tolerance, equal_nan=True)
    except (AssertionError, TypeError) as error:
        return " ".join(str(error).split())[:200]
    return None


def judge(fx, run, want, differ=_close):
    """`want` is None if the loop refuses the input."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        verdict, detail = Verdict.VECTORIZED, ""
        try:
            with _without_loop(fx):
                got = run()
        except Exception as strict_error:
            verdict, detail = Verdict.LOOPS, str(strict_error)[:200]
            try:
                got = run()
            except Exception as error:
                return (
                    (Verdict.UNTESTED, "") if want is None else (Verdict.RAISES, repr(error)[:300])
                )
    if want is None:
        return Verdict.WRONG, "accepts what the loop refuses"
    difference = differ(got, want)
    return (Verdict.WRONG, difference) if difference else (verdict, detail)


class Unstackable(Exception):
    """The examples' results differ in shape, or are different Python values."""


def _stack(results):
    def stack(*column):
        tensors = samples.is_tensor(column[0])
        if any(x.shape != column[0].shape if tensors else x != column[0] for x in column):
            raise Unstackable
        return torch.stack(column) if tensors else column[0]

    return pytree.tree_map(stack, *results)


def _patterns(count):
    """Every argument; only the first, on its last dimension; all but the first."""
    yield (0,) * count
    yield (-1,) + (None,) * (count - 1)
    if count > 1:
        yield (None,) + (0,) * (count - 1)


def _example(tensors, dims, i):
    return [x if dim is None else x.select(dim, i) for x, dim in zip(tensors, dims)]


def tensors_of(sample, dims):
    # New ones for each run, since some operators write to their arguments.
    columns = zip(zip(*sample.draws), dims)
    return [
        column[0].clone() if dim is None else torch.stack(column, dim) for column, dim in columns
    ]


def loss_of(sample, chosen):
    def loss(variables, *tensors):
        given = dict(zip(chosen, variables))
        result = sample(*(given.get(i, x) for i, x in enumerate(tensors)))
        return samples.scalar_of(sample.process(result))

    return loss


def _autograd(output, variables):
    return torch.autograd.grad(output, variables, allow_unused=True, materialize_grads=True)


def contest(fx, mode, sample, dims):
    """Returns the loop, and its rival."""
    chosen, examples = sample.differentiable, range(len(sample.draws))
    loss = loss_of(sample, chosen)

    def loop():
        tensors = tensors_of(sample, dims)
        return [sample(*(x.clone() for x in _example(tensors, dims, i))) for i in examples]

    def loop_of_grads():
        rows = [_example(tensors_of(sample, dims), dims, i) for i in examples]
        leaves = [[row[i].clone().requires_grad_() for i in chosen] for row in rows]
        return [_autograd(loss(own, *row), own) for own, row in zip(leaves, rows)]

    def grads():
        def gradient(*tensors):
            return fx.grad(loss)([tensors[i] for i in chosen], *tensors)

        return fx.vmap(gradient, dims)(*tensors_of(sample, dims))

    def then_backward(mapped):
        tensors = tensors_of(sample, dims)
        variables = [tensors[i].requires_grad_() for i in chosen]
        return _autograd(samples.scalar_of(mapped(*tensors)), variables)

    def of_tensors(*tensors):
        return loss([tensors[i] for i in chosen], *tensors)

    def looped(*tensors):
        return torch.stack([of_tensors(*_example(tensors, dims, i)) for i in examples])

    return {
        "vmap": (lambda: _stack(loop()), lambda: fx.vmap(sample, dims)(*tensors_of(sample, dims))),
        "vmap(grad)": (lambda: _stack(loop_of_grads()), grads),
        "backward": (
            lambda: then_backward(looped),
            lambda: then_backward(fx.vmap(of_tensors, dims)),
        ),
    }[mode]


def _writes_what_is_shared(sample, dims):
    """Then each example would see the last one's write, as with running statistics."""
    tensors = [x.clone() for x in sample.draws[0]]
    if "batch_norm" in sample.name:
        # A momentum of zero would hide the write.
        sample = dataclasses.replace(
            sample,
            leaves=[
                0.5 if x is not False and not samples.is_tensor(x) and x == 0 else x
                for x in sample.leaves
            ],
        )
    with contextlib.suppress(Exception), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        sample(*tensors)
    pairs = zip(tensors, sample.draws[0], dims)
    return any(dim is None and (now._version or _close(now, before)) for now, before, dim in pairs)


def patterns_of(sample):
    for dims in _patterns(len(sample.draws[0])):
        if None not in dims or not _writes_what_is_shared(sample, dims):
            yield dims


def contests(fx, mode, sample):
    """For each way to batch `sample`: the dimensions, the loop with its stack, and its rival."""
    for dims in patterns_of(sample):
        yield dims, *contest(fx, mode, sample, dims)


def _findings(fx, mode, sample):
    for dims, loop, rival in contests(fx, mode, sample):
        try:
            want = loop()
        except Unstackable:
            continue
        except Exception:
            if mode != "vmap":
                continue
            want = None
        verdict, detail = judge(fx, rival, want)
        yield verdict, f"{sample} in_dims={dims}: {detail}"


def check_operator(fx, mode, info, limit=None):
    """The verdict, and the sample that earned it."""
    dtype, smooth = samples.best_dtype(info), mode != "vmap"
    if smooth and not samples.has_backward(info, dtype):
        return Verdict.UNTESTED, ""
    drawn = samples.samples_of(info, dtype, smooth=smooth)
    return worst_of((_findings(fx, mode, sample) for sample in drawn), limit)


# ---- Modules


def modules():
    from torch.testing._internal.common_modules import module_db

    return {info.name: info for info in module_db if not info.is_lazy}


def module_samples(info, training, limit, dtype=torch.float64):
    rounds = []
    for seed in range(3):
        torch.manual_seed(seed)
        rounds.append(info.module_inputs_func(info, DEVICE, dtype, False, training))
    usable = [versions for versions in zip(*rounds) if versions[0].forward_input is not None]
    return usable[:: max(1, len(usable) // limit)] if limit else usable


def build(info, version, training, seed, dtype=torch.float64):
    torch.manual_seed(seed)
    made = info.module_cls(*version.constructor_input.args, **version.constructor_input.kwargs)
    return made.to(DEVICE, dtype).train(training)


def _module_contests(fx, info, versions, training):
    members = [build(info, versions[0], training, seed) for seed in range(3)]
    flat = [pytree.tree_flatten((v.forward_input.args, v.forward_input.kwargs)) for v in versions]
    leaves, spec = flat[0]
    # Lengths and masks are part of the sample; what is floating differs between examples.
    varied = [i for i, x in enumerate(leaves) if samples.is_tensor(x) and x.is_floating_point()]
    varied = varied or [i for i, x in enumerate(leaves) if samples.is_tensor(x)][:1]
    inputs = [torch.stack([each[i].detach() for each, _ in flat]) for i in varied]

    def loss(variables, buffers, *example):
        params, first = variables
        given = dict(zip(varied, example)) | ({varied[0]: first[0]} if first else {})
        args, kwargs = pytree.tree_unflatten([given.get(i, x) for i, x in enumerate(leaves)], spec)
        return samples.scalar_of(fx.functional_call(members[0], (params, buffers), args, kwargs))

    def variables_of(params, example):
        return params, [example[0]] if example[0].is_floating_point() else []

    def gradient(params, buffers, *example):
        return fx.grad(loss)(variables_of(params, example), buffers, *example)

    def loop(owners):
        rows = []
        for i, owner in enumerate(copy.deepcopy(member) for member in owners):
            example = [x[i].clone() for x in inputs]
            variables = variables_of(dict(owner.named_parameters()), example)
            flat_variables = [x.requires_grad_() for x in pytree.tree_leaves(variables)]
            output = loss(variables, dict(owner.named_buffers()), *example)
            rows.append(list(_autograd(output, flat_variables)))
        return _stack(rows)

    def mapped(owners, param_dim):
        params, buffers = fx.stack_module_state([copy.deepcopy(owner) for owner in owners])
        params = {k: (p[0] if param_dim is None else p).detach() for k, p in params.items()}
        in_dims = (param_dim, 0, *[0] * len(inputs))
        return fx.vmap(gradient, in_dims)(params, buffers, *(x.clone() for x in inputs))

    shared = [members[0]] * 3
    yield lambda: loop(shared), lambda: mapped(shared, None)
    yield lambda: loop(members), lambda: mapped(members, 0)


@devices.no_default()
def check_module(fx, info, limit=None):
    """Per-sample and ensemble gradients, in training mode where that draws no random numbers."""
    worst = (Verdict.UNTESTED, "")
    for training in (False, True) if info.train_and_eval_differ else (False,):
        for versions in module_samples(info, training, limit):
            for loop, rival in _module_contests(fx, info, versions, training):
                try:
                    with warnings.catch_warnings():
                        warnings.simplefilter("ignore")
                        want = loop()
                        # Rebuilding reseeds, so only the module's own draws can differ.
                        if _close(loop(), want):
                            continue
                except Exception:
                    continue
                verdict, detail = judge(fx, rival, want)
                if verdict > worst[0]:
                    worst = (
                        verdict,
                        f"{versions[0].desc or versions[0].constructor_input.args}: {detail}",
                    )
    return worst
