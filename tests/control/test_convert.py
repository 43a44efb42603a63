"""The converter by itself: its output, and that output on a back end of plain Python."""

import builtins
import contextlib
import functools
import operator
import sys
import types

import pytest
import torch
from expecttest import assert_expected_inline

from torchext import Ensemble, debug, grad, loop_fallback, vmap
from torchext.control.convert.source import converted, converted_source


class Attributes:
    def __init__(self, owner):
        self.owner = owner

    def __getitem__(self, name):
        return getattr(self.owner, name)

    def __setitem__(self, name, value):
        setattr(self.owner, name, value)


class Plain:
    """A back end that only does what Python would."""

    DEAD, Attributes, slice = None, Attributes, builtins.slice
    attribute, item, not_ = getattr, operator.getitem, operator.not_
    callee = new = iterable = context_manager = of_first = concretize = Items = new_cells = (
        lambda x: x
    )
    note_caught = lambda: None  # noqa: E731

    def binary(name, a, b):
        others = {"in": lambda a, b: a in b, "is": operator.is_, "is not": operator.is_not}
        return (others.get(name) or getattr(operator, f"__{name}__"))(a, b)

    def in_place(name, a, b):
        return getattr(operator, f"__i{name}__")(a, b)

    def loop_range(function, *args):
        return function(*args)

    def all_of(test, *rest):
        return test and all(each() for each in rest)

    def any_of(test, *rest):
        return test or any(each() for each in rest)

    def short_circuit(wanted, value, *rest):
        return (
            value
            if not rest or bool(value) == wanted
            else Plain.short_circuit(wanted, rest[0](), *rest[1:])
        )

    def if_exp(test, if_true, if_false):
        return if_true() if test else if_false()

    def globals_of(variable):
        return variable.__globals__

    def if_stmt(test, body, orelse, state, live):
        if taken := body if test else orelse:
            taken()

    def while_stmt(guard, test, body, state, live, carried):
        while (guard is None or guard()) and test():
            if body:
                body()

    def for_stmt(guard, items, body, state, live, carried):
        for item in items:
            body(item)
            if guard and not guard():
                break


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
    scratch: object
    y: object

    def if_body():
        nonlocal scratch, y
        scratch = rt.binary('mul', x, 2)
        y = rt.binary('add', scratch, 1)

    def else_body():
        nonlocal y
        y = x
    rt.if_stmt(rt.binary('gt', x, 0), if_body, else_body, lambda: (scratch, y), ('y',))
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

    def loop_test():
        return rt.binary('gt', x, 1)

    def loop_body():
        nonlocal count, looping, x
        looping = True
        x, count = rt.iterable((rt.binary('floordiv', x, 2), rt.binary('add', count, 1)))

        def if_body():
            nonlocal looping
            looping = False
        rt.if_stmt(rt.binary('eq', count, 3), if_body, None, lambda: (looping,), ('looping',))
    rt.while_stmt(lambda: looping, loop_test, loop_body, lambda: (count, x), ('count',), ('count', 'x'))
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
    i: object
    running = True
    result = rt.DEAD
    looping = True

    def loop_body(item):
        nonlocal i, looping
        looping = True
        i = item

        def if_body():
            nonlocal looping, result, running
            result = i
            looping = False
            running = False
        rt.if_stmt(rt.binary('eq', i, x), if_body, None, lambda: (looping, result, running), ('looping', 'result', 'running'))
    rt.for_stmt(lambda: looping, rt.loop_range(range, 4), loop_body, lambda: (i, result, running), ('result', 'running'), ('x',))

    def if_body_2():
        nonlocal result, running
        result = None
        running = False
    rt.if_stmt(running, if_body_2, None, lambda: (result, running), ('result', 'running'))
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

    ours = converted(func, types.CellType(Plain))
    assert [outcome(ours, x) for x in range(20)] == [outcome(func, x) for x in range(20)]


def test_deep_recursion_is_left_to_plain_python():
    def down(x, depth):
        x = x if x > 0 else -x
        if depth:
            return down(x, depth - 1)
        return x

    x = torch.tensor([1.0, -2.0])
    with loop_fallback("warn"), pytest.warns(UserWarning, match="recurses too deeply"):
        assert vmap(down, (0, None))(x, sys.getrecursionlimit() // 2).tolist() == [1, 2]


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
        def looks(x):
            return locals()

        def generates(x):
            if x:
                yield x + 1

        async def waits():
            pass

        funcs = looks, eval("lambda x: x"), waits, len, torch.nn.functional.relu, generates
        text = "\n".join(map(debug.source, funcs)).replace(looks.__qualname__[:-5], "")
        assert_expected_inline(
            text,
            """\
# looks is not converted, as it uses `locals`, `eval` or the like.
# <lambda> is not converted, as it has no source file.
# waits is not converted, as it is asynchronous.
# len is not converted, as it is no Python function.
# relu is not converted, as it is known to be safe in a branch.
# Its statements are not converted, as it is a generator.
def generates(x):
    if x:
        yield rt.binary('add', x, 1)""",
        )

    def test_it_needs_a_function(self):
        with pytest.raises(TypeError, match="func must be callable, not int"):
            debug.source(1)
