"""Escaped tensors, exceptions, threads, and living beside torch.func."""

import contextlib
import gc
import io
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from devices import DEVICE, on_the_device
from expecttest import assert_expected_inline
from oracles import gradient, loop, message_of
from torch.multiprocessing.reductions import StorageWeakRef
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import torchext
from torchext import debug, functionalize, grad, jacfwd, jvp, vmap


def thread_state():
    return (
        torch._C._dispatch_tls_local_include_set().raw_repr(),
        torch._C._dispatch_tls_local_exclude_set().raw_repr(),
        torch.is_grad_enabled(),
        torch._C._is_fwd_grad_enabled(),
        torch._C._is_view_replay_enabled(),
        torch.autograd.forward_ad._current_level,
        debug.stack(),
    )


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
@pytest.mark.parametrize("where", ["function", "kernel", "backward"])
def test_the_thread_is_as_before_after_an_exception(error, where, define, may_loop):
    def fail(*_):
        raise error

    failing = define("failing(Tensor x) -> Tensor", fail)

    def func(x):
        y = x.sin()
        if where == "backward":
            y.register_hook(fail)
            return y.sum()
        return fail() if where == "function" else failing(y.detach())

    before = thread_state()
    with pytest.raises(error):
        vmap(jacfwd(functionalize(grad(func))))(torch.ones(2, 3))
    assert thread_state() == before
    assert_close(vmap(grad(torch.sin))(torch.zeros(2)), torch.ones(2))


def test_an_escaped_example_says_so():
    escaped = []
    vmap(lambda x: escaped.append(x) or x)(torch.ones(2, 3))
    assert_expected_inline(
        message_of(torch.sin, escaped[0]),
        """RuntimeError: vmap: a per-example tensor was used after its vmap had ended. It escaped through an attribute, a global or a closure. Return it from the mapped function instead.""",
    )
    assert "after its vmap had ended" in message_of(
        vmap(lambda y: y + escaped[0]), torch.ones(2, 3)
    )
    assert "after its vmap had ended" in message_of(escaped[0].tolist)
    assert "no memory of its own" in message_of(escaped[0].data_ptr)


def test_an_escaped_grad_tensor_acts_as_its_value():
    escaped, w = [], torch.ones(3, requires_grad=True)
    grad(lambda x: escaped.append(x * w * 2) or x.sum())(torch.ones(3))
    assert_close(escaped[0] + 1, torch.full((3,), 3.0))
    assert_close(vmap(lambda x: x + escaped[0])(torch.zeros(2, 3)), torch.full((2, 3), 2.0))
    assert_close(torch.autograd.grad(escaped[0].sum(), w)[0], torch.full((3,), 2.0))


def test_a_table_cached_inside_is_a_plain_tensor_afterwards():
    cache = {}
    vmap(grad(lambda x: (x * cache.setdefault("t", torch.arange(3.0).cos()[None])).sum()))(
        torch.ones(2, 3)
    )
    buffer = io.BytesIO()
    torch.save(cache, buffer)
    buffer.seek(0)
    assert_close(torch.load(buffer)["t"], torch.arange(3.0).cos()[None])
    assert debug.level_of(cache["t"]) is None
    assert_close(cache["t"].new_tensor([1.0]), torch.ones(1))


def test_data_cannot_carry_a_tensor_out():
    outside = torch.ones(3)
    with pytest.raises(RuntimeError, match=r"`\.data =` cannot move"):
        vmap(lambda x: setattr(outside, "data", x))(torch.ones(2, 3))


def test_data_cannot_replace_an_enclosing_derivatives_history():
    def func(x):
        y = x * 1
        y.data = y * 3
        return y

    with pytest.raises(RuntimeError, match="derivatives taken outside"):
        vmap(func)(torch.ones(2, 3, requires_grad=True))


def test_a_view_follows_a_foreach_write_to_its_base():
    def func(x):
        y = x * 1
        row = y[0]
        torch._foreach_add_([y], [y * 2])
        return row.sum()

    assert_close(grad(func)(torch.ones(2, 2)), gradient(func)(torch.ones(2, 2)))


@pytest.mark.parametrize("reshape", [torch.Tensor.t_, lambda y: y.unsqueeze_(0)])
@pytest.mark.parametrize("of_base", [True, False])
def test_a_view_is_replayed_after_a_reshape_in_place(reshape, of_base):
    def func(x):
        base = x * 1
        view = base[1:]
        reshape(base if of_base else view)
        view[0].mul_(3)
        return view.sin().sum() + base[0].sum()

    x = torch.randn(3, 3)
    assert_close(grad(func)(x), gradient(func)(x))


def test_threads_do_not_disturb_each_other(define):
    barrier = threading.Barrier(8, timeout=60)
    opaque = define("opaque(Tensor x) -> Tensor", lambda x: x.detach().clone())

    def work(seed):
        x = torch.linspace(0, 1, (seed + 1) * 3).view(-1, 3)

        def func(row):
            barrier.wait()
            assert [level.batch_size for level in debug.stack()] == [seed + 1, None]
            return row.sin().prod()

        for _ in range(10):
            assert_close(vmap(grad(func))(x), loop(gradient(lambda row: row.sin().prod()))(x))
            assert_close(jvp(torch.exp, (x,), (x,))[1], x.exp() * x)
            with torchext.autocast(DEVICE, (torch.bfloat16, torch.float16)[seed % 2]):
                assert vmap(torch.matmul, (0, None))(x, x.T).dtype == torch.get_autocast_dtype(
                    DEVICE
                )
            with (
                torchext.autograd_fallback_mode("error"),
                pytest.raises(RuntimeError, match="kernel"),
            ):
                opaque(x.clone().requires_grad_()).sum().backward()

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(on_the_device(work), range(8)))


def test_a_backward_on_a_worker_thread_sees_the_stack():
    # Past 60 nested passes the engine moves to a new thread, as it does at once for CUDA.
    seen = []

    def nest(depth):
        def hook(_):
            if depth:
                with torch.enable_grad():
                    return nest(depth - 1)
            seen.append((threading.get_ident(), debug.stack(), debug.level_of(torch.ones(1))))

        leaf = torch.ones((), requires_grad=True)
        leaf.register_hook(hook)
        leaf.backward()

    vmap(lambda x: nest(65) or x)(torch.ones(2))
    [(thread, stack, level)] = seen
    assert thread != threading.get_ident()
    assert [level] == stack and level.kind == "vmap"


def test_functorch_is_not_involved():
    def func(x):
        assert torch._C._functorch.peek_interpreter_stack() is None
        assert not torch._C._functorch.is_functorch_wrapped_tensor(x)
        assert len(debug.stack()) == 5
        return x.sum()

    vmap(jacfwd(functionalize(grad(func))))(torch.ones(2, 3))


def test_mixing_with_torch_func_is_right_or_refused():
    def func(row):
        return row.sin().prod()

    x = torch.randn(2, 3)
    assert "cannot be nested" in message_of(torch.func.vmap(grad(torch.sum)), x)
    assert_close(vmap(torch.func.grad(func))(x), loop(gradient(func))(x))
    assert_close(grad(lambda t: torch.func.vmap(func)(t).sum())(x), loop(gradient(func))(x))


def test_depth_limit():
    def nested(depth):
        return torch.sin if depth == 0 else vmap(nested(depth - 1))

    def derivative(depth):
        return torch.exp if depth == 0 else functionalize(derivative(depth - 1))

    assert nested(20)(torch.zeros([1] * 20)).sum() == 0
    assert derivative(64)(torch.zeros(())) == 1
    assert_expected_inline(
        message_of(derivative(65), torch.zeros(())),
        """RuntimeError: functionalize: transforms nest at most 64 deep. Check for a transformed function that calls itself without end.""",
    )


@pytest.mark.parametrize("fails", [False, True])
def test_nothing_is_kept_after_a_call(fails, may_loop):
    class Saving(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(output := x.exp())
            return output

        @staticmethod
        def backward(ctx, g):
            return g * ctx.saved_tensors[0]

    def func(x):
        table = torch.zeros(2, 3)
        table[0] = checkpoint(Saving.apply, x, use_reentrant=False)
        table.register_hook(lambda g: g)
        memory.append(StorageWeakRef(debug.unwrap(table).untyped_storage()))
        total = table.sum() if x[0] > 0 else table.prod()
        return 1 / 0 if fails else total

    memory = []
    gc.disable()
    try:
        for transform in (vmap, lambda f: vmap(grad(f))):
            with contextlib.suppress(ZeroDivisionError):
                transform(func)(torch.randn(12, 3, requires_grad=True))
        assert len(memory) >= 2 and all(block.expired() for block in memory)
    finally:
        gc.enable()


def run_script(source):
    done = subprocess.run([sys.executable, "-c", source], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_a_taken_key_disables_only_its_layer():
    output = run_script("""
import torch
rival = torch.library.Library("_", "IMPL")
rival.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
import torchext
print(torchext.vmap(torch.sum)(torch.ones(2, 3)))
try:
    torchext.autocast("cpu").__enter__()
except RuntimeError as error:
    print(error)
""")
    assert "tensor([3., 3.])" in output
    assert "the dispatch key AutocastPrivateUse1 is already held by a fallback (previous" in output


@pytest.mark.parametrize("hooked", [True, False])
def test_a_newer_torch_is_probed_at_the_first_transform(hooked):
    run_script(f"""
import time, warnings, torch, torchext
torchext._torch.versions.TORCH_IS_NEWER = True
if not {hooked}:
    # As if `Function.apply` had found another route.
    torchext.core.native.C.hook_function_apply = lambda _: None
with warnings.catch_warnings(record=True) as caught, torch.inference_mode():
    warnings.simplefilter("always")
    for _ in range(2):
        assert torchext.vmap(torch.neg)(torch.ones(2)).tolist() == [-1, -1]
found = ["raise for _FunctionBase.apply. Use torch" in str(each.message) for each in caught]
assert found == ([] if {hooked} else [True]), [str(each.message) for each in caught]
# torch 2.12 aborts if Python exits while a thread that has run a backward pass is still ending.
time.sleep(0.5)
""")


def test_importing_changes_nothing_and_exit_is_clean():
    run_script("""
import torch
from torch.autograd.function import Function
def state():
    return (torch._C._dispatch_tls_local_include_set().raw_repr(), dict(vars(torch.Tensor)),
            [dict(vars(base)) for base in Function.__mro__])
before = state()
import torchext
assert state() == before
kept = []
torchext.register_vmap("aten::cos", lambda info, in_dims, x: (x.cos(), 0))
torchext.vmap(torchext.grad(lambda x: kept.append(x.cos()) or x.sum()))(torch.ones(2, 3))
pull_back = torchext.vjp(torch.sin, torch.ones(3))
torchext.loop_fallback("allow").__enter__()
torchext.autocast("cpu").__enter__()
""")
