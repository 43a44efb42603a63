import re

import torch
from devices import without_device
from expecttest import assert_expected_inline
from torch.testing import assert_close

from torchext import debug, explain, grad, loop_fallback, vmap


def test_the_stack_and_a_tensors_place_in_it():
    x, kept = torch.randn(2, 3), []

    def func(column):
        outer, inner = debug.stack()
        assert (outer.kind, outer.batch_size, outer.randomness) == ("vmap", 3, "same")
        assert (inner.kind, inner.batch_size) == ("grad", None) and inner.level > outer.level
        assert (debug.level_of(column), debug.batch_dim(column)) == (inner, None)
        below = debug.unwrap(column, recurse=False)
        assert (debug.level_of(below), debug.batch_dim(below)) == (outer, 0)
        assert debug.is_alive(column)
        kept.append(column)
        return column.sum()

    vmap(grad(func), 1, randomness="same")(x)
    assert debug.stack() == [] and not debug.is_alive(kept[0])
    assert_close(debug.unwrap(kept[0]), x.T)
    assert (debug.level_of(x), debug.batch_dim(x), debug.is_alive(x)) == (None, None, True)
    assert debug.unwrap(x) is x


def test_printing_shows_every_example(no_loop):
    shown = []
    vmap(grad(lambda x: shown.append(repr(x * 2)) or x.sum()))(torch.arange(4.0).view(2, 2))
    vmap(vmap(lambda x: shown.append(str(x)) or x))(torch.arange(2).view(1, 2))
    assert_expected_inline(
        without_device("\n".join(shown)),
        """\
tensor([[0., 2.],
        [4., 6.]], grad_fn=<MulBackward0>)
tensor([[0, 1]])""",
    )


def test_explain(define):
    op = define("twice(Tensor x) -> Tensor", lambda x: x * 2)

    def func(x):
        y = op(x)
        size, seen = y if y > 0 else -y, set()
        if y > 5:
            seen.add("large")
        return size

    x = torch.arange(-4.0, 5.0)
    with loop_fallback("error"):
        report = explain(vmap(func))(x)
    assert_close(report.result, 2 * x.abs())
    first = func.__code__.co_firstlineno
    report.findings.sort(key=lambda finding: finding.line)
    found = [(f.kind, f.file, f.line - first, f.rejoined) for f in report.findings]
    assert found == [
        ("loop", __file__, 1, False),
        ("split", __file__, 2, True),
        ("split", __file__, 3, False),
    ]
    assert all(f.seconds > 0 for f in report.findings)
    assert sum(f.seconds for f in report.findings) < report.seconds
    text = re.sub(r"[\d.]+ ms", "T ms", re.sub(r"\S+\.py:\d+", "LINE", str(report)))
    assert_expected_inline(
        text.replace(define.library.ns, "lib"),
        """\
Ran in T ms, not fully vectorized:
  LINE: lib::twice looped 3 times (T ms)
    Give it a rule with torchext.register_vmap.
  LINE: the batch split once, and rejoined (T ms)
  LINE: the batch split once, because the branches leave a set with other members, which cannot be merged; 3 examples ran alone (T ms)
    Make a new one in each branch.""",
    )
    assert str(explain(vmap(torch.sin))(x)).endswith("fully vectorized.")
