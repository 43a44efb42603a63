import pytest
import torch
import torch.nn.functional as F
from devices import DEVICE
from expecttest import assert_expected_inline
from oracles import check_per_sample, gradient, loop, message_of, parameters_of
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

import torchext
from torchext import clipped_grad, functional_call, grad, vmap
from torchext.gradients.factors.deferred import Deferred
from torchext.gradients.factors.factored import Factored
from torchext.gradients.factors.terms import Product

pytestmark = pytest.mark.usefixtures("no_loop")


def by_loop(loss, max_norm, params, *batches):
    in_dims = (None, *[0] * len(batches))
    grads = loop(gradient(loss), in_dims)(params, *batches)
    norms = torch.cat([g.flatten(1) for g in grads.values()], 1).norm(dim=1)
    scales = (max_norm / norms).clamp(max=1)
    total = {name: torch.tensordot(scales, g, 1) for name, g in grads.items()}
    return total, norms, loop(loss, in_dims)(params, *batches)


def check(loss, params, *batches, **options):
    # The median norm, so that some examples are clipped and some are not.
    max_norm = by_loop(loss, 1, params, *batches)[1].median().item()
    in_dims = (None, *[0] * len(batches))
    got = clipped_grad(loss, max_norm, in_dims, return_details=True, **options)(params, *batches)
    assert_close(got, by_loop(loss, max_norm, params, *batches))
    assert all(type(g) is torch.Tensor for g in got[0].values())


@pytest.fixture
def built(monkeypatch):
    """The shape of each deferred gradient that was built."""
    shapes, build = [], Deferred.build
    monkeypatch.setattr(Deferred, "build", lambda self: shapes.append(self.shape) or build(self))
    return shapes


class TiedTransformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(50, 16, padding_idx=0)
        self.layer = nn.TransformerEncoderLayer(16, 2, 24, dropout=0.0, batch_first=True)

    def forward(self, ids):
        return F.linear(self.layer(self.table(ids)), self.table.weight)


def randn(*shape):
    return torch.randn(shape, dtype=torch.float64)


MODELS = {
    "mlp": lambda: (nn.Sequential(nn.Linear(6, 9), nn.Tanh(), nn.Linear(9, 4)), randn(7, 6)),
    "long sequences": lambda: (nn.Linear(3, 4), randn(7, 20, 3)),
    "cnn": lambda: (
        nn.Sequential(nn.Conv2d(2, 3, 2), nn.Flatten(), nn.Linear(12, 4)),
        randn(7, 2, 3, 3),
    ),
    "lstm": lambda: (nn.LSTM(5, 12, batch_first=True), randn(7, 4, 5)),
    "tied transformer": lambda: (TiedTransformer(), torch.randint(6, (7, 4))),
    "tied transformer, long": lambda: (TiedTransformer(), torch.randint(50, (7, 30))),
}


@pytest.mark.parametrize("make", MODELS.values(), ids=MODELS)
@pytest.mark.parametrize("chunk_size", [None, 3])
def test_models(make, chunk_size):
    net, x = make()

    def loss(params, example):
        output = functional_call(net, params, (example[None],))
        return (output[0] if isinstance(output, tuple) else output).sin().sum()

    check(loss, parameters_of(net.double()), x, chunk_size=chunk_size)


LINEAR_MAPS = {
    "linear": lambda w, x: F.linear(x, w),
    "matrix first": lambda w, x: w @ x.T,
    "vector": lambda w, x: w @ x[0],
    "transposed": lambda w, x: x[:, :8] @ w,
    "einsum": lambda w, x: torch.einsum("oi,ti->to", w, x),
    "by hand": lambda w, x: (w * x[0]).sum(-1),
    "reused": lambda w, x: F.linear(F.linear(x, w).tanh() @ w, w),
    "reshaped": lambda w, x: x[:, :4] @ w.view(4, 18),
}


@pytest.mark.parametrize("use", LINEAR_MAPS.values(), ids=LINEAR_MAPS)
def test_a_linear_map_is_never_built_however_it_is_written(use, built, monkeypatch):
    summed, weighted_sum = [], Factored.weighted_sum
    monkeypatch.setattr(Factored, "weighted_sum", lambda *a: summed.append(1) or weighted_sum(*a))
    check(lambda p, x: use(p["w"], x).sin().sum(), {"w": randn(8, 9)}, randn(5, 2, 9))
    assert summed == [1] and (5, 8, 9) not in built


@pytest.mark.parametrize(
    "use",
    [
        lambda w, x: F.linear(x, w.tanh()),
        lambda w, x: F.linear(x, w) + w.sum(),
        lambda w, x: F.linear(x, w[2:]),
        lambda w, x: F.linear(x, w).sum() + x[:, :4].sum() * (x[:, :4] @ w.view(4, 18)).sum(),
        lambda w, x: x.sum(),
    ],
)
def test_anything_else_is_still_right(use):
    loss, w, x = lambda p, x: use(p["w"], x).sin().sum() + p["b"].sum(), randn(8, 9), randn(5, 2, 9)
    check(loss, {"w": w, "b": randn(2)}, x)


def test_branches(may_loop):
    check(
        lambda p, x: (p["w"] @ (x if x[0] > 0 else -x)).sin().sum(),
        {"w": randn(4, 3)},
        randn(12, 3),
    )


def test_under_other_transforms():
    def loss(p, x):
        return (p["w"] @ x).sin().sum()

    w, x = randn(2, 4, 3), randn(5, 3)
    ours, plain = clipped_grad(loss, 1.5, (None, 0)), lambda p, x: by_loop(loss, 1.5, p, x)[0]
    assert_close(vmap(ours, (0, None))({"w": w}, x), loop(plain, (0, None))({"w": w}, x))
    got = grad(lambda p: ours(p, x)["w"].sum())({"w": w[0]})
    assert_close(got, gradient(lambda p: plain(p, x)["w"].sum())({"w": w[0]}))


def test_under_autocast_the_norms_are_float32():
    net, x = nn.Sequential(nn.Linear(6, 9), nn.Tanh(), nn.Linear(9, 4)), torch.randn(7, 6)

    def loss(params, example):
        return functional_call(net, params, (example,)).float().sin().sum()

    with torchext.autocast(DEVICE, torch.bfloat16):
        got = clipped_grad(loss, 1.0, (None, 0), return_details=True)(parameters_of(net), x)
        grads = loop(gradient(loss), (None, 0))(parameters_of(net), x)
    norms = torch.cat([g.flatten(1) for g in grads.values()], 1).norm(dim=1)
    want = {name: torch.tensordot(1 / norms.clamp(min=1), g, 1) for name, g in grads.items()}
    # The loop rounds each element of its gradients to bfloat16.
    assert_close(got[:2], (want, norms), rtol=2**-8, atol=2**-8)


def test_an_empty_batch_gives_zeros():
    params = {"w": randn(4, 3)}
    clipped = clipped_grad(lambda p, x: (p["w"] @ x).sum(), 1, (None, 0), return_details=True)
    assert_close(clipped(params, randn(0, 3)), ({"w": params["w"] * 0}, randn(0), randn(0)))


def test_a_large_reused_weight_is_one_product_under_plain_vmap_of_grad(built):
    net = nn.RNN(4, 128).double()
    check_per_sample(net, lambda call, x: call(x)[0].sin().sum(), randn(8, 5, 4))
    assert built == [(8, 128, 128)]


@pytest.mark.parametrize("tied", [False, True])
def test_a_large_table_is_built_once_under_plain_vmap_of_grad(tied, built):
    def loss(table, ids):
        hidden = F.embedding(ids, table, padding_idx=3).tanh()
        return (F.linear(hidden, table) if tied else hidden).logsumexp(-1).sum()

    args = randn(8192, 128), torch.randint(6, (4, 5))
    assert_close(vmap(grad(loss), (None, 0))(*args), loop(gradient(loss), (None, 0))(*args))
    assert built == [(4, 8192, 128)]


def double_through_a_view(g):
    g.view(-1).mul_(2)


@pytest.mark.parametrize(
    "hook",
    [double_through_a_view, lambda g: (g.t().mul_(2), g)[1], lambda g: g * g.data.norm()],
    ids=["view", "transpose", "data"],
)
def test_hooks_on_a_gradient_that_is_not_built_yet(hook):
    def loss(weight, x):
        alias = weight.view_as(weight)
        alias.register_hook(hook)
        return F.linear(x, alias).sin().sum()

    args = randn(1024, 128), randn(2, 128)
    assert_close(vmap(grad(loss), (None, 0))(*args), loop(gradient(loss), (None, 0))(*args))


def test_bad_arguments():
    for bad in (0, -1.0, float("nan"), None, True):
        assert "max_norm must be a positive number" in message_of(clipped_grad, abs, bad, (None, 0))
    assert_expected_inline(
        message_of(clipped_grad, abs, 1.0, 0),
        """ValueError: clipped_grad: in_dims must be a tuple that starts with None, for the argument that all examples share, as in (None, 0, 0). It is 0.""",
    )


def test_rows_that_nearly_cancel_are_still_clipped():
    x = torch.full((1, 2, 64), 4096.0)
    x[0, 1] += 0.5
    clipped = clipped_grad(
        lambda w, pair: (pair @ w).diff(dim=0).sum(), 1, (None, 0), return_details=True
    )
    total, norms, _ = clipped(torch.zeros(64, 64), x)
    assert_close((total.norm(), norms), (torch.tensor(1.0), torch.tensor([32.0])))


def check_in_float64(loss, max_norm, w, xs):
    """Against float32 gradients that are clipped in float64, where their squares fit."""
    grads = loop(gradient(loss), (None, 0))(w, xs).double()
    norms = grads.flatten(1).norm(dim=1)
    want = torch.tensordot((max_norm / norms).clamp(max=1), grads, 1)
    total, got, _ = clipped_grad(loss, max_norm, (None, 0), return_details=True)(w, xs)
    unit = want.abs().max()
    assert_close((total / unit).float(), (want / unit).float())
    # Relative alone, as the norms span the range of float32.
    assert_close(got, norms.float(), rtol=1e-5, atol=0)


# The norm then comes from the overlaps of the rows, from building, and from a plain tensor.
@pytest.mark.parametrize(
    ("length", "weight"),
    [(2, lambda w: w), (40, lambda w: w), (2, lambda w: w.flip(0))],
    ids=["short", "long", "built"],
)
@pytest.mark.parametrize(
    ("size", "slope"),
    [(1e20, 0), (1, 0), (1e25, 1), (1e25, 1e-25), (1e-24, 1e18), (1e-30, 1)],
    ids=["huge and flat", "flat", "huge", "opposite", "underflows", "tiny"],
)
def test_one_extreme_example(length, weight, size, slope):
    def loss(w, x):
        return (F.linear(x[0], weight(w)) * x[1]).sum()

    xs = torch.rand(4, 2, length, 8) + 1
    xs[1, 0] *= size
    xs[1, 1] *= slope
    check_in_float64(loss, 1.0, torch.zeros(8, 8), xs)


@pytest.mark.parametrize("length", [2, 40])
def test_huge_rows_that_cancel_do_not_swallow_the_other_examples(length):
    xs = torch.randn(3, length, 8)
    xs[1] = 0
    xs[1, :2] = 2.0**40
    signs = torch.tensor([1.0, -1.0]).repeat(length // 2)
    check_in_float64(lambda w, x: (signs @ (x @ w)).sum(), 1.0, torch.zeros(8, 8), xs)


def test_examples_with_no_gradient_are_not_built(monkeypatch):
    monkeypatch.delattr(Factored, "build")
    xs = torch.randn(6, 8)
    xs[::2] = 0
    check_in_float64(lambda w, x: (w @ x).sin().sum(), 1.0, torch.randn(8, 8), xs)


@pytest.mark.parametrize("max_norm", [1e-30, 1e30, 1e300, float("inf")])
def test_extreme_max_norm(max_norm):
    check_in_float64(lambda w, x: (w @ x).sin().sum(), max_norm, *torch.randn(2, 4, 4))


def test_max_norm_beyond_any_float():
    w, xs = torch.randn(2, 4, 4)
    total = clipped_grad(lambda w, x: (w @ x).sum(), 10**400, (None, 0))(w, xs)
    assert_close(total, xs.sum(0).expand(4, 4))


@pytest.mark.parametrize("mode", ["real", "symbolic"])
@pytest.mark.parametrize("chunk_size", [None, 4])
def test_a_trace_never_leaves_examples_out(mode, chunk_size):
    def loss(p, x):
        return (p["w"] @ x).tanh().square().sum()

    params, xs = {"w": randn(3, 6)}, randn(11, 6)
    clipped = clipped_grad(loss, 1.0, (None, 0), chunk_size=chunk_size)
    traced = make_fx(lambda p, x: clipped(p, x), tracing_mode=mode)(params, randn(9, 6))
    assert_close(traced(params, xs[:9]), by_loop(loss, 1.0, params, xs[:9])[0])
    if mode == "symbolic" and chunk_size is None:
        assert_close(traced(params, xs), by_loop(loss, 1.0, params, xs)[0])
    else:
        with pytest.raises(RuntimeError):
            traced(params, xs)


def test_the_sum_has_a_derivative_beside_an_example_with_no_gradient():
    w, xs = randn(3, 4).requires_grad_(), randn(5, 4)
    xs[0] = 0
    clipped = clipped_grad(lambda w, x: (w @ x).sin().sum(), 1.0, (None, 0))
    assert torch.autograd.gradcheck(lambda w: clipped(w, xs), (w,), check_forward_ad=True)


@pytest.mark.parametrize("chunk_size", [None, 2])
def test_a_bound_for_each_tensor(chunk_size, each_way):
    def loss(p, x):
        return ((p["w"] @ x) * p["b"]).sin().sum(), {"first": x[0]}

    params, xs = {"w": randn(8, 9), "b": randn(8)}, randn(5, 9)
    bounds = {"b": torch.tensor(2.0), "w": 3}
    grads = loop(gradient(lambda p, x: loss(p, x)[0]), (None, 0))(params, xs)
    norms = {name: g.flatten(1).norm(dim=1) for name, g in grads.items()}
    options = {"chunk_size": chunk_size, "return_details": True, "has_aux": True}
    clipped = clipped_grad(loss, bounds, (None, 0), **options)
    for _ in range(2):
        scales = {name: (bounds[name] / norms[name]).clamp(max=1) for name in grads}
        want = {name: torch.tensordot(scales[name], g, 1) for name, g in grads.items()}
        assert_close(clipped(params, xs), (want, norms, *loop(loss, (None, 0))(params, xs)))
        bounds["b"].mul_(0.1)


@pytest.mark.parametrize("chunk_size", [None, 2])
@pytest.mark.parametrize("bad", [torch.inf, torch.nan])
def test_nonfinite(bad, chunk_size, each_way):
    def loss(p, x):
        return F.linear(x, p["w"], p["b"]).square().sum()

    def clipped(nonfinite):
        return clipped_grad(loss, 1, (None, 0), chunk_size=chunk_size, nonfinite=nonfinite)

    params, xs = {"w": randn(8, 9), "b": randn(8)}, randn(5, 9)
    xs[3, 0] = bad
    assert clipped("propagate")(params, xs)["w"].isnan().any()
    assert_close(clipped("drop")(params, xs), by_loop(loss, 1, params, xs[[0, 1, 2, 4]])[0])
    assert_close(clipped("error")(params, xs[:3]), by_loop(loss, 1, params, xs[:3])[0])
    assert message_of(clipped("error"), params, xs) == (
        "RuntimeError: clipped_grad: the gradient of example 3 is not finite. "
        "Pass nonfinite='drop' to leave such examples out."
    )


def test_bad_bounds():
    def message(max_norm, **options):
        return message_of(
            lambda: clipped_grad(lambda p, x: p["w"] * x, max_norm, (None, 0), **options)(
                {"w": randn()}, randn(2)
            )
        )

    bounds = {"v": 1}, {"w": -1}, torch.ones(2), torch.zeros(())
    assert_expected_inline(
        "\n".join([*map(message, bounds), message(1, nonfinite="skip")]),
        """\
ValueError: clipped_grad: max_norm must be one bound, or have the structure of the parameters. It lacks ['w'].
ValueError: clipped_grad: max_norm['w'] must be a positive number, not -1
ValueError: clipped_grad: max_norm must be a positive number, or a real tensor with no dimensions, but is a float32 tensor of shape [2]
RuntimeError: clipped_grad: max_norm must be positive
ValueError: clipped_grad: nonfinite must be one of "propagate", "drop", "error", not 'skip'""",
    )


@pytest.mark.parametrize("precision", ["highest", "high", "medium"])
def test_factors_are_used_where_products_round_them(precision):
    """As TF32 does."""
    left = torch.randn(4, 1, 64) * torch.tensor([[1.0], [-1.0]])
    right = torch.randn(4, 1, 64) + torch.randn(4, 2, 64)
    torch.set_float32_matmul_precision(precision)
    try:
        norms, passed = Factored.product(Product(left, right)).check()
    finally:
        torch.set_float32_matmul_precision("highest")
    assert passed.all()
    assert_close(norms, (left.double().mT @ right.double()).flatten(1).norm(dim=1).float())
