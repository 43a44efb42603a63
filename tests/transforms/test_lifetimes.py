"""Long chains, interruptions and reference cycles: nothing crashes, stays open or piles up."""

import gc
import sys
import threading
import weakref

import pytest
import torch
from devices import on_the_device
from expecttest import assert_expected_inline
from oracles import check_gradients, check_map, gradient, message_of
from torch.autograd import forward_ad
from torch.testing import assert_close

import torchext
from torchext import functionalize, grad, jacfwd, jacrev, jvp, vjp, vmap


def on_a_small_stack(function):
    """So that a short chain is enough to overflow it, if anything recurses."""
    results = []
    before = threading.stack_size(512 * 1024)
    try:
        thread = threading.Thread(target=lambda: results.append(on_the_device(function)()))
        thread.start()
    finally:
        threading.stack_size(before)
    thread.join()
    return results[0]


@pytest.mark.parametrize("step", [torch.detach, lambda t: t.view(2)], ids=["detach", "view"])
@pytest.mark.parametrize("write", [False, True])
def test_a_long_chain_of_aliases(step, write):
    def f(x):
        first = last = torch.zeros(2)
        for _ in range(20_000):
            last = step(last)
        if write:
            first += x
        return last + x

    assert_close(on_a_small_stack(lambda: vmap(f)(torch.ones(3))), torch.full((3, 2), 1.0 + write))


def test_writes_through_a_chain_of_views(each_way):
    def f(x):
        whole = x * 1
        part = whole[1:].t()[1:]
        rest = part[:, 1:].t()[1:]
        rest.mul_(x[0, 0])
        whole.mul_(2)
        return whole.sin(), part.sin(), rest.sin()

    x = torch.randn(3, 5, 4, dtype=torch.float64)
    check_map(f, x)
    check_gradients(f, x)
    assert_close(jacfwd(f)(x[0]), torch.autograd.functional.jacobian(f, x[0]))


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_a_nested_tensor_is_refused():
    nested = torch.nested.as_nested_tensor(torch.ones(2, 3))
    assert_expected_inline(
        message_of(grad(lambda t: t.unbind()[0].sum()), nested),
        """RuntimeError: grad: a nested tensor cannot be differentiated. Compute on its values(), pad it with to_padded_tensor, or pass its components as a list.""",
    )
    assert "nested tensor" in message_of(vjp, torch.sin, nested)
    for call in (functionalize(torch.sin), jacrev(torch.sin), lambda t: jvp(torch.sin, (t,), (t,))):
        with pytest.raises(RuntimeError):
            call(nested)


def test_an_interrupt_at_any_line_closes_the_forward_level():
    x = torch.ones(2)
    jvp(torch.sin, (x,), (x,))
    files = {forward_ad.__file__, torchext.transforms.forward.__file__}

    def is_interrupted_after(lines):
        def trace(frame, event, _):
            nonlocal lines
            if frame.f_code.co_filename in files and (lines := lines - 1) < 0:
                raise KeyboardInterrupt
            return trace

        before = sys.gettrace()
        sys.settrace(trace)
        try:
            jvp(torch.sin, (x,), (x,))
        except KeyboardInterrupt:
            return True
        finally:
            sys.settrace(before)
        return False

    lines = 0
    while is_interrupted_after(lines):
        with forward_ad.dual_level():  # Raises if one is open.
            lines += 1
    assert lines > 10


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad * ctx.saved_tensors[0]


def total(x):
    return Square.apply(x).sum()


@pytest.mark.parametrize(
    "call",
    [
        lambda x: vjp(torch.sin, x),
        lambda x: vjp(Square.apply, x)[1](x),
        grad(total),
        vmap(grad(total)),
        jacrev(Square.apply),
        jacfwd(Square.apply),
        grad(lambda x: gradient(total)(x).sum()),
        functionalize(total),
    ],
)
def test_a_call_frees_its_input_without_the_cycle_collector(call):
    call(torch.randn(3))  # Imports leave cycles.
    gc.disable()
    try:
        x = torch.randn(3)
        memory = weakref.ref(x.untyped_storage())
        call(x)
        del x
        assert memory() is None
    finally:
        gc.enable()
