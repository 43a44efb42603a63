"""What the core decides from types and flags, where a side effect or a text would mislead."""

import contextlib
import pickle
import subprocess
import sys

import pytest
import torch
from device_threads import as_on_a_gpu
from oracles import check_map, gradient, loop, parameters_of
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import torchext
from torchext import debug, grad, jvp, vmap

SIGNS = torch.tensor([1.0, -1.0] * 4)


class OwnError(Exception):
    pass


@pytest.mark.parametrize("kind", [ValueError, KeyError, OwnError, RuntimeError])
def test_a_caught_error_belongs_to_its_example(kind, define, may_loop):
    def checked_root(x):
        if x < 0:
            raise kind("negative")
        return x.sqrt()

    root = define("root(Tensor x) -> Tensor", checked_root)

    def func(x):
        with contextlib.suppress(kind):
            return root(x)
        return x * 0

    check_map(func, torch.tensor([4.0, -1.0, 9.0]))


@pytest.mark.parametrize(
    "check",
    [
        lambda x: torch._check_tensor_all(x > 0),
        lambda x: torch.distributions.Exponential(x, validate_args=True),
        lambda x: torch._check(not (x < 0)._is_any_true()),
    ],
)
def test_a_caught_check_belongs_to_its_example(check, may_loop):
    def func(x):
        with contextlib.suppress(RuntimeError, ValueError):
            check(x)
            return x
        return x * 0

    check_map(func, SIGNS)
    with torchext.loop_fallback("error"):
        check_map(func, SIGNS.abs())


def test_a_backward_before_a_caught_error_counts_once(may_loop):
    def func(x):
        (w * x).backward()
        with contextlib.suppress(RuntimeError):
            torch.linalg.cholesky(x.view(1, 1))
        return x

    w = torch.ones((), requires_grad=True)
    vmap(func)(SIGNS + 0.5)
    assert w.grad == 4


def test_a_caught_read_of_memory_is_the_examples_own(may_loop):
    def func(x):
        with contextlib.suppress(RuntimeError):
            return x + (x.data_ptr() != 0)
        return x

    check_map(func, SIGNS)


def test_an_error_is_not_judged_by_its_text(no_loop):
    def func(x):
        (x[0] * 2).view(1).add_(1).exp()
        raise RuntimeError("vmap: a per-example tensor has no memory of its own")

    for mapped in (vmap(func), vmap(grad(func))):
        with pytest.raises(RuntimeError, match=r"of its own$"):
            mapped(torch.ones(4, 2))


def test_memory_that_c_code_reads(may_loop):
    check_map(lambda x: torch.from_dlpack(torch.utils.dlpack.to_dlpack(x * 2)), torch.randn(3, 2))


def test_the_state_that_printing_uses_mixes_no_examples():
    def centre(x):
        with torch.no_grad(), torch._C._DisableFuncTorch():
            return x - x.mean()

    check_map(centre, torch.arange(6.0).view(3, 2))


@pytest.mark.parametrize(
    "mistake, kind",
    [
        (lambda: grad(torch.sin)(torch.ones(3)), TypeError),
        (lambda: jvp(torch.sin, (SIGNS,), (SIGNS[:2],)), ValueError),
        (lambda: vmap(torch.sin, randomness="other"), ValueError),
        (lambda: torchext.autocast("abacus"), ValueError),
    ],
)
def test_a_mistake_is_torchs_error_and_pythons(mistake, kind):
    with pytest.raises(RuntimeError) as caught:
        mistake()
    assert isinstance(pickle.loads(pickle.dumps(caught.value)), kind)


@pytest.mark.parametrize("call", [torchext.functional_call, torch.func.functional_call])
def test_a_checkpoint_repeats_only_the_swaps_around_it(call):
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(3, 3)

        def body(self, x):
            doubled = {"weight": self.layer.weight * 2}
            return self.layer(call(self.layer, doubled, (x,)).tanh()).sin()

        def forward(self, x, saving):
            return (checkpoint(self.body, x, use_reentrant=False) if saving else self.body(x)).sum()

    block, x = Block(), torch.randn(3)
    params = {name: p + 1 for name, p in parameters_of(block).items()}
    want = gradient(lambda p: call(block, p, (x, False)))(params)
    assert_close(grad(lambda p: call(block, p, (x, True)))(params), want)


def test_the_compilers_stance_is_its_own_outside_transforms():
    from torch._dynamo import eval_frame

    def func(x):
        assert eval_frame._stance.stance == "force_eager"
        return 1 / 0

    with torch.compiler.set_stance("fail_on_recompile"):
        with pytest.raises(ZeroDivisionError):
            vmap(grad(func))(SIGNS)
        assert eval_frame._stance.stance == "fail_on_recompile"


def test_compiled_code_runs_eagerly_in_a_backward_after_vmap():
    def refuse(graph, inputs):
        raise AssertionError("a wrapper reached the compiler")

    tripled = torch.compile(lambda g: g * 3, backend=refuse)

    class Tripled(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 1)
        backward = staticmethod(lambda ctx, g: tripled(g))

    def func(x):
        y = Tripled.apply(x) * 1
        y.register_hook(tripled)
        return y

    x = SIGNS.clone().requires_grad_()
    vmap(func)(x).sum().backward()
    assert_close(x.grad, torch.full((8,), 9.0))


def test_a_device_thread_is_below_the_level_whose_rule_started_it(define):
    def rule(info, in_dims, x):
        leaf = x.detach().requires_grad_()
        leaf.register_hook(lambda _: stacks.append([level.kind for level in debug.stack()]))
        return torch.autograd.grad(leaf.sin().sum(), leaf)[0], 0

    force, stacks, x = define("force(Tensor x) -> Tensor", torch.cos), [], torch.randn(2, 3, 4)
    torchext.register_vmap(force, rule)
    assert_close(as_on_a_gpu(lambda: vmap(force)(x)), x.cos())
    assert_close(as_on_a_gpu(lambda: vmap(vmap(force))(x)), x.cos())
    assert stacks == [[], ["vmap"]]


def test_a_tangent_from_a_backward_on_a_device_thread():
    def run(mapping):
        return jvp(mapping(lambda a: torch.linalg.eigvalsh(a + a.T)), (x,), (x.cos(),))

    x = torch.randn(2, 4, 4, dtype=torch.float64)
    assert_close(as_on_a_gpu(lambda: run(vmap)), run(loop))


@pytest.mark.parametrize(
    "name",
    ["torch.nn.utils.stateless._functional_call", "torch.autograd.graph._engine_run_backward"],
)
def test_a_private_name_that_has_gone_is_reported(name):
    code = f"import torch.nn.utils.stateless; del {name}; import torchext as t; t.vmap(abs)(torch.ones(1))"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    last = done.stderr.splitlines()[-1]
    assert last.startswith("ImportError: torchext needs") and name.rpartition(".")[2] in last
