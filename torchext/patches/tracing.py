"""Dynamo, while it traces a function inside a transform. See Note [Compiling]."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx
from torch._dynamo import variables
from torch._dynamo.source import GlobalSource

from torchext._torch import dynamo, patching
from torchext._torch.dynamo import Variable
from torchext._torch.patching import Patch
from torchext.patches.probes import rows
from torchext.transforms.vmap import vmap

_VARIABLES = "torch._dynamo.variables"


def _is_one_graph(func: Callable[[Tensor], Tensor]) -> bool:
    compiled = torch.compile(lambda x: vmap(func)(x), fullgraph=True, backend="eager")
    return torch.equal(compiled(rows()), vmap(func)(rows()))


@Patch(
    "compilation",
    reason="Dynamo's table of special functions is how `compiling/` gets control",
    probe=lambda: _is_one_graph(lambda row: -row),
).installs(f"{_VARIABLES}.builder:VariableBuilder._id_dispatch")
def _register_intrinsics() -> None:
    for function in dynamo.intrinsics:
        variables.builder.VariableBuilder._id_dispatch()[id(function)] = lambda builder, found: (
            variables.LambdaVariable(found, source=builder.source)
        )


subgraphs = Patch(
    "compilation",
    reason="In a transform's body, do not specialize on a tensor index, lift symbolic floats to "
    "the root graph, and allow a write to an attribute that is restored",
    probe=lambda: _is_one_graph(lambda row: row[row.argmax()]),
)


@subgraphs.replaces("torch._dynamo.utils:run_node")
def _run_node(tracer: Any, node: fx.Node, args: Any, *rest: Any) -> Any:
    if dynamo.is_in_body.get() and node.target in dynamo.SUBSCRIPTS and isinstance(args[0], Tensor):
        args = args[0], dynamo.unread(args[1]), *args[2:]
    return _run_node.original(tracer, node, args, *rest)


@subgraphs.replaces(f"{_VARIABLES}.builder:VariableBuilder.wrap_symfloat")
def _wrap_float(builder: Any, value: float) -> Variable:
    if not dynamo.is_in_body.get():
        return _wrap_float.original(builder, value)
    # Dynamo would read it in the first subgraph to use it, where no other can.
    output = builder.tx.output
    output.tracers.append(output.root_tracer)
    try:
        return _wrap_float.original(builder, value)
    finally:
        output.tracers.pop()


@subgraphs.replaces("torch._dynamo.side_effects:SideEffects.store_attr")
def _store_attr(effects: Any, item: Any, name: str, value: Any, *rest: Any, **named: Any) -> None:
    # Dynamo lets a subgraph change an outside constant and put it back, but only to a constant.
    if (
        dynamo.is_in_body.get()
        and isinstance(item.mutation_type, variables.base.AttributeMutationExisting)
        and hasattr(effects, "snapshot_attr_mutation")
        and not value.is_python_constant()
    ):
        changed = dynamo.variable("a value that is no constant")
        _store_attr.original(effects, item, name, changed, *rest, **named)
        effects.store_attr_mutations[item][name] = value
    else:
        _store_attr.original(effects, item, name, value, *rest, **named)


@subgraphs.replaces("torch._dynamo.side_effects:SideEffects.should_allow_side_effects_in_hop")
def _allows_side_effects(effects: Any) -> bool:
    return not dynamo.is_discarding.get() and _allows_side_effects.original(effects)


substitutes = Patch(
    "compilation",
    reason="Dynamo's own forms would lose second derivatives and assignments to buffers, or read "
    "the predicate",
    probe=lambda: _is_one_graph(lambda x: torch.cond(x[0] > 2, torch.sin, torch.cos, (x,))),
)


def _substitute(kind: str, name: str) -> None:
    @substitutes.replaces(f"{_VARIABLES}.higher_order_ops:{kind}.call_function")
    def call_function(self: Any, tx: Any, args: Any, kwargs: Any) -> Variable:
        if (ours := dynamo.substitutes.get()) is None:
            return call_function.original(self, tx, args, kwargs)
        return dynamo.inline(ours[name], *args, **kwargs)


_substitute("FunctionalCallVariable", "functional_call")
_substitute("CondHigherOrderVariable", "cond")
_substitute("WhileLoopHigherOrderVariable", "while_loop")


@substitutes.replaces(f"{_VARIABLES}:AutogradFunctionVariable.call_apply")
def _call_apply(self: Any, tx: Any, args: Any, kwargs: Any) -> Variable:
    if (ours := dynamo.substitutes.get()) is None:
        return _call_apply.original(self, tx, args, kwargs)
    if kwargs:
        dynamo.refuse(f"{self.fn_cls.__name__}.apply is given keyword arguments.")

    def trace(given: list[Variable]) -> Variable:
        parts: list[Variable] = []
        variables.base.VariableTracker.visit(parts.append, given)
        recorded = torch.is_grad_enabled() and any(
            dynamo.is_tensor(x) and dynamo.example(x).requires_grad for x in parts
        )
        return _call_apply.original(_with_guards(self) if recorded else self, tx, given, {})

    return ours["apply"](trace, self.fn_cls, args)


def _with_guards(function: Variable) -> Variable:
    """Rebuilds it without `setup_context`, so that Dynamo installs guards on what it reads."""
    cls = function.fn_cls
    if cls.setup_context is torch.autograd.Function.setup_context:
        return function
    compute, set_up = cls.forward, cls.setup_context

    def forward(ctx: Any, *args: Any) -> Any:
        output = compute(*args)
        set_up(ctx, args, output)
        return output

    methods = {"forward": forward, "backward": cls.backward, "vjp": cls.vjp}
    members = {name: staticmethod(method) for name, method in methods.items()}
    rebuilt = type(cls.__name__, (torch.autograd.Function,), members)
    name = dynamo.translator().output.install_global_by_id("__function", rebuilt)
    return variables.AutogradFunctionVariable(rebuilt, source=GlobalSource(name))


patching.install("compilation")
