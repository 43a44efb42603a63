"""Replaces torch's autocast kernels with ones that take note, and calls every table operator."""

import warnings

import torch
from torch._subclasses import FakeTensorMode

import torchext
from torchext.core.operators import by_name, call

FILLERS = {"int": 1, "float": 1.0, "number": 1, "bool": False, "str": "ij"}


class Tripped(Exception):
    pass


def trip(*args, **kwargs):
    raise Tripped


def arguments(op, device):
    """Of the right types, which is enough to be dispatched. Most calls fail further down."""

    def fill(name):
        if name.startswith("Optional"):
            return None
        if name.startswith("List"):
            return [fill(name[5:-1])]
        return torch.ones(2, 2, device=device) if name == "Tensor" else FILLERS[name]

    return [fill(str(argument.type)) for argument in op._schema.arguments]


def tripped(ops, device):
    found = set()
    for op in ops:
        values = arguments(op, device)
        try:
            call(op, values)
        except Tripped:
            found.add(op)
        except Exception:
            pass
    return found


warnings.simplefilter("ignore")
library = torch.library.Library("aten", "IMPL")
existing = set(torch._C._dispatch_get_all_op_names())
for device in ("cpu", "cuda", "xpu", "mps"):
    names = set(torchext.amp.Policy().table(device)) & existing
    # Arguments that name a dimension cannot be made from plain values.
    ops = {by_name(name) for name in names if "name" not in name.partition(".")[2].lower()}
    for op in ops:
        library.impl(op, trip, f"Autocast{device.upper()}", allow_override=True)
    # Nothing below autocast needs to run, and real kernels should not meet these arguments.
    with FakeTensorMode(allow_fallback_kernels=False):
        torch.set_autocast_enabled(device, True)
        missed = ops - tripped(ops, device)
        torch.set_autocast_enabled(device, False)
        assert not missed, f"the tripwires do not work for {missed}"
        with torchext.autocast(device):
            ran = tripped(ops, device)
        assert not ran, f"torch's {device} kernel ran for {ran}"
