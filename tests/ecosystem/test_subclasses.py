"""Tensor subclasses keep their methods and overrides."""

import sys
import types

import pytest
import torch
import torch.distributed as dist
from oracles import check_transforms, gradient, jacobian, loop
from torch.distributed.tensor import DTensor, Replicate, Shard, init_device_mesh
from torch.testing import assert_close
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils import _pytree as pytree

from torchext import functionalize, grad, hessian, jacfwd, jacrev, vmap

# Each with what it must equal.
TRANSFORMS = {
    "vmap": (vmap, loop),
    "chunks": (lambda f: vmap(f, chunk_size=3), loop),
    "grad": (grad, gradient),
    "vmap(grad)": (lambda f: vmap(grad(f)), lambda f: loop(gradient(f))),
    "jacrev": (jacrev, jacobian),
    "jacfwd": (jacfwd, jacobian),
    "hessian": (hessian, lambda f: jacobian(gradient(f))),
    "functionalize": (functionalize, lambda f: f),
}
each_transform = pytest.mark.parametrize("ours, plain", TRANSFORMS.values(), ids=TRANSFORMS)


def randn(*shape):
    return torch.randn(shape, dtype=torch.float64)


class Doubling(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        result = super().__torch_function__(func, types, args, kwargs or {})
        return result * 2 if func is torch.sin else result

    def energy(self):
        return self.square().sum()


class Boxed(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, inner):
        self = torch.Tensor._make_wrapper_subclass(
            cls, inner.shape, inner.stride(), dtype=inner.dtype
        )
        self.inner = inner
        return self

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        args, kwargs = pytree.tree_map_only(cls, lambda x: x.inner, (args, kwargs or {}))
        return pytree.tree_map_only(torch.Tensor, cls, func(*args, **kwargs))

    def energy(self):
        return self.square().sum()


@each_transform
def test_overrides_and_methods(ours, plain):
    x = randn(4, 3)
    got = ours(lambda t: torch.sin(t).energy())(x.as_subclass(Doubling))
    assert_close(got.as_subclass(torch.Tensor), plain(lambda t: (2 * t.sin()).square().sum())(x))


def test_results_keep_the_class_even_if_examples_part(may_loop):
    x = randn(6, 3)
    for func in (lambda t: t if t[0] > 0 else -t, lambda t: t * t.numpy().sum()):
        got = vmap(func)(x.as_subclass(Doubling))
        assert type(got) is Doubling
        assert_close(got.as_subclass(torch.Tensor), loop(func)(x))


def test_a_subclass_made_inside():
    made = lambda x: torch.sin(x.as_subclass(Doubling)).as_subclass(torch.Tensor)  # noqa: E731
    check_transforms(made, randn(3), lambda x: 2 * x.sin())


@each_transform
def test_a_wrapper_subclass(ours, plain):
    x = randn(4, 3)
    got = ours(lambda t: t.sin().energy())(Boxed(x))
    assert_close(got.inner, plain(lambda t: t.sin().square().sum())(x))


def test_a_wrapper_subclass_between_two_maps(may_loop):
    x = randn(4, 3)
    assert_close(vmap(lambda row: vmap(torch.exp)(Boxed(row)).inner)(x), x.exp())
    assert_close(vmap(Boxed)(x).inner, x)


def test_an_attribute_of_a_mapped_subclass_is_one_examples(may_loop):
    x = randn(4, 3)
    assert_close(vmap(lambda t: t.inner.sum())(Boxed(x)), x.sum(1))


@pytest.fixture
def mesh():
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=1)
    yield init_device_mesh("cpu", (1,))
    dist.destroy_process_group()


def test_dtensor(mesh, may_loop):
    x, weight = randn(4, 3), randn(3)
    shared = DTensor.from_local(weight, mesh, [Replicate()])
    for name in ("vmap", "grad", "vmap(grad)", "jacrev", "jacfwd"):
        ours, plain = TRANSFORMS[name]
        got = ours(lambda t: (t * shared).sin().sum())(DTensor.from_local(x, mesh, [Shard(0)]))
        # One rank has it all. A fake group's collectives need not fill their results.
        assert_close(got.to_local(), plain(lambda t: (t * weight).sin().sum())(x))

    def through(t):
        return (DTensor.from_local(t, mesh, [Shard(0)]) * shared).sin().to_local()

    assert_close(vmap(grad(lambda t: through(t).sum()))(x), (x * weight).cos() * weight)
    # In older versions, no tangent can be derived from the backward of `to_local`.
    if torch.__version__ >= "2.13":
        check_transforms(through, x, lambda t: (t * weight).sin())


def test_the_oldest_ways_to_ask_for_a_type():
    def func(x):
        assert isinstance(x, torch.DoubleTensor) and not isinstance(x, torch.FloatTensor)
        return x * x.new([1, 2, 3]) + x.new_tensor([0.5])

    check_transforms(func, randn(3))


class Record:
    """Has what we use of a `TensorDict`, which can only guess its shape when it is rebuilt."""

    def __init__(self, tensor, batch_size):
        self.tensor, self.batch_size = tensor, torch.Size(batch_size)


pytree.register_pytree_node(
    Record, lambda x: ([x.tensor], {"keys": ["tensor"]}), lambda xs, _: Record(*xs, ())
)


def test_a_container_with_a_batch_size(monkeypatch):
    library = types.SimpleNamespace(
        is_tensor_collection=lambda x: isinstance(x, Record), LazyStackedTensorDict=()
    )
    monkeypatch.setitem(sys.modules, "tensordict", library)

    def func(record):
        assert record.batch_size == (4,)
        return Record(record.tensor[1:], [3])

    x = randn(4, 5, 2)
    got = vmap(func, 1)(Record(x, [4, 5]))
    assert got.batch_size == (5, 3)
    assert_close(got.tensor, x[1:].transpose(0, 1))
    with pytest.raises(ValueError, match="from the front"):
        vmap(func, -1)(Record(x, [4, 5]))
