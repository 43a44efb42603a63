"""Checks of transforms through FSDP2, for any number of ranks. As a script, it is one of two."""

import copy
import itertools

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import distribute_tensor
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from torchext import functional_call, grad, jvp, vmap

LAYOUTS = ["root", "nested", "list", "used", "checkpoint inside", "checkpoint around", "mixed"]


class Model(nn.Module):
    """Its widths are odd, so that the shards differ in size."""

    def __init__(self, layout):
        super().__init__()
        self.first = nn.Sequential(nn.Linear(3, 5), nn.Tanh())
        self.middle, self.tied, self.last = nn.Linear(5, 5), nn.Linear(5, 5), nn.Linear(5, 1)
        self.tied.weight = self.middle.weight
        self.layout = layout

    def forward(self, x):
        x = self.run(self.first, x, "checkpoint around")
        x = self.run(lambda x: self.tied(self.middle(x).tanh()), x, "checkpoint inside")
        return self.last(x).clone()

    def run(self, part, x, layout):
        return checkpoint(part, x, use_reentrant=False) if layout == self.layout else part(x)


class Pair:
    """A sharded model, its plain twin, and every rank's data."""

    def __init__(self, mesh, layout):
        torch.manual_seed(0)
        self.plain, self.batches = Model(layout).double(), torch.randn(mesh.size(), 4, 3).double()
        self.model = model = copy.deepcopy(self.plain)
        self.x, self.tolerance, policy = self.batches[dist.get_rank()], {}, MixedPrecisionPolicy()
        if layout == "mixed":
            policy = MixedPrecisionPolicy(torch.float32, output_dtype=torch.float64)
            # The model computes in float32, and its twin in float64.
            self.tolerance = {"rtol": 1e-4, "atol": 1e-5}
        parts = {"root": [], "list": [[model.middle, model.tied]]}
        for part in parts.get(layout, [model.first]):
            fully_shard(part, mesh=mesh, mp_policy=MixedPrecisionPolicy(policy.param_dtype))
        fully_shard(model, mesh=mesh, mp_policy=policy)
        self.own = dict(model.named_parameters())
        if layout == "used":
            with torch.no_grad():
                model(self.x)  # The root stays unsharded.

    def parameters(self):
        return {name: p.detach() for name, p in self.own.items()}

    def loss(self, parameters, x):
        return functional_call(self.model, parameters, (x,)).sin().sum()

    def mean(self, loss):
        return sum(map(loss, self.batches)) / len(self.batches)

    def check(self, got, want):
        whole = [x.full_tensor() if hasattr(x, "full_tensor") else x for x in got]
        assert_close(whole, list(want), **self.tolerance)

    def check_grads(self):
        self.check([p.grad for p in self.own.values()], [p.grad for p in self.plain.parameters()])


def gradient(pair):
    # At other values than the model's own, which must not be used in their place.
    got = grad(pair.loss)({name: 2 * p for name, p in pair.parameters().items()}, pair.x)
    for p in pair.plain.parameters():
        p.data *= 2
    loss = pair.mean(lambda x: pair.plain(x).sin().sum())
    pair.check(got.values(), torch.autograd.grad(loss, [*pair.plain.parameters()]))
    assert all(p.grad is None for p in pair.own.values())


def hessian_vector_product(pair):
    plain = [*pair.plain.parameters()]
    vs = [torch.randn_like(p) for p in plain]
    loss = pair.mean(lambda x: pair.plain(x).sin().sum())
    want = torch.autograd.grad(torch.autograd.grad(loss, plain, create_graph=True), plain, vs)
    at = pair.parameters()
    tangents = {
        name: distribute_tensor(v, p.device_mesh, p.placements, src_data_rank=None)
        for (name, p), v in zip(at.items(), vs)
    }

    def slopes(parameters):
        return grad(pair.loss)(parameters, pair.x)

    def along(parameters):
        return sum(
            (x * tangents[name]).sum().full_tensor() for name, x in slopes(parameters).items()
        )

    pair.check(jvp(slopes, (at,), (tangents,))[1].values(), want)
    pair.check(grad(along)(at).values(), want)


def training_on_a_tangent_and_as_usual(pair):
    def slope(x):
        return torch.autograd.functional.jvp(pair.plain, x, x.cos(), create_graph=True)

    for _ in range(2):
        got = jvp(pair.model, (pair.x,), (pair.x.cos(),))
        pair.check(got, slope(pair.x))
        (got[0] * got[1]).sum().backward()
        pair.mean(lambda x: torch.mul(*slope(x)).sum()).backward()
        pair.check_grads()
        pair.model(pair.x).sum().backward()
        pair.mean(lambda x: pair.plain(x).sum()).backward()
        pair.check_grads()


def training_on_each_examples_slope(pair):
    def slopes(x):
        x = x.clone().requires_grad_()
        return torch.autograd.grad(pair.plain(x).sum(), x, create_graph=True)[0]

    got = vmap(grad(lambda x: pair.model(x).sum()))(pair.x)
    pair.check([got], [slopes(pair.x)])
    (got.square().sum() + vmap(pair.model)(pair.x).sum()).backward()
    pair.mean(lambda x: slopes(x).square().sum() + pair.plain(x).sum()).backward()
    pair.check_grads()


CHECKS = [
    gradient,
    hessian_vector_product,
    training_on_a_tangent_and_as_usual,
    training_on_each_examples_slope,
]


def refusals(pair):
    signs = torch.tensor([1.0, -1, 1, -1])
    with pytest.raises(RuntimeError, match="averaged with other processes' examples"):
        vmap(grad(pair.loss), (None, 0))(pair.parameters(), pair.x)
    with pytest.raises(RuntimeError, match="may not gather its parameters again"):
        vmap(lambda x, sign: pair.model(x) * (2 if sign > 0 else 3))(pair.x, signs)
    with pytest.raises(RuntimeError, match="the examples have taken different paths"):
        vmap(lambda x, sign: pair.model(x) if sign > 0 else x[:1])(pair.x, signs)
    whole = {name: p.full_tensor() for name, p in pair.parameters().items()}
    got = vmap(grad(pair.loss), (None, 0))(whole, pair.x)
    want = torch.autograd.grad(pair.plain(pair.x[1]).sin().sum(), [*pair.plain.parameters()])
    pair.check([x[1] for x in got.values()], want)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    mesh = dist.init_device_mesh("cpu", (2,))
    for check, layout in itertools.product(CHECKS, LAYOUTS):
        check(Pair(mesh, layout))
    gradient(Pair(dist.init_device_mesh("cpu", (2, 1), mesh_dim_names=("copy", "shard")), "nested"))
    refusals(Pair(mesh, "nested"))
    dist.destroy_process_group()
