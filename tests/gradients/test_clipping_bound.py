"""One example never moves a clipped sum by more than `max_norm`. float64 is the reference."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from devices import DEVICE, not_simulated
from hypothesis import given, seed, settings
from hypothesis import strategies as st
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close

import torchext
from torchext import _shortcuts, clipped_grad, example_grads
from torchext._torch import versions

# What is allowed for the rounding of float32: about 80 times its epsilon.
ROUNDING = 1e-5


def length(*tensors):
    return torch.cat([x.flatten() for x in tensors]).double().norm().item()


def weighted(w, x):
    return (w * x).sum()


def linear(w, inputs, slopes):
    """The gradient is `slopes.T @ inputs`."""
    return (F.linear(inputs, w) * slopes).sum()


def looked_up(w, inputs, _):
    return (F.embedding(torch.arange(len(inputs)) % 2, w) * inputs).sum()


def convolved(w, inputs, slopes):
    return (F.conv1d(inputs.T, w[..., None]) * slopes.T).sum()


USES = {
    "linear": linear,
    "built": lambda w, *rest: linear(w.flip(0), *rest),
    "table": looked_up,
    "convolution": convolved,
    "tied": lambda *args: linear(*args) + looked_up(*args),
}


@st.composite
def examples(draw, rows, shape, dtype):
    """The two factors of one, which stands out by its size or by how nearly its rows cancel."""
    generator = torch.Generator(DEVICE).manual_seed(draw(st.integers(0, 99)))
    # Equal elements are all rounded the same way.
    spread = draw(st.sampled_from([0, 1]))
    inputs, slopes = (0.7 + spread * torch.randn(rows, n, generator=generator) for n in shape[::-1])
    if rows > 1 and (gap := draw(st.sampled_from([0, 1, 0.5, 0.3, 0.1, 1e-2, 1e-4]))):
        inputs[1::2], slopes[1::2] = inputs[::2] * (1 + gap), -slopes[::2]
    reach = 1 if dtype is torch.float16 else 16
    powers = st.sampled_from([0, reach, -reach, -reach * 3 // 2])
    return inputs * 10.0 ** draw(powers), slopes * 10.0 ** draw(powers)


@seed(0)
@settings(max_examples=400, deadline=None, database=None)
@given(st.data())
def test_neighbouring_batches(data):
    def one_of(*choices):
        return data.draw(st.sampled_from(choices))

    dtype = one_of(torch.float32, torch.float32, torch.bfloat16, torch.float16, torch.float64)
    cast = one_of(None, None, torch.bfloat16, torch.float16) if dtype is torch.float32 else None
    use, rows = USES[one_of(*USES)], one_of(1, 2, 8)
    shape = one_of((5, 3), (24, 40), (9, 3000), (40000, 9))
    bound, each = one_of(1.0, 0.1, 300.0, 1e-4, 1e-12, 1e-30), one_of(False, True)
    given = torch.tensor(bound) if one_of(False, True) else bound
    params = [torch.zeros(shape, dtype=dtype), torch.zeros(shape[0], dtype=dtype)]

    def loss(params, inputs, slopes):
        return use(params[0], inputs, slopes) + weighted(params[1], slopes[0])

    # Small integers, so that the others' gradients are exact whatever kernel computes them.
    generator, count = torch.Generator(DEVICE).manual_seed(0), one_of(0, 1, 5)
    others = [torch.randint(-2, 3, (count, rows, n), generator=generator) for n in shape[::-1]]
    others = [x.to(dtype) for x in others]
    extra, place = data.draw(examples(rows, shape, cast or dtype)), one_of(0, count)
    more = [torch.cat([x[:place], y[None].to(dtype), x[place:]]) for x, y in zip(others, extra)]

    max_norm = [given, given] if each else given
    clipped = clipped_grad(loss, max_norm, (None, 0, 0), chunk_size=one_of(None, 1, 2))
    with (
        _shortcuts.taken(one_of("always", "never", "if_it_pays")),
        torchext.autocast(DEVICE, cast) if cast else contextlib.nullcontext(),
    ):
        before, after = clipped(params, *others), clipped(params, *more)
    assert {x.dtype for x in after} == {torch.promote_types(dtype, torch.float32)}
    moves = [x.double() - y.double() for x, y in zip(after, before)]
    for moved in map(length, moves) if each else [length(*moves)]:
        assert moved <= bound * (1 + ROUNDING)


def routed(w, inputs, slopes):
    """Two experts, and a last row that neither gets."""
    ends = torch.tensor([len(inputs) // 3, len(inputs) - 1], dtype=torch.int32)
    return (torch._grouped_mm(inputs, w.view(2, 4, 4), ends)[:-1] * slopes[:-1, :4]).sum()


def filtered(w, inputs, slopes):
    return (F.conv2d(inputs.T[None, None], w.view(8, 1, 4, 1))[0, :, 0] * slopes.T).sum()


LONG_USES = USES | {"experts": routed, "filters": filtered}


@pytest.mark.parametrize("use", LONG_USES.values(), ids=LONG_USES)
@pytest.mark.parametrize(("count", "rows"), [(1, 100_004), (2, 3000), (256, 64)])
def test_many_equal_rows(use, count, rows):
    """Added one after another, they are all rounded the same way."""
    inputs, slopes = torch.full((count, rows, 4), 0.7), torch.full((count, rows, 8), 1.3)
    clipped, w = clipped_grad(use, 0.26, (None, 0, 0)), torch.zeros(8, 4)
    with _shortcuts.taken("always", "deferral"):
        total, others = clipped(w, inputs, slopes), clipped(w, inputs[1:], slopes[1:])
    assert length(total) == pytest.approx(count * 0.26, rel=ROUNDING)
    last_place = length(total) * torch.finfo().eps
    assert length(total.double() - others) <= 0.26 * (1 + ROUNDING) + 2 * last_place


@pytest.mark.parametrize("rows", [40, 700, 5000])
def test_a_table_with_common_and_rare_ids(rows):
    def loss(w, ids, slopes):
        return (F.embedding(ids, w) * slopes).sum()

    ids, slopes = (6000 ** torch.rand(5, rows) ** 3).long() - 1, torch.rand(5, rows, 8)
    each = torch.zeros(5, 6000, 8).double()
    each.scatter_add_(1, ids[..., None].expand_as(slopes), slopes.double())
    want = F.normalize(each.flatten(1)).sum(0).view(6000, 8)
    with _shortcuts.taken("always", "deferral"):
        total = clipped_grad(loss, 1.0, (None, 0, 0))(torch.zeros(6000, 8), ids, slopes)
    assert_close(total.double(), want, rtol=1e-6, atol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_long_sum_is_not_rounded_to_the_parameters_dtype(dtype):
    xs = (3 + 0.1 * torch.randn(2048, 16)).to(dtype)
    want = F.normalize(xs.double()).sum(0).float()
    assert_close(clipped_grad(weighted, 1.0, (None, 0))(torch.zeros_like(xs[0]), xs), want)


@pytest.mark.parametrize("as_bound", [float, torch.tensor])
@pytest.mark.parametrize(
    ("bound", "size", "slope"),
    [(1e-6, 1e38, 1), (1e-30, 1e18, 1), (1e-26, 1e18, 1e-15), (1e-26, 1e-15, 1e18)],
    ids=["subnormal scale", "scale of zero", "subnormal slopes", "subnormal inputs"],
)
def test_a_small_bound_is_met_exactly(bound, size, slope, as_bound, each_way):
    inputs, slopes = torch.full((2, 1, 2), size), torch.full((2, 1, 2), float(slope))
    # The second example has no gradient, but a factor that must not overflow.
    inputs[1], slopes[1] = 0, 4e9
    total = clipped_grad(linear, as_bound(bound), (None, 0, 0))(torch.zeros(2, 2), inputs, slopes)
    assert_close(total.double() / bound, torch.full((2, 2), 0.5).double(), rtol=ROUNDING, atol=0)


@pytest.mark.parametrize("gap", [1, 0.3, 0.1, 0.07, 1e-3])
def test_factors_that_nearly_cancel(gap, each_way):
    inputs = torch.tensor([0.7, 0.7 + 0.7 * gap])[None, :, None].repeat(1, 1, 1000)
    slopes = torch.tensor([1.3, -1.3])[None, :, None].repeat(1, 1, 900)
    total = clipped_grad(linear, 0.5, (None, 0, 0))(torch.zeros(900, 1000), inputs, slopes)
    assert length(total) == pytest.approx(0.5, rel=ROUNDING)


def test_an_example_whose_norm_is_out_of_range_adds_nothing():
    w, xs = torch.zeros(4), torch.tensor([[3e38] * 4, [0.25] * 4])
    total, norms, _ = clipped_grad(weighted, 1.0, (None, 0), return_details=True)(w, xs)
    assert total.equal(xs[1]) and norms.tolist() == [torch.inf, 0.5]
    with pytest.raises(RuntimeError, match="example 0 is not finite"):
        clipped_grad(weighted, 1.0, (None, 0), nonfinite="error")(w, xs)


def test_the_norm_of_a_subnormal_gradient():
    xs = torch.full((1, 4), 2.0**-130)
    assert example_grads(weighted, (None, 0))(torch.zeros(4), xs).norms() == 2.0**-129


@pytest.mark.parametrize("watched", [False, True])
@pytest.mark.parametrize("spread", [0, 1])
def test_the_norm_of_thirty_million_elements(spread, watched):
    xs = torch.randn(1, 30_000_000).mul_(spread).add_(0.7)

    def norms(xs):
        return example_grads(torch.dot, (None, 0))(torch.zeros_like(xs[0]), xs).norms()

    got = torchext.vmap(norms)(xs[None]) if watched else norms(xs)
    assert got.item() == pytest.approx(length(xs), rel=ROUNDING)


@pytest.mark.parametrize("rows", [1, 2])
def test_the_norm_of_wide_factors(rows):
    inputs, slopes = torch.full((1, rows, 2_000_000), 0.7), torch.ones(1, rows, 4)
    got = example_grads(linear, (None, 0, 0))(torch.zeros(4, 2_000_000), inputs, slopes).norms()
    assert got.item() == pytest.approx(length(slopes.mT @ inputs), rel=ROUNDING)


def test_a_long_norm_has_two_derivatives_where_most_elements_are_zero():
    x, direction = F.pad(torch.randn(5), (0, 3000)).double(), torch.randn(3005).double()

    def curvature(norm):
        return torchext.jvp(torchext.grad(norm), (x,), (direction,))[1]

    ours = curvature(lambda x: example_grads(weighted, (None, 0))(x, x[None]).norms()[0])
    assert_close(ours, (direction - x * (x @ direction) / (x @ x)) / x.norm())


class RoundingProducts(TorchFunctionMode):
    """What a backend does at a lower matmul precision, which few CPUs have."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func in (torch.Tensor.matmul, torch.Tensor.addmv_):
            # TF32 has the precision of float16.
            low = torch.bfloat16 if DEVICE == "cpu" else torch.float16
            rounded = (x.to(low).float() if x.dtype is torch.float32 else x for x in args[-2:])
            args = *args[:-2], *rounded
        return func(*args, **kwargs or {})


@pytest.mark.parametrize("rows", [1, 2])
def test_products_that_round_their_factors(rows, each_way):
    inputs, slopes = torch.full((2, rows, 9), 0.7), torch.full((2, rows, 7), 1.3)
    torch.set_float32_matmul_precision("medium")
    try:
        with RoundingProducts():
            total = clipped_grad(linear, 1.0, (None, 0, 0))(torch.zeros(7, 9), inputs, slopes)
    finally:
        torch.set_float32_matmul_precision("highest")
    assert length(total) == pytest.approx(2, rel=ROUNDING)


@pytest.mark.skipif(not versions.FITS_DYNAMO, reason="with this torch the graph breaks")
@pytest.mark.parametrize(
    "backend", ["aot_eager", pytest.param("inductor", marks=not_simulated("compiler"))]
)
def test_compiled(backend):
    """Inductor leaves out a rounding in one place and not in another, and sums in its own way."""

    def fused(w, x, y):
        return ((w * x).sin() * y).exp().sum() + (w * y).tanh().sum() + (w * x * x).sigmoid().sum()

    def loss(params, x, y):
        low, cast, long = params
        return fused(low, x, y) + fused(cast.bfloat16(), x, y) + weighted(long, x[0] * y[0])

    params = [torch.full((n,), 0.1) for n in (3000, 3000, 1_000_000)]
    params[0] = params[0].bfloat16()
    bounds = [1.0, torch.tensor(1e-4), 1e-30]
    clipped = clipped_grad(loss, bounds, (None, 0, 0), nonfinite="error")
    # With two threads, an assertion inside a kernel would end the process.
    torch.set_num_threads(2)
    compiled = torch.compile(clipped, fullgraph=True, backend=backend)
    for pair in [(0.7, 1.3), (0.9, 1.7), (3.3, 0.77)]:
        xs, ys = (torch.full((2, 3000), x, dtype=torch.bfloat16) for x in pair)
        for total, bound in zip(compiled(params, xs, ys), bounds):
            assert length(total) / float(bound) == pytest.approx(2, rel=ROUNDING)
    with pytest.raises(RuntimeError, match="a gradient is not finite"):
        compiled(params, xs, ys * torch.nan)
    torch.compiler.reset()
