"""A value that only one side of a branch uses has no part in the other examples' gradients."""

import pytest
import torch
from oracles import gradient, loop
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from torchext import cond, grad, jacrev, jvp, loop_fallback, vmap
from torchext.transforms.batching import history

pytestmark = pytest.mark.usefixtures("may_loop")


@pytest.fixture(autouse=True)
def _starts_unconverted():
    history._codes.clear()


def rows():
    return torch.tensor([0, 1, 4, 0, 9, 0, 2, 0, 3, 0], dtype=torch.float64)[:, None].repeat(1, 2)


def ones():
    return torch.ones(2, dtype=torch.float64, requires_grad=True)


class Root(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(root := x.sqrt())
        return root

    @staticmethod
    def backward(ctx, gradient):
        return gradient / (2 * ctx.saved_tensors[0])


class Penalized(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient + 1


def hooked(x):
    (x := x.clone()).register_hook(lambda gradient: gradient + 1)
    return x


def through_a_view(x):
    (x := x.clone())[:1].sqrt_()
    return x


def saved_by_hooks(x):
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.clone):
        return x.sqrt()


def checkpointed(x):
    return checkpoint(torch.sqrt, x, use_reentrant=False)


def by_if(make):
    def func(weight, x):
        value = make(x * weight + weight - 1)
        return value.sum() if x[0] > 0 else (x * weight).sum()

    return func


def by_cond(make):
    def func(weight, x):
        value = make(x * weight + weight - 1)
        return cond(x[0] > 0, value.sum, (x * weight).sum)

    return func


def afterwards(mapping, func):
    weight, x = ones(), rows().requires_grad_()
    return torch.autograd.grad(mapping(func, (None, 0))(weight, x).sum(), (weight, x))


def after_two_maps(mapping, func):
    weight, x = ones(), torch.stack([rows(), rows().roll(1, 0)])
    total = mapping(mapping(func, (None, 0)), (None, 0))(weight, x).sum()
    return torch.autograd.grad(total, weight)


def around(mapping, func):
    derivative = grad if mapping is vmap else gradient
    return derivative(lambda weight: mapping(func, (None, 0))(weight, rows()).sum())(ones())


def by_grad(mapping, func):
    return mapping((grad if mapping is vmap else gradient)(func), (None, 0))(ones(), rows())


def by_autograd(mapping, func):
    return mapping(lambda x: torch.autograd.grad(func(weight := ones(), x), weight))(rows())


def by_jacobian(mapping, func):
    return mapping(lambda x: torch.autograd.functional.jacobian(lambda w: func(w, x), ones()))(
        rows()
    )


def by_backward(mapping, func):
    def step(x):
        func(weight, x).backward()
        return x

    weight = ones()
    mapping(step)(rows())
    return weight.grad


@pytest.mark.parametrize(
    "make",
    [torch.sqrt, Root.apply, Penalized.apply, hooked, through_a_view, saved_by_hooks, checkpointed],
)
@pytest.mark.parametrize("branch", [by_if, by_cond])
@pytest.mark.parametrize(
    "way", [afterwards, after_two_maps, around, by_grad, by_autograd, by_jacobian, by_backward]
)
def test_the_gradient_is_the_loops(way, branch, make):
    assert_close(way(vmap, branch(make)), way(loop, branch(make)))


@pytest.mark.parametrize("make", [Root.apply, Penalized.apply, hooked])
@pytest.mark.parametrize("branch", [by_if, by_cond])
@pytest.mark.parametrize("way", [afterwards, around])
def test_a_later_pass_leaves_the_others_out_with_no_regrouping(way, branch, make):
    with loop_fallback("error"):
        assert_close(way(vmap, branch(make)), way(loop, branch(make)))


def test_a_gradient_of_zeros_is_not_taken_for_none():
    def func(weight, x):
        value = Penalized.apply(x * weight)
        return (value * (x - 4)).sum() if x[0] > 0 else x.sum()

    assert_close(afterwards(vmap, func), afterwards(loop, func))


def test_a_second_derivative_leaves_them_out_too():
    def twice(mapping):
        derivative = grad if mapping is vmap else gradient
        total = lambda w: mapping(by_if(Root.apply), (None, 0))(w, rows()).square().sum()  # noqa: E731
        return derivative(lambda weight: derivative(total)(weight).sum())(ones())

    assert_close(twice(vmap), twice(loop))


@pytest.mark.parametrize("start", [0, 1])
@pytest.mark.parametrize("others", [0, 40])
@pytest.mark.parametrize("make", [torch.sqrt, Penalized.apply])
def test_a_pass_from_one_of_several_outputs(make, others, start):
    def func(weight, x):
        value = make(x * weight + weight - 1)
        chosen = value if x[0] > 0 else x * weight
        return chosen, value * 0, *(value * i for i in range(others))

    def gradient_by(mapping):
        outputs = mapping(func, (None, 0))(weight := ones(), rows())
        return torch.autograd.grad(outputs[start].sum(), weight)

    assert_close(gradient_by(vmap), gradient_by(loop), equal_nan=True)


def test_a_pass_from_a_log():
    def gradient_by(mapping):
        def func(weight, x):
            log.append((value := Penalized.apply(x * weight)) * 0)
            return value if x[0] > 0 else x

        log = []
        mapping(func, (None, 0))(weight := ones(), rows())
        return torch.autograd.grad(sum(log).sum(), weight)

    assert_close(gradient_by(vmap), gradient_by(loop))


@pytest.mark.parametrize("make", [Root.apply, Penalized.apply, hooked])
def test_a_pass_that_starts_in_a_branch(make):
    def gradient_by(mapping):
        def step(x):
            loss = make(x * weight + weight - 1).sum()
            if x[0] > 0:
                loss.backward()
            return x

        weight = ones()
        mapping(step)(rows())
        return weight.grad

    with loop_fallback("error"):
        assert_close(gradient_by(vmap), gradient_by(loop))


@pytest.mark.parametrize("is_in_branch", [False, True])
def test_a_retained_gradient_is_none_where_it_is_not_used(is_in_branch):
    def func(x):
        (value := x * ones()).retain_grad()
        if not is_in_branch:
            (value if x[0] > 0 else x * ones()).sum().backward()
        elif x[0] > 0:
            value.sum().backward()
        return x - 1 if value.grad is None else value.grad

    assert_close(vmap(func)(rows()), loop(func)(rows()))


def test_one_result_of_a_node_that_all_examples_use():
    def func(weight, x):
        values, vectors = torch.linalg.eigh(weight.diag() + x[0])
        return values.sum() + vectors[0, 0] ** 2 if x[0] > 0 else values.sum()

    def with_a_hook(weight, x):
        first, second = (weight * x + weight).unbind()
        second.register_hook(lambda gradient: gradient if gradient is None else gradient + 1)
        return first + second if x[0] > 0 else first

    for each in (func, with_a_hook):
        assert_close(afterwards(vmap, each), afterwards(loop, each))


def test_a_hook_on_an_argument():
    def func(x):
        x.register_hook(lambda gradient: 10 * gradient + 1)
        return x.sum() if x[0] > 0 else x.detach().sum()

    def gradient_by(mapping):
        given = (x := rows().requires_grad_()) * 2
        return torch.autograd.grad(mapping(func)(given).sum() + given.sum(), x)

    assert_close(gradient_by(vmap), gradient_by(loop))


def test_many_outputs_that_all_examples_use_do_not_regroup():
    def func(weight, x):
        value = Penalized.apply(x * weight)
        value = value.sin() if x[0] > 0 else value
        return [value * i for i in range(100)]

    def gradient_by(mapping):
        return torch.autograd.grad(
            mapping(func, (None, 0))(weight := ones(), rows())[7].sum(), weight
        )

    with loop_fallback("error"):
        assert_close(gradient_by(vmap), gradient_by(loop))


@pytest.mark.parametrize("make", [Root.apply, Penalized.apply, hooked])
def test_torchs_own_batched_gradients(make):
    def jacobian(mapping):
        mapped = lambda weight: mapping(by_if(make), (None, 0))(weight, rows())  # noqa: E731
        return torch.autograd.functional.jacobian(mapped, ones(), vectorize=mapping is vmap)

    assert_close(jacobian(vmap), jacobian(loop))


class Clipped(Penalized):
    @staticmethod
    def backward(ctx, gradient):
        return gradient / gradient.norm() if gradient.norm() > 1 else gradient


def test_a_jacobian_through_a_backward_that_branches():
    def mapped(mapping):
        return lambda w: mapping(lambda x: (Clipped.apply(x * w) * x).sum())(rows())

    wanted = torch.autograd.functional.jacobian(mapped(loop), ones())
    assert_close(jacrev(mapped(vmap))(ones()), wanted)


def by_double_backward(total):
    (first,) = torch.autograd.grad(total(weight := ones()), weight, create_graph=True)
    return torch.autograd.grad(first.sum(), weight)[0]


SECOND_DERIVATIVES = {
    "plain": by_double_backward,
    "reverse": lambda total: grad(lambda w: grad(total)(w).sum())(ones().detach()),
    "over forward": lambda total: grad(lambda w: jvp(total, (w,), (ones().detach(),))[1])(ones()),
    "over reverse": lambda total: jvp(grad(total), (ones().detach(),), (ones().detach(),))[1],
}


@pytest.mark.parametrize("make", [torch.sqrt, Root.apply, lambda x: x**1.5, torch.linalg.norm])
@pytest.mark.parametrize("way", SECOND_DERIVATIVES)
@pytest.mark.parametrize("first", [0, 1])
def test_a_second_derivative_that_is_singular(first, way, make):
    def total(mapping):
        return lambda w: mapping(by_if(make), (None, 0))(w, rows()[first:]).square().sum()

    assert_close(SECOND_DERIVATIVES[way](total(vmap)), by_double_backward(total(loop)))


def test_a_value_that_only_an_outer_derivative_sees():
    def gradient_by(mapping, derivative):
        def func(weight, x):
            root = x.sqrt()
            return (root * weight).sum() if x[0] > 0 else (x * weight).sum()

        x = rows().requires_grad_()
        first = derivative(lambda weight: mapping(func, (None, 0))(weight, x).sum())(
            ones().detach()
        )
        return torch.autograd.grad(first.sum(), x)

    assert_close(gradient_by(vmap, grad), gradient_by(loop, gradient))


def test_a_hook_runs_in_both_passes_around_vmap():
    def func(weight, x):
        (value := weight * x).register_hook(lambda gradient: gradient * 2)
        return ((value + 1) ** 3).sum()

    def total(mapping):
        return lambda weight: mapping(func, (None, 0))(weight, rows()).sum()

    assert_close(SECOND_DERIVATIVES["reverse"](total(vmap)), by_double_backward(total(loop)))


@pytest.mark.parametrize("is_one_hook", [False, True])
def test_a_hook_changes_nothing_for_the_others(is_one_hook):
    def func(x):
        seen, (first, second) = [], (x * ones(), x + ones())
        if is_one_hook:
            torch.autograd.graph.register_multi_grad_hook([first, second], seen.append, mode="any")
        else:
            first.register_hook(seen.append)
            second.register_hook(seen.append)
        (first.sum() * 5 + (second.sum() if x[0] > 0 else 0)).backward()
        return seen[0] * len(seen)

    assert_close(vmap(func)(rows()), loop(func)(rows()))


def test_an_argument_is_written_in_a_branch_and_returned():
    def func(x):
        if x[0] > 0:
            x += 1
        return x

    found = grad(lambda x: vmap(func)(x * 2).square().sum())(rows())
    assert_close(found, 4 * (2 * rows() + (rows() > 0)))


def test_a_pass_inside_two_maps_reaches_their_argument():
    def func(x):
        x.square().sum().backward()
        return x.detach()

    vmap(vmap(func))(x := rows().view(5, 2, 2).requires_grad_())
    assert_close(x.grad, 2 * x.detach())
