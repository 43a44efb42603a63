"""Where a graph could silently part from the eager call, which is the reference."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._subclasses.fake_tensor import DataDependentOutputException
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import torchext
from torchext import cond, grad, jvp, vmap, while_loop
from torchext._torch import versions

pytestmark = pytest.mark.skipif(not versions.FITS_DYNAMO, reason="with this torch the graph breaks")


@pytest.fixture(autouse=True)
def _forget_compiled_code():
    yield
    torch.compiler.reset()


def compiled(func, fullgraph=True):
    return torch.compile(func, fullgraph=fullgraph, backend="aot_eager")


def scaling(state, **methods):
    class Scaled(torch.autograd.Function):
        forward = staticmethod(lambda x: x * state["forward"])
        setup_context = staticmethod(lambda ctx, inputs, output: None)
        backward = staticmethod(lambda ctx, cotangent: cotangent * state["backward"])

    cls = type("Scaled", (Scaled,), {name: staticmethod(x) for name, x in methods.items()})
    return lambda x: cls.apply(x)


@pytest.mark.parametrize("use", ["grad", "jvp", "rule"])
def test_a_function_is_guarded_on_the_numbers_that_it_reads(use):
    state, x = {"forward": 1, "backward": 1}, torch.ones(2)
    scaled = scaling(state)
    func = {
        "grad": grad(lambda x: scaled(x).sum()),
        "jvp": lambda x: jvp(scaled, (x,), (x,)),
        "rule": vmap(scaling(state, vmap=lambda info, dims, x: (x * state["backward"], 0))),
    }[use]
    ours = compiled(func, fullgraph=use != "rule")
    for state["backward"] in (2, 3, 4):
        assert_close(ours(x), func(x))


def test_a_function_sees_what_the_compiled_code_changed():
    state = {"forward": 1, "backward": 1}
    scaled = scaling(state)

    def func(x):
        state["forward"] = 7
        return vmap(scaled)(x)

    assert_close(compiled(func, False)(torch.ones(2)), torch.full((2,), 7.0))


def test_a_function_has_its_side_effect_once():
    log = []
    logged = scaling({"backward": 1}, forward=lambda x: log.append(1) or x * 1)
    compiled(grad(lambda x: logged(x).sum()), False)(torch.ones(2))
    assert log == [1]


def test_weights_that_are_tied_after_compiling():
    net, weight = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3)), torch.randn(3, 3)
    func = vmap(lambda x: torchext.functional_call(net, {"0.weight": weight}, x))
    ours, x = compiled(func), torch.randn(2, 3)
    ours(x)
    net[1].weight = net[0].weight
    assert_close(ours(x), func(x))


def test_a_linearization_of_constants_has_no_history():
    x = torch.ones(2)
    assert not torchext.linearize(torch.exp, x)[1](x).requires_grad


class Routed(nn.Linear):
    def forward(self, xs):
        return vmap(lambda x: cond(x[0] > 0, lambda: self.weight @ x, lambda: -x))(xs)


def test_export_of_a_mapped_branch():
    model, xs = Routed(2, 2), torch.tensor([[1.0, 2.0], [-1.0, 2.0]])
    assert_close(torch.export.export(model, (xs,), strict=True).module()(xs), model(xs))


def with_a_root(a, b):
    return cond(a > 0, lambda: (a * b.sqrt(), a), lambda: (a, b))


def settled(a, b):
    """Its residual reaches zero, where a root has no derivative."""

    def step(x, _):
        return a.sin(), (a.sin() - x).square().sqrt()

    return while_loop(lambda _, residual: residual > 0, step, (b, b + 1))[0]


def grown(a, b):
    def step(x, y, z):
        with torch.no_grad():
            moved = y + a
        return x + y + b.sqrt() + z.sqrt() + 1, moved, z

    return while_loop(lambda x, *_: x < 3, step, (b, b, b))[0]


def written_afterwards(a, b):
    b = b.clone()
    return cond(a > 0, lambda: a + b, lambda: a - b) * b.add_(2)


BRANCHING = {
    "an unused result": grad(lambda a, b: with_a_root(a, b)[1], (0, 1)),
    "a constant operand": lambda a, b: jvp(lambda a: with_a_root(a, b), (a,), (a,)),
    "an unused carried value": grad(settled),
    "a constant carried value": lambda a, b: jvp(lambda a: grown(a, b), (a,), (a,)),
    "a later write": grad(written_afterwards),
    "no examples": lambda a, b: vmap(with_a_root)(a.expand(0), b.expand(0)),
}


@pytest.mark.parametrize("func", BRANCHING.values(), ids=BRANCHING)
def test_branches_and_loops(func):
    args = torch.tensor(1.0), torch.tensor(0.0)
    assert_close(compiled(func)(*args), func(*args))


def test_a_branch_captures_a_float_that_changes():
    def func(x, scale):
        return cond(x > 0, lambda: x * scale, lambda: x + scale)

    ours = compiled(func)
    for scale in (1.5, 2.5):
        assert ours(torch.tensor(1.0), scale) == scale


def test_branches_that_return_equal_numbers_of_two_types():
    ours = compiled(lambda x: cond(x > 0, lambda: (x, 1), lambda: (x, 1.0)), False)
    assert type(ours(torch.tensor(-1.0))[1]) is float


def test_a_branch_that_updates_running_statistics():
    def func(x, mean):
        return cond(x[0, 0] > 0, lambda: F.batch_norm(x, mean, mean + 1, training=True), lambda: x)

    compiled(func, False)(torch.ones(2, 1), mean := torch.zeros(1))
    assert_close(mean, torch.tensor([0.1]))


class Holder:
    value = None


@pytest.mark.parametrize("restores", [True, False])
def test_an_attribute_that_is_set_for_a_while(restores):
    holder = Holder()
    holder.value = None

    def func(x):
        holder.value = [x * 2]
        result = holder.value[0].sum()
        if restores:
            holder.value = None
        return result

    assert compiled(grad(func), restores)(torch.tensor(1.0)) == 2
    assert (holder.value is None) == restores


def test_a_write_to_a_result_that_is_an_operand():
    func = compiled(lambda x: cond(x > 0, lambda: x, lambda: -x).add_(1), False)
    func(x := torch.tensor(1.0))
    assert x == 2


def test_a_write_to_one_of_two_results_that_are_one_tensor():
    def func(x):
        first, second = cond(x > 0, lambda: (x + 1,) * 2, lambda: (x - 1, x - 2))
        first.add_(1)
        return second

    assert compiled(func, False)(torch.tensor(1.0)) == 3


@pytest.mark.parametrize("backend", [None, "eager", "aot_eager", "inductor"])
@pytest.mark.parametrize("around", [lambda f: f, vmap], ids=["alone", "vmap"])
def test_a_write_to_the_result_of_a_loop_reaches_nothing_else(around, backend, no_loop):
    def func(x):
        start = x + 1
        end, same = while_loop(lambda y, _: y.sum() > 9, lambda y, z: (y - 5, z), (start, start))
        return end.mul_(2), same.neg_(), start + 0

    ours = torch.compile(around(func), fullgraph=True, backend=backend) if backend else around(func)
    assert [x.tolist() for x in ours(torch.tensor([1.0, 2.0]))] == [[4, 6], [-2, -3], [2, 3]]
    got = ours(torch.tensor([0.0, 9.0]))
    assert [x.tolist() for x in got[1:]] == [[-1, -10], [1, 10]]


@pytest.mark.parametrize("mode", ["real", "fake", "symbolic"])
def test_make_fx_says_what_traces_a_branch(mode):
    func = vmap(lambda x: cond(x > 0, torch.sin, torch.cos, (x,)))
    with pytest.raises(RuntimeError, match="cond: pred has no value to read under make_fx"):
        make_fx(lambda x: func(x), tracing_mode=mode)(torch.randn(8))


def test_an_operators_error_survives_a_symbolic_batch_size():
    func = vmap(lambda x: x.sin() if x > 0 else x)
    with pytest.raises(DataDependentOutputException):
        make_fx(lambda x: func(x), tracing_mode="symbolic")(torch.randn(8))


def test_export_says_that_a_branch_needs_strict():
    with pytest.raises(RuntimeError, match="strict=True"):
        torch.export.export(Routed(2, 2), (torch.ones(2, 2),), strict=False)


class Doubling(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        result = super().__torch_function__(func, types, args, kwargs)
        return result * 2 if func is torch.sin else result


def test_a_subclass_keeps_its_overrides():
    func, x = vmap(lambda x: torch.sin(x)), torch.ones(2).as_subclass(Doubling)
    assert compiled(func, False)(x).tolist() == func(x).tolist()


@pytest.mark.parametrize(
    "func",
    [
        vmap(lambda x: x + torch.rand(()), randomness="same", chunk_size=2),
        vmap(lambda x: torch.poisson(x), randomness="same"),
    ],
    ids=["chunks", "loop"],
)
def test_the_same_draws_where_the_generator_is_rewound(func):
    with torchext.loop_fallback("allow"):
        assert len(compiled(func, False)(torch.full((4, 9), 50.0)).unique(dim=0)) == 1


def test_a_draw_in_a_checkpoint():
    func = torchext.grad_and_value(lambda x: checkpoint(F.dropout, x, use_reentrant=False).sum())
    gradient, value = compiled(func, False)(torch.ones(99))
    assert_close(gradient.sum(), value)


def test_pythons_generator_draws_for_each_example():
    func = vmap(lambda x: x + random.uniform(0, 1), randomness="different")
    assert len(compiled(func, False)(torch.zeros(4)).unique()) == 4


def test_pythons_generator_draws_for_each_step():
    def func(x):
        return while_loop(lambda i, x: i < 3, lambda i, x: (i + 1, x + random.uniform(0, 1)), x)

    start = torch.tensor(0), torch.zeros(())
    random.seed(0)
    expected = sum(random.uniform(0, 1) for _ in range(3))
    traced = compiled(func, False)
    traced(start)
    random.seed(0)
    assert_close(traced(start)[1].item(), expected, atol=1e-6, rtol=0)


@pytest.mark.parametrize("grad_enabled", [False, True])
def test_chunks_of_an_ensemble_write_once_to_an_input(grad_enabled):
    class Scaling(nn.Linear):
        def forward(self, x):
            return super().forward(x.mul_(2))

    members, x = [Scaling(3, 3) for _ in range(4)], torch.randn(3)
    expected = torch.stack([member(x.clone()) for member in members])
    with torch.set_grad_enabled(grad_enabled):
        assert_close(compiled(torchext.Ensemble(members, chunk_size=2), False)(x), expected)
