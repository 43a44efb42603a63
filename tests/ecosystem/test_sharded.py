"""Transforms through FSDP2, as the one rank of a group that opens no socket."""

import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from ecosystem import sharded
from torch.distributed.fsdp import fully_shard, register_fsdp_forward_method
from torch.testing import assert_close
from torch.testing._internal.distributed.fake_pg import FakeStore

import torchext


@pytest.fixture(scope="module")
def mesh():
    dist.init_process_group("fake", rank=0, world_size=1, store=FakeStore())
    yield dist.init_device_mesh("cpu", (1,))
    dist.destroy_process_group()


@pytest.mark.parametrize("layout", sharded.LAYOUTS)
@pytest.mark.parametrize("check", sharded.CHECKS, ids=lambda check: check.__name__)
def test_against_the_plain_model(mesh, check, layout):
    check(sharded.Pair(mesh, layout))


def test_a_gradient_for_each_example(mesh):
    pair = sharded.Pair(mesh, "nested")
    got = torchext.vmap(torchext.grad(pair.loss), (None, 0))(pair.parameters(), pair.x)
    rows = [
        torch.autograd.grad(pair.plain(x).sin().sum(), [*pair.plain.parameters()]) for x in pair.x
    ]
    assert_close([x.full_tensor() for x in got.values()], [*map(torch.stack, zip(*rows))])


@torchext.loop_fallback("allow")
def test_examples_that_take_different_paths(mesh):
    pair = sharded.Pair(mesh, "nested")

    def through(model):
        return lambda x: y if (y := model(x)).sum() > middle else model(-x)

    middle = pair.plain(pair.x).sum(1).mean()
    got = torchext.vmap(through(pair.model))(pair.x)
    assert_close(got, torch.stack([*map(through(pair.plain), pair.x)]))


@pytest.mark.parametrize("layout", sharded.LAYOUTS)
def test_validating_between_steps(mesh, layout):
    def losses(model, parameters, x):
        optimizer = torch.optim.SGD(parameters, 0.1, foreach=False)
        for _ in range(3):
            with torch.no_grad():
                loss = model(x).square().mean()
            yield loss
            optimizer.zero_grad()
            torchext.vmap(model)(x).square().mean().backward()
            optimizer.step()

    pair = sharded.Pair(mesh, layout)
    want = list(losses(pair.plain, pair.plain.parameters(), pair.x))
    assert_close(list(losses(pair.model, pair.own.values(), pair.x)), want)


def test_a_sharded_ensemble(mesh):
    members = [torch.nn.Linear(3, 2) for _ in range(3)]
    ensemble = fully_shard(torchext.Ensemble(members), mesh=mesh)
    x, v = torch.randn(2, 3)
    assert_close(
        torchext.jvp(ensemble, (x,), (v,))[1], torch.stack([m.weight @ v for m in members])
    )


def test_what_is_refused(mesh):
    pair = sharded.Pair(mesh, "root")
    pair.model.other = pair.model.forward
    register_fsdp_forward_method(pair.model, "other")
    with pytest.raises(RuntimeError, match="vmap: a method from register_fsdp_forward_method"):
        torchext.vmap(pair.model.other)(pair.x)
    pair.model.set_all_reduce_hook(torch.Tensor.zero_)
    with pytest.raises(RuntimeError, match="fully_shard with set_all_reduce_hook"):
        torchext.vmap(pair.model)(pair.x)


def test_fsdp_may_be_imported_after_the_first_transform():
    script = """
import sys, torch, torchext
torchext.vmap(torch.sin)(torch.ones(2))
assert "torch.distributed.fsdp" not in sys.modules
from ecosystem import sharded
from torch.testing._internal.distributed.fake_pg import FakeStore
torch.distributed.init_process_group("fake", rank=0, world_size=1, store=FakeStore())
sharded.gradient(sharded.Pair(torch.distributed.init_device_mesh("cpu", (1,)), "root"))
"""
    subprocess.run(
        [sys.executable, "-c", f"import sys; sys.path[:0] = {sys.path}{script}"], check=True
    )
