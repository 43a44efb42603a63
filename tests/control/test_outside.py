"""What a mapped function leaves in objects from outside it, on its first call and on later ones."""

import dataclasses
import threading
import types

import pytest
import torch
from devices import DEVICE
from oracles import loop
from torch import nn
from torch.testing import assert_close

from torchext import grad, vmap
from torchext.control.eager import entry

pytestmark = pytest.mark.usefixtures("may_loop")


def rows():
    return torch.randn(12, 3, generator=torch.Generator(DEVICE).manual_seed(1))


def check_state(make, **options):
    """`make` returns a function, and what it changes. Each call must leave what a loop's would."""
    (ours, state), (theirs, wanted) = make(), make()
    mapped = vmap(ours, **options)
    for _ in range(3):
        assert_close(mapped(rows()), loop(theirs)(rows()))
        assert_close(state(), wanted())


def cannot_rejoin(x):
    return x * float(x.detach().cpu().numpy()[0])


# What comes after the disagreement: nothing, a regrouping, or examples that run alone.
ENDINGS = {
    "rejoins": lambda x: x,
    "regroups": lambda x: x * ((x if x[1] > 0 else x * 1) is x),
    "alone": cannot_rejoin,
}
ending = pytest.mark.parametrize("end", ENDINGS.values(), ids=ENDINGS)


@ending
def test_clean_up_after_a_branch_happens(end):
    def make():
        torch.manual_seed(0)
        net = nn.Linear(3, 3).requires_grad_(False)

        def func(x):
            handle, was_training = (
                net.register_forward_hook(lambda *args: args[2] + 1),
                net.training,
            )
            net.eval()
            y = net(x)
            y = end(y if x[0] > 0 else -y)
            net.train(was_training)
            handle.remove()
            return y

        return func, lambda: (net.training, net(torch.ones(3)))

    check_state(make)


@dataclasses.dataclass
class Record:
    size: float
    tags: list


@ending
@pytest.mark.parametrize("chunk_size", [None, 5])
@pytest.mark.parametrize("in_callee", [False, True])
def test_a_log_is_the_loops(end, chunk_size, in_callee):
    def make():
        log = []

        def note(entry):
            log.append(entry)

        def own(x):
            log.append({"row": x * 2, "is_finite": bool(x.isfinite().all())})
            for a in x:
                if a > 0:
                    log.extend([Record(a.item(), [b.item() for b in x if b < a]), 7])
            return end(x)

        def through_callee(x):
            note(x * 2)
            for a in x:
                if a > 0:
                    note(a.item())
            return end(x)

        def state():
            return [vars(x) if isinstance(x, Record) else x for x in log]

        return through_callee if in_callee else own, state

    check_state(make, chunk_size=chunk_size)


def test_examples_that_agree_each_append():
    hits = []
    vmap(lambda x: (hits.append(x.sum().item() < 99), x)[1])(rows())
    assert hits == [True] * 12


def test_a_function_that_reads_nothing_appends_once():
    calls = []
    vmap(lambda x: (calls.append(1), x)[1])(rows())
    assert calls == [1]


def test_an_entry_keeps_its_gradient():
    def total(x, mapping):
        parts = []
        mapping(lambda row: (parts.append(row.sin()) if row[0] > 0 else None, row)[1])(x)
        return torch.stack(parts).sum()

    assert_close(grad(total)(rows(), vmap), grad(total)(rows(), loop))


@pytest.mark.parametrize("in_callee", [False, True])
def test_a_log_that_is_read(in_callee):
    def make():
        seen = []

        def func(x):
            place = len(seen)
            if x[0] > 0:
                seen.append(x[0].item())
            return x * place

        return (lambda x: func(x)) if in_callee else func, lambda: seen

    check_state(make)


@ending
def test_totals_and_scratch_space(end):
    def make():
        box, stats = types.SimpleNamespace(calls=0, steps=0, trace=[]), {"positive": 0.0}

        def func(x):
            box.calls += 1
            box.steps = 0
            box.trace.clear()
            while x.norm() > 0.5:
                x, box.steps = x / 2, box.steps + 1
                box.trace.append(x[0].item())
                stats["positive"] += x[1].item()
            return end(x * box.steps + sum(box.trace))

        return func, lambda: (vars(box), stats)

    check_state(make)


def test_totals_and_scratch_space_stay_batched(no_loop):
    test_totals_and_scratch_space(ENDINGS["rejoins"])


def test_a_total_that_is_read():
    def make():
        box = types.SimpleNamespace(total=0)

        def func(x):
            box.total += int(x[0] > 0)
            return x * box.total

        return func, lambda: box.total

    check_state(make)


def test_undoing_leaves_another_threads_write():
    flags = types.SimpleNamespace(busy=False, stop=False)
    is_busy, has_stopped = threading.Event(), threading.Event()

    def stop():
        is_busy.wait()
        flags.stop = True
        has_stopped.set()

    def func(x):
        x = x if x[0] > 0 else -x
        flags.busy = True
        if entry.is_running():
            is_busy.set()
            has_stopped.wait()
        return cannot_rejoin(x)

    (thread := threading.Thread(target=stop)).start()
    vmap(func)(rows())
    is_busy.set()
    thread.join()
    assert flags.stop


def test_a_function_that_raises_keeps_what_it_has_appended():
    errors = []

    def func(x):
        errors.append("wrong rank")
        raise ValueError

    with pytest.raises(ValueError):
        vmap(func)(rows())
    assert errors == ["wrong rank"]
