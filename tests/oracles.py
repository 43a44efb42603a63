"""What the transforms are checked against: loops and plain autograd."""

import copy
import itertools

import pytest
import torch
from devices import without_device
from torch.testing import assert_close
from torch.utils import _pytree as pytree

import torchext


def loop(func, in_dims=0):
    """`vmap`, by slicing, looping and stacking."""

    def mapped(*args):
        dims = in_dims if isinstance(in_dims, tuple) else (in_dims,) * len(args)
        size = next(
            pytree.tree_leaves(x)[0].shape[dim] for x, dim in zip(args, dims) if dim is not None
        )

        def example(x, dim, i):
            return x if dim is None else pytree.tree_map(lambda t: t.select(dim, i), x)

        results = [func(*(example(x, d, i) for x, d in zip(args, dims))) for i in range(size)]
        return pytree.tree_map(lambda *column: torch.stack(column), *results)

    return mapped


def gradient(func):
    """`grad`, by plain autograd. It nests, because it always records its backward."""

    def of(first, *rest):
        leaves, spec = pytree.tree_flatten(first)
        leaves = [x.clone() if x.requires_grad else x.detach().requires_grad_() for x in leaves]
        with torch.enable_grad():
            output = func(pytree.tree_unflatten(leaves, spec), *rest)
        if not output.requires_grad:
            return pytree.tree_map(torch.zeros_like, first)
        grads = torch.autograd.grad(output, leaves, create_graph=True, materialize_grads=True)
        return pytree.tree_unflatten(grads, spec)

    return of


def jacobian(func):
    def of(x):
        shape = func(x).shape
        rows = [gradient(lambda t, i=i: func(t).flatten()[i])(x) for i in range(shape.numel())]
        return torch.stack(rows).reshape(shape + x.shape)

    return of


def check_map(func, *args, in_dims=0, **options):
    """Values, and the arguments afterwards, are the loop's."""
    ours, theirs = copy.deepcopy(args), copy.deepcopy(args)
    got = torchext.vmap(func, in_dims, **options)(*ours)
    assert_close(got, loop(func, in_dims)(*theirs), equal_nan=True)
    assert_close(ours, theirs, equal_nan=True)


def _total(result):
    outputs = [x for x in pytree.tree_leaves(result) if x.is_floating_point()]
    return sum((x * (torch.arange(x.numel()) + 1.0).cos().view(x.shape)).sum() for x in outputs)


def check_gradients(func, *args, in_dims=0):
    """For every floating argument: per example under `vmap(grad)`, and by a later backward."""
    chosen = [i for i, x in enumerate(args) if x.is_floating_point()]

    def loss(variables, *tensors):
        given = dict(zip(chosen, variables))
        return _total(func(*(given.get(i, x) for i, x in enumerate(tensors))))

    def per_example(grad):
        return lambda *tensors: grad(loss)([tensors[i] for i in chosen], *tensors)

    got = torchext.vmap(per_example(torchext.grad), in_dims)(*args)
    assert_close(got, loop(per_example(gradient), in_dims)(*args))

    def afterwards(vmap):
        leaves = [x.clone().requires_grad_(x.is_floating_point()) for x in args]
        output = _total(vmap(func, in_dims)(*leaves))
        return torch.autograd.grad(output, [leaves[i] for i in chosen], materialize_grads=True)

    assert_close(afterwards(torchext.vmap), afterwards(loop))


def check_every_mix(func, *makers, gradients=True):
    """Each argument shared, batched first or batched last. `makers` draw one example each."""
    for in_dims in itertools.product((0, -1, None), repeat=len(makers)):
        if any(dim is not None for dim in in_dims):
            args = [
                make() if dim is None else torch.stack([make() for _ in range(3)], dim)
                for make, dim in zip(makers, in_dims)
            ]
            check_map(func, *args, in_dims=in_dims)
            if gradients:
                check_gradients(func, *args, in_dims=in_dims)


def floats(*shape):
    return lambda: torch.randn(shape, dtype=torch.float64)


def integers(high, *shape, low=0):
    return lambda: torch.randint(low, high, shape)


def message_of(func, *args, **kwargs):
    with pytest.raises(Exception) as caught:
        func(*args, **kwargs)
    return without_device(f"{caught.type.__name__}: {caught.value}")


def parameters_of(module):
    return {name: p.detach() for name, p in module.named_parameters()}


def check_per_sample(module, loss, *batches):
    """`loss(call, *example)` calls the module through `call`."""

    def of_params(params, *example):
        return loss(lambda *a, **k: torchext.functional_call(module, params, a, k), *example)

    in_dims = (None, *[0] * len(batches))
    got = torchext.vmap(torchext.grad(of_params), in_dims)(parameters_of(module), *batches)
    assert_close(got, loop(gradient(of_params), in_dims)(parameters_of(module), *batches))


def difference(func, x, direction, step=1e-6):
    """`jvp`, by central differences."""
    return (func(x + step * direction) - func(x - step * direction)) / (2 * step)


def check_transforms(func, x, reference=None):
    """`func` under each transform, against a loop, autograd and differences of `reference`."""
    reference = reference or func
    batch, direction = torch.stack([x, x / 2 + 0.1, -x, x + 0.3]), torch.randn_like(x)
    ours, theirs = (lambda t: func(t).sin().sum()), (lambda t: reference(t).sin().sum())
    # Differences are good to about the square root of the precision.
    roughly = {"atol": 1e-6, "rtol": 1e-5}

    assert_close(torchext.vmap(func)(batch), loop(reference)(batch))
    assert_close(torchext.functionalize(func)(x), reference(x))
    gradients = loop(gradient(theirs))(batch)
    assert_close(torchext.vmap(torchext.grad(ours))(batch), gradients)
    torchext.vmap(ours)(leaves := batch.clone().requires_grad_()).sum().backward()
    assert_close(leaves.grad, gradients)
    tangent = torchext.jvp(func, (x,), (direction,))[1]
    assert_close(tangent, difference(reference, x, direction), **roughly)
    curvature = torch.tensordot(torchext.hessian(ours)(x), direction, x.dim())
    assert_close(curvature, difference(gradient(theirs), x, direction), **roughly)


class OwnCheckpoint(torch.autograd.Function):
    """Another library's checkpoint, whose parameters are in no graph until its backward runs."""

    @staticmethod
    def forward(ctx, function, x):
        ctx.function = function
        ctx.save_for_backward(x)
        return function(x)

    @staticmethod
    def backward(ctx, gradient):
        x = ctx.saved_tensors[0].detach().requires_grad_()
        with torch.enable_grad():
            ctx.function(x).backward(gradient)
        return None, x.grad
