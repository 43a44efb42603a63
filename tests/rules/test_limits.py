"""A batch that is too large for its kernel runs in pieces."""

import math

import pytest
import torch
import torch.nn.functional as F
from devices import only_on_the_cpu
from oracles import check_every_mix, check_map, floats, gradient, loop
from sweeps import modes, samples
from sweeps.verdicts import Verdict
from torch._subclasses import FakeTensorMode
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import torchext
from torchext import _shortcuts, example_grads, grad, vmap

aten = torch.ops.aten
GRID, INT32 = 65535, 2**31 - 1


class Calls(TorchDispatchMode):
    """The arguments and results of each call of the operators whose names hold `word`."""

    def __init__(self, word):
        super().__init__()
        self.word, self.seen = word, []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if self.word in op._opname:
            self.seen.append((args, result))
        return result


WORDS = "pool pad interpolate upsample conv group_norm layer_norm attention ctc nll eig chol cdist"
LIMITED = [name for name in samples.operators() if any(word in name for word in WORDS.split())]


@pytest.mark.parametrize("name", LIMITED)
def test_torchs_samples_an_example_at_a_time(name):
    for mode in ("vmap", "vmap(grad)", "backward"):
        with _shortcuts.with_limits_of(1):
            verdict, detail = modes.check_operator(torchext, mode, samples.operators()[name], 3)
        # The size of its workspace depends on a piece's longest target.
        assert verdict <= (Verdict.LOOPS if "ctc" in name else Verdict.VECTORIZED), (
            f"{mode}: {detail}"
        )


def attend(query, keys, mask):
    return F.scaled_dot_product_attention(
        query.contiguous(), *[keys.contiguous()] * 2, mask.detach()
    )


# With the limit that leaves pieces of two examples and one.
UNEVEN = {
    "group_norm": (lambda x, w: F.group_norm(x, 2, w), [(2, 4, 3), (4,)], 4),
    "convolution": (F.conv1d, [(2, 2, 5), (2, 2, 3)], 40),
    "reflection_pad1d": (lambda x: F.pad(x, (1, 2), "reflect"), [(2, 1, 3)], 24),
    "eigh": (lambda x: torch.linalg.eigvalsh(x + x.mT), [(2, 3, 3)], 4),
}


@pytest.mark.parametrize("name", UNEVEN)
def test_uneven_pieces(name, no_loop):
    function, shapes, most = UNEVEN[name]
    with _shortcuts.with_limits_of(most):
        check_every_mix(function, *(floats(*shape) for shape in shapes))
        with Calls(name) as calls:
            vmap(function)(*(floats(3, *shape)() for shape in shapes))
    assert len(calls.seen) == 2


def test_results_keep_their_layout(no_loop):
    def merged(query, keys, mask):
        return attend(query.transpose(1, 2), keys, mask).transpose(1, 2).flatten(2)

    with _shortcuts.with_limits_of(4):
        check_every_mix(merged, floats(2, 3, 2, 4), floats(2, 2, 3, 4), floats(3, 3))
    with _shortcuts.with_limits_of(70):
        pixels, filters = torch.randn(5, 1, 4, 4, 2).movedim(-1, 2), torch.randn(2, 2, 3, 3)
        check_map(lambda x: F.conv2d(x, filters).permute(0, 2, 3, 1).view(-1), pixels)
        images = torch.randn(3, 2, 4, 4, 3).movedim(-1, 2)
        assert vmap(lambda x: F.avg_pool2d(x, 2))(images).movedim(2, -1).is_contiguous()


def test_inside_another_vmap_and_a_branch(no_loop):
    def function(x):
        return F.group_norm(x, 2) if x.sum() > 0 else F.avg_pool1d(x, 3, 1, 1)

    xs = floats(3, 5, 1, 4, 3)()
    with _shortcuts.with_limits_of(4):
        check_map(function, xs.flatten(0, 1))
        assert_close(vmap(vmap(function))(xs), loop(loop(function))(xs))


@pytest.mark.parametrize("most", [2, 7])
def test_experts(most, each_way, no_loop):
    def loss(weights, x):
        return torch._grouped_mm(x, weights, ends).contiguous().sin().sum()

    def by_hand(weights, x):
        return (x[:, None] @ weights[[0, 2, 2, 2]]).sin().sum()

    ends = torch.tensor([1, 1, 4], dtype=torch.int32)
    weights, xs = torch.randn(3, 8, 8), torch.randn(5, 4, 8)
    want = loop(gradient(by_hand), (None, 0))(weights, xs)
    with _shortcuts.with_limits_of(most):
        grads = example_grads(loss, (None, 0))(weights, xs)
        assert_close((grads.dense(), grads.sum()), (want, want.sum(0)))
        assert_close(grads.dot(weights), (want * weights).sum((1, 2, 3)))
        with Calls("_grouped_mm") as calls:
            assert_close(vmap(grad(loss))(weights.expand(5, -1, -1, -1), xs), want)
    assert max(len(args[2]) for args, _ in calls.seen) <= most


def efficient(x):
    return aten._scaled_dot_product_efficient_attention(x, x, x, None, True)[0]


def sequences(args, _):
    return len(args[0])


def elements(args, result):
    return max(args[0].numel(), result.numel())


# A function, the batch's shape, what to measure in each call of its kernel, and the most of that.
AT_FULL_SIZE = {
    "efficient_attention": (efficient, (8, 9000, 1, 4, 8), sequences, GRID),
    "reflection_pad1d": (lambda x: F.pad(x, (1, 1), "reflect"), (8, 9000, 1, 4), sequences, GRID),
    "group_norm": (lambda x: F.group_norm(x, 32), (2048, 1, 64, 4), lambda args, _: args[6], GRID),
    "avg_pool2d": (lambda x: F.avg_pool2d(x, 2), (9, 1, 60, 2048, 2048), elements, INT32),
    "reflection_pad2d": (
        lambda x: F.pad(x, [999] * 4, "reflect"),
        (9, 1, 30, 1000, 1000),
        elements,
        INT32,
    ),
    "upsample_nearest2d": (
        lambda x: aten.upsample_nearest2d(x, [4096] * 2),
        (9, 1, 16, 8, 8),
        elements,
        INT32,
    ),
    "convolution": (
        lambda x: F.conv2d(x, x.new_empty(64, 1, 1, 1)),
        (9, 1, 1, 2048, 2048),
        elements,
        INT32,
    ),
}


@only_on_the_cpu("its tensors are fake")
@pytest.mark.parametrize("name", AT_FULL_SIZE)
def test_the_real_limits(name):
    function, shape, measure, most = AT_FULL_SIZE[name]
    with FakeTensorMode(), Calls(name) as calls:
        vmap(function)(torch.empty(shape, device="cuda"))
    sizes = [measure(*call) for call in calls.seen]
    assert max(sizes) <= most and len(sizes) == math.ceil(sum(sizes) / most) == 2
