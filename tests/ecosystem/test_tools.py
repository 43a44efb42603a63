"""Profilers, modes, worker processes and serialization."""

import copy
import io
import pickle
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from oracles import gradient, loop
from torch import nn
from torch.profiler import ProfilerActivity, profile
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import torchext
from torchext import grad, vmap

pytestmark = pytest.mark.usefixtures("no_loop")


def loss(weight, x):
    return (x @ weight).tanh().sum()


per_sample = vmap(grad(loss), (None, 0))
looped = loop(gradient(loss), (None, 0))


def test_the_profiler_sees_batched_shapes_and_memory():
    weight, x = torch.randn(4, 3), torch.randn(7, 2, 4)
    with profile(activities=[ProfilerActivity.CPU], record_shapes=True, profile_memory=True) as run:
        got = per_sample(weight, x)
    assert_close(got, looped(weight, x))
    # The user's operator has one example's shapes, and the batched kernel is nested in it.
    (kernel,) = (event for event in run.events() if event.name == "aten::bmm")
    assert kernel.input_shapes == [[7, 4, 2], [7, 2, 3]]
    assert kernel.cpu_parent.input_shapes == [[4, 2], [2, 3]]
    assert kernel.cpu_memory_usage == got.nbytes


@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_the_flop_counter_counts_what_the_loop_does(dtype):
    weight, x = torch.randn(4, 3), torch.randn(7, 2, 4)
    with FlopCounterMode(display=False) as counter, torchext.autocast("cpu", dtype, bool(dtype)):
        per_sample(weight, x)
    # One product forward and one backward, for each example.
    assert counter.get_total_flops() == 7 * 2 * (2 * 2 * 4 * 3)


def test_the_flop_counter_follows_modules():
    model, x = (
        nn.Sequential(nn.Conv2d(2, 4, 3), nn.Flatten(), nn.Linear(16, 3)),
        torch.randn(5, 1, 2, 4, 4),
    )

    def count(vmap):
        with FlopCounterMode(display=False) as counter:
            vmap(model)(x)
        return {name: sum(ops.values()) for name, ops in counter.get_flop_counts().items()}

    assert count(vmap) == count(loop)


def test_the_flop_counter_follows_modules_under_grad():
    model, x = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 3)), torch.randn(5, 2, 4)
    params = {name: p.detach() for name, p in model.named_parameters()}

    def count(vmap, grad):
        # After a bare sum, vmap would do the first backward product once for all examples.
        func = grad(lambda params, x: torchext.functional_call(model, params, x).sin().sum())
        with FlopCounterMode(display=False) as counter:
            vmap(func, (None, 0))(params, x)
        return counter.get_total_flops()

    assert count(vmap, grad) == count(loop, gradient)


@pytest.mark.filterwarnings("ignore:Anomaly Detection has been enabled")
def test_anomaly_mode_names_the_operator_that_made_a_nan():
    def root(x):
        return (x.sqrt() * 0).sum() + x.square().sum()

    x = torch.rand(3, 2) + 1
    with torch.autograd.detect_anomaly():
        assert_close(vmap(grad(root))(x), 2 * x)
        x[1, 0] = 0
        with (
            torchext.loop_fallback("allow"),
            pytest.warns(UserWarning, match=r"x\.sqrt\(\)"),
            pytest.raises(RuntimeError, match=r"SqrtBackward0.* returned nan"),
        ):
            vmap(grad(root))(x)


def test_meta_tensors_give_shapes_and_dtypes():
    model = nn.Sequential(nn.Conv2d(2, 4, 3), nn.GroupNorm(2, 4), nn.Flatten(), nn.Linear(16, 3))

    def loss(params, x, y):
        return F.cross_entropy(torchext.functional_call(model, params, x[None]), y[None])

    params = dict(model.to("meta").named_parameters())
    x, y = torch.empty(5, 2, 4, 4, device="meta"), torch.empty(5, dtype=torch.long, device="meta")
    got = vmap(grad(loss), (None, 0, 0))(params, x, y)
    # On meta tensors this compares shapes, dtypes and devices.
    assert_close(got, {name: p.expand(5, *p.shape) for name, p in params.items()})


LOADING = """
import torch, torchext

transform = torchext.vmap(torchext.grad(torch.linalg.vector_norm))
x = torch.randn(3, 4, 2)
transform(x[0])  # The parent has used it before it forks.
loader = torch.utils.data.DataLoader(
    x, None, collate_fn=transform, num_workers=1, multiprocessing_context={start!r}, timeout=120
)
torch.testing.assert_close(torch.stack(list(loader)), torch.nn.functional.normalize(x, dim=-1))
"""


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_dataloader_workers_run_transforms(start):
    if start == "fork" and torch.cuda.is_available():
        pytest.skip("autograd refuses to fork once it has started a GPU's thread")
    # In a new process, as other tests start autograd's threads too.
    subprocess.run([sys.executable, "-c", LOADING.format(start=start)], check=True)


class Forces(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(3, 2)
        self.of_module = vmap(self.layer)
        self.of_method = vmap(grad(self.energy))

    def energy(self, x):
        return self.layer(x).tanh().sum()

    def forward(self, x):
        return self.of_module(x), self.of_method(x)


def saved_and_loaded(value, **options):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, **options)


@pytest.mark.parametrize(
    "duplicate",
    [
        copy.deepcopy,
        lambda model: pickle.loads(pickle.dumps(model)),
        lambda model: saved_and_loaded(model, weights_only=False),
    ],
    ids=["deepcopy", "pickle", "torch.save"],
)
def test_a_copied_module_transforms_its_own_parameters(duplicate):
    original, x = Forces(), torch.randn(4, 3)
    original(x)
    twin = duplicate(original)
    nn.init.normal_(twin.layer.weight)
    assert not torch.equal(twin.layer.weight, original.layer.weight)
    for model in (original, twin):
        assert_close(model(x), (model.layer(x), loop(gradient(model.energy))(x)))


RESULTS = {
    "vmap": lambda x: vmap(torch.sin)(x),
    "vmap of a fresh tensor": lambda x: vmap(lambda row: torch.zeros(3).add_(row))(x),
    "vmap of a constant": lambda x: vmap(lambda row: torch.ones(3))(x),
    "vmap(grad)": lambda x: vmap(grad(torch.prod))(x),
    "grad_and_value": lambda x: torchext.grad_and_value(torch.sum)(x),
    "vjp": lambda x: torchext.vjp(torch.sin, x)[1](x),
    "jvp": lambda x: torchext.jvp(torch.sin, (x,), (x,)),
    "jvp of a constant": lambda x: torchext.jvp(torch.ones_like, (x,), (x,)),
    "hessian": lambda x: torchext.hessian(torch.sum)(x),
    "functionalize": lambda x: torchext.functionalize(lambda t: t.clone().add_(1))(x),
}


@pytest.mark.parametrize("name", RESULTS)
def test_results_are_plain_tensors(name):
    result = RESULTS[name](torch.randn(2, 3))
    for tensor in result if isinstance(result, tuple) else (result,):
        assert type(tensor) is torch.Tensor
        assert_close(saved_and_loaded(tensor, weights_only=True), torch.tensor(tensor.numpy()))
