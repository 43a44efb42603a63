"""PyTorch's operator samples, as functions of a flat list of tensors."""

import contextlib
import functools
import itertools
import random
import warnings
from dataclasses import dataclass
from typing import Any

import numpy
import torch
from devices import DEVICE
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from sweeps import repairs

with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    from torch.testing._internal.common_methods_invocations import op_db

# What a loop does not define.
RANDOM = """
    bernoulli cauchy exponential geometric log_normal multinomial normal uniform rand_like randint
    randint_like randn randn_like pca_lowrank svd_lowrank nn.functional.rrelu
    nn.functional.dropout nn.functional.dropout2d nn.functional.dropout3d
    nn.functional.alpha_dropout nn.functional.feature_alpha_dropout
"""
UNINITIALIZED = (
    "empty empty_like empty_permuted empty_strided new_empty new_empty_strided resize_ resize_as_"
)
STORAGE_LAYOUT = """
    as_strided as_strided_copy as_strided_scatter to_sparse sparse.mm sparse.sampled_addmm
"""
LEFT_OUT = set(f"{RANDOM} {UNINITIALIZED} {STORAGE_LAYOUT}".split())


def name_of(info):
    return f"{info.name}.{info.variant_test_name}" if info.variant_test_name else info.name


@functools.cache
def operators():
    return {
        name_of(info): info
        for info in op_db
        if info.name not in LEFT_OUT and info.supported_dtypes(DEVICE)
    }


def best_dtype(info):
    supported = info.supported_dtypes(DEVICE)
    preferred = [torch.float64, torch.float32, torch.complex128, torch.int64, torch.bool]
    return next(dtype for dtype in [*preferred, *supported] if dtype in supported)


def has_backward(info, dtype):
    return info.supports_autograd and dtype in info.supported_backward_dtypes(DEVICE)


@dataclass
class Sample:
    """A call with its tensors taken out. `draws` holds several values for them."""

    name: str
    op: Any
    leaves: list
    spec: Any
    draws: list
    differentiable: list
    process: Any

    def __call__(self, *tensors):
        given = iter(tensors)
        leaves = [next(given) if is_tensor(leaf) else leaf for leaf in self.leaves]
        args, kwargs = pytree.tree_unflatten(leaves, self.spec)
        return self.op(*args, **kwargs)

    def __repr__(self):
        shown = [list(x.shape) if is_tensor(x) else x for x in self.leaves]
        return repr(pytree.tree_unflatten(shown, self.spec))[:200]


def is_tensor(value):
    return isinstance(value, torch.Tensor)


def _flatten(sample):
    parts = ((sample.input, *sample.args), sample.kwargs)
    return pytree.tree_flatten(parts, is_leaf=lambda x: isinstance(x, torch.Size))


@functools.lru_cache(maxsize=12)  # The sweeps of one entry run one after another.
def _draw(name, dtype, seed, requires_grad):
    torch.manual_seed(seed)
    random.seed(seed)
    numpy.random.seed(seed)
    info = operators()[name]
    drawn = info.sample_inputs_func(info, DEVICE, dtype, requires_grad)
    return [repairs.repaired(info, sample, requires_grad) for sample in drawn]


class _DrawSpotter(TorchDispatchMode):
    found = False

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.found |= op._opname.startswith(("rand", "bernoulli")) or op._opname == "native_dropout"
        return op(*args, **(kwargs or {}))


def draws_numbers(sample):
    with _DrawSpotter() as spotter, contextlib.suppress(Exception):
        sample(*(x.clone() for x in sample.draws[0]))
    return spotter.found


def _made_then_written(info, leaves, spec, draws):
    """A factory has nothing to map over, so each example adds a number to what it made."""
    args, kwargs = pytree.tree_unflatten(leaves, spec)
    try:
        made = info.op(*args, **kwargs)
    except Exception:  # It refuses the sample.
        return None
    if not is_tensor(made):
        return None

    def op(number):
        return info.op(*args, **kwargs).add_(number)

    numbers = [[torch.tensor(i).to(made.device, made.dtype)] for i in range(draws)]
    return Sample(info.name, op, *pytree.tree_flatten((tuple(numbers[0]), {})), numbers, [], None)


def samples_of(info, dtype, draws=3, smooth=False):
    """In a seeded order. `smooth` asks for the samples that torch checks gradients with."""
    chosen = list(zip(*(_draw(name_of(info), dtype, seed, smooth) for seed in range(draws))))
    random.Random(0).shuffle(chosen)
    op = repairs.operator_of(info)
    if smooth:
        op = functools.partial(info.gradcheck_wrapper, op)

    for versions in chosen:
        if versions[0].kwargs.get("sparse"):
            continue
        leaves, spec = _flatten(versions[0])
        tensors = [[x for x in _flatten(version)[0] if is_tensor(x)] for version in versions]
        if not tensors[0]:
            if not smooth and (sample := _made_then_written(info, leaves, spec, draws)):
                yield sample
            continue
        if any(x.layout != torch.strided for x in tensors[0]):
            continue
        # A few generators draw their shapes too. Those examples fall back on the first.
        shapes = [x.shape for x in tensors[0]]
        tensors = [each if [x.shape for x in each] == shapes else tensors[0] for each in tensors]
        values = [[x.detach() for x in each] for each in tensors]
        differentiable = [i for i, x in enumerate(tensors[0]) if x.requires_grad]
        process = versions[0].output_process_fn_grad
        sample = Sample(info.name, op, leaves, spec, values, differentiable, process)
        if (differentiable or not smooth) and not draws_numbers(sample):
            yield sample


def floating_outputs(result):
    leaves = pytree.tree_leaves(result)
    real = (
        torch.view_as_real(x.resolve_conj()) if x.is_complex() else x
        for x in leaves
        if is_tensor(x)
    )
    return [x for x in real if x.is_floating_point()]


def scalar_of(result):
    """A sum of the outputs with uneven weights, so that no misplaced element goes unnoticed."""
    terms = []
    for offset, x in zip(itertools.count(1), floating_outputs(result)):
        weights = torch.arange(x.numel(), dtype=torch.float64, device=x.device)
        weights = weights.add(offset).cos().view(x.shape)
        terms.append((x * weights).sum())
    return sum(terms[1:], terms[0])
