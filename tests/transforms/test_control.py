"""`cond` and `while_loop`."""

import pytest
import torch
from devices import DEVICE
from expecttest import assert_expected_inline
from oracles import check_gradients, check_map, gradient, jacobian, loop, message_of
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import torchext
from torchext import cond, debug, functionalize, grad, hessian, jacfwd, jvp, vmap, while_loop

pytestmark = pytest.mark.usefixtures("no_loop")

WEIGHT = torch.tensor([0.5, -1.5, 2.0], dtype=torch.float64)


def rows(*shape):
    return torch.randn(*shape, 3, dtype=torch.float64)


def unsafe(x):
    """Each branch is NaN for the other's examples."""
    return cond(x[0] > 0, lambda a: a[0].log() * a, lambda a: (-a[0]).sqrt() + a * WEIGHT, (x,))


def nested(x):
    def outer():
        return cond(
            x[1] > 0, lambda: {"y": x.sin(), "z": (x[0],)}, lambda: {"y": WEIGHT, "z": (x[2],)}
        )

    tree = cond(x[0] > 0, outer, lambda: {"y": x, "z": (torch.ones_like(x[0]),)})
    return tree["y"] * tree["z"][0]


def halving(x):
    def body(a, count):
        return cond(a[0] > 0, lambda: a * 0.8, lambda: a * 0.7 + x.sin() / 99), count + 1

    a, count = while_loop(lambda a, _: a.norm() > 0.1, body, (x, torch.tensor(0)))
    return a * count


def writing(x):
    y, table = x * 1, torch.zeros(2, 3, dtype=x.dtype)
    row = table[1]

    def positive():
        y[1:].mul_(x[0])
        table[1] += y
        return row * 2

    return cond(x[0] > 0, positive, lambda: row.add_(1) * 1) + y + table.sum(0)


FUNCTIONS = pytest.mark.parametrize("func", [unsafe, nested, halving, writing])


@FUNCTIONS
@pytest.mark.usefixtures("each_way")
def test_values_and_gradients(func):
    check_map(func, rows(20))
    check_gradients(func, rows(20))


@FUNCTIONS
def test_other_derivatives(func):
    x = rows(8)
    assert_close(vmap(jacfwd(func))(x), loop(jacobian(func))(x))
    assert_close(
        jvp(vmap(func), (x,), (x.cos(),))[1], (loop(jacobian(func))(x) @ x.cos()[..., None])[..., 0]
    )

    def total(row):
        return func(row).sin().sum()

    want = loop(jacobian(gradient(total)))(x)
    assert_close(vmap(hessian(total))(x), want)
    assert_close(vmap(torchext.jacrev(grad(total)))(x), want)


@FUNCTIONS
def test_under_another_vmap(func):
    x = rows(4, 6)
    x[1, :, 0] = 1  # One outer example has no inner one in the second branch.
    check_map(vmap(func), x)
    assert_close(vmap(vmap(func))(x), loop(loop(func))(x))
    total = lambda row: func(row).sin().sum()  # noqa: E731
    assert_close(vmap(vmap(grad(total)))(x), loop(loop(gradient(total)))(x))
    assert_close(grad(lambda x: vmap(vmap(total))(x).sum())(x), loop(loop(gradient(total)))(x))


def test_a_shared_weight_has_no_gradient_from_a_branch_not_taken():
    def loss(w, x):
        return cond(x > 0, lambda: (w * x).log(), lambda: w * w * x)

    w, x = torch.tensor(2.0), torch.tensor([1.0, -1.0, 0.0, 3.0])
    assert_close(vmap(grad(loss), (None, 0))(w, x), loop(gradient(loss), (None, 0))(w, x))


def test_each_branch_sees_only_its_examples():
    sizes, x = [], torch.tensor([1.0, -1.0, 2.0])

    def root(a):
        sizes.append(debug.unwrap(a * 1).tolist())
        return torch.linalg.cholesky(a.view(1, 1))[0, 0]

    assert_close(vmap(lambda a: cond(a > 0, root, torch.zeros_like, (a,)))(x), x.relu().sqrt())
    assert sizes == [[1.0, 2.0]] * 2


def test_a_loop_that_the_others_would_never_leave():
    def func(x):
        shrink = lambda: while_loop(lambda a: (a <= 0) | (a > 0.1), lambda a: (a / 2,), (x,))[0]  # noqa: E731
        return cond(x > 0, shrink, lambda: x)

    check_map(func, torch.tensor([3.0, -1.0, 40.0]))


def test_thousands_of_lengths():
    def count(n):
        return while_loop(lambda i: i < n, lambda i: (i + 1,), [torch.tensor(0)])[0]

    assert_close(vmap(count)(torch.arange(1500)), torch.arange(1500))


def test_outside_vmap():
    assert cond(torch.tensor([2]), lambda: "yes", lambda: 1 / 0) == "yes"
    assert cond(False, torch.sin, torch.neg, [torch.ones(())]) == -1
    assert while_loop(lambda a, b: a < 5, lambda a, b: [a + 1, b * 2], (0, 1)) == (5, 32)
    assert_close(
        grad(lambda x: halving(x).sum())(WEIGHT), gradient(lambda x: halving(x).sum())(WEIGHT)
    )


def test_python_state_and_numbers_in_a_branch():
    def func(x):
        scale = 1

        def double():
            nonlocal scale
            scale *= 2
            return 3

        return x * cond(x[0] > 0, double, lambda: 4.5) * scale

    check_map(func, rows(9))


def test_a_function_with_no_source():
    func = eval("lambda x: cond(x[0] > 0, lambda: x.sin(), lambda: -x)", globals())
    check_gradients(func, rows(9))


def test_under_functionalize_and_autocast():
    x, layer = rows(9).float(), nn.Linear(3, 3)
    assert_close(vmap(functionalize(writing))(x), loop(writing)(x))
    assert_close(functionalize(vmap(writing))(x), loop(writing)(x))
    with torchext.autocast(DEVICE, torch.bfloat16):
        check_map(lambda a: cond(a[0] > 0, layer, lambda a: layer(-a), (a,)), x)


@pytest.mark.parametrize("inside", [True, False])
def test_with_a_checkpoint(inside):
    def func(x):
        def saved(f):
            return lambda a: checkpoint(f, a, use_reentrant=False)

        if inside:
            return cond(x[0] > 0, saved(lambda a: (a * x).sin()), torch.exp, (x,))
        return saved(unsafe)(x)

    check_gradients(func, rows(9))


def test_a_hook_in_a_branch():
    def hooked(a):
        y = a * 2
        y.register_hook(lambda g: g.clamp(max=0.5) * a)
        return y

    check_gradients(lambda x: cond(x[0] > 0, hooked, torch.exp, (x,)), rows(9))


def test_results_of_other_shapes_regroup(may_loop):
    check_map(lambda x: cond(x[0] > 0, lambda: x[:2], lambda: x).sum(), rows(12))


def test_an_inner_vmap_writes_to_what_only_some_outer_examples_alias(may_loop):
    def func(sign, x):
        total = torch.ones(3)
        first = cond(sign > 0, lambda: total[0], lambda: sign)
        total += x
        return first

    def nested(vmap):
        return vmap(vmap(func, (None, 0)), (0, None))(torch.tensor([1.0, -1.0]), torch.arange(3.0))

    assert_close(nested(vmap), nested(loop))


@pytest.mark.parametrize(
    "change",
    [torch.Tensor.t_, torch.Tensor.detach_, lambda y: setattr(y, "data", y.detach() * 3)],
    ids=["t_", "detach_", "data"],
)
def test_a_tensor_is_rebound_that_only_some_examples_alias(change, may_loop):
    def func(x):
        y = x * 1
        alias = cond(x[0, 0] > 0, lambda: y, lambda: y * 2)
        change(y)
        return (alias[0] * x[1]).sum()

    x = rows(4, 3)
    x[:, 0, 0] = torch.tensor([1, -1, 1, -1])
    assert_close(vmap(grad(func))(x), loop(gradient(func))(x))


def test_an_error_that_the_caller_catches_is_one_examples(may_loop):
    def func(x):
        try:
            return cond(x[0] > 0, lambda: {}["key"], lambda: x)
        except KeyError:
            return -x

    check_map(func, rows(9))


def test_mistakes():
    x, same = torch.ones(2), lambda a: (a,)
    assert_expected_inline(
        "\n".join(
            [
                message_of(cond, x, same, same, (x,)),
                message_of(cond, True, x, same),
                message_of(cond, True, same, same, x),
                message_of(while_loop, lambda a: None, same, (x,)),
                message_of(while_loop, lambda a: True, lambda a: a, (x,)),
            ]
        ),
        """\
ValueError: cond: pred must be a bool or a tensor with one element, but is a float32 tensor of shape [2]. Reduce it with .any() or .all(), or choose between elements with torch.where.
TypeError: cond: true_fn must be callable, but is a float32 tensor of shape [2]. Pass the function, and not its result.
TypeError: cond: operands must be a tuple or a list, but is a float32 tensor of shape [2]. For one value, pass (x,).
ValueError: while_loop: the result of cond_fn must be a bool or a tensor with one element, but is None. Reduce it with .any() or .all(), or choose between elements with torch.where.
TypeError: while_loop: body_fn must return a tuple of 1, like carried_inputs, but its result is a float32 tensor of shape [2]. For one value, return (x,).""",
    )
