import warnings

import pytest
import torch
from expecttest import assert_expected_inline
from oracles import check_gradients, check_map, message_of
from torch.testing import assert_close

from torchext import loop_fallback, register_vmap, vmap


def test_it_warns_once_by_name_at_the_users_line(define):
    op = define("twice(Tensor x) -> Tensor", lambda x: x * 2)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            check_map(lambda x: op(x), torch.randn(3, 2))
    [warning] = caught
    assert warning.filename == __file__
    assert_expected_inline(
        str(warning.message).replace(define.library.ns, "lib"),
        """vmap: lib::twice has no batching rule, so it must run once for each example. Give it a rule with torchext.register_vmap, or accept it with loop_fallback("allow").""",
    )


def test_modes_nest_and_decorate(define):
    op, x = define("twice(Tensor x) -> Tensor", lambda x: x * 2), torch.randn(3, 2)
    with loop_fallback("error"), warnings.catch_warnings():
        warnings.simplefilter("error")
        assert_close(loop_fallback("allow")(vmap(op))(x), x * 2)
        assert "twice has no batching rule" in message_of(vmap(op), x)
    assert_expected_inline(
        message_of(loop_fallback, "never"),
        """ValueError: loop_fallback: mode must be one of "warn", "allow", "error", not 'never'""",
    )


@pytest.mark.usefixtures("may_loop")
class TestSchemas:
    def test_lists_options_and_several_results(self, define):
        op = define(
            "many(Tensor[] xs, Tensor? y, int n) -> (Tensor[], Tensor, int)",
            lambda xs, y, n: ([x * n for x in xs], xs[0].sum() if y is None else xs[0] @ y, n),
        )
        for use in (lambda a, b: op([a, b], None, 2)[:2], lambda a, b: op([b, a], a, 3)[:2]):
            check_map(use, torch.randn(2, 3), torch.randn(2), in_dims=(1, None))

    def test_writes(self, define):
        op = define(
            "accumulate(Tensor(a!) total, Tensor x) -> ()", lambda t, x: t.add_(x) is None or None
        )

        def func(total, x):
            fresh = torch.ones(2)
            op(total, x), op(fresh, x)
            return fresh

        check_map(func, torch.randn(3, 2), torch.randn(3, 2))

    def test_a_view_stays_a_view(self, define):
        op = define("head(Tensor(a) x) -> Tensor(a)", lambda x: x[:1])
        check_map(lambda x: op(x).zero_() + x.sum(), torch.randn(3, 2))

    def test_results_that_differ_in_shape_or_value(self, define):
        op = define("positive(Tensor x) -> Tensor", lambda x: x[x > 0])
        count = define("count(Tensor x) -> int", lambda x: int((x > 0).sum()))
        check_map(lambda x: op(x).sum() * count(x), torch.randn(9, 3))

    def test_an_empty_batch(self, define):
        op = define("pair(Tensor x) -> Tensor", lambda x: torch.stack([x, x]))
        assert vmap(op)(torch.ones(0, 3)).shape == (0, 2, 3)

    def test_sparse_operands(self):
        matrix = torch.randn(3, 3, dtype=torch.float64).tril().to_sparse()
        check_gradients(lambda x: matrix @ x, torch.randn(4, 3, 2, dtype=torch.float64))


@pytest.mark.usefixtures("no_loop")
class TestRegisterVmap:
    def test_the_contract(self, define):
        op = define(
            "scale(Tensor x, Tensor[] ys, *, float by) -> (Tensor, Tensor)", lambda *_, by: None
        )
        seen = []

        @register_vmap(op)
        def _(info, in_dims, x, ys, *, by):
            seen.append((info.batch_size, info.randomness, in_dims))
            return (x.T * by, ys[0]), (1, None)

        x, y = torch.randn(2, 3), torch.randn(2)
        got = vmap(lambda column: op(column, [y, column], by=2.0), 1)(x)
        assert_close(got, (2 * x.T, y.expand(3, 2)))
        assert seen == [(3, "error", (0, [None, 0]))]

    def test_after_first_use_and_nested(self, define):
        op, x = define("twice(Tensor x) -> Tensor", lambda x: x * 2), torch.randn(2, 3, 4)
        assert "no batching rule" in message_of(vmap(op), x)
        register_vmap(f"{define.library.ns}::twice", lambda info, in_dims, x: (op(x), in_dims[0]))
        assert_close(vmap(vmap(op))(x), x * 2)

    def test_a_custom_ops_own_rule(self):
        @torch.library.custom_op("torchext_test::own_rule", mutates_args=())
        def op(x: torch.Tensor) -> torch.Tensor:
            return x.flip(-1)

        assert "no batching rule" in message_of(vmap(op), torch.ones(2, 3))
        op.register_vmap(lambda info, in_dims, x: (op(x), in_dims[0]))
        check_map(op, torch.randn(2, 3))

    def test_a_composite_needs_none(self, define):
        op = define("parts(Tensor x) -> Tensor", lambda x: x.sum(0), "CompositeImplicitAutograd")
        check_gradients(op, torch.randn(3, 2))

    def test_mistakes(self, define):
        op = define("twice(Tensor x) -> Tensor", lambda x: x * 2)
        register_vmap(op, lambda info, in_dims, x: x)
        assert "must return a pair (outputs, out_dims)" in message_of(vmap(op), torch.ones(2, 3))
        register_vmap(op, lambda info, in_dims, x: (None, None))
        assert "must return a tensor" in message_of(vmap(op), torch.ones(2, 3))
        assert "no operator of the dispatcher" in message_of(register_vmap, "len", print)
        register_vmap(op, lambda info, in_dims, x: (x, 1))
        assert "but the batch size is 2" in message_of(vmap(op), torch.ones(2, 3))
        assert_expected_inline(
            message_of(register_vmap, "nowhere::op", print),
            """ValueError: register_vmap: there is no operator named 'nowhere::op'""",
        )
        assert_expected_inline(
            message_of(register_vmap, op, 3),
            """TypeError: register_vmap: rule must be callable, not 3""",
        )
