"""What could tell a merged value from the one that a loop would have."""

# The shape of each statement is what is tested.
# ruff: noqa: B018, SIM102, SIM108

import collections
import contextlib
import functools
import io
import itertools
from dataclasses import InitVar, dataclass, field

import pytest
import torch
from oracles import check_map, loop
from torch import nn
from torch.testing import assert_close

import torchext
from torchext import explain, vmap

D = torch.float64
A, B = torch.ones(3, dtype=D), torch.full((3,), 2.0, dtype=D)
P, Q = nn.Parameter(A.clone()), nn.Parameter(B.clone())


@dataclass
class State:
    items: list = field(default_factory=list)


class Stop(Exception):
    pass


class Node:
    def __init__(self, v):
        self.v = v


class SavesEither(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        if x[0] > 0:
            ctx.save_for_backward(x * 2)
        else:
            ctx.save_for_backward(x * 3)
        return x.clone()

    @staticmethod
    def backward(ctx, g):
        return g * ctx.saved_tensors[0]


@contextlib.contextmanager
def checked():
    yield
    raise ValueError


class Counting:
    def __init__(self):
        self.n = 0

    def __lt__(self, o):
        self.n += 1
        return True

    def __format__(self, f):
        self.n += 1
        return ""


def grad_none(x):
    a = torch.ones_like(x).requires_grad_()
    b = torch.ones_like(x).requires_grad_()
    part = (a * x).sum() if x[0] > 0 else (b * x).sum()
    part.backward()
    torch.optim.SGD([a, b], lr=0.1, weight_decay=0.5).step()
    return (a + b).detach()


def allow_unused(x):
    a = torch.ones_like(x).requires_grad_()
    b = torch.ones_like(x).requires_grad_()
    part = (a * x).sum() if x[0] > 0 else (b * x).sum()
    (g,) = torch.autograd.grad(part, a, allow_unused=True)
    return x if g is None else g


def descent_backward(x):
    p = x.clone().requires_grad_()
    for _ in range(3):
        part = (p * p).sum()
        part.backward()
        if p.grad is None:
            break
        g = p.grad
        p.grad = None
        if part > 1:
            p = (p - 0.2 * g).detach().requires_grad_()
    return p.detach()


def merged_leaf_backward(x):
    if x[0] > 0:
        p = x.clone().requires_grad_()
    else:
        p = (-x).requires_grad_()
    (p * p).sum().backward()
    return x * 0 if p.grad is None else p.grad


def merged_grad_attr(x):
    a = x.clone().requires_grad_()
    b = (x * 2).requires_grad_()
    (a * b).sum().backward()
    p = a if x[0] > 0 else b
    return x * 0 if p.grad is None else p.grad


def loop_grad(x):
    z = x.clone().requires_grad_()
    e = (z * z).sum()
    while e > 0.1:
        z = z * 0.5
        e = (z * z).sum()
    return torch.autograd.grad(e + z.sum(), z)[0].detach()


def loss_in_branch_leaf(x):
    if x[0] > 0:
        p = x.clone().requires_grad_()
        part = (p * p).sum()
    else:
        p = (-x).requires_grad_()
        part = (p**3).sum()
    return torch.autograd.grad(part + p.sum(), p)[0].detach()


def grad_wrt_inner(x):
    a = x.clone().requires_grad_()
    if x[0] > 0:
        h = a * 2
        y = h * h
    else:
        h = a * 3
        y = h.sin()
    return torch.autograd.grad((y + h).sum(), h)[0].detach()


def grad_wrt_merged(x):
    a = x.clone().requires_grad_()
    y = a * 2 if x[0] > 0 else a
    return torch.autograd.grad((y * a).sum(), y)[0].detach()


def requires_grad(x):
    w = torch.ones(3, dtype=D, requires_grad=True)
    y = w * x if x[0] > 0 else x
    return x * 2 if y.requires_grad else x


def save_in_branch(x):
    return torchext.grad(lambda x: SavesEither.apply(x).sum())(x)


def tensor_key(x):
    scale = {A: 10.0, B: 20.0}
    p = A if x[0] > 0 else B
    return x * scale.get(p, 1.0)


def tensor_in_set(x):
    p = A if x[0] > 0 else B
    return x * 2 if p in {A} else x


def tensor_id(x):
    p = A if x[0] > 0 else B
    return x * 2 if id(p) == id(A) else x


def obj_in_list(x):
    n = Node(x)
    seen = [n]
    if x[0] > 0:
        n = Node(x * 2)
    return x * 2 if n in seen else x


def obj_eq(x):
    a = Node(x)
    n = a
    if x[0] > 0:
        n = Node(x * 2)
    return x * 2 if n == a else x


def is_parameter(x):
    p = P if x[0] > 0 else Q
    return x * 2 if isinstance(p, nn.Parameter) else x


def tensor_attr(x):
    y = x * 2
    y.scale = 3.0
    if x[0] > 0:
        y = x * 3
        y.scale = 4.0
    return y * getattr(y, "scale", 1.0)


def closure_order(x):

    def make(v):
        part = [v]
        return (lambda: part[0], part)

    if x[0] > 0:
        a, b = make(1.0)
    else:
        a, b = make(2.0)
    b[0] = 5.0
    return x * a()


def slots_holder(x):
    if x[0] > 0:
        part = [1.0]
        h = functools.partial(sum, part)
    else:
        part = [2.0]
        h = functools.partial(sum, part)
    part[0] = 5.0
    return x * h()


def view_of_dict(x):
    if x[0] > 0:
        d = {"a": 1.0}
        v = d.values()
    else:
        d = {"a": 2.0}
        v = d.values()
    d["a"] = 5.0
    return x * sum(v)


def dunder_dict(x):
    a = Node(1.0)
    n = a
    if x[0] > 0:
        n = Node(2.0)
    n.__dict__.update(v=5.0)
    return x * a.v


def exception_payload(x):
    try:
        raise Stop(x[0].item())
    except Stop as e:
        return x * e.args[0]


def star_list(x):
    _, *rest = 0, 1
    if x[0] > 0:
        rest.append(2)
    return x[rest].sum()


def tolist_const(x):
    m = torch.eye(2).tolist()
    if x[0] > 0:
        m[0].append(2.0)
    return x * torch.tensor(m[0]).sum()


def nested_local_log(x):
    h = []

    def g(e):
        h.append(e.item())
        return e

    vmap(g)(x)
    return x * sum(h)


def deque_maxlen(x):
    q = collections.deque(maxlen=1) if x[0] > 0 else collections.deque(maxlen=2)
    q.append(x)
    q.append(x)
    return sum(q)


def defaultdict_factory(x):
    d = collections.defaultdict(lambda: 1.0) if x[0] > 0 else collections.defaultdict(lambda: 2.0)
    return x * d["a"]


def print_file(x):
    b = io.StringIO()
    if x[0] > 0:
        print("hi", file=b)
    return x * len(b.getvalue())


def sorted_lt(x):
    a, b = (Counting(), Counting())
    if x[0] > 0:
        sorted([a, b])
    return x * (a.n + b.n)


def tee_chain(x):
    it = iter([1.0, 2.0, 3.0])
    acc = itertools.accumulate(it)
    if x[0] > 0:
        next(it)
    return x * next(acc)


def unbound(x):
    if x[0] > 0:
        y = x
    try:
        y
    except NameError:
        return -x
    return x


def factory_list(x):
    state = State()
    if x[0] > 0:
        state.items.append(1.0)
    else:
        state.items.append(2.0)
    return x * torch.tensor(state.items).sum()


def factory_list_read(x):
    state = State()
    state.items.append(x[0].item())
    return x * sum(state.items)


def dataclass_branch(x):
    if x[0] > 0:
        state = State()
        state.items.append(x * 2)
    else:
        state = State()
        state.items.append(x * 3)
    return state.items[0]


@dataclass
class Finished:
    value: torch.Tensor
    doubled: InitVar[bool]

    def __post_init__(self, doubled):
        if doubled:
            self.value = self.value * 2


def dataclass_that_finishes_itself(x):
    return Finished(x, bool(x[0] > 0)).value


def star_args(x):

    def f(*a):
        return sum(a)

    a, *r = x.tolist()
    r.append(a)
    return x * f(*r)


def dict_key_1(x):
    d = {1: x} if x[0] > 0 else {1.0: x}
    return x * isinstance(next(iter(d)), int)


def dict_get(x):
    return x * {0: 1.0, 1: 2.0}.get(x.argmax().item(), 5.0)


def layout(x):
    m = torch.outer(x, x + 1)
    y = m.t() * 1 if x[0] > 0 else m * 1
    z = y.contiguous()
    z += 1
    return y


def stride_reshape(x):
    m = torch.outer(x, x + 1)
    y = m.t() * 1 if x[0] > 0 else m * 1
    y.reshape(-1)[0] = 0
    return y


def cancelled_return(x):
    if x[0] > 0:
        x = x + 1
    try:
        with checked():
            return x
    except ValueError:
        pass
    return x * 2


def break_liveness(x):
    for _ in range(2):
        y = x
        if x[0] > -1:
            if x[1] > 0:
                break
            else:
                pass
            y = x * 2
        y = x * 3
    return y


def break_liveness_with(x):
    for i in range(2):
        y = x
        if i == 0:
            if x[1] > 0:
                if x[2] > 0:
                    break
            y = x * 2
            x = x + y
        y = x * 3
    return y


def alpha_int(x):
    return x.add(torch.arange(3), alpha=x[0].item())


def alpha_tensor(x):
    return x.clone().add_(x, alpha=x[0])


def addr_alpha(x):
    return torch.addr(torch.eye(3, dtype=D), x, x, alpha=x[0])


def gapped(x):
    y = x.repeat(2)[::2] if x[0] > 0 else x * 2
    y.contiguous().add_(1)
    return y


def descent(x):
    """Its gradient sees the merged tensor alone, so nothing regroups."""
    p = x.clone().requires_grad_()
    for _ in range(3):
        loss = (p * p).sum()
        (slope,) = torch.autograd.grad(loss, p)
        if loss > 1:
            p = (p - 0.2 * slope).detach().requires_grad_()
    return p.detach()


def both_sides_reach(x):
    p = x.clone().requires_grad_()
    (p.sin() if x[0] > 0 else p.cos()).sum().backward()
    return p.grad


def lbfgs(x):
    p = torch.zeros_like(x).requires_grad_()
    optimizer = torch.optim.LBFGS([p], lr=0.3, max_iter=4, tolerance_grad=0, tolerance_change=0)

    def closure():
        optimizer.zero_grad()
        loss = ((p - x) ** 2 * torch.tensor([1.0, 2.0, 3.0])).sum()
        loss.backward()
        return loss.detach()

    optimizer.step(closure)
    return p.detach()


AUTOGRAD = [
    *(grad_none, allow_unused, descent_backward, merged_leaf_backward),
    *(merged_grad_attr, loop_grad, loss_in_branch_leaf, grad_wrt_inner),
    *(grad_wrt_merged, requires_grad, save_in_branch),
]
IDENTITY = [
    *(tensor_key, tensor_in_set, tensor_id, obj_in_list),
    *(obj_eq, is_parameter, tensor_attr, closure_order),
    *(slots_holder, view_of_dict, dunder_dict),
]
UNSEEN = [
    *(layout, stride_reshape, gapped),
    *(exception_payload, star_list, tolist_const, nested_local_log),
    *(deque_maxlen, defaultdict_factory, print_file, sorted_lt),
    *(tee_chain, unbound),
]
TOGETHER = [
    *(factory_list, factory_list_read, dataclass_branch, dataclass_that_finishes_itself, star_args),
    *(dict_key_1, dict_get),
    *(cancelled_return, break_liveness, break_liveness_with),
    *(alpha_int, alpha_tensor, addr_alpha, descent),
    *(both_sides_reach, lbfgs),
]


@pytest.mark.parametrize("func", AUTOGRAD + IDENTITY + UNSEEN)
def test_it_is_the_loops(func, may_loop):
    check_map(func, torch.randn(24, 3, dtype=D))


@pytest.mark.parametrize("func", TOGETHER)
def test_it_is_the_loops_without_regrouping(func, no_loop):
    check_map(func, torch.randn(24, 3, dtype=D))


@pytest.mark.parametrize("through_the_log", [False, True])
def test_an_entry_that_is_changed_after_it_is_logged(through_the_log, may_loop):
    log = []

    def func(x):
        log.append(row := [x.item()])
        (log[-1] if through_the_log else row).append(x.item() * 2)
        return x

    vmap(func)(torch.arange(6.0))
    assert log == [[i, 2 * i] for i in range(6)]


@pytest.mark.parametrize("strategy", ["reverse-mode", "forward-mode"])
def test_torchs_vectorized_jacobian(strategy, no_loop):
    def jacobian(x):
        options = {"vectorize": True, "strategy": strategy}
        return torch.autograd.functional.jacobian(lambda y: y.sin() * y.sum(), x, **options)

    x = torch.randn(4, 3, dtype=D)
    assert_close(vmap(jacobian)(x), loop(jacobian)(x))


def test_code_that_cannot_be_converted_runs_on_groups_that_agree(may_loop):
    no_source = eval("lambda x: x.sin()")

    def func(x):
        y = x * 2 if x[0] > 0 and len(x) else x
        return no_source(y)

    x = torch.randn(64, 3, dtype=D)
    check_map(func, x)
    # Only the one that the first run has followed.
    assert [finding.alone for finding in explain(vmap(func))(x).findings] == [1]


def test_examples_that_agreed_at_the_last_fork_stay_together(may_loop):
    (finding,) = [
        x for x in explain(vmap(tensor_id))(torch.randn(64, 3, dtype=D)).findings if not x.rejoined
    ]
    assert finding.kind == "split" and finding.alone <= 1  # The one that was followed.
