"""The user's Python is converted whoever calls it: a descriptor, an operator, a pattern or C."""

import ast
import collections
import contextlib
import copy
import dataclasses
import functools
import gc
import linecache
import operator
import runpy
import time
import weakref

import numpy as np
import pytest
import torch
from devices import DEVICE
from oracles import check_map, loop
from torch import nn
from torch.testing import assert_close
from torch.utils import _pytree as pytree
from watching import watched

import torchext
from torchext import vmap
from torchext.core.native import C


class Tally:
    """Each of its methods leaves a trace, and answers by whether it holds None."""

    def __init__(self, held):
        self.held, self.uses = held, 0

    def answer(self, *_):
        self.uses += 1
        return 0 if self.held is None else 1

    def truth(self, *_):
        return self.answer() == 1

    __len__ = __index__ = __int__ = __neg__ = __add__ = __radd__ = __getitem__ = __call__ = answer
    __setitem__ = __delitem__ = __round__ = __abs__ = answer
    __eq__ = __lt__ = __contains__ = truth
    __hash__ = None
    top = property(answer, answer, answer)
    cached = functools.cached_property(answer)

    def __iter__(self):
        yield self.answer()

    def __format__(self, spec):
        return "x" * self.answer()

    __enter__ = answer

    def __exit__(self, *_):
        self.answer()


class Heir(Tally):
    @property
    def top(self):
        return super().top


class Attributed(dict):
    __getattr__, __setattr__ = dict.__getitem__, dict.__setitem__


class Doubling(dict):
    def __setitem__(self, key, value):
        super().__setitem__(key, self.get(key, 0) * 2 + value)


class Meta(type):
    def __call__(cls, tally):
        return super().__call__(tally.answer())


class Made(metaclass=Meta):
    def __init__(self, value):
        self.value = value


class Forwarding:
    def __init__(self, tally):
        self.tally = tally

    def __getattribute__(self, name):
        found = object.__getattribute__(self, name)
        return found.answer() if name == "tally" else found


class Counting(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        return args[0].tally.answer()


def deleted(tally):
    del tally.top, tally[0]
    tally.top = tally[0] = None
    return 0


def entered(tally):
    with contextlib.nullcontext(), tally as value:
        return value


def matched(tally):
    match [tally, {"key": tally}]:
        case [Tally(top=1), {"key": Tally(held=None)}]:
            return 5
        case [Tally(top=found), *_] if found < 2:
            return found


def unpacked(tally):
    _, ((value,),) = None, [tally]
    return value


def subclassed(tally):
    tensor = torch.ones(()).as_subclass(Counting)
    tensor.tally = tally
    return torch.sin(tensor)


USES = {
    "truth": lambda t: 1 if t else 0,
    "not equal": lambda t: t != 1,
    "in a list": lambda t: 1 in [t],
    "lists compared": lambda t: [t] == [2],
    "in": lambda t: 1 in t,
    "reflected": lambda t: 0.5 + t,
    "unary": lambda t: -t + abs(t) + round(t) + int(t),
    "index": lambda t: [3, 4][t] + len(range(t)),
    "least": lambda t: min([t, t]).uses,
    "super": lambda t: Heir(t.held).top,
    "cached": lambda t: t.cached + t.cached,
    "deleted": deleted,
    "entered": entered,
    "matched": matched,
    "unpacked": unpacked,
    "subclassed": subclassed,
    "formatted": lambda t: len(f"{t}"),
    "default": lambda t: (lambda value=t.answer(): value)(),  # noqa: B008
    "callable iterator": lambda t: next(iter(t, 7)),
    "map": lambda t: sum(map(t, "ab")),
    "reduce": lambda t: functools.reduce(t, "abc"),
    "getter": lambda t: operator.attrgetter("top")(t) + operator.methodcaller("answer")(t),
    "factory": lambda t: collections.defaultdict(t)["key"],
    "field": lambda t: dataclasses.field(default_factory=t).default_factory(),
    "metaclass": lambda t: Made(t).value,
    "getattribute": lambda t: Forwarding(t).tally,
    "torch's decorator": lambda t: torch.autocast(DEVICE, enabled=False)(Tally.answer)(t),
    "our decorator": lambda t: torchext.autocast(DEVICE, torch.bfloat16)(Tally.answer)(t),
    "checkpoint": lambda t: torch.utils.checkpoint.checkpoint(t, use_reentrant=False),
    "copied": lambda t: copy.copy(t).answer(),
}


@pytest.mark.parametrize("use", USES)
def test_it_sees_each_examples_value_and_changes_only_its_branch(use, no_loop):
    def func(x):
        tally = Tally(x if x[0] > 0 else None)
        result = USES[use](tally) if x[1] > 0 else 9
        return x * result + tally.uses

    with watched() as unconverted:
        check_map(func, torch.randn(16, 2))
    assert unconverted == []


def test_the_watcher_finds_what_is_not_converted(no_loop):
    def hidden():
        return 1

    def func(x):
        # Stands for a hole in the back end: a call that does not go through it.
        return x * C.run_in_frame(C.current_frame(), hidden, ()) if x > 0 else x

    with watched() as unconverted:
        vmap(func)(torch.tensor([1.0, -1.0]))
    assert any("hidden" in line for line in unconverted)


def test_subclasses_of_dict(no_loop):
    def func(x):
        options, totals = Attributed(rate=1.0), Doubling()
        totals["sum"] = 1
        if x > 0:
            options.rate, totals["sum"] = 3.0, 5
        return x * options.rate + totals["sum"]

    check_map(func, torch.randn(8))


def test_a_key_with_a_hash_of_its_own(may_loop):
    class Key:
        def __init__(self, held):
            self.held = held

        def __hash__(self):
            return 0 if self.held is None else 1

        def __eq__(self, other):
            return hash(self) == hash(other)

    check_map(lambda x: x * {Key(None): 2}.get(Key(x if x > 0 else None), 3), torch.randn(8))


def test_locals_shows_the_functions_own(no_loop):
    def func(x):
        scale = 2.0 if x > 0 else 3.0
        return x * locals()["scale"] * len(dir())

    check_map(func, torch.randn(8))


def test_a_notebook_cell(no_loop):
    text, name, scope = (
        "import math\ndef f(x):\n    return x * math.cos(1) if x > 0 else x\n",
        "<cell 3>",
        {},
    )
    linecache.cache[name] = len(text), None, text.splitlines(keepends=True), name
    for statement in ast.parse(text).body:
        exec(compile(ast.Module([statement], []), name, "exec"), scope)
    check_map(scope["f"], torch.randn(8))


def test_a_module_under_mixed_precision(no_loop):
    class Gated(nn.Linear):
        def forward(self, x):
            return super().forward(x) if x[0] > 0 else -super().forward(x)

    check_map(torchext.amp.mixed_precision(Gated(2, 2)), torch.randn(8, 2))


class TestForeignCalls:
    def test_a_clock_is_read_for_each_example(self, no_loop):
        def func(x):
            return torch.tensor(time.perf_counter_ns() if x > 0 else 0)

        times = vmap(func)(torch.tensor([1.0, -1.0, 1.0, 1.0])).tolist()
        assert times[1] == 0 and times[0] < times[2] < times[3]

    def test_numpy_on_numbers(self, no_loop):
        grid = np.linspace(-3, 3, 7)

        def func(x):
            return (
                x * float(np.interp(x.item(), grid, grid**2) + np.arange(3).sum()) if x > 0 else x
            )

        check_map(func, torch.randn(8))

    def test_an_array_that_a_branch_changes(self, may_loop):
        def func(x):
            table = np.zeros(3)
            if x > 0:
                table[1:][0] = 4
                np.add(table, 1, out=table)
            return x * float(table.sum())

        check_map(func, torch.randn(8))

    def test_an_error_that_all_the_examples_catch(self, no_loop):
        def func(x):
            scale = x.item()
            with contextlib.suppress(TypeError):
                scale = len(5)
            return x * scale

        check_map(func, torch.randn(8))


class Masked:
    def __init__(self, values, mask=None):
        self.values, self.mask = values, mask


pytree.register_pytree_node(
    Masked,
    lambda x: ([x.values] if x.mask is None else [x.values, x.mask], None),
    lambda children, _: Masked(*children),
)


def test_the_functions_of_a_registered_container(may_loop):
    def total(item):
        return item.values if item.mask is None else item.values * item.mask

    def func(x, mapping=vmap):
        return mapping(total)(Masked(x, x - 1 if x[0] > 0 else None))

    x = torch.randn(12, 3)
    with watched() as unconverted:
        got = vmap(func)(x)
    assert_close(got, loop(functools.partial(func, mapping=loop))(x))
    assert unconverted == []


class Logged(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        return super().__torch_function__(func, types, args, kwargs)


def test_a_subclass_behind_one_of_torchs_local_functions(may_loop):
    def func(x):
        x = x.sin() if x[0] > 0 else x * float(x[1])
        jacobian = torch.autograd.functional.jacobian
        return jacobian(torch.square, x.as_subclass(Logged), vectorize=True).as_subclass(
            torch.Tensor
        )

    with watched() as unconverted:
        check_map(func, torch.randn(12, 3))
    assert unconverted == []


def test_a_run_keeps_no_function_alive(tmp_path):
    (path := tmp_path / "script.py").write_text("def sign(x):\n    return x if x > 0 else -x\n")
    namespace = runpy.run_path(str(path))
    reference, x = weakref.ref(namespace["sign"]), torch.arange(-3.0, 3)
    for _ in range(2):
        assert_close(
            vmap(lambda x, namespace=namespace: namespace["sign"](namespace["sign"](x)))(x), x.abs()
        )
    del namespace
    gc.collect()
    assert reference() is None


def patched(x):
    return x


def test_a_functions_code_is_replaced_during_a_run():
    def func(x):
        total, before = patched(patched(x if x > 0 else -x)), patched.__code__
        patched.__code__ = (lambda x: x * 100).__code__
        total = patched(total)
        patched.__code__ = before
        return total

    check_map(func, torch.arange(-3.0, 3))
