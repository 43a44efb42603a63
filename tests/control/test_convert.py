"""The converter's output, and that it means what its input does."""

import contextlib
import functools
import inspect
import sys

import language
import pytest
import torch
from expecttest import assert_expected_inline

from torchext import Ensemble, debug, grad, vmap
from torchext.control.convert.source import converted_source


def branch(x):
    if x > 0:
        scratch = x * 2
        y = scratch + 1
    else:
        y = x
    return y


def test_a_branch():
    assert_expected_inline(
        converted_source(branch),
        """\
def branch(x):
    branch = rt.if_stmt(rt.gt(x, 0), lambda: (scratch, y), ('y',))
    if branch.taken:
        scratch = rt.mul(x, 2)
        y = rt.add(scratch, 1)
    if branch.orelse():
        y = x
    branch.join()
    return y""",
    )


def halving(x):
    count = 0
    while x > 1:
        x, count = x // 2, count + 1
        if count == 3:
            break
    return count


def test_a_loop_with_a_break():
    assert_expected_inline(
        converted_source(halving),
        """\
def halving(x):
    count = 0
    looping = True
    loop = rt.Loop('looping', lambda: (count, looping, x), ('count',), ('count', 'looping', 'x'))
    while loop.resumes() and loop.keeps(rt.gt(x, 1)):
        looping = True
        x, count = (rt.floordiv(x, 2), rt.add(count, 1))
        looping = rt.not_(rt.eq(count, 3))
    loop.join()
    return count""",
    )


def search(x):
    for i in range(4):
        if i == x:
            return i
    return None


def test_a_loop_with_a_return():
    assert_expected_inline(
        converted_source(search),
        """\
def search(x):
    running = True
    result = rt.DEAD
    looping = True
    loop = rt.Loop('looping', lambda: (i, looping, result, running), ('result', 'running'), ('looping',))
    for i in loop.over(rt.loop_range(range, 4)):
        looping = True
        running = True
        result = rt.DEAD
        branch = rt.if_stmt(rt.eq(i, x), lambda: (looping, result, running), ('looping', 'result', 'running'))
        if branch.taken:
            result = i
            looping = False
            running = False
        branch.join()
    loop.join()
    branch = rt.if_stmt(running, lambda: (result, running), ('result', 'running'))
    if branch.taken:
        result = None
        running = False
    branch.join()
    return result""",
    )


def nested_exits(x):
    seen = []
    for i in range(4):
        for j in range(4):
            if j == x:
                break
            if (i + j) % 2:
                continue
            seen.append((i, j))
            if i * j > x + 3:
                return seen
        else:
            seen.append("else")
            continue
        seen.append("broke")
    return [*seen, i]


def guarded(x):
    log = []
    while (x := x + 1) < 6:
        try:
            with contextlib.suppress(KeyError):
                if x == 2:
                    continue
                log.append({1: 1, 4: 0, 5: 5}[x] and 1)
                log.append(1 // (x - 4))
        except ZeroDivisionError as error:
            log.append(type(error))
            break
        else:
            log.append("else")
        finally:
            log.append(x)
    return log


LAST = None


def scopes(x):
    if x:
        global LAST
        LAST = x
        import math as rt

        if_body: int
        if_body, running = rt.floor(x / 2), "ours"
        del x
    else:
        if_body = running = LAST = 0
    return if_body, running, LAST, [y for y in range(if_body)]


def defaults(x):
    y = 1
    if x:
        get = lambda a=(y := x + 1): a  # noqa: E731
        return get() * y
    return y


def asserts(x):
    assert x != 3, "three"
    if x == 4:
        raise ValueError(x)
    return x if x % 2 else None


class Base:
    def method(self, x):
        return x


class Derived(Base):
    def method(self, x):
        if x > 1:
            __hidden = self.__own = super().method(x)
            return __hidden + self.__own
        return vars(self).get("_Derived__own", "none yet") and 0


@pytest.mark.parametrize(
    "func",
    [branch, halving, search, nested_exits, guarded, scopes, defaults, asserts, Derived.method],
)
def test_it_means_the_same(func):
    def outcome(function, x):
        try:
            return function(*[Derived()] * (func is Derived.method), x)
        except (AssertionError, ValueError) as error:
            return type(error), str(error).splitlines()[0]

    found = []
    language.together(lambda: found.extend([outcome(func, x) for x in range(20)]))
    assert found == [outcome(func, x) for x in range(20)]


def test_recursion_goes_as_deep_as_in_plain_python(no_loop):
    def down(x, depth):
        x = x if x > 0 else -x
        if depth:
            return down(x, depth - 1)
        return x

    x = torch.tensor([1.0, -2.0])
    room = sys.getrecursionlimit() - len(inspect.stack(0))
    assert vmap(down, (0, None))(x, room - 100).tolist() == [1, 2]


@pytest.mark.parametrize("handler", [NameError, KeyError])
def test_an_unbound_variable_raises_as_in_plain_python(handler, may_loop):
    def unbound(flag):
        if flag:
            value = 2
        if not flag:
            return value

    def func(x):
        x = x if x > 0 else -x
        try:
            return unbound(False)
        except UnboundLocalError:
            return x
        except handler:
            return -x

    for x in ([1.0, -2.0], [1.0, 2.0]):
        assert vmap(func)(torch.tensor(x)).tolist() == [1, 2]


class TestDebugSource:
    def test_it_looks_through_decorators_and_ensembles(self):
        class Layer(torch.nn.Linear):
            @torch.no_grad()
            def forward(self, x, scale=2, *, shift=3):
                return x

        text = debug.source(Ensemble([Layer(1, 1)]))
        assert text == "def forward(self, x, scale=2, *, shift=3):\n    return x"

    def test_it_looks_through_wrappers(self):
        class Layer(torch.nn.Module):
            forward = staticmethod(branch)

        class Callable:
            __call__ = halving

        for func in (branch, vmap(grad(branch)), functools.partial(branch), Layer()):
            assert debug.source(func) == converted_source(branch)
        assert debug.source(Callable()) == converted_source(halving)

    def test_it_says_why_there_is_none(self):
        def overrides(x):
            try:
                return x
            finally:
                return -x  # noqa: B012, SIM107

        async def waits():
            pass

        funcs = overrides, eval("lambda x: x"), waits, len, torch.nn.functional.relu
        text = "\n".join(map(debug.source, funcs)).replace(waits.__qualname__[:-5], "")
        assert_expected_inline(
            text,
            """\
# overrides is not converted, as it leaves a `finally` by `return`, `break` or `continue`.
# <lambda> is not converted, as it has no source file.
# waits is not converted, as it is asynchronous.
# len is not converted, as it is no Python function.
# relu is not converted, as it is known to be safe in a branch.""",
        )

    def test_it_needs_a_function(self):
        with pytest.raises(TypeError, match="func must be callable, not int"):
            debug.source(1)
