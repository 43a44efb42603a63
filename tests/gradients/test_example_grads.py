"""Every statistic, against the gradients that a loop of plain autograd gives."""

import collections
import warnings

import pytest
import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline
from oracles import loop, message_of, parameters_of
from torch import nn
from torch.testing import assert_close

import torchext
from torchext import _shortcuts, example_grads, functional_call, grad, vmap
from torchext.gradients.factors import blocks, factored, param_grads, terms


def randn(*shape):
    return torch.randn(shape, dtype=torch.float64)


def real(x):
    return torch.view_as_real(x) if x.is_complex() else x


def flat(tree, keep=0):
    return torch.cat([real(x)[..., None].flatten(keep) for x in tree.values()], keep)


def by_loop(loss, params, xs):
    def one(x):
        own = {name: p.detach().clone().requires_grad_() for name, p in params.items()}
        grads = torch.autograd.grad(loss(own, x), list(own.values()), materialize_grads=True)
        return dict(zip(own, (g.to_dense() for g in grads)))

    return loop(one)(xs)


def check(loss, params, xs, **tolerance):
    want, compute = by_loop(loss, params, xs), example_grads(loss, (None, 0))
    grads = compute(params, xs)
    wide = grads.norms().dtype
    rows, weights = flat(want, 1).to(wide), torch.randn(len(xs), dtype=wide)
    like = {name: torch.randn_like(p) for name, p in params.items()}

    def same(got, want):
        assert_close(got, want, check_dtype=False, **tolerance)

    assert len(grads) == len(xs)
    same(grads.losses, loop(loss, (None, 0))(params, xs))
    same(grads.dense(), want)
    same(grads.norms(), rows.norm(dim=1))
    same(grads.norms(per_tensor=True), {k: flat({k: g}, 1).norm(dim=1) for k, g in want.items()})
    same(flat(grads.sum()), rows.sum(0))
    same(flat(grads.sum(weights)), weights @ rows)
    same(grads.square_sum(), {name: g.abs().square().sum(0) for name, g in want.items()})
    same(grads.dot(like), rows @ flat(like).to(wide))
    same(grads.gram(), rows @ rows.T)
    same(grads.gram(compute(params, xs[1:3])), rows @ rows[1:3].T)
    # A loss that is linear in the parameters has any gradient that we give it.
    linear = example_grads(lambda p, g: flat(p) @ flat(g), (None, 0))
    for size in (3, 64):
        same(grads.project(size, seed=5), linear(params, want).project(size, seed=5))


class Tied(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.table = nn.Embedding(30, 12, **options)
        self.mix = nn.Linear(12, 12)

    def forward(self, ids):
        return F.linear(self.mix(self.mix(self.table(ids)).tanh()), self.table.weight)


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.rare, self.unused = (nn.Linear(9, 9) for _ in range(3))

    def forward(self, x):
        x = self.first(x)
        if x[0, 0] > 0:
            x = self.rare(x).tanh()
        while x.norm() > 1:
            x = self.first(x) / 2
        return x


class Ragged(Branching):
    def forward(self, x):
        rows = self.first(x[0][x[0, :, 0] > 0])
        return self.rare(rows) if len(rows) > 1 else rows


MODELS = {
    "mlp": lambda: (nn.Sequential(nn.Linear(6, 9), nn.Tanh(), nn.Linear(9, 4)), randn(7, 6)),
    "short sequences": lambda: (nn.Linear(16, 12), randn(7, 2, 16)),
    "long sequences": lambda: (nn.Linear(3, 4), randn(7, 20, 3)),
    "conv1d": lambda: (nn.Conv1d(6, 8, 3, dilation=2, padding=1), randn(7, 6, 5)),
    "conv2d": lambda: (
        nn.Sequential(nn.Conv2d(2, 8, (3, 2), (2, 1), 1), nn.GroupNorm(2, 8), nn.Conv2d(8, 9, 3)),
        randn(7, 2, 5, 4),
    ),
    "conv to one pixel": lambda: (nn.Conv2d(3, 8, 3), randn(7, 3, 3, 3)),
    "conv3d": lambda: (nn.Conv3d(2, 4, 2), randn(7, 2, 3, 3, 2)),
    "transposed conv": lambda: (nn.ConvTranspose2d(4, 6, 3, 2, 1), randn(7, 4, 2, 3)),
    "grouped conv": lambda: (nn.Conv2d(4, 6, 2, groups=2), randn(7, 4, 3, 3)),
    "lstm": lambda: (nn.LSTM(5, 12, batch_first=True), randn(7, 3, 5)),
    "gru": lambda: (nn.GRU(5, 12, batch_first=True, bidirectional=True), randn(7, 3, 5)),
    "table": lambda: (nn.Embedding(30, 6, padding_idx=1), torch.randint(4, (7, 5))),
    "sparse table": lambda: (nn.Embedding(30, 6, sparse=True), torch.randint(4, (7, 5))),
    "tied": lambda: (Tied(padding_idx=0), torch.randint(5, (7, 3))),
    "branches": lambda: (Branching(), 3 * randn(9, 9)),
    "ragged": lambda: (Ragged(), randn(12, 4, 9)),
}


def loss_of(net):
    def loss(params, example):
        output = functional_call(net, params, (example[None],))
        return (output[0] if isinstance(output, tuple) else output).sin().sum()

    return loss


@pytest.mark.parametrize("make", MODELS.values(), ids=MODELS)
def test_models(make, each_way, may_loop):
    net, xs = make()
    check(loss_of(net), parameters_of(net.double()), xs)


@pytest.mark.parametrize("make", MODELS.values(), ids=MODELS)
def test_models_a_few_elements_at_a_time(make, monkeypatch, may_loop):
    for module in (blocks, factored, terms):
        monkeypatch.setattr(module, "scratch", lambda _: 16)
    net, xs = make()
    with _shortcuts.taken("always", "deferral"), _shortcuts.without_rejoining():
        check(loss_of(net), parameters_of(net.double()), xs)


def test_experts(each_way, no_loop):
    def loss(p, x):
        ends = torch.stack([(x[:, 0] < limit).sum() for limit in (-0.5, 0.5, torch.inf)]).int()
        hidden = torch._grouped_mm(x, p["up"].mT, ends).tanh()
        return torch._grouped_mm(hidden, p["down"], ends).sin().sum()

    params = {"up": torch.randn(3, 12, 8) / 3, "down": torch.randn(3, 12, 4) / 3}
    # The kernel has no float64, and a Gram matrix sums hundreds of terms.
    check(loss, params, torch.randn(6, 4, 8), rtol=1e-4, atol=1e-4)


def test_complex_scalar_and_empty_parameters(each_way):
    params = {"w": torch.randn(3, 4, dtype=torch.complex128), "s": randn(), "none": randn(0, 2)}
    check(lambda p, x: (p["w"] @ (x + 1j)).abs().sum() * p["s"], params, randn(5, 4))


def test_low_precision_is_rounded_as_in_a_loop(each_way):
    params, xs = {"w": torch.ones(8, 8).bfloat16()}, torch.randint(30, (5, 2, 3, 8)).bfloat16()

    def loss(p, x):
        return (F.linear(x[0], p["w"]) * x[1]).sum()

    grads, rows = example_grads(loss, (None, 0))(params, xs), flat(by_loop(loss, params, xs), 1)
    assert_close(grads.gram(), rows.float() @ rows.float().T)
    assert_close(flat(grads.square_sum()), rows.float().square().sum(0).bfloat16())


def test_a_read_after_dropout(each_way, may_loop):
    def loss(p, x):
        kept = F.dropout(x)
        return (p["w"] @ (kept if kept.sum() > 0 else -kept)).sin().sum(), kept

    params = {"w": randn(9, 8)}
    grads = example_grads(loss, (None, 0), has_aux=True, randomness="different")(
        params, randn(12, 8)
    )
    signed = grads.aux * torch.where(grads.aux.sum(1, keepdim=True) > 0, 1, -1)
    assert_close(grads.dense(), by_loop(lambda p, x: (p["w"] @ x).sin().sum(), params, signed))


def test_it_is_a_value(each_way):
    w, xs = randn(9, 8), randn(5, 8)
    grads = example_grads(lambda w, x: (w @ x).sin().sum(), (None, 0))(w, xs)
    before = grads.dense().clone(), grads.norms().clone()
    for tensor in (w, xs, grads.dense(), grads.norms(), grads.norms(per_tensor=True)):
        tensor.zero_()
    assert_close((grads.dense(), grads.norms()), before)


def test_an_empty_batch(each_way):
    grads = example_grads(lambda w, x: (w @ x).sum(), (None, 0))(randn(4, 3), randn(0, 3))
    assert_close((grads.sum(), grads.square_sum()), [0 * randn(4, 3)] * 2)
    shapes = [x.shape for x in (grads.norms(), grads.gram(), grads.project(2), grads.dense())]
    assert shapes == [(0,), (0, 0), (0, 2), (0, 4, 3)]


def test_a_projection_keeps_inner_products_on_average():
    grads = example_grads(lambda w, x: (w @ x).sin().sum(), (None, 0))(randn(5, 6), randn(3, 6))
    sketches = torch.stack([grads.project(8, seed=seed) for seed in range(1500)])
    products = sketches @ sketches.mT
    errors = (products.mean(0) - grads.gram()) / (products.std(0) / len(products) ** 0.5)
    assert errors.abs().max() < 4


def test_the_projection_of_a_seed_never_changes():
    """Users store projections, and compare them with later ones."""
    grads = example_grads(lambda p, x: (p["w"] * x).sum(), (None, 0))
    sketch = grads({"w": torch.zeros(2, 3)}, 2.0 ** torch.arange(6).view(1, 2, 3)).project(
        4, seed=1
    )
    assert_expected_inline(str(sketch.tolist()), """[[0.0, -8.0, -1.0, 0.0]]""")


def test_under_other_transforms():
    def norms(w, xs):
        return example_grads(lambda w, x: (w @ x).sin().sum(), (None, 0))(w, xs).norms()

    def by_hand(w, xs):
        return (xs @ w.T).cos().norm(dim=1) * xs.norm(dim=1)

    ws, xs = randn(2, 4, 3), randn(5, 3)
    for transform in (lambda f: vmap(f, (0, None)), lambda f: vmap(torchext.jacfwd(f), (0, None))):
        assert_close(transform(norms)(ws, xs), transform(by_hand)(ws, xs))
    assert_close(*(grad(lambda w: f(w, xs).sum())(ws[0]) for f in (norms, by_hand)))  # noqa: B023


@pytest.mark.parametrize("depth", [2, 12])
def test_the_host_reads_once_whatever_the_depth(depth):
    net = nn.Sequential(*(nn.Linear(16, 16) for _ in range(depth)))
    clipped = torchext.clipped_grad(loss_of(net), 1.0, (None, 0))
    with _shortcuts.taken("always", "deferral"), torch.profiler.profile() as profile:
        clipped(parameters_of(net), torch.randn(4, 16))
    # One for the factors, and one for the range of the other norms.
    assert collections.Counter(e.name for e in profile.events())["aten::item"] == 2


def padded(w, x):
    return w @ (x if (x != 0).all() else x * 2)


def regrouped(w, x):
    return (w @ x)[: int(x[0] > 0) + 1]


def read_after_dropout(w, x):
    x = F.dropout(x)
    return w @ (x if x.sum() > 0 else -x)


@pytest.mark.parametrize("use", [torch.matmul, padded, regrouped, read_after_dropout])
@pytest.mark.parametrize("trained", ["nothing", "the weight", "the rest"])
def test_a_large_weight_is_not_built(use, trained):
    w = torch.randn(256, 256, requires_grad=trained == "the weight")
    scale, xs = torch.ones((), requires_grad=trained == "the rest"), torch.randn(32, 256)
    xs[1:, -1] = 0

    def loss(w, x):
        return use(w, x * scale).sin().sum()

    report = torchext.explain(example_grads(loss, (None, 0), randomness="different"))(w, xs)
    assert report.built == []
    assert report.result.norms().requires_grad == (trained != "nothing")


def test_explain_says_what_was_built():
    def loss(p, x):
        return F.linear(F.linear(x, p["kept"], p["bias"]), p["squashed"].tanh()).sum()

    params = {"kept": randn(100, 50), "bias": randn(100), "squashed": randn(80, 100)}
    report = torchext.explain(example_grads(loss, (None, 0)))(params, randn(20, 50))
    assert_expected_inline(
        str(report).partition("\n")[2],
        """\
Built 1.3 MB of per-example gradients:
  1.3 MB because its use in tanh gives no factors: p['squashed']
  16,000 bytes because a vector has no factors: p['bias']""",
    )


@pytest.mark.parametrize("case", ["plain", "small", "transform", "saved-tensor hooks"])
def test_when_everything_is_built(case, monkeypatch):
    kept = []
    monkeypatch.setattr(param_grads, "check_all", lambda x: kept.extend(x) or factored.check_all(x))
    w = torch.randn(256, 256, requires_grad=case != "transform")
    xs = torch.randn(8 if case == "small" else 32, 256)

    def norms(xs):
        return example_grads(lambda w, x: (w @ x).sin().sum(), (None, 0))(w, xs).norms()

    if case == "saved-tensor hooks":
        with torch.autograd.graph.saved_tensors_hooks(lambda x: x, lambda x: x):
            got = norms(xs)
    else:
        got = vmap(norms)(xs[None])[0] if case == "transform" else norms(xs)
    assert_close(got, (xs @ w.T).cos().norm(dim=1) * xs.norm(dim=1))
    assert bool(kept) == (case == "plain")


def test_forgetting_functional_call_warns():
    net = nn.Linear(3, 1)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        example_grads(lambda params, x: net(x)[0], (None, 0))(parameters_of(net), torch.ones(2, 3))
    assert [w.filename for w in caught] == [__file__]
    assert_expected_inline(
        str(caught[0].message),
        """example_grads: the loss does not depend on any tensor in params, so every gradient is zero. To run a module on those tensors, call it with torchext.functional_call.""",
    )


def test_bad_arguments():
    compute = example_grads(lambda p, x: sum(w.sum() for w in p.values()) * x, (None, 0))
    grads = compute({"w": randn(2, 3)}, randn(4))
    messages = [
        message_of(example_grads, abs, (0, 0)),
        message_of(grads.sum, randn(3)),
        message_of(grads.dot, {"v": randn(2, 3)}),
        message_of(grads.dot, {"w": randn(3, 2)}),
        message_of(grads.gram, {"w": randn(2, 3)}),
        message_of(grads.gram, compute({"w": randn(3, 2)}, randn(4))),
        message_of(grads.project, 0),
        message_of(grads.project, 4, seed=None),
    ]
    assert_expected_inline(
        "\n".join(messages),
        """\
ValueError: example_grads: in_dims must be a tuple that starts with None, for the argument that all examples share, as in (None, 0, 0). It is (0, 0).
ValueError: ExampleGrads.sum: weights must be a real tensor of shape [4], with an entry for each example, but is a float64 tensor of shape [3]
ValueError: ExampleGrads.dot: tree must have the structure of the parameters. It lacks ['w'].
ValueError: ExampleGrads.dot: tree['w'] is a float64 tensor of shape [3, 2], but must be like its parameter, a torch.float64 tensor of shape [2, 3]
TypeError: ExampleGrads.gram: other must be an ExampleGrads, but is of type dict. For the inner products with one tree, use dot.
ValueError: ExampleGrads.gram: params['w'] is a torch.float64 tensor of shape [2, 3] here, but in other a torch.float64 tensor of shape [3, 2]. Take both gradients by the same parameters.
ValueError: ExampleGrads.project: size must be a positive int, not 0
TypeError: ExampleGrads.project: seed must be an int, not None""",
    )
