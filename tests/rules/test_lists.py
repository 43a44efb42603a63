"""The operators that take lists of tensors, and the optimizers that call them."""

import pytest
import torch
from devices import DEVICE
from oracles import check_map, loop
from torch.testing import assert_close
from torch.utils import _pytree as pytree

import torchext
from torchext.core import operators

OPTIMIZERS = {"SGD": {"momentum": 0.9}, "Adam": {"amsgrad": True}, "AdamW": {}, "Adagrad": {}}


def train(name, start, scale_of_step, scaler, **options):
    weight = start.clone().requires_grad_()
    optimizer = getattr(torch.optim, name)([weight], lr=0.1, **OPTIMIZERS[name], **options)
    for step in range(3):
        optimizer.zero_grad()
        scaler.scale((weight @ weight.T).sin().sum() * scale_of_step(step)).backward()
        scaler.step(optimizer)
        scaler.update()
    return weight.detach()


@pytest.mark.parametrize("in_dim", [0, -1])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_fused_step_takes_the_whole_batch(name, in_dim):
    def func(start, fused):
        scaler = torch.amp.GradScaler(DEVICE, enabled=False)
        return train(name, start, lambda _: 1, scaler, fused=fused)

    starts = torch.randn(3, 3, 3, dtype=torch.float64)
    with torchext.loop_fallback("error"):
        got = torchext.vmap(func, in_dim)(starts, fused=True)
    assert_close(got, loop(lambda start: func(start, False), in_dim)(starts))


@pytest.mark.parametrize("way", ["fused", "foreach"])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_each_example_has_its_own_scaler(name, way, may_loop):
    def func(start, spike):
        scaler = torch.amp.GradScaler(DEVICE, growth_interval=2)
        weight = train(name, start, lambda step: spike if step == 1 else 1, scaler, **{way: True})
        return weight, scaler._scale

    check_map(func, torch.randn(4, 2, 3), torch.tensor([1, 1e38, 2, 1]))


def sample(argument):
    """For three examples, or a KeyError."""
    kind = str(argument.type)
    if argument.name == "state_steps":
        return [torch.arange(1.0, 4), torch.arange(2.0, 5)]
    if kind == "List[Tensor]":
        return [torch.rand(3, 2, 2) + 0.5, torch.rand(3, 2, 2) + 0.5]
    if argument.name == "found_inf":
        return torch.tensor([0.0, 1, 0])
    if kind == "Tensor" or argument.name == "grad_scale":
        return torch.rand(3, 2) if argument.name == "scalars" else torch.rand(3) + 0.5
    if argument.has_default_value():
        return argument.default_value
    numbers = {"number": 2.0, "List[number]": [2.0, 3.0], "float": 0.5, "int": 0}
    return (numbers | {"bool": argument.name == "amsgrad"})[kind]


def calls():
    names = torch._C._dispatch_get_all_op_names()
    for name in sorted(
        x for x in names if x.startswith(("aten::_foreach", "aten::_fused", "aten::_amp"))
    ):
        op = operators.by_name(name)
        if any(str(argument.type) == "List[Tensor]" for argument in op._schema.arguments):
            yield op, [sample(argument) for argument in op._schema.arguments]


def test_every_list_operator_with_each_argument_mapped(may_loop):
    checked = 0
    for op, values in calls():

        def func(*values, op=op):
            values = pytree.tree_map_only(torch.Tensor, torch.clone, values)
            results = pytree.tree_leaves((operators.call(op, values), values))
            return list(filter(torch.is_tensor, results))

        places = [i for i, x in enumerate(values) if torch.is_tensor(pytree.tree_leaves([x, 0])[0])]
        for mapped in [places, *([i] for i in places)]:
            dims = tuple(0 if i in mapped else None for i in range(len(values)))
            first = pytree.tree_map_only(torch.Tensor, lambda x: x[0], values)
            args = [one if dim is None else x for x, one, dim in zip(values, first, dims)]
            try:
                want = loop(func, dims)(*args)
            except RuntimeError:
                break  # These samples do not suit it.
            got = torchext.vmap(func, dims)(*args)
            assert_close(got, want, equal_nan=True, msg=lambda text, op=op: f"{op}: {text}")
            checked += 1
    assert checked > 600
