"""The back end: the names that `control/convert/` writes into converted code."""

import operator
from functools import partial
from typing import Any

import torch

from torchext._torch import modules
from torchext.control.eager import (
    access,
    branches,
    calls,
    containers,
    iteration,
    loops,
    numbers,
    operators,
    per_example,
    py_builtins,
    run,
)
from torchext.control.eager.foreign import Converted
from torchext.control.eager.merging import GRAPH_ATTRIBUTES, LAYOUT_ATTRIBUTES
from torchext.control.eager.overloads import iterables, values
from torchext.core import errors
from torchext.core.native import C

# See Note [Plain values].
C.connect_back_end(
    # What the C++ hands over to.
    attribute=access.attribute,
    look_up=access.look_up,
    chosen_attribute=access.chosen_attribute,
    missing_attribute=access.missing_attribute,
    item=access.item,
    callee=calls.callee,
    if_stmt=branches.if_stmt,
    to_bool=branches.to_bool,
    not_=branches.not_,
    is_=operators.is_,
    is_not=operators.is_not,
    in_=operators.in_,
    not_in=operators.not_in,
    is_instance=values.is_instance,
    call_torch=calls.call_torch,
    retry=branches.retry,
    mark_new=run.new,
    append=containers.append,
    call_method=containers.call_method,
    # What it returns, or looks for.
    always=branches.ALWAYS,
    never=branches.NEVER,
    abandon_run=errors.AbandonRun,
    choice=per_example.PerExampleChoice,
    optional_items=per_example.OptionalItems,
    module_getattr=torch.nn.Module.__getattr__,
    module_tables=modules.TABLES,
    converted_codes=calls.CONVERTED_CODES,
    known_callees=calls.KNOWN,
    recent_callees=calls.RECENT,
    # Of a tensor: the reads and the calls that it must hand over.
    special_attributes={*GRAPH_ATTRIBUTES, *LAYOUT_ATTRIBUTES, "requires_grad", "__class__"},
    special_methods={
        *(*calls.TENSOR_OVERLOADS, *calls.TENSOR_MUTATORS, *numbers.FROM_DATA, "__setattr__")
    },
    plain_types=[
        *(*per_example.TENSORS, *per_example.SCALARS, type(...), range, torch.Size, torch.dtype),
        *(torch.device, torch.layout, torch.memory_format, torch.Generator),
    ],
)


def _names() -> dict[str, Any]:
    homes = {
        C: "attribute item callee if_stmt to_bool not_ is_ is_not in_ not_in",
        access: "Attributes Items if_bound new_cells will_assign",
        containers: "append as_key",
        iteration: "iterable mapping started",
        operators: "format_field join_strings context_manager as_exception "
        "open_side note_caught resumed",
        iterables: "loop_range",
        per_example: "of_first",
        run: "DEAD new",
    }
    names = {x: getattr(module, x) for module, listed in homes.items() for x in listed.split()}
    for name in numbers.BINARY:
        function = numbers.OPERATORS[name]
        names[function.__name__] = C.guarded(function, operators.binary)
        if name in numbers.ARITHMETIC:
            update = getattr(operator, f"i{name}")
            names[f"i{name}"] = calls.KNOWN[update] = partial(operators.in_place, function, update)
    for function in (operator.neg, operator.pos, operator.invert):
        names[function.__name__] = C.guarded(function, operators.unary)
    for name in ("match_sequence", "match_mapping", "match_class"):
        names[name] = Converted(getattr(py_builtins, name))
    return names | {
        "slice": slice,
        "Loop": loops.start,
        "put": access.set_item,
        "set_of": partial(iterables.set_of, set),
        "started": _started,
        "unconverted": lambda what: run.active().unconverted(what),
    }


def _started(items: Any) -> Any:
    """For a generator expression, whose loop starts the result once more."""
    source = items if type(items) in (loops.Range, tuple, range) else iteration.started(items)
    return source if hasattr(type(source), "__iter__") else iteration.Tracked(source)


vars(calls.BACK_END).update(_names())
