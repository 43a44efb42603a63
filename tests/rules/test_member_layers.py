"""Layers with a weight for each example, whose rules choose a kernel by shape."""

import pytest
import torch
import torch.nn.functional as F
from oracles import check_gradients, check_map, gradient, loop
from torch.testing import assert_close

from torchext import grad, vmap

pytestmark = pytest.mark.usefixtures("each_way", "no_loop")

# The function, and the shapes of one example's input, weight and bias.
LAYERS = {
    "first convolution": (
        lambda x, w, b: F.conv2d(x, w, b, (2, 1), (1, 2), (1, 2)),
        [(2, 1, 9, 6), (16, 1, 3, 2), (16,)],
    ),
    "1d, no bias": (lambda x, w, b: F.conv1d(x, w, None, 3), [(2, 2, 40), (8, 2, 2), (8,)]),
    "3d": (F.conv3d, [(1, 1, 4, 3, 5), (4, 1, 2, 1, 2), (4,)]),
    "ragged channels": (F.conv2d, [(2, 5, 4, 4), (6, 5, 3, 3), (6,)]),
    "transposed": (F.conv_transpose2d, [(2, 3, 3, 3), (3, 2, 2, 2), (2,)]),
    "few rows": (F.linear, [(2, 24), (16, 24), (16,)]),
    "few rows, no bias": (lambda x, w, b: F.linear(x, w), [(2, 1, 24), (16, 24), (16,)]),
    "layer norm": (lambda x, w, b: F.layer_norm(x, (6,), w, b), [(2, 6), (6,), (6,)]),
    "scaled": (lambda x, w, b: b.addmm(x, w.T, beta=2, alpha=3), [(2, 24), (16, 24), (1,)]),
}
MIXES = pytest.mark.parametrize("in_dims", [(None, 0, 0), (0, 0, 0), (None, 0, None)], ids=str)


def arguments(shapes, in_dims, dtype):
    return [torch.randn(*(3,) * (dim == 0), *s).to(dtype) for s, dim in zip(shapes, in_dims)]


@MIXES
@pytest.mark.parametrize("name", LAYERS)
def test_against_a_loop(name, in_dims):
    layer, shapes = LAYERS[name]
    x, w, b = arguments(shapes, in_dims, torch.float64)
    # A view shows whether the result is laid out as in a loop.
    check_map(lambda *a: layer(*a).view(len(a[0]), -1), x, w, b, in_dims=in_dims)
    check_gradients(lambda *a: layer(*a) + 0 * a[2].sum(), x, w, b, in_dims=in_dims)


@MIXES
@pytest.mark.parametrize("name", ["few rows", "scaled", "layer norm"])
def test_chunks_of_one(name, in_dims):
    layer, shapes = LAYERS[name]
    given = [x.requires_grad_() for x in arguments(shapes, in_dims, torch.float64)]

    def outcome(mapped):
        output = mapped(*given)
        return output, torch.autograd.grad(output.sin().sum(), given)

    assert_close(outcome(vmap(layer, in_dims, chunk_size=1)), outcome(loop(layer, in_dims)))


@MIXES
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("name", LAYERS)
def test_lower_precision_against_float64(name, dtype, in_dims):
    layer, shapes = LAYERS[name]
    x, w, b = arguments(shapes, in_dims, dtype)
    exact = x.double(), w.double(), b.double()

    def loss(w, x, b):
        return layer(x, w, b).double().square().sum()

    def check(got, want):
        assert got.dtype == dtype
        # The result and the gradient that reaches it are each rounded, and so may partial sums be.
        assert (got - want).norm() < 4 * torch.finfo(dtype).eps * want.norm()

    dims = 0, in_dims[0], in_dims[2]
    want = loop(gradient(loss), dims)(exact[1], exact[0], exact[2])
    check(vmap(grad(loss), dims)(w, x, b), want)
    output = vmap(layer, in_dims)(x, w.requires_grad_(), b)
    check(output, loop(layer, in_dims)(*exact))
    check(torch.autograd.grad(output.double().square().sum(), w)[0], want)


REFUSED = {
    "channels": lambda x, w: F.conv2d(x.repeat(1, 2, 1, 1), w),
    "small image": lambda x, w: F.conv2d(x[..., :1].contiguous(), w),
    "negative padding": lambda x, w: F.conv2d(x, w, padding=-1),
    "no stride": lambda x, w: F.conv2d(x, w, stride=0),
    "dtypes": lambda x, w: F.conv2d(x, w.bfloat16()),
    "dtype of bias": lambda x, w: F.conv2d(x.bfloat16(), w.bfloat16(), w[:, 0, 0, 0].double()),
    "size of bias": lambda x, w: F.conv2d(x, w, w[:1, 0, 0, 0]),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_a_loop_refuses_is_refused(name):
    x, ws = torch.randn(2, 1, 8, 8), torch.randn(3, 16, 1, 2, 2)
    for transform in (loop, vmap):
        with pytest.raises(RuntimeError):
            transform(REFUSED[name], (None, 0))(x, ws)


@pytest.mark.parametrize("shape", [(4, 2, 4, 9, 8), (3, 5, 1, 6, 6), (2, 16, 7, 7)])
def test_max_pooling_with_few_channels(shape):
    def pool(x):
        return F.max_pool2d(x, 3, 2, 1, return_indices=True)

    x = torch.randn(shape).double()
    assert_close(vmap(pool)(x), loop(pool)(x))
    check_gradients(lambda x: pool(x)[0], x)
