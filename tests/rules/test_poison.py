"""Nothing that happens to one example reaches another. `make coverage` runs more samples."""

import random

import pytest
import torch
import torch.nn.functional as F
from devices import DEVICE, IS_SIMULATED, only_on_the_cpu
from oracles import check_map
from sweeps import layers, poison, samples
from sweeps.verdicts import Verdict
from torch import DispatchKey

import torchext
from torchext import _shortcuts, vmap
from torchext.rules.support import composite_kernel

pytestmark = pytest.mark.filterwarnings("ignore")  # The samples include deprecated calls.
aten = torch.ops.aten

OPERATORS = samples.operators()

# The first takes no tensor, the second crashes torch, and the rest run only on CUDA.
UNTESTED = ["broadcast_shapes", "linalg.eigvals", *(x for x in OPERATORS if "jiterator_" in x)]


def slice_for(name, dtypes):
    """One sample, in one precision and with one setting of the shortcuts."""
    choose = random.Random(name).choice
    return 1, [choose(dtypes)], [choose(poison.WAYS)]


@pytest.mark.parametrize("name", [name for name, x in OPERATORS.items() if poison.dtypes_of(x)])
def test_operator(name):
    info = OPERATORS[name]
    verdict, detail = poison.check_operator(info, *slice_for(name, poison.dtypes_of(info)))
    expected = Verdict.UNTESTED if name in UNTESTED else Verdict.VECTORIZED
    # Which entries have a sample that tests something was pinned on the CPU.
    assert verdict == expected if DEVICE == "cpu" else verdict <= Verdict.VECTORIZED, detail


@pytest.mark.parametrize("name", layers.entries())
def test_layer(name):
    chosen = () if name in layers.CALLS else slice_for(name, poison.DTYPES)
    verdict, detail = poison.check_layer(name, *chosen)
    if verdict == Verdict.UNTESTED:  # Its kernel lacks the low precision.
        verdict, detail = poison.check_layer(name, *slice_for(name, [torch.float32]))
    assert verdict == Verdict.VECTORIZED, detail


def leak(x):
    """Adds the previous example, times zero."""
    return x + 0 * x.roll(1, 0)


def leak_backward(x):
    if x.requires_grad:
        x.register_hook(leak)
    return x


def refuse(x):
    assert x.isfinite().all()
    return x


@pytest.mark.parametrize(
    "fault, verdict, mode",
    [
        (torch.clone, Verdict.VECTORIZED, "vmap"),
        (leak, Verdict.WRONG, "vmap"),
        (lambda x: leak(x) if x.dtype == torch.float16 else x, Verdict.WRONG, "vmap"),
        (lambda x: x.nextafter(x + 1) if x.isnan().any() else x, Verdict.WRONG, "vmap"),
        (leak_backward, Verdict.WRONG, "backward"),
        (refuse, Verdict.RAISES, "vmap"),
    ],
    ids=["none", "values", "float16", "last bit", "gradients", "error"],
)
def test_the_sweep_sees_a_fault(fault, verdict, mode, monkeypatch):
    def faulty(func, in_dims):
        return lambda *args: vmap(func, in_dims)(*map(fault, args))

    monkeypatch.setattr(torchext, "vmap", faulty)
    # By default the sweep leaves out low precision there.
    dtypes = poison.DTYPES if IS_SIMULATED else None
    found, detail = poison.check_operator(OPERATORS["neg"], limit=1, dtypes=dtypes)
    assert found == verdict and f" {mode}, " in detail, detail


def test_an_infinite_matrix_does_not_cost_the_others_their_singular_values():
    matrices = torch.randn(3, 5, 5)
    matrices[1] = torch.inf
    check_map(torch.linalg.svdvals, matrices)


# ---- Kernels that only some CPUs have

for_the_cpus_kernels = only_on_the_cpu("no other device has these kernels")


def overread(x, result, groups):
    """Adds to each group of `result` what follows an odd group of `x`, times zero."""
    if x.itemsize > 2 or x.shape[1] // groups % 2 == 0:
        return result
    firsts = x.unflatten(1, (groups, -1))[:, 1:, 0]
    extra = F.pad((firsts * 0).flatten(2).sum(2), (0, 1))
    extra = extra.repeat_interleave(result.shape[1] // groups, 1)
    return result + extra.view(extra.shape + (1,) * (result.dim() - 2))


@pytest.fixture
def paired_kernels():
    """Convolutions read low-precision channels in pairs, as on AVX-512. Yields the dtypes seen."""
    real_forward, real_backward = (
        composite_kernel(op.default, DispatchKey.CompositeExplicitAutograd)
        for op in (aten.convolution, aten.convolution_backward)
    )
    seen = set()

    def forward(x, *rest):
        seen.add(x.dtype)
        return overread(x, real_forward(x, *rest), rest[-1])

    def backward(grad, *rest):
        seen.add(grad.dtype)
        of_input, *others = real_backward(grad, *rest)
        groups, wanted = rest[-2:]
        return overread(grad, of_input, groups) if wanted[0] else None, *others

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("convolution", forward, "CPU")
        library.impl("convolution_backward", backward, "CPU")
        yield seen


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("name", layers.CONVOLUTIONS)
@for_the_cpus_kernels
def test_channels_read_in_pairs_stay_in_their_example(name, dtype, paired_kernels):
    # Without `widening`, any CPU is treated as one that has the low precision.
    verdict, detail = poison.check_layer(f"convolution, {name}", dtypes=[dtype], ways=["never"])
    assert verdict == Verdict.VECTORIZED, detail


@pytest.mark.parametrize("autocast", [torchext.autocast, torch.autocast])
@for_the_cpus_kernels
def test_autocast_does_not_lower_odd_channels_again(autocast, paired_kernels):
    images, filters = torch.randn(3, 4, 3, 8, 8), torch.randn(3, 3, 3, 3, 3)
    images[1] = torch.nan
    with _shortcuts.taken("never", "widening"), autocast(DEVICE, torch.bfloat16):
        output = vmap(F.conv2d)(images, filters)
    assert output.dtype == torch.bfloat16
    assert output.isnan().flatten(1).any(1).tolist() == [False, True, False]


@pytest.mark.parametrize("in_dims, channels", [((0, 0), 8), ((0, None), 8), ((None, 0), 5)])
def test_what_cannot_leak_keeps_its_precision(in_dims, channels, paired_kernels):
    shapes = (2, channels, 6, 6), (16, channels, 3, 3)
    x, w = (torch.randn((3,) * (dim == 0) + s).bfloat16() for s, dim in zip(shapes, in_dims))
    with _shortcuts.taken("never", "widening", "unfolding"):
        vmap(F.conv2d, in_dims)(x, w.requires_grad_()).sum().backward()
        if in_dims[0] == 0:
            vmap(torchext.grad(lambda *a: F.conv2d(*a).sum(), (0, 1)), in_dims)(x, w)
    assert paired_kernels == {torch.bfloat16}


def overread_rows(rows, result):
    """Adds to each row of `result` what follows a row that ends within a tile, times zero."""
    if rows.itemsize > 2 or rows.shape[-1] % 32 == 0:
        return result
    following = F.pad(rows.flatten(0, -2)[1:, 0] * 0, (0, 1))
    return result + following.view(*rows.shape[:-1], 1)


@pytest.fixture
def tiled_kernels():
    """Products read low-precision rows in tiles of 32, as on AMX. Yields the dtypes seen."""
    seen = set()

    def product(a, b):
        seen.add(a.dtype)
        exact = (a.double().unsqueeze(-1) * b.double().unsqueeze(-3)).sum(-2)
        return overread_rows(a, exact.to(a.dtype))

    def convolution(x, weight, bias, *_):
        rows = product(x.movedim(1, -1).flatten(0, -2), weight.flatten(1).T)
        return rows.unflatten(0, (len(x), -1)).mT.unflatten(2, x.shape[2:]).contiguous()

    with torch.library._scoped_library("aten", "IMPL") as library:
        for name in ("mm", "bmm"):
            library.impl(name, product, "CPU")
        for name in ("addmm", "baddbmm"):
            library.impl(name, lambda self, a, b: self + product(a, b), "CPU")
        library.impl("convolution", convolution, "CPU")
        yield seen


PRODUCTS = {
    "matmul": lambda x, w: x @ w.T,
    "linear": lambda x, w: F.linear(x, w, w[:, 0]),
    "vector": lambda x, w: w @ x[0],
    "stacks": lambda x, w: x[None].bmm(w.T[None]),
    "one tap": lambda x, w: F.conv1d(x.T[None], w[..., None]),
}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("autocast", [torchext.autocast, torch.autocast])
@pytest.mark.parametrize("name", PRODUCTS)
@for_the_cpus_kernels
def test_rows_read_in_tiles_stay_in_their_example(name, autocast, dtype, tiled_kernels):
    x, w = torch.randn(3, 2, 40).to(dtype), torch.randn(32, 40).to(dtype)
    x[1] = torch.nan
    # With `widening` forced, any CPU is treated as one that has AMX.
    with _shortcuts.taken("always", "widening"), autocast(DEVICE, dtype):
        got = vmap(PRODUCTS[name], (0, None))(x, w)
    want = torch.stack([PRODUCTS[name](row.float(), w.float()) for row in x]).to(dtype)
    torch.testing.assert_close(got, want, equal_nan=True)


@pytest.mark.parametrize("width, dtype", [(32, torch.bfloat16), (40, torch.float32)])
@for_the_cpus_kernels
def test_the_gradient_sums_over_the_outputs(width, dtype, tiled_kernels):
    x, w = torch.randn(3, 2, 64).bfloat16().requires_grad_(), torch.randn(width, 64).bfloat16()
    seed = torch.ones(3, 2, width).bfloat16()
    seed[1] = torch.nan
    with _shortcuts.taken("always", "widening"):
        vmap(lambda x: x @ w.T)(x).backward(seed)
    assert x.grad.isnan().flatten(1).any(1).tolist() == [False, True, False]
    assert tiled_kernels == {dtype}


@pytest.mark.parametrize("driver", [None, "gelsy"])
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128], ids=str)
@for_the_cpus_kernels
def test_least_squares_of_deficient_rank(driver, dtype):
    a, b = torch.randn(6, 5, 3, dtype=dtype), torch.randn(6, 5, 2, dtype=dtype)
    a[1::2, :, 0] = 0
    want = torch.linalg.pinv(a) @ b
    a[0, 0, 0] = b[2, 0, 1] = want[0] = want[2, :, 1] = torch.nan
    got = vmap(torch.linalg.lstsq)(a, b, driver=driver)
    torch.testing.assert_close(got.solution, want, equal_nan=True)
    assert got.rank.tolist() == [3, 2] * 3
