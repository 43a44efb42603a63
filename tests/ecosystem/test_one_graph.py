"""Transforms and regions that `torch.compile` sees through. The eager call is the reference."""

import collections
import dataclasses

import pytest
import torch
import torch.nn.functional as F
from oracles import gradient, loop, parameters_of
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

import torchext
from torchext import cond, example_grads, grad, hessian, jacfwd, jacrev, jvp, vjp, vmap, while_loop
from torchext._torch import versions

pytestmark = [
    pytest.mark.usefixtures("no_loop"),
    pytest.mark.skipif(not versions.FITS_DYNAMO, reason="with this torch the graph breaks"),
]


@pytest.fixture(autouse=True)
def _forget_compiled_code():
    yield
    torch.compiler.reset()


def randn(*shape):
    return torch.randn(shape, dtype=torch.float64)


def compiled(func, backend="aot_eager", fullgraph=True, **options):
    counter = CompileCounterWithBackend(backend)
    return torch.compile(func, fullgraph=fullgraph, backend=counter, **options), counter


def check(func, *args, **options):
    """The results, and their gradients by any argument that takes one."""
    got, want = compiled(func, **options)[0](*args), func(*args)
    assert_close(got, want)
    if sources := [x for x in tree_leaves(args) if getattr(x, "requires_grad", False)]:
        totals = (sum(y.sin().sum() for y in tree_leaves(x)) for x in (got, want))
        assert_close(*(torch.autograd.grad(x, sources, materialize_grads=True) for x in totals))


def layer(w, x):
    return (w @ x).tanh()


def energy(w, x):
    return layer(w, x).square().sum()


def pulled_back(w, xs):
    y, pull = vjp(layer, w, xs[0])
    return y, pull(y), vmap(pull)(torch.eye(3, dtype=w.dtype))


def linearized(w, xs):
    y, push = torchext.linearize(lambda x: layer(w, x), xs[0])
    return y, push(xs[1]), vmap(push)(xs)


def statistics(w, xs):
    grads = example_grads(lambda p, x: energy(p["w"], x), (None, 0))({"w": w}, xs)
    sums = grads.sum(grads.losses), grads.square_sum(), grads.dot({"w": w})
    return sums, grads.norms(per_tensor=True), grads.gram(grads), grads.project(3), grads.dense()


def written(x):
    y = x.clone()
    y[0] = 1
    y[1:].mul_(x[0])
    return y


class Cube(torch.autograd.Function):
    """Its backward is not the derivative of its forward."""

    @staticmethod
    def forward(ctx, x, scale):
        ctx.save_for_backward(x)
        ctx.scale = scale
        return x**3

    @staticmethod
    def backward(ctx, cotangent):
        return ctx.scale * cotangent * ctx.saved_tensors[0].sin(), None


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, cotangent):
        return -cotangent


def frozen(w, x):
    with torch.no_grad():
        scale = energy(w, x)
    return scale * energy(w, x)


Pair = collections.namedtuple("Pair", "w x")


@dataclasses.dataclass
class Box:
    value: torch.Tensor
    label: str


NESTS = {
    "vmap(grad)": vmap(grad(energy), (None, 0)),
    "made inside": lambda w, xs: vmap(grad(energy, (0, 1)), (None, 0), -1)(w * 2, xs),
    "vmap(vmap)": lambda w, xs: vmap(lambda a: vmap(lambda b: a.sin() * b)(xs))(w),
    "grad(vmap)": grad(lambda w, xs: vmap(energy, (None, 0))(w, xs).sum()),
    "grad(grad)": lambda w, xs: grad(lambda w: grad(energy)(w, xs[0]).square().sum())(w),
    "chunks": vmap(grad(energy), (None, 0), chunk_size=2),
    "value and aux": vmap(
        torchext.grad_and_value(lambda w, x: (energy(w, x), {"x": x * 2}), has_aux=True), (None, 0)
    ),
    "keywords": lambda w, xs: vmap(lambda x, w, power: layer(w, x) ** power)(xs, w=w, power=2),
    "jvp": lambda w, xs: jvp(layer, (w, xs[0]), (w.cos(), xs[1])),
    "vjp": pulled_back,
    "linearize": linearized,
    "jacrev": vmap(jacrev(layer, 1), (None, 0)),
    "jacfwd": vmap(jacfwd(layer), (None, 0)),
    "hessian": vmap(hessian(energy, 1), (None, 0)),
    "writes": lambda w, xs: vmap(grad(lambda x: energy(w, written(x))))(xs),
    "functionalize": lambda w, xs: vmap(torchext.functionalize(written))(xs) @ w.T,
    "subscript": lambda w, xs: vmap(lambda x: layer(w, x)[x[:3].argmax()])(xs),
    "no_grad": vmap(grad(frozen), (None, 0)),
    "containers": lambda w, xs: (
        vmap(lambda p: Box(layer(p.w, p.x), "kept"), (Pair(None, 0),))(Pair(w, xs)).value
    ),
    "Function": vmap(grad(lambda w, x: Cube.apply(w @ x, 2.0).sum()), (None, 0)),
    "identity Function": vmap(
        grad(lambda w, x: energy(Reversed.apply(w), x) + energy(w, 2 * x)), (None, 0)
    ),
    "clipped_grad": torchext.clipped_grad(energy, 1.0, (None, 0), return_details=True),
    "tensor bound": lambda w, xs: torchext.clipped_grad(
        energy, w[0, 0].abs(), (None, 0), nonfinite="drop"
    )(w, xs),
    "example_grads": statistics,
    "len": lambda w, xs: w * len(example_grads(energy, (None, 0))(w, xs)),
}


@pytest.mark.parametrize("func", NESTS.values(), ids=NESTS)
def test_nests(func):
    check(func, randn(3, 4).requires_grad_(), randn(5, 4))


@pytest.mark.parametrize("name", ["vmap(grad)", "hessian", "clipped_grad", "example_grads"])
def test_any_batch_size_compiles_once(name):
    func, counter = compiled(NESTS[name], dynamic=True)
    counts = set()
    for size in (9, 11, 2):
        args = randn(3, 4), randn(size, 4)
        assert_close(func(*args), NESTS[name](*args))
        # The first call may count twice: torch starts again to make a float a constant.
        counts.add(counter.frame_count)
    assert len(counts) == 1


def per_sample(model, functional_call):
    def loss(params, x):
        output = functional_call(model, params, x[None])
        return (output[0] if isinstance(output, tuple) else output).sin().sum()

    return vmap(grad(loss), (None, 0))


def tied():
    net = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 9))
    net[1].weight = net[0].weight
    return net, torch.randint(9, (5, 3))


MODELS = {
    "cnn": lambda: (
        nn.Sequential(nn.Conv2d(2, 4, 3), nn.GroupNorm(2, 4), nn.ReLU(), nn.MaxPool2d(2)),
        randn(5, 2, 6, 6),
    ),
    "transformer": lambda: (
        nn.TransformerEncoderLayer(8, 2, 12, dropout=0.0, batch_first=True),
        randn(5, 3, 8),
    ),
    "tied": tied,
}


@pytest.mark.parametrize(
    ("name", "library"), [*((x, torchext) for x in MODELS), ("tied", torch.func)]
)
def test_models(name, library):
    model, xs = MODELS[name]()
    before = list(model.double().parameters())
    check(per_sample(model, library.functional_call), parameters_of(model), xs)
    assert list(map(id, model.parameters())) == list(map(id, before))


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
@pytest.mark.parametrize("dims", [(None, None, 0), (0, 0, 0), (0, None, None)], ids=str)
def test_group_norm_compiles_once_for_any_batch_size(dims, dtype):
    def loss(w, b, x):
        return F.group_norm(x, 2, w, b).sin().sum()

    func, counter = compiled(vmap(grad(loss, (0, 1, 2)), dims), dynamic=True)
    for size in (5, 7):
        shapes = [(size,) * (dim == 0) + x for dim, x in zip(dims, [(6,), (6,), (3, 6, 4, 4)])]
        args = [randn(*shape).to(dtype) for shape in shapes]
        want = loop(lambda *x: gradient(lambda x: loss(*x))(x), dims)(*(x.double() for x in args))
        # bfloat16 has 8 bits, and a parameter's gradient sums 48 terms.
        tolerance = {"rtol": 0.05, "atol": 0.3} if dtype is torch.bfloat16 else {}
        assert_close(list(func(*args)), [x.to(dtype) for x in want], **tolerance)
    assert counter.frame_count == 1


class Counting(nn.Linear):
    def __init__(self):
        super().__init__(4, 3)
        self.register_buffer("total", torch.zeros(()))

    def forward(self, x):
        self.total = self.total + self.bias.detach().sum()
        return super().forward(x)


@pytest.mark.parametrize("in_dims", [None, 0])
@pytest.mark.parametrize(
    ("make", "fullgraph"),
    [(lambda: nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3)), True), (Counting, False)],
    ids=["one graph", "assigns a buffer"],
)
def test_an_ensemble(make, fullgraph, in_dims):
    members, x = (
        [make().double() for _ in range(2)],
        randn(5, 4) if in_dims is None else randn(2, 5, 4),
    )
    ours, eager = torchext.Ensemble(members, in_dims), torchext.Ensemble(members, in_dims)
    for call in (compiled(ours, fullgraph=fullgraph)[0], eager) * 2:
        call(x).sin().sum().backward()
    assert_close(ours.state_dict(), eager.state_dict())
    assert_close(*([p.grad for p in each.parameters()] for each in (ours, eager)))


def test_what_is_captured_is_never_baked_in():
    net, state, xs = nn.Linear(4, 3).double(), {"power": 2, "shift": randn(3)}, randn(5, 4)

    def residual(xs):
        return vmap(grad(lambda x: ((net(x) + state["shift"]) ** state["power"]).sum()))(xs).sum()

    func, counter = compiled(residual)
    for change, graphs in [
        (lambda: None, 1),
        (lambda: net.weight.data.mul_(2), 1),
        (lambda: setattr(net, "weight", nn.Parameter(randn(3, 4))), 1),
        (lambda: state.update(shift=randn(3)), 1),
        (lambda: state.update(power=3), 2),
    ]:
        change()
        assert_close(*(torch.autograd.grad(f(xs), net.weight) for f in (func, residual)))
        assert counter.frame_count == graphs


def test_a_write_to_an_argument_is_kept():
    xs, twin = (x := randn(5, 4)).clone(), x.clone()
    compiled(vmap(lambda x: x.mul_(2).sum()))[0](xs)
    assert_close(xs, twin * 2)


def test_each_example_draws_its_own():
    func = compiled(vmap(lambda x: F.dropout(x), randomness="different"))[0]
    first, second = func(torch.ones(2, 99)), func(torch.ones(2, 99))
    assert not first[0].equal(first[1]) and not first.equal(second)


def logged(xs):
    log = []
    return vmap(lambda x, log: log.append(1) or x * 2, (0, None))(xs, log) + len(log)


def captured_by_a_function(xs):
    class Scaled(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * xs[0])
        backward = staticmethod(lambda ctx, cotangent: cotangent * xs[1])

    return vmap(grad(lambda x: Scaled.apply(x).sum()))(xs)


BREAKS = {
    "if": vmap(lambda x: x.sin() if x[0] > 0 else x.cos()),
    "item": vmap(lambda x: x * x[0].item()),
    "mask": vmap(lambda x: x[x > 0].sum()),
    "side effect": logged,
    "Function": captured_by_a_function,
}


@pytest.mark.parametrize("func", BREAKS.values(), ids=BREAKS)
def test_what_cannot_be_traced_runs_eagerly_or_raises(func, may_loop):
    with pytest.raises(torch._dynamo.exc.TorchDynamoException) as caught:
        check(func, randn(6, 4))
    assert not isinstance(caught.value, torch._dynamo.exc.InternalTorchDynamoError)
    torch.compiler.reset()
    for _ in range(2):
        check(func, randn(6, 4), fullgraph=False)


def test_a_checkpoint_inside():
    def loss(w, x):
        return checkpoint(layer, w, x, use_reentrant=False).sum()

    check(vmap(grad(loss), (None, 0)), randn(3, 4), randn(5, 4))


def test_an_object_that_leaves_the_graph_still_works():
    args, compute = (randn(3, 4), randn(5, 4)), example_grads(energy, (None, 0))
    assert_close(compiled(compute, fullgraph=False)[0](*args).gram(), compute(*args).gram())
    with pytest.raises(torch._dynamo.exc.Unsupported, match="would leave the graph"):
        torch.compiler.reset()
        compiled(compute)[0](*args)


def test_a_mistake_gets_the_eager_error():
    with pytest.raises(ValueError, match="mapped dimensions differ in size"):
        compiled(vmap(torch.add), fullgraph=False)[0](randn(2), randn(3))


class Wrapped(nn.Module):
    def __init__(self, func):
        super().__init__()
        self.func, self.w = func, nn.Parameter(randn(3, 4))

    def forward(self, xs):
        return self.func(self.w, xs)


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize(
    "name", ["vmap(grad)", "subscript", "vjp", "no_grad", "clipped_grad", "example_grads"]
)
def test_export(name, strict):
    model, sizes = Wrapped(NESTS[name]), [{0: torch.export.Dim.DYNAMIC}]
    program = torch.export.export(
        model, (randn(5, 4),), dynamic_shapes=sizes, strict=strict
    ).module()
    model.w.data.mul_(2)
    program.load_state_dict(model.state_dict())
    assert_close(program(xs := randn(7, 4)), model(xs))


def test_export_of_a_cnn_for_any_batch_size():
    """Between these sizes lies the threshold of a shortcut."""
    net = nn.Sequential(nn.Conv2d(2, 8, 3), nn.GroupNorm(2, 8), nn.MaxPool2d(2)).double()
    params = parameters_of(net)
    model = Wrapped(lambda _, xs: per_sample(net, torchext.functional_call)(params, xs))
    sizes = [{0: torch.export.Dim("batch", min=2)}]
    program = torch.export.export(model, (randn(3, 2, 6, 6),), dynamic_shapes=sizes).module()
    assert_close(program(xs := randn(100, 2, 6, 6)), model(xs))


# ---- Control flow


def root_or_layer(w, x):
    """The root is NaN for the examples that do not take it."""
    return cond(x[0] > 0, lambda x: (x[0].sqrt() * w[:, 0], x), lambda x: (layer(w, x), -x), (x,))[
        0
    ]


def shrunk(w, x):
    def step(x, steps):
        return (w.T @ layer(w, x)).sin() / 8 + cond(
            steps > 0, lambda: x / 2, lambda: x / 3
        ), steps + 1

    x, steps = while_loop(lambda x, _: x.norm() > 2, step, (x, torch.tensor(0)))
    return x * (steps + 1)


def summed(func):
    return lambda w, x: func(w, x).sin().sum()


AROUND = {
    "alone": lambda f: lambda w, xs: f(w, xs[0]),
    "vmap": lambda f: vmap(f, (None, 0)),
    "vmap(vmap)": lambda f: (
        lambda w, xs: vmap(vmap(f, (None, 0)), (0, None))(torch.stack([w, -w]), xs)
    ),
    "vmap(grad)": lambda f: vmap(grad(summed(f), (0, 1)), (None, 0)),
    "grad(vmap)": lambda f: grad(summed(vmap(f, (None, 0)))),
    "vmap(jvp)": lambda f: vmap(lambda w, x: jvp(f, (w, x), (w.cos(), x.cos())), (None, 0)),
}


@pytest.mark.parametrize("func", [root_or_layer, shrunk])
@pytest.mark.parametrize(
    ("around", "backend"), [*((x, "aot_eager") for x in AROUND), ("vmap", "eager")]
)
def test_branches_and_loops_stay_in_the_graph(around, func, backend):
    func, w = AROUND[around](func), randn(3, 4).requires_grad_(around in ("alone", "vmap"))
    ours, counter = compiled(func, backend)
    # Some of the examples take a path, then none, then all.
    for xs in (2 * randn(6, 4), -torch.rand(6, 4).double(), 3 + torch.rand(6, 4).double()):
        assert_close(ours(w, xs), func(w, xs))
        if w.requires_grad:
            totals = (f(w, xs).sum() + w.sum() for f in (ours, func))
            assert_close(*(torch.autograd.grad(total, w) for total in totals))
    assert counter.frame_count == 1


def by_torchs_operators(w, x):
    def step(state):
        x = torch.cond(state["x"][0] > 0, lambda x: x / 2, lambda x: x / 3, (state["x"],))
        return ({"x": x, "total": state["total"] + energy(w, x)},)

    start = {"x": x, "total": x.new_zeros(())}
    return torch.while_loop(lambda state: state["x"].norm() > 2, step, (start,))[0]["total"]


@pytest.mark.parametrize("around", ["vmap", "vmap(grad)"])
def test_torchs_own_branches_and_loops_stay_in_the_graph(around):
    def plain(w, x):
        total = 0 * energy(w, x)
        while x.norm() > 2:
            x = x / 2 if x[0] > 0 else x / 3
            total = total + energy(w, x)
        return total

    args = randn(3, 4), 2 * randn(6, 4)
    ours = compiled(AROUND[around](by_torchs_operators))[0]
    assert_close(ours(*args), AROUND[around](plain)(*args))


def test_a_branch_that_no_example_takes_is_not_run():
    table = randn(3)
    func = vmap(lambda i: cond(i < 3, lambda: table[i], lambda: table.sum()))
    ours = compiled(func, dynamic=True)[0]
    for ids in ([7, 1, 9, 2], [5, 6]):
        assert_close(ours(torch.tensor(ids)), func(torch.tensor(ids)))


def test_a_parameter_of_a_branch_that_is_not_taken_gets_zeros():
    used, unused = randn(3).requires_grad_(), randn(3).requires_grad_()
    func = vmap(lambda x: cond(x.sum() > 0, lambda: x * used, lambda: x * unused))
    func(torch.ones(2, 3)).sum().backward()
    assert unused.grad is None
    compiled(func)[0](torch.ones(2, 3)).sum().backward()
    assert unused.grad.tolist() == [0, 0, 0]


def test_with_an_untested_torch_the_graph_breaks(monkeypatch):
    monkeypatch.setattr("torchext.core.compiler.FITS_DYNAMO", False)
    x = randn(5, 4)
    func, counter = compiled(lambda x: vmap(torch.sin)(x + 1) + 1, fullgraph=False)
    assert_close(func(x), (x + 1).sin() + 1)
    assert counter.frame_count > 1


def test_a_draw_in_a_branch_is_a_graph_break():
    def loss(x):
        return cond(x[0] > 0, F.dropout, torch.sin, (x,)).sum()

    gradient, value = compiled(torchext.grad_and_value(loss), fullgraph=False)[0](torch.ones(99))
    assert_close(gradient.sum(), value)


# ---- Autocast

WIDE = torchext.amp.Policy().move("linear", "float32")


def test_regions_inside_compiled_code():
    def step(w, xs):
        with torchext.autocast("cpu"):
            low = vmap(grad(lambda w, x: F.linear(x, w).float().sin().sum()), (None, 0))(w, xs)
            with torchext.autocast("cpu", policy=WIDE.move("tanh", "lower_precision")):
                moved = F.linear(xs, w).tanh()
            return (
                low,
                moved,
                F.linear(xs, w),
                vmap(torchext.autocast("cpu", enabled=False)(lambda x: w @ x))(xs),
            )

    check(step, torch.randn(3, 4), torch.randn(5, 4))
    assert not torch.is_autocast_enabled("cpu")


@pytest.mark.parametrize("breaks", [False, True])
def test_modules_with_a_precision_of_their_own(breaks):
    class Head(nn.Linear):
        def forward(self, x):
            if breaks:
                torch._dynamo.graph_break()
            return super().forward(x)

    layers = nn.Linear(4, 4), torchext.amp.keep_float32(Head(4, 4)), nn.Linear(4, 4)
    model = torchext.amp.mixed_precision(nn.Sequential(*layers))
    check(model, torch.randn(5, 4), fullgraph=not breaks)


def test_a_graph_break_inside_a_region():
    def step(w, xs):
        region = torchext.autocast("cpu")
        region.__enter__()
        first = F.linear(xs, w)
        torch._dynamo.graph_break()
        second = F.linear(xs, w)
        region.__exit__(None, None, None)
        return first, second, F.linear(xs, w)

    check(step, torch.randn(3, 4), torch.randn(5, 4), fullgraph=False)


def test_compiled_code_is_guarded_on_the_policy():
    func, counter = compiled(lambda x: F.linear(x, x))
    for policy, dtype in [(None, torch.bfloat16), (WIDE, torch.float32)] * 2:
        with torchext.autocast("cpu", policy=policy):
            assert func(torch.ones(2, 2)).dtype == dtype
    assert counter.frame_count == 2
