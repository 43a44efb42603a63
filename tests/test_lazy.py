import copy
import math
import operator
import pickle
import sys
import threading
import time
import weakref
from collections import OrderedDict, defaultdict, namedtuple
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from types import SimpleNamespace
from unittest.mock import Mock

import numpy
import pytest
import torch
import torch.nn.functional as F
from devices import DEVICE, not_simulated
from torch.testing import assert_close

from torchext import autocast, vmap
from torchext.lazy import lazy, realize_all


def defer(value):
    return lazy(lambda: value, source="a test value")


@pytest.mark.parametrize("value", [None, 0, torch.ones(2)])
def test_builds_once_and_only_when_asked(value):
    factory = Mock(return_value=value)
    x = lazy(factory, source="column")
    assert not x.is_realized() and x.unwrap() is x and factory.call_count == 0
    assert x.realize() is value and x.realize() is value
    assert x.is_realized() and x.unwrap() is value and factory.call_count == 1


def test_looking_does_not_build():
    x = lazy(Mock(), source="weights.pt")
    assert x.source == "weights.pt"
    assert repr([x]) == "[<lazy 'weights.pt', not built>]"
    assert not isinstance(x, torch.Tensor) and "realize" in dir(x)
    assert callable(x) and isinstance(x, Iterable)
    assert not hasattr(x, "__wrapped__") and not hasattr(x, "_repr_html_")
    assert torch.utils._pytree.tree_leaves({"x": x})[0] is x
    assert not x.is_realized()
    x.realize()
    assert repr(x) == "<lazy 'weights.pt', built: Mock>"


def test_bad_arguments_are_named():
    with pytest.raises(TypeError, match="source"):
        lazy(list)
    for source, kind in [("", ValueError), (" ", ValueError), (None, TypeError)]:
        with pytest.raises(kind, match="source must be a non-empty string"):
            lazy(list, source=source)
    for factory in (torch.ones(1), defer(1)):
        with pytest.raises(TypeError, match="factory must be a function"):
            lazy(factory, source="x")


def test_drops_the_factory_and_what_it_holds():
    held = torch.ones(3)
    alive = weakref.ref(held)
    x = lazy(held.tolist, source="x")
    twin = copy.copy(x)
    del held
    assert alive() is not None
    twin.realize()
    assert alive() is None


def test_threads_build_once():
    barrier = threading.Barrier(8)
    factory = Mock(side_effect=lambda: time.sleep(0.05) or object())
    x = lazy(factory, source="x")

    def use(_):
        barrier.wait()
        return copy.copy(x).realize()

    with ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(use, range(8)))) == 1
    assert factory.call_count == 1


def test_a_copy_shares_the_cache():
    x = lazy(list, source="x")
    twin = copy.copy(x)
    assert not x.is_realized() and twin.source == "x"
    assert twin.realize() is x.unwrap()


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_deep_copies_and_pickles_hold_the_value(clone):
    x = defer([1, 2])
    first, second = clone([x, copy.copy(x)])
    assert type(first) is list and first == [1, 2]
    assert first is second and first is not x.realize()


@pytest.mark.parametrize("kind", [OSError, AttributeError, TypeError, StopIteration])
@pytest.mark.parametrize("use", [lambda x: hasattr(x, "shape"), lambda x: torch.ones(1) + x, list])
def test_a_failure_names_the_source_and_can_be_retried(kind, use):
    factory = Mock(side_effect=kind("disk"))
    x = lazy(factory, source="weights.pt")
    with pytest.raises(RuntimeError, match=rf"'weights.pt': {kind.__name__}: disk") as caught:
        use(x)
    assert isinstance(caught.value.__cause__, kind) and not x.is_realized()
    factory.side_effect = [3]
    assert x.realize() == 3


def test_an_interrupt_passes_through():
    x = lazy(Mock(side_effect=[KeyboardInterrupt, 3]), source="x")
    with pytest.raises(KeyboardInterrupt):
        x.realize()
    assert x.realize() == 3


def test_a_factory_that_needs_itself_raises():
    x = lazy(lambda: x + 1, source="x")
    y = lazy(lambda: y, source="y")
    for circular in (x, y):
        with pytest.raises(RuntimeError, match="needs its own value"):
            circular.realize()


def test_a_factory_may_return_a_proxy():
    inner = lazy(Mock(side_effect=[OSError, [3]]), source="inner")
    factory = Mock(return_value=inner)
    outer = lazy(factory, source="outer")
    with pytest.raises(RuntimeError, match=r"'outer'.*'inner'"):
        outer.realize()
    assert outer.realize() is inner.realize() and factory.call_count == 1


def test_attributes_forward():
    value = SimpleNamespace(a=1, source="its own")
    x = defer(value)
    x.b = x.a + 1
    del x.a
    assert vars(value) == {"b": 2, "source": "its own"} and not hasattr(x, "a")
    with pytest.raises(AttributeError, match=r"realize\(\).source"):
        x.source = "other"


ARITHMETIC = "add sub mul matmul truediv floordiv mod pow lshift rshift and or xor"


@pytest.mark.parametrize("name", f"{ARITHMETIC} eq ne lt le gt ge".split())
def test_binary_operators(name):
    function = getattr(operator, f"__{name}__")
    pairs = [(torch.tensor([[7, 2], [3, 1]]), torch.tensor([[2, 2], [5, 3]]))]
    for a, b in pairs if name == "matmul" else [*pairs, (7, 2)]:
        for operands in [(defer(a), b), (a, defer(b)), (defer(a), defer(b))]:
            assert_close(function(*operands), function(a, b))


@pytest.mark.parametrize("name", [name for name in ARITHMETIC.split() if name != "matmul"])
def test_in_place_operators_write_to_the_value(name):
    function = getattr(operator, f"__i{name}__")
    value = torch.tensor([7.0, 4.0] if name == "truediv" else [7, 4])
    expected = function(value.clone(), 2)
    assert function(defer(value), 2) is value
    assert_close(value, expected)


@pytest.mark.parametrize(
    ("value", "uses"),
    [
        (-2.56, [operator.neg, operator.pos, abs, bool, int, float, complex, str, hash]),
        (-2.56, [math.floor, math.ceil, math.trunc, lambda x: round(x, 1), "{:.1f}".format]),
        (0, [bool, operator.invert, range, lambda x: divmod(x, 2)]),
        (5, [lambda x: pow(x, 2, 7), lambda x: divmod(7, x), lambda x: f"{x}"]),
        ([3, 4], [len, list, lambda x: [*reversed(x)], lambda x: 4 in x, lambda x: x[-1:]]),
        ({"a": 1}, [dict, lambda x: x["a"], lambda x: {**x}]),
        (dict, [lambda x: x(self=1)]),
    ],
)
def test_protocols(value, uses):
    for use in uses:
        result, expected = use(defer(value)), use(value)
        assert type(result) is type(expected) and result == expected


def test_items_iterators_and_context_managers():
    value = {"a": 1}
    x = defer(value)
    x["b"] = 2
    del x["a"]
    assert value == {"b": 2} and next(defer(iter("z"))) == "z"
    with defer(torch.no_grad()):
        assert not torch.is_grad_enabled()
    assert torch.is_grad_enabled()


@pytest.mark.parametrize(
    "use",
    [
        lambda x: x.T.sum(0),
        lambda x: torch.sin(x),
        lambda x: torch.cat([torch.ones(1, 3), x]),
        lambda x: torch.add(torch.ones(3), other=x),
        lambda x: torch.ones(3, 3).mm(x),
        lambda x: torch.einsum("ij,jk->ik", x, x),
        lambda x: F.softmax(x, dim=0),
        lambda x: F.linear(torch.ones(3), x),
    ],
)
def test_torch_functions_and_their_gradients(use):
    value = torch.randn(3, 3, requires_grad=True)
    result, expected = use(defer(value)), use(value)
    assert type(result) is torch.Tensor
    assert_close(result, expected)
    assert_close(*(torch.autograd.grad(y.square().sum(), value) for y in (result, expected)))


@pytest.mark.parametrize("index", [torch.tensor([2, 0]), [2, 0], (2, 0), 1, torch.eye(3) > 0])
def test_as_an_index(index):
    x = torch.arange(9.0).view(3, 3)
    assert_close(x[defer(index)], x[index])
    with torch.device(DEVICE):  # A function mode reaches indexing by another route.
        assert_close(x[defer(index)], x[index])
    expected = x.clone()
    expected[index] = x[defer(index)] = -1
    assert_close(x, expected)


def test_a_factory_keeps_the_default_device():
    with torch.device("meta"):
        assert (torch.ones(2) + lazy(lambda: torch.ones(2), source="ones")).is_meta


@not_simulated("DLPack")
def test_conversions():
    value = torch.arange(3.0)
    assert_close(numpy.asarray(defer(value.cpu())), value.cpu().numpy())
    assert_close(numpy.ones(2) + defer([1.0, 2.0]), numpy.array([2.0, 3.0]))
    assert_close(torch.as_tensor(defer(value)), value)
    # Rather than lose the gradient unnoticed.
    with pytest.raises((BufferError, RuntimeError)):
        torch.as_tensor(defer(value.requires_grad_()))


Pair = namedtuple("Pair", "left right")


@dataclass(frozen=True, slots=True)
class Frozen:
    value: object


@dataclass
class Record:
    value: object
    inits: list = field(default_factory=list)

    def __post_init__(self):
        self.inits.append("ran")


class Named(OrderedDict):
    def __init__(self, name, **items):
        super().__init__(items)
        self.name = name


@pytest.mark.parametrize(
    "make",
    [
        lambda x: x,
        lambda x: [0, x],
        lambda x: (0, (x,), x),
        lambda x: {"b": x, "a": 0, Frozen(x): 1},
        lambda x: OrderedDict(b=x, a=0),
        lambda x: defaultdict(list, a=x),
        lambda x: Named("name", a=x),
        lambda x: Pair(0, x),
        lambda x: torch.return_types.max((x, 0)),
        lambda x: Frozen([Record({"a": (x,)})]),
    ],
)
def test_realize_all_keeps_types_and_order_and_its_input(make):
    tree = make(defer(5))
    # A repr shows every type, and tells a proxy from its value where == does not.
    assert repr(realize_all(tree)) == repr(make(5))
    assert "<lazy" in repr(tree)
    assert repr(realize_all(defer([defer(tree)]))) == repr([make(5)])


def test_realize_all_keeps_attributes_and_a_changed_order():
    tree = Named(defer("name"), a=1, b=2)
    tree.move_to_end("a")
    result = realize_all(tree)
    assert list(result) == ["b", "a"] and type(result.name) is str


def test_realize_all_keeps_shared_objects_shared():
    plain, inner = [1], (defer(2),)
    outer = [inner]
    result = realize_all([plain, defer(plain), inner, defer(inner), outer, Record(outer)])
    assert result[0] is result[1] is plain
    assert result[2] is result[3] is result[4][0] is not inner
    assert result[4] is result[5].value


def test_realize_all_leaves_other_objects_alone():
    hidden = defer(1)
    tree = [SimpleNamespace(x=hidden), Record, "text", {"a": (torch.ones(1),)}]
    assert realize_all(tree) is tree and not hidden.is_realized()


def test_realize_all_survives_cycles():
    record = Record(None)
    tree = ([defer(1)], {"record": record}, lazy(lambda: [tree], source="back"))
    tree[0].append(tree)
    record.value = tree
    result = realize_all(tree)
    assert type(result[0][0]) is int
    assert result[0][1] is result[1]["record"].value is result[2][0] is result


def test_a_cycle_of_tuples_alone_keeps_one_proxy():
    tree = (defer(1), lazy(lambda: tree, source="back"))
    result = realize_all(tree)
    assert type(result[0]) is int and result[1].unwrap() is tree


@pytest.mark.parametrize("kind", [list, tuple])
def test_realize_all_at_any_depth(kind):
    tree, depth = defer(1), 3 * sys.getrecursionlimit()
    for _ in range(depth):
        tree = kind([tree])
    result = realize_all(tree)
    for _ in range(depth):
        (result,) = result
    assert type(result) is int


@pytest.mark.parametrize(
    "state",
    [torch.no_grad, torch.inference_mode, lambda: autocast(DEVICE, torch.bfloat16)],
    ids=["no_grad", "inference", "autocast"],
)
def test_the_factory_runs_in_the_state_where_it_was_given(state):
    w = torch.randn(3, 3, requires_grad=True)
    outside = lazy(lambda: w @ w, source="outside")
    with state():
        inside, eager = lazy(lambda: w @ w, source="inside"), w @ w
        outside.realize()
    for got, want in [(outside.realize(), w @ w), (inside.realize(), eager)]:
        assert_close(got, want)
        assert (got.requires_grad, got.is_inference()) == (want.requires_grad, want.is_inference())


def test_a_first_use_under_no_grad_costs_a_mapped_input_no_gradient():
    def func(x, y):
        with torch.no_grad():
            scale = x.sum()
        return x * scale + y

    w = torch.randn(2, 3, requires_grad=True)
    got = vmap(func)(lazy(w.sin, source="sine"), w)
    want = torch.stack([*map(func, w.sin(), w)])
    assert_close(*(torch.autograd.grad(y.sum(), w) for y in (got, want)))
