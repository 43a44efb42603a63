"""Each family of rules against a loop, for every mix of batched arguments, with gradients."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from devices import asserts_on_a_gpu, only_on_the_cpu
from oracles import check_every_mix, check_map, check_per_sample, floats, gradient, integers, loop
from torch import nn
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from torchext import functional_call, grad, stack_module_state, vmap

pytestmark = pytest.mark.usefixtures("no_loop")


def booleans(*shape):
    return lambda: torch.rand(shape) > 0.5


def put(self, i, j, values):
    return self.clone().index_put_((i, j), values, accumulate=True)


def put_between(self, i, values):
    self = self.clone()
    self[:, i % 1, 1:] = values
    return self


def resize(mode, **options):
    return lambda x: F.interpolate(x, scale_factor=1.5, mode=mode, **options)


def ctc(scores, targets, lengths):
    return F.ctc_loss(scores.log_softmax(-1), targets, lengths + 5, lengths)


CASES = {
    "pointwise": (
        lambda a, b, c: torch.addcmul(a, b, c).clamp(b, None),
        floats(2, 3),
        floats(3),
        floats(),
    ),
    "pointwise in place": (lambda a, b: (a * 1).mul_(b).lerp_(b, 0.5), floats(2, 3), floats(3)),
    "where": (torch.where, booleans(2, 1), floats(3), floats()),
    "reductions": (
        lambda x: (x.sum(), x.mean(-1), x.amax((0, 1), True), x.argmin(), x.var(0)),
        floats(2, 3),
    ),
    "reductions of a scalar": (
        lambda x: (x.sum(0), x.softmax(-1), x.cumsum(0), x.max(0)[0]),
        floats(),
    ),
    "views": (
        lambda x: x.permute(2, 0, 1)[1:, 0].unsqueeze(0).expand(2, -1, -1).flatten(1),
        floats(2, 3, 4),
    ),
    "joins": (
        lambda a, b: (torch.cat([a, b], -1), torch.stack([a, b], 1)),
        floats(2, 3),
        floats(2, 3),
    ),
    "addmm": (
        lambda c, a, b: torch.addmm(c, a, b, beta=2, alpha=3),
        floats(4),
        floats(2, 3),
        floats(3, 4),
    ),
    "matmul": (torch.matmul, floats(2, 1, 2, 3), floats(2, 3, 4)),
    "outer product": (torch.mm, floats(2, 1), floats(1, 4)),
    "matrix and vector": (lambda m, v: (m @ v, v @ v), floats(2, 3), floats(3)),
    "convolution": (F.conv2d, floats(2, 2, 4, 4), floats(3, 2, 2, 2), floats(3)),
    "grouped convolution": (
        lambda x, w: F.conv1d(x, w, None, 2, 1, 2, 2),
        floats(2, 4, 7),
        floats(6, 2, 2),
    ),
    "wide convolution": (
        lambda x, w: F.conv2d(x, w, None, (2, 1), (1, 0), (1, 2)),
        floats(2, 2, 4, 4),
        floats(12, 2, 3, 2),
    ),
    "wide convolution 1d": (
        lambda x, w: F.conv1d(x, w, None, 2, 1),
        floats(1, 2, 6),
        floats(6, 2, 3),
    ),
    "wide convolution 3d": (F.conv3d, floats(1, 1, 3, 3, 3), floats(8, 1, 2, 2, 2)),
    "pooling many channels": (
        lambda x: F.max_pool2d(x, 3, 2, 1, return_indices=True),
        floats(3, 8, 16, 16),
    ),
    "transposed convolution": (F.conv_transpose2d, floats(2, 3, 3), floats(2, 3, 2, 2), floats(3)),
    "pooling": (
        lambda x: (F.max_pool2d(x, 2), F.avg_pool2d(x, 2), F.adaptive_avg_pool2d(x, 3)),
        floats(2, 2, 4, 4),
    ),
    "layer_norm": (lambda x, w, b: F.layer_norm(x, (3,), w, b), floats(2, 3), floats(3), floats(3)),
    "group_norm": (lambda x, w, b: F.group_norm(x, 2, w, b), floats(2, 4, 3), floats(4), floats(4)),
    "batch_norm": (
        lambda x, w: F.batch_norm(x, None, None, w, training=True),
        floats(3, 2, 2),
        floats(2),
    ),
    "cross_entropy": (
        lambda x, y: F.cross_entropy(x, y, ignore_index=3),
        floats(6, 4),
        integers(3, 6),
    ),
    "nll_loss2d": (
        lambda x, y: F.nll_loss(x, y, reduction="sum"),
        floats(2, 3, 2, 2),
        integers(3, 2, 2, 2),
    ),
    "mse_loss": (F.mse_loss, floats(2, 3), floats(2, 3)),
    "ctc_loss": (ctc, floats(8, 2, 4), integers(4, 2, 3, low=1), integers(4, 2, low=1)),
    "index": (
        lambda x, i, j: (x[i, :, j], x[:, i, j], x[:, i]),
        floats(3, 3, 3),
        integers(3, 2, low=-3),
        integers(3, 2, 1),
    ),
    "index_put": (put, floats(3, 3, 2), integers(3, 2), integers(3, 4, 1), floats(2)),
    "index_put between slices": (put_between, floats(2, 3, 3), integers(3, 1), floats(1, 2)),
    "gather": (
        lambda x, i: (x.gather(1, i), x.index_select(1, i[0])),
        floats(2, 3),
        integers(3, 2, 4),
    ),
    "scatter": (
        lambda x, i, s: x.scatter_add(1, i, s).index_add(0, i[:, 0] % 2, s),
        floats(2, 3),
        integers(3, 2, 3),
        floats(2, 3),
    ),
    "index_fill": (lambda x, i, v: x.index_fill(1, i, v), floats(2, 4), integers(4, 3), floats()),
    "index_fill from the end": (
        lambda x, i: x.index_fill(1, i, 7),
        floats(2, 4),
        integers(4, 2, low=-4),
    ),
    "embedding": (F.embedding, integers(4, 2, 3), floats(4, 2)),
    "embedding, padded and scaled": (
        lambda i, w: F.embedding(i, w, 1, scale_grad_by_freq=True),
        integers(3, 6),
        floats(3, 2),
    ),
    **{
        f"embedding_bag {mode}": (
            lambda i, w, mode=mode: F.embedding_bag(i, w, mode=mode, padding_idx=0),
            integers(5, 2, 3),
            floats(5, 2),
        )
        for mode in ("sum", "mean", "max")
    },
    "grid_sample": (
        lambda x, g: F.grid_sample(x, g / 2, align_corners=False),
        floats(2, 1, 3, 3),
        floats(2, 2, 2, 2),
    ),
    "grid_sample 3d": (
        lambda x, g: F.grid_sample(x, g / 2, align_corners=True),
        floats(1, 2, 2, 2, 2),
        floats(1, 2, 1, 2, 3),
    ),
    "im2col and back": (lambda x: F.fold(F.unfold(x, 2), 3, 2), floats(2, 3, 3)),
    "pixel shuffles": (
        lambda x: F.pixel_unshuffle(F.pixel_shuffle(x, 2).sin(), 4),
        floats(1, 4, 2, 2),
    ),
    **{
        f"{mode} padding {n}d": (
            lambda x, mode=mode, n=n: F.pad(x, (1, 2) * n, mode),
            floats(2, *[3] * n),
        )
        for mode, n in itertools.product(("constant", "reflect", "replicate"), (1, 2, 3))
    },
    **{
        mode: (resize(mode), floats(1, 2, 3, 3))
        for mode in ("nearest", "nearest-exact", "bilinear", "bicubic")
    },
    **{
        f"{mode} aa": (resize(mode, antialias=True), floats(1, 2, 3, 3))
        for mode in ("bilinear", "bicubic")
    },
    "linear": (resize("linear"), floats(2, 2, 3)),
    "trilinear": (resize("trilinear"), floats(1, 1, 2, 2, 2)),
    "solve": (torch.linalg.solve, floats(3, 3), floats(3)),
    "solve, square by chance": (torch.linalg.solve, floats(3, 3), floats(3, 3)),
    "fft": (lambda x: torch.view_as_real(torch.fft.rfft2(x)), floats(2, 4)),
    "sorting": (
        lambda x, v: (x.sort()[0], torch.searchsorted(x.sort()[0], v.contiguous())),
        floats(2, 4),
        floats(2, 2),
    ),
    "channels_last": (
        lambda x: x.contiguous(memory_format=torch.channels_last).permute(0, 2, 3, 1).view(-1),
        floats(2, 3, 2, 2),
    ),
}


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_family(case):
    check_every_mix(*case)


@pytest.mark.parametrize("classes", [4, -1])
def test_one_hot(classes):
    check_map(lambda y: F.one_hot(y, classes), torch.tensor([[3, 0], [1, 3]]))


def test_one_hot_of_nothing():
    check_map(lambda y: F.one_hot(y, 4), torch.zeros(2, 0, dtype=torch.long))
    assert vmap(lambda y: F.one_hot(y, 4))(torch.zeros(0, 2, dtype=torch.long)).shape == (0, 2, 4)


DTYPES = [
    torch.bool,
    torch.uint8,
    torch.int64,
    torch.float16,
    torch.float32,
    torch.float64,
    torch.complex64,
]


@pytest.mark.parametrize(
    "op", [torch.add, torch.mul, torch.div, torch.eq, lambda a, b: torch.where(a == a, a, b)]
)
def test_a_scalar_example_promotes_as_a_scalar(op):
    for left, right, shape in itertools.product(DTYPES, DTYPES, [(), (2,)]):
        if {left, right} == {torch.float16, torch.complex64}:
            continue  # That would be complex32, which few kernels have.
        a = torch.tensor([[3, 44], [5, 1]])[(slice(None), 0)[: 2 - len(shape)]].to(left)
        b = torch.tensor([300, 7]).to(right)
        for in_dims in [(0, 0), (0, None), (None, 0)]:
            args = [x if dim == 0 else x[0] for x, dim in zip((a, b), in_dims)]
            check_map(op, *args, in_dims=in_dims)
            check_map(lambda x, y: op(y, x), *args, in_dims=in_dims)


def test_a_half_tensor_is_scaled_by_a_float_that_half_cannot_hold():
    check_map(torch.mul, torch.full((2, 3), 1e-3, dtype=torch.float16), torch.tensor([1e5, 2e5]))


INF, NAN = torch.inf, torch.nan
EDGES = {
    "bag with a NaN": (
        lambda table: F.embedding_bag(torch.tensor([[0, 1]]), table, mode="max"),
        torch.tensor([[[NAN, NAN], [1.0, -1.0]]] * 2),
    ),
    "boolean addr": (
        torch.addr,
        *(torch.ones(2, *shape, dtype=torch.bool) for shape in ((2, 2), (2,), (2,))),
    ),
    "scaled boolean addr": (
        lambda *args: torch.addr(*args, beta=0, alpha=2),
        *(torch.ones(2, *shape, dtype=torch.bool) for shape in ((2, 2), (2,), (2,))),
    ),
    "integer addmv": (
        lambda *args: torch.addmv(*args, alpha=2.0, beta=3.0),
        *(torch.ones(2, *shape, dtype=torch.long) for shape in ((2,), (2, 2), (2,))),
    ),
    "isin a wider number": (
        torch.isin,
        torch.full((2, 3), 0.1),
        torch.tensor([0.1, 0.2], dtype=torch.float64),
    ),
}


@pytest.mark.parametrize("case", EDGES.values(), ids=EDGES)
def test_edge_values_and_dtypes(case):
    check_map(*case)


@pytest.mark.parametrize("func", [torch.median, lambda x: torch.logaddexp(x[1], x[0])])
def test_gradients_at_infinity(func):
    x = torch.tensor([[1, INF, INF], [3, 1, 2]])
    assert_close(vmap(grad(func))(x), loop(gradient(func))(x))


@pytest.mark.parametrize("unique", [torch.unique, torch.unique_consecutive])
def test_unique_passes_gradients_to_what_it_keeps(unique):
    x = torch.randn(2, 3, requires_grad=True)
    vmap(lambda row: unique(row).square().sum())(x).sum().backward()
    assert_close(x.grad, 2 * x.detach())


def test_a_permutation_too_long_for_its_dtype():
    with pytest.raises(RuntimeError, match="too large"):
        vmap(lambda _: torch.randperm(300, dtype=torch.int8), randomness="different")(torch.ones(2))


OUT_OF_RANGE = {
    "id past the table": (F.embedding, torch.tensor([[4], [0]]), torch.randn(2, 4, 2)),
    "negative id": (F.embedding, torch.tensor([[0], [-1]]), torch.randn(2, 4, 2)),
    "id past the bag's table": (
        F.embedding_bag,
        torch.tensor([[[4]], [[0]]]),
        torch.randn(2, 4, 2),
    ),
    "index": (lambda x, i: x[i], torch.randn(2, 3), torch.tensor([[3], [0]])),
    "negative index_select": (
        lambda x, i: x.index_select(0, i),
        torch.randn(2, 3),
        torch.tensor([[0], [-1]]),
    ),
    "index_fill": (
        lambda x, i: x.index_fill(0, i, 1),
        torch.randn(2, 3),
        torch.tensor([[0], [-4]]),
    ),
    "take": (torch.take, torch.randn(2, 3), torch.tensor([[3], [0]])),
    "class": (lambda y: F.one_hot(y, 3), torch.tensor([3, 0])),
    "negative class": (lambda y: F.one_hot(y, 3), torch.tensor([0, -1])),
    "target": (F.nll_loss, torch.randn(2, 3), torch.tensor([3, 0])),
}
REFUSED = {
    "dimension": (lambda x: x.sum(-2), torch.randn(2, 3)),
    "rank of a product": (torch.mm, torch.randn(2, 2), torch.randn(2, 2, 2)),
    "rank of a matrix": (torch.linalg.inv, torch.eye(2)),
    "rank of a triangle": (torch.tril, torch.eye(2)),
    "padding a missing dimension": (lambda x: F.pad(x, (1, 1, 1, 1)), torch.randn(2, 3)),
    "growing in place": (lambda x: x.clone().add_(torch.ones(2, 3)), torch.randn(2, 3)),
    "copying too much": (lambda x: x.clone().copy_(torch.ones(2, 3)), torch.randn(2, 3)),
    "normalized shape": (lambda x: F.layer_norm(x, (2, 3)), torch.randn(2, 3)),
    "pooling a vector": (lambda x: F.max_pool2d(x, 1), torch.randn(2, 3, 3)),
    "singular": (torch.linalg.inv, torch.stack([torch.eye(2), torch.zeros(2, 2)])),
    "mask shape": (lambda x, m: x[m], torch.randn(2, 3), torch.ones(2, 2, dtype=torch.bool)),
    "ambiguous truth": (lambda x: x if x else -x, torch.ones(2, 2)),
    "empty input size": (
        lambda g: torch.ops.aten.upsample_nearest1d_backward(g, [2], []),
        torch.ones(2, 1, 1, 2),
    ),
    "gradient of convolving a number": (
        lambda x: torch.ops.aten.convolution_backward(
            x, x, torch.ones(1, 1, 1), None, [1], [0], [1], False, [0], 1, [True] * 3
        ),
        torch.ones(2),
    ),
}


@pytest.mark.parametrize(
    "name", [*REFUSED, *(pytest.param(x, marks=asserts_on_a_gpu) for x in OUT_OF_RANGE)]
)
def test_what_a_loop_refuses_is_refused(name):
    func, *args = (REFUSED | OUT_OF_RANGE)[name]
    for mapper in (loop, vmap):
        with pytest.raises((RuntimeError, IndexError, ValueError)) as caught:
            mapper(func)(*args)
        assert "INTERNAL ASSERT" not in str(caught.value)


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.names.append(op._opname)
        return op(*args, **(kwargs or {}))


@pytest.mark.parametrize("mask_shape", [(3, 3), (2, 1, 3, 3)])
@only_on_the_cpu("no other device has a fused kernel for float64")
def test_attention_keeps_its_fused_kernel(mask_shape):
    def attend(q, k, mask):
        return F.scaled_dot_product_attention(
            q.contiguous(), k.contiguous(), k.cos(), mask | torch.eye(3).bool()
        )

    check_every_mix(attend, floats(2, 2, 3, 4), floats(2, 2, 3, 4), booleans(*mask_shape))
    q, mask = torch.randn(5, 2, 2, 3, 4), torch.rand(5, *mask_shape) > 0.5
    with Recorder() as recorder:
        vmap(grad(lambda q, mask: attend(q, q, mask).sum()))(q, mask)
    fused = [name for name in recorder.names if "flash" in name]
    assert fused == [
        f"_scaled_dot_product_flash_attention_for_cpu{end}" for end in ("", "_backward")
    ]


RECURRENT = {
    "lstm": lambda: nn.LSTM(2, 3, 2, bidirectional=True),
    "projected lstm": lambda: nn.LSTM(2, 3, proj_size=2, bias=False, batch_first=True),
    "gru": lambda: nn.GRU(2, 3, 2),
    "rnn": lambda: nn.RNN(2, 3, nonlinearity="relu", bidirectional=True),
}


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("make", RECURRENT.values(), ids=RECURRENT)
def test_recurrent_layers(make):
    net, x = make().double(), torch.randn(3, 4, 2, 2, dtype=torch.float64)

    def packed(call, sequences):
        output = call(nn.utils.rnn.pack_padded_sequence(sequences, [2, 4], enforce_sorted=False))[0]
        return nn.utils.rnn.pad_packed_sequence(output)[0].sin().sum()

    check_per_sample(net, lambda call, s: call(s)[0].sin().sum(), x)
    check_per_sample(net, packed, x)
    members = [make().double() for _ in range(2)]
    got = vmap(lambda p: functional_call(net, p, (x[0],)))(stack_module_state(members)[0])
    assert_close(got[0], torch.stack([member(x[0])[0] for member in members]))


def test_an_encoder_on_its_fast_path():
    layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True).eval()
    padding = torch.tensor([[False, False, True], [False] * 3])
    with torch.no_grad():
        check_map(lambda x: layer(x, src_key_padding_mask=padding), torch.randn(3, 2, 3, 4))
        check_map(lambda x: layer.self_attn(x, x, x), torch.randn(3, 2, 3, 4))


def by_expert(counts):
    """Where the groups of 8 rows end."""
    return torch.cat([counts.sort().values, counts.new_full((1,), 8)]).int()


# The shapes of the two matrices: rows, the sum, or columns are divided among three experts.
@pytest.mark.parametrize("shapes", [((8, 4), (3, 4, 12)), ((4, 8), (8, 12)), ((3, 12, 4), (4, 8))])
def test_grouped_products(shapes):
    def f(a, b, counts):
        return torch._grouped_mm(
            a.float().contiguous(), b.float().contiguous(), by_expert(counts)
        ).sin()

    def whole(shape):
        # The kernel has no float64. Sums of these are exact in any order.
        return lambda: torch.randint(-3, 4, shape).float()

    check_every_mix(f, *map(whole, shapes), lambda: torch.randint(9, (2,)))
