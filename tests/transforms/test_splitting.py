"""Reading per-example values, and regrouping."""

import contextlib
import math
import warnings

import pytest
import torch
from devices import asserts_on_a_gpu
from expecttest import assert_expected_inline
from oracles import check_gradients, check_map, gradient, loop, message_of
from torch.testing import assert_close

from torchext import _shortcuts, debug, grad, jacfwd, loop_fallback, vmap


@pytest.fixture(params=["rejoining", "regrouping"])
def either_way(request):
    with (
        contextlib.nullcontext() if request.param == "rejoining" else _shortcuts.without_rejoining()
    ):
        yield


@pytest.fixture
def regrouping():
    with _shortcuts.without_rejoining():
        yield


def halve_until_small(x):
    while x.abs().max() > 0.5:
        x = x / 2
    return x


def asserting(x):
    assert x.isfinite().all()
    return x.sin() if x[0] > 0 else x.cos()


def guarded(x):
    try:
        return x * 2 if x[0] > 0 else x
    except Exception:
        return x * 100


def swallowing(x):
    try:
        return x * 2 if x[0] > 0 else x
    except:  # noqa: E722
        return x * 100


def with_jitter(x):
    try:
        return torch.linalg.cholesky(x[:1, None])[0, 0]
    except RuntimeError:
        return torch.linalg.cholesky(x[:1, None].abs() + 1)[0, 0]


def through_two_gathers(x):
    table, i = x.outer(x).clone(), x.argmax()
    table[i, i].mul_(2)
    first, second = (lambda t: (t[i], t[i]))(x * 1)
    first.add_(1)
    return table + second


def gathered_before_the_write(x):
    table = torch.zeros(3, dtype=x.dtype)
    picked = table[x.argmax()]
    table += x
    return picked * 2


def through_numpy(x):
    table = torch.zeros(3, dtype=x.dtype, device="cpu")
    array = table.numpy()
    table += x.detach().cpu()
    return x * float(array.sum())


READERS = {
    "caught error": with_jitter,
    "two gathers": through_two_gathers,
    "gather, then write": gathered_before_the_write,
    "lent memory": through_numpy,
    "if": lambda x: x.sin() if x.sum() > 0 else x * 2,
    "two ifs": lambda x: (x.sin() if x[0] > 0 else x) * (2 if x[1] > 0 else 3),
    "while": halve_until_small,
    "assert": asserting,
    "except Exception": guarded,
    "bare except": swallowing,
    "item": lambda x: x * x[0].item(),
    "int": lambda x: x * int(x[0]),
    "tolist": lambda x: x * sum((x > 0).tolist()),
    "numpy": lambda x: x * float(x.detach().cpu().numpy().max()),
    "torch.tensor": lambda x: x * torch.tensor([x[0].detach(), 1.0, 2.0], dtype=x.dtype),
    "equal": lambda x: x * torch.equal(x > 0, x > 0.5),
    "allclose": lambda x: x * torch.allclose(x, x.abs()),
    "slice": lambda x: x[: x.argmax()].sum(),
    "list index": lambda x: x * [1, 2, 3][x.argmax()],
    "mask": lambda x: x[x > 0].square().sum(),
    "masked_select": lambda x: x.masked_select(x > 0).sum(),
    "nonzero": lambda x: x * (x > 0).nonzero().sum(),
    "unique": lambda x: x * x.detach().round().unique().sum(),
    "write to a picked row": lambda x: (lambda m: m[x.argmax()].mul_(2) + m.sum(0))(x.outer(x)),
    "write under a picked row": lambda x: (lambda m: m[x.argmax()] + m.mul_(2).sum(0))(x.outer(x)),
}


@pytest.mark.parametrize("func", READERS.values(), ids=READERS)
def test_disagreement(func, may_loop, either_way):
    x = torch.randn(24, 3, dtype=torch.float64)
    check_map(func, x)
    check_map(func, x, chunk_size=10)
    check_gradients(func, x)
    assert_close(vmap(vmap(func))(x.view(4, 6, 3)), loop(loop(func))(x.view(4, 6, 3)))


@pytest.mark.parametrize(
    "name", [n for n in READERS if n not in ("numpy", "torch.tensor", "lent memory")]
)
def test_agreement_stays_vectorized(name, no_loop):
    check_map(READERS[name], torch.tensor([[0.7, -1.2, 2.0]]).repeat(5, 1))


def test_agreeing_on_a_shape_is_enough(no_loop):
    x = torch.tensor([[1.0, -1, 2], [-3, 4, 5], [6, 7, -8]])
    check_gradients(lambda r: r[r > 0] * r.masked_select(r > 0), x)
    check_map(lambda r: (r.unique(return_inverse=True), (r > 0).nonzero()), x)


def test_forward_mode_through_branches(may_loop):
    x = torch.randn(12, 3)
    func = READERS["if"]
    assert_close(
        vmap(jacfwd(lambda r: func(r).sum()))(x), loop(gradient(lambda r: func(r).sum()))(x)
    )


def assign(z, i):
    z = z.clone()
    z[i] = 0.5
    z[i - 1, 1:] = z[0, :2] * 2
    z[i, i] = -1
    return z


@pytest.mark.parametrize(
    "func",
    [
        lambda z, i: z[i],
        lambda z, i: z[:, i, None],
        lambda z, i: z[i, -i],
        lambda z, i: z[i][i],
        assign,
    ],
)
@pytest.mark.parametrize("in_dims", [(0, 0), (None, 0)])
def test_an_integer_index_is_a_gather(func, in_dims, no_loop):
    z, i = torch.randn(4, 3, 3), torch.tensor([2, 0, 1, 2])
    z = z[0] if in_dims[0] is None else z
    check_map(func, z, i, in_dims=in_dims)
    check_gradients(func, z, i, in_dims=in_dims)


@asserts_on_a_gpu
def test_an_index_out_of_range_is_refused_and_forgotten(no_loop):
    with pytest.raises(IndexError):
        vmap(lambda z, i: z[i])(torch.ones(2, 3), torch.tensor([0, 3]))
    with pytest.raises(IndexError):
        vmap(lambda z, i: z[i])(torch.ones(2, 0), torch.tensor([0, 3]))
    check_map(lambda z: z[1], torch.randn(2, 3))


def sizes_of_runs(func, x):
    sizes = []

    def counted(row):
        sizes.append(debug.stack()[-1].batch_size if debug.stack() else 1)
        return func(row)

    assert_close(vmap(counted)(x), loop(func)(x))
    return sizes


def test_two_branches_cost_three_runs(may_loop, regrouping):
    # The first run has gone on for the first example.
    assert sizes_of_runs(READERS["if"], torch.arange(-40.0, 60.0)[:, None]) == [100, 40, 59]


def test_a_long_while_loop_is_not_quadratic(may_loop, regrouping):
    steps = []

    def count_down(n):
        while n > 0:
            steps.append(None)
            n = n - 1
        return n

    loop(count_down)(torch.arange(200.0))
    alone = len(steps)
    vmap(count_down)(torch.arange(200.0))
    assert len(steps) - alone < 1.1 * alone
    assert vmap(count_down)(torch.tensor([3000.0] * 4 + [3001.0])).tolist() == [0] * 5


def test_it_warns_once_with_the_line(regrouping):
    def func(x):
        return x if x > 0 else -x

    with loop_fallback("warn"), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            vmap(func)(torch.tensor([1.0, -1.0]))
    [warning] = caught
    line = func.__code__.co_firstlineno + 1
    assert (warning.filename, warning.lineno) == (__file__, line)
    assert_expected_inline(
        str(warning.message).replace(f"{__file__}:{line}", "HERE"),
        """vmap: at HERE the examples differ in a value that is read, so the function must run again on parts of the batch. Compute it for all examples at once, for instance with torch.where, or accept it with loop_fallback("allow").""",
    )
    with loop_fallback("error"):
        assert f"{__file__}:{line}" in message_of(vmap(func), torch.tensor([1.0, -1.0]))


@pytest.mark.usefixtures("may_loop", "either_way")
class TestReruns:
    def test_a_write_before_the_split_is_undone(self):
        x, counter = torch.tensor([1.0, -2.0]), torch.zeros(())
        check_map(lambda r: r * 2 if r.add_(1) > 0 else r * 3, x)
        vmap(lambda r: r * 2 if counter.add_(1) * r > 0 else r)(x)
        # Once for the batch if it rejoins, and otherwise once for each example.
        assert counter == (1 if _shortcuts.rejoins else 2)

    def test_a_write_that_cannot_be_undone_is_an_error(self):
        mapped = vmap(lambda r: r * 2 if r.mul_(2) > 0 else r)
        message = message_of(grad(lambda x: mapped(x * 1).sum()), torch.tensor([1.0, -2.0]))
        assert "aten::mul_.Tensor has already changed an input" in message

    @pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
    def test_a_write_after_it_reaches_the_input(self, mode):
        with mode():
            check_map(lambda r: r.mul_(2) if r[0] > 0 else r.zero_(), torch.randn(2, 20), in_dims=1)

    def test_randomness_keeps_its_meaning(self):
        def noisy(x):
            early = torch.rand(())
            return torch.stack([early, torch.rand(())]) * (1 if x > 0 else 1.0)

        x = torch.tensor([1.0] * 5 + [-1.0] * 2)
        assert len(vmap(noisy, randomness="same")(x).unique()) == 2
        assert len(vmap(noisy, randomness="different")(x).unique()) == 14
        assert 'randomness="error"' in message_of(vmap(lambda r: r if r > 0 else torch.rand(())), x)

    @pytest.mark.parametrize("size", [2, 8])
    def test_a_branch_on_a_draw_is_not_biased(self, size):
        def coin(x):
            return x + 1 if torch.empty(()).uniform_() * 2 < 0.4 else x

        tosses = [
            vmap(coin, randomness="different")(torch.zeros(size)) for _ in range(1600 // size)
        ]
        assert abs(torch.cat(tosses).mean() - 0.2) < 0.04  # Four standard errors.

    def test_a_draw_elsewhere_does_not_cost_agreement(self):
        with loop_fallback("error"):
            vmap(lambda x: torch.rand(()) + x.item(), randomness="different")(torch.ones(3))

    def test_zeros_of_either_sign(self):
        check_map(lambda x: x + math.copysign(1, x.item()), torch.tensor([0.0, -0.0] * 4))

    def test_writes_that_a_groups_copy_could_hide(self):
        x = torch.tensor([[1.0]] * 4 + [[-1.0]] * 4)
        check_map(lambda a: a.data.add_(1) if a[0] > 0 else a, x)
        check_map(lambda a, b: a.add_(1) * b if a[0] > 0 else b * 1, x, x)

    def test_objects_from_different_groups_are_not_taken_for_one(self):
        x = torch.tensor([[1.0], [2.0]])
        assert "cannot be stacked" in message_of(vmap(torch.Tensor.numpy), x.cpu())
        normals = vmap(lambda row: torch.distributions.Normal(row, 1), chunk_size=1)
        assert "cannot be stacked" in message_of(normals, x)

    def test_an_empty_batch_cannot_split(self):
        assert "the batch is empty" in message_of(vmap(lambda r: r.tolist()), torch.ones(0, 2))

    def test_results_that_cannot_be_stacked(self):
        x = torch.tensor([[1.0, 2.0], [1.0, -1.0]])
        assert_expected_inline(
            message_of(vmap(lambda r: {"kept": r[r > 0]}), x),
            """ValueError: vmap: output['kept'] has shape [2] for example 0, but has shape [1] for example 1, so the results cannot be stacked. Pad them to one shape.""",
        )
        assert_expected_inline(
            message_of(vmap(lambda r: r[1].item()), x),
            """ValueError: vmap: output is 2.0 for example 0, but is -1.0 for example 1, so the results cannot be stacked. Return a tensor, with an out_dim.""",
        )
        assert_expected_inline(
            message_of(vmap(lambda r: (r,) if r[1] > 0 else r), x),
            """ValueError: vmap: examples 0 and 1 return differently built results: output[0] against output.""",
        )

    def test_a_failing_assert_is_the_users(self):
        with pytest.raises(AssertionError):
            vmap(asserting)(torch.tensor([[1.0], [torch.inf]]))

    def test_a_split_during_an_inner_backward(self):
        def func(x):
            y = x * 1
            y.register_hook(lambda g: g if g.sum() > 0 else -g)
            return y.square().sum()

        x = torch.randn(12, 2)
        assert_close(vmap(grad(func))(x), loop(gradient(func))(x))


def test_a_subscript_that_raised_leaves_no_trace(may_loop):
    def read(x, i):
        with contextlib.suppress(IndexError):
            torch.empty(0)[i]
        return x[0]

    def write(x, i):
        y = x.clone()
        with contextlib.suppress(RuntimeError):
            y[i, :] = torch.ones(5)
        torch._foreach_add_([y], 1)
        return y

    for func in (read, write):
        check_map(func, torch.randn(2, 3, 2), torch.tensor([1, 2]))
