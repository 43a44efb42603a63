"""The back end: the names that `control/convert/` writes into converted code."""

# ruff: noqa: F401

import sys
from builtins import slice

from torchext.control.eager import calls
from torchext.control.eager.access import (
    Attributes,
    Items,
    Nonlocal,
    attribute,
    globals_of,
    item,
    new_cells,
)
from torchext.control.eager.branches import all_of, any_of, if_exp, if_stmt, not_, short_circuit
from torchext.control.eager.calls import callee, iterable
from torchext.control.eager.loops import for_stmt, while_stmt
from torchext.control.eager.operators import (
    binary,
    compare_chain,
    context_manager,
    format_field,
    in_place,
    join_strings,
    note_caught,
    unary,
)
from torchext.control.eager.overloads import loop_range
from torchext.control.eager.per_example import concretize, of_first
from torchext.control.eager.run import DEAD, new

calls.RUNTIME.cell_contents = sys.modules[__name__]
