"""`TensorDict` as data and as parameters, the way torchrl uses it."""

import copy

import pytest
import torch
from tensordict import TensorDict, from_module, from_modules, tensorclass
from tensordict.nn import TensorDictModule
from torch import nn
from torch.testing import assert_close

from torchext import grad, vmap
from torchext._torch.versions import FITS_DYNAMO


@pytest.fixture(params=["eager", "compiled"])
def prepared(request):
    torch._dynamo.reset()
    if request.param == "eager":
        return lambda func, **_: func
    return lambda func, fullgraph=True: torch.compile(
        func, backend="aot_eager", fullgraph=fullgraph and FITS_DYNAMO
    )


def critic():
    layers = nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 1))
    return TensorDictModule(layers, ["obs"], ["q"])


@pytest.mark.parametrize("as_module", [False, True])
def test_an_ensemble_of_critics(prepared, as_module):
    members = [critic() for _ in range(3)]
    params, base = from_modules(*members, as_module=as_module), copy.deepcopy(members[0])
    data = TensorDict(obs=torch.randn(4, 3), batch_size=[4])

    def call(data, params):
        with params.to_module(base, preserve_module_state=False):
            return base(data)

    # `to_module` changes the module, which breaks the graph.
    got = prepared(lambda *args: vmap(call, (None, 0))(*args), fullgraph=False)(data, params)
    want = torch.stack([member(data.copy()) for member in members])
    assert got.batch_size == (3, 4) and list(data.keys()) == ["obs"]
    assert_close(got.to_dict(), want.to_dict())
    (got["q"].square().sum() + want["q"].square().sum()).backward()
    weights = [member.module[0].weight.grad for member in members]
    assert_close(params["module", "0", "weight"].grad, torch.stack(weights))


def test_the_gradient_by_parameters_that_are_a_module():
    layer, x = nn.Linear(3, 2), torch.randn(3)
    loss = lambda p: (p["weight"] @ x + p["bias"]).sin().sum()  # noqa: E731
    got = grad(loss)(from_module(layer, as_module=True))
    layer(x).sin().sum().backward()
    assert_close(got.to_dict(), {name: p.grad for name, p in layer.named_parameters()})


@pytest.mark.parametrize("dim", [0, 1])
def test_nested_data_in_and_out(prepared, dim):
    def step(row):
        return row.set("sum", row["obs"].sum(-1) + row["next", "reward"])

    for size in (4, 6):
        data = TensorDict(
            {"obs": torch.randn(size, 5, 2), "next": {"reward": torch.randn(size, 5)}}, [size, 5]
        )
        got = prepared(lambda data: vmap(step, dim)(data))(data)
        want = torch.stack([step(row) for row in data.unbind(dim)])
        assert (got.batch_size, got["next"].batch_size) == (want.batch_size,) * 2
        assert_close(got.to_dict(), want.to_dict())


def test_each_run_starts_from_the_shared_data_as_it_was_given(prepared):
    data, scales = TensorDict(obs=torch.randn(5), batch_size=[5]), torch.randn(4)
    before = data["obs"]

    def step(data, scale):
        return data.set("obs", data["obs"] * scale)

    got = prepared(lambda *args: vmap(step, (None, 0), chunk_size=2)(*args))(data, scales)
    assert_close(got["obs"], scales[:, None] * before)
    assert data["obs"] is before


@tensorclass
class Step:
    obs: torch.Tensor


def test_a_tensorclass(prepared):
    data = Step(torch.randn(4, 2), batch_size=[4])
    # It is not rebuilt in a graph.
    got = prepared(lambda data: vmap(lambda row: row.obs.sum())(data), fullgraph=False)(data)
    assert_close(got, data.obs.sum(1))
