"""`make_fx`, `torch.compile` and `torch.export`."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from oracles import gradient, loop, parameters_of
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

import torchext
from torchext import grad, vmap
from torchext._torch import versions

pytestmark = pytest.mark.usefixtures("no_loop")
backends = pytest.mark.parametrize("backend", ["eager", "aot_eager"])


@pytest.fixture(autouse=True)
def _forget_compiled_code():
    yield
    torch.compiler.reset()


def mlp():
    return nn.Sequential(nn.Linear(6, 8), nn.LayerNorm(8), nn.GELU(), nn.Linear(8, 3)), (6,)


def cnn():
    layers = nn.Conv2d(2, 4, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(16, 3)
    return nn.Sequential(*layers), (2, 6, 6)


def problem(build):
    """Per-sample gradients by torchext and by a loop, and a maker of arguments for them."""
    model, shape = build()

    def loss(params, x, y):
        return F.cross_entropy(torchext.functional_call(model, params, x[None]), y[None])

    def arguments(size):
        # New parameters each time, so that a graph with constants baked in fails.
        params = {name: torch.randn_like(p) / 3 for name, p in parameters_of(model).items()}
        return params, torch.randn(size, *shape), torch.randint(3, (size,))

    return vmap(grad(loss), (None, 0, 0)), loop(gradient(loss), (None, 0, 0)), arguments


@pytest.mark.parametrize("mode", ["real", "fake", "symbolic"])
@pytest.mark.parametrize("build", [mlp, cnn])
def test_make_fx_gives_plain_aten_operators(build, mode):
    ours, looped, arguments = problem(build)
    graph = make_fx(ours, tracing_mode=mode)(*arguments(5))

    targets = [node.target for node in graph.graph.nodes if node.op == "call_function"]
    # The rest is Python's arithmetic on sizes, and getitem.
    assert {getattr(t, "namespace", t.__module__) for t in targets} - {"_operator"} == {"aten"}
    for size in (5, 2, 7) if mode == "symbolic" else (5,):
        args = arguments(size)
        assert_close(graph(*args), looped(*args))


@pytest.mark.parametrize("build", [mlp, cnn])
def test_a_traced_transform_compiles_as_one_graph(build):
    ours, looped, arguments = problem(build)
    compiled = torch.compile(make_fx(ours)(*arguments(5)), fullgraph=True, backend="aot_eager")
    args = arguments(5)
    assert_close(compiled(*args), looped(*args))


def test_tracing_records_autocasts_casts():
    def layer(weight, x):
        with torchext.autocast("cpu", torch.bfloat16):
            return vmap(lambda row: F.linear(row, weight))(x)

    graph = make_fx(layer)(torch.randn(3, 4, requires_grad=True), torch.randn(5, 4))
    weight, x = torch.randn(3, 4), torch.randn(5, 4)
    assert_close(graph(weight, x), F.linear(x.bfloat16(), weight.bfloat16()))


def energy(x):
    return (x.sin() * x.cumsum(0)).sum()


@backends
def test_compile_of_a_transform(backend):
    ours, looped, arguments = problem(mlp)
    compiled = torch.compile(ours, backend=backend)
    for size in (5, 2):
        args = arguments(size)
        assert_close(compiled(*args), looped(*args))


@backends
def test_compile_around_a_transform(backend):
    def outer(x, vmap, grad):
        return vmap(grad(energy))(x * 2).tanh().sum()

    x = torch.randn(4, 3, dtype=torch.float64, requires_grad=True)
    got = torch.compile(outer, backend=backend)(x, vmap, grad)
    expected = outer(x, loop, gradient)
    assert_close(got, expected)
    assert_close(torch.autograd.grad(got, x), torch.autograd.grad(expected, x))


@backends
def test_compile_inside_a_transform(backend):
    compiled, x = torch.compile(energy, backend=backend), torch.randn(4, 3)
    # A graph compiled earlier for the same shapes must not be handed wrappers.
    compiled(x[0].clone().requires_grad_())
    assert_close(vmap(grad(compiled))(x), loop(gradient(energy))(x))


@backends
@pytest.mark.parametrize("where", ["around", "inside"])
@pytest.mark.parametrize("policy", ["default", "custom"])
def test_compile_with_autocast(backend, where, policy):
    weight, x = torch.randn(4, 4, requires_grad=True), torch.randn(5, 4)
    custom = policy == "custom"
    options = {"policy": torchext.amp.Policy().move("aten::tanh", "float32")} if custom else {}

    def layer(x):
        return F.linear(x, weight).tanh()

    inner = torch.compile(layer, backend=backend) if where == "inside" else layer

    def region(x):
        with torchext.autocast("cpu", torch.bfloat16, **options):
            y = inner(x)
        return y, layer(x)

    outer = torch.compile(region, backend=backend) if where == "around" else region
    for _ in range(2):
        low = F.linear(x.bfloat16(), weight.bfloat16())
        got, expected = outer(x), ((low.float() if custom else low).tanh(), layer(x))
        assert_close(got, expected, rtol=0, atol=0)
        assert_close(*(torch.autograd.grad(y.sum(), weight) for y, _ in (got, expected)))
        # The second pass shows whether a stale cast was kept.
        weight.data.mul_(0.5)


def test_other_threads_compile_while_one_is_in_a_transform():
    graphs = []
    compiled = torch.compile(energy, backend=lambda graph, _: graphs.append(graph) or graph)

    def waits(x):
        with ThreadPoolExecutor(1) as pool:
            pool.submit(lambda: compiled(torch.ones(3))).result()
        return compiled(x)

    x = torch.randn(2, 3)
    assert_close(vmap(waits)(x), loop(energy)(x))
    assert len(graphs) == 1


class Mixed(nn.Module):
    def __init__(self, policy=None):
        super().__init__()
        self.low, self.high = nn.Linear(3, 3), torchext.amp.keep_float32(nn.Linear(3, 3))
        self.policy = policy

    def forward(self, x):
        with torchext.autocast("cpu", policy=self.policy):
            return self.low(x), self.high(self.low(x))


def test_export_keeps_autocast():
    model, x = Mixed(), torch.randn(2, 3)
    got = torch.export.export(model, (x,)).module()(x)
    assert [y.dtype for y in got] == [torch.bfloat16, torch.float32]
    assert_close(got, model(x), rtol=0, atol=0)


def test_export_takes_a_policy_only_once_traced():
    model, x = Mixed(torchext.amp.Policy().move("linear", "float32")), torch.randn(2, 3)
    with pytest.raises(RuntimeError, match="cannot record a policy"):
        torch.export.export(model, (x,))
    assert_close(torch.export.export(make_fx(model)(x), (x,)).module()(x), model(x))


def test_a_traced_transform_can_be_exported():
    x = torch.randn(4, 3)
    exported = torch.export.export(make_fx(vmap(grad(energy)))(x), (x,))
    x = torch.randn(4, 3)
    assert_close(exported.module()(x), loop(gradient(energy))(x))


FIRST_USE = """
import sys, torch, torchext
x = torch.ones(2, 2)
with torchext.autocast("cpu"):
    torchext.vmap(torch.sin)(x)
    assert "torch._dynamo" not in sys.modules
    {}
"""


@pytest.mark.skipif(not versions.FITS_DYNAMO, reason="with this torch the graph breaks")
@pytest.mark.parametrize(
    "code",
    [
        "assert torchext.vmap(lambda r: torch.compile(lambda t: t + 1, backend=lambda *_: 1 / 0)(r))(x).equal(x + 1)",
        # The default backend, for its cache on disk.
        """f = torch.compile(lambda t: t @ t)
    for cast, dtype in ("unchanged", torch.float32), ("lower_precision", torch.bfloat16):
        with torchext.autocast("cpu", policy=torchext.amp.Policy().move("matmul", cast).move("mm", cast)):
            assert f(x).dtype == dtype""",
    ],
    ids=["inside a transform", "inside a region"],
)
def test_the_first_compilation_of_a_process(code, monkeypatch):
    # Inductor cannot precompile its headers with conda-forge's Clang.
    monkeypatch.setenv("TORCHINDUCTOR_CPP_CACHE_PRECOMPILE_HEADERS", "0")
    subprocess.run([sys.executable, "-c", FIRST_USE.format(code)], check=True)
