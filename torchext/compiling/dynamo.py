"""All that is used of Dynamo's internals. See Note [Compiling]."""

import contextlib
import operator
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NoReturn, TypeVar
from unittest import mock

import torch
from torch import Tensor, fx
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo import exc, utils, variables
from torch._dynamo.guards import install_guard
from torch._dynamo.side_effects import SideEffects
from torch._dynamo.source import GlobalSource
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.variables.builder import SourcelessBuilder, VariableBuilder, wrap_fx_proxy
from torch._dynamo.variables.higher_order_ops import (
    CondHigherOrderVariable,
    FunctionalCallVariable,
    WhileLoopHigherOrderVariable,
    speculate_subgraph,
)
from torch.fx.experimental.symbolic_shapes import free_symbols, guard_scalar
from torch.types import py_sym_types

F = TypeVar("F", bound=Callable[..., Any])
# Dynamo's stand-in for a Python value.
Variable = Any
Refusal = exc.Unsupported

_CHANGED = "a value that is no constant"
# Whether a run on fake tensors lacks the transforms that will be around it.
_in_subgraph = ContextVar("in_subgraph", default=False)
_usual_run_node = utils.run_node
_usual_wrap_float = VariableBuilder.wrap_symfloat
_usual_store_attr = SideEffects.store_attr
_usual_apply = variables.AutogradFunctionVariable.call_apply


def translator() -> Any:
    return InstructionTranslator.current_tx().output.current_tx


def tracer() -> Any:
    """Of the graph or subgraph that is being made."""
    return translator().output.current_tracer


def intrinsic(function: F) -> F:
    """Where Dynamo meets a call of it, it runs `function` on the arguments' variables."""

    def wrap(builder: Any, _: Any) -> Variable:
        return variables.LambdaVariable(function, source=builder.source)

    VariableBuilder._id_dispatch()[id(function)] = wrap
    return function


def inline(function: Callable[..., Any], *args: Variable, **kwargs: Variable) -> Variable:
    return utils._make_inlined(translator(), function)(*args, **kwargs)


def variable(value: Any) -> Variable:
    """For a constant, or a tuple, list or dict of constants and variables."""
    return SourcelessBuilder.create(translator(), value)


def items(sequence: Variable) -> list[Variable]:
    return list(sequence.realize().items)


def is_constant(value: Variable) -> bool:
    """Whether it is a number, a string, a dtype or the like."""
    return isinstance(value.realize(), variables.ConstantVariable)


def is_symbolic(value: Variable) -> bool:
    return isinstance(value.realize(), variables.SymNodeVariable)


def is_tensor(value: Variable) -> bool:
    return isinstance(value.realize(), variables.TensorVariable)


def overrides_functions(value: Variable) -> bool:
    return isinstance(value.realize(), variables.torch_function.TensorWithTFOverrideVariable)


def constant(value: Variable) -> Any:
    """A symbolic number is guarded to keep its present value."""
    value = value.realize()
    if is_symbolic(value):
        return value.evaluate_expr()
    if not value.is_python_constant():
        refuse(f"A setting is a {value.python_type().__name__}, which is not a constant.")
    return value.as_python_constant()


def with_constant_numbers(inputs: Sequence[fx.Proxy]) -> list[Any]:
    """The symbolic ones that are no tensor's size are guarded to keep their present values."""
    values = list(map(example, inputs))
    sizes = free_symbols([x for x in values if isinstance(x, Tensor)])
    return [
        guard_scalar(x) if isinstance(x, py_sym_types) and not free_symbols(x) & sizes else proxy
        for x, proxy in zip(values, inputs)
    ]


def keep_values(numbers: Sequence[Any], besides: Sequence[Any]) -> None:
    """Guards the symbolic ones, but for the sizes of the tensors among `besides`."""
    sizes = free_symbols([x for x in besides if isinstance(x, Tensor)])
    for x in numbers:
        if isinstance(x, py_sym_types) and not free_symbols(x) <= sizes:
            guard_scalar(x)


def example(value: Variable | fx.Proxy) -> Any:
    proxy = value if isinstance(value, fx.Proxy) else value.as_proxy()
    return proxy.node.meta["example_value"]


def refuse(reason: str) -> NoReturn:
    """A graph break, or under `fullgraph` an error."""
    exc.unimplemented(
        gb_type="torchext cannot put this call in the graph",
        context="",
        explanation=reason,
        hints=["Without fullgraph=True, the call runs eagerly."],
    )


@contextlib.contextmanager
def on_fake_tensors() -> Iterator[None]:
    """An error in here is a graph break: if it is the user's, the eager run will raise it."""
    token = _in_subgraph.set(tracer().parent is not None)
    try:
        with translator().fake_mode, enable_python_dispatcher():
            yield
    except exc.TorchDynamoException:
        raise
    except Exception as error:
        refuse(f"On fake tensors it raises {type(error).__name__}: {error}")
    finally:
        _in_subgraph.reset(token)


class Opaque(variables.base.VariableTracker):
    """An object that passes from node to node. It cannot leave the graph."""

    _nonvar_fields = {"proxy", "containers", *variables.base.VariableTracker._nonvar_fields}  # noqa: RUF012

    def __init__(self, proxy: fx.Proxy, **options: Any) -> None:
        super().__init__(**options)
        self.proxy = proxy
        # Those that its methods may return.
        self.containers: Any = None

    def as_proxy(self) -> fx.Proxy:
        return self.proxy

    def python_type(self) -> type:
        return object

    def reconstruct(self, codegen: Any) -> NoReturn:
        refuse(
            "A vjp_fn, a jvp_fn or an ExampleGrads would leave the graph. Use it inside the "
            "compiled function, with no graph break before its last use."
        )


def node(function: Callable[..., Any], inputs: Sequence[Any], result: Any = None) -> fx.Proxy:
    """Adds a call to the graph. `result` is what it returns on fake tensors."""
    proxy = translator().output.create_proxy("call_function", function, tuple(inputs), {})
    utils.set_example_value(proxy.node, result)
    return proxy


def element(results: fx.Proxy, index: int) -> Variable:
    value = example(results)[index]
    if not isinstance(value, Tensor):
        return Opaque(node(operator.getitem, (results, index), value))
    tx = translator()
    return wrap_fx_proxy(
        tx, tx.output.create_proxy("call_function", operator.getitem, (results, index), {})
    )


@dataclass
class Subgraph:
    module: fx.GraphModule
    # What it takes, after its own arguments.
    captured: list[fx.Proxy]
    # From a generator of Python's. Dynamo makes such a draw once, before the graph runs.
    draws: bool


def subgraph(
    name: str,
    body: Callable[[list[Variable]], list[Variable]],
    examples: Sequence[Tensor],
    grad_enabled: bool | None = None,
    may_write: bool = True,
) -> Subgraph:
    """Traces `body`, from tensors like `examples` to tensors."""
    tx = translator()
    draws = len(tx.output.random_calls)

    def start() -> Variable:
        with (
            mock.patch.object(utils, "run_node", _run_node),
            mock.patch.object(VariableBuilder, "wrap_symfloat", _wrap_float),
            mock.patch.object(SideEffects, "store_attr", _store_attr),
        ):
            return variable(tuple(body(list(map(new_input, examples)))))

    _, graph, lifted = speculate_subgraph(
        tx,
        variables.LambdaVariable(start),
        [],
        {},
        name,
        enable_grad=grad_enabled,
        supports_input_mutation=may_write,
        supports_aliasing=True,
    )
    for each in graph.nodes:
        if each.meta.get("unbacked_bindings"):
            refuse(
                f"The function given to {name} reads a tensor's value, or makes a shape from one "
                f"({getattr(each.target, '__name__', each.target)}). Use torchext.cond, "
                "torchext.while_loop or torch.where."
            )
        if each.target in _SUBSCRIPTS:
            each.target = _SUBSCRIPTS[each.target]
    module = fx.GraphModule(dict(tx.output.nn_modules), graph)
    return Subgraph(module, list(lifted), len(tx.output.random_calls) > draws)


def checkpoints(module: fx.GraphModule) -> Iterator[tuple[Callable[..., Any], list[Any]]]:
    """The code of each in a subgraph, with fake arguments."""
    for each in module.graph.nodes:
        if each.target is torch.ops.higher_order.tag_activation_checkpoint:
            body, *args = each.args
            examples = fx.map_arg(args, lambda x: x.meta["example_value"])
            yield getattr(module, body.target).forward, list(examples)


def _wrap_float(builder: Any, value: float) -> Variable:
    """Dynamo reads a float that changes in the first subgraph to use it, where no other can."""
    output = builder.tx.output
    output.tracers.append(output.root_tracer)
    try:
        return _usual_wrap_float(builder, value)
    finally:
        output.tracers.pop()


def _store_attr(
    effects: Any, item: Variable, name: str, value: Variable, *rest: Any, **named: Any
) -> None:
    """Dynamo lets a subgraph change an outside constant and put it back, but only to a constant."""
    is_outside = isinstance(item.mutation_type, variables.base.AttributeMutationExisting)
    if is_outside and hasattr(effects, "snapshot_attr_mutation") and not value.is_python_constant():
        _usual_store_attr(effects, item, name, variable(_CHANGED), *rest, **named)
        effects.store_attr_mutations[item][name] = value
    else:
        _usual_store_attr(effects, item, name, value, *rest, **named)


def _unread(index: Any) -> Any:
    """torch reads a subscript that is one integer, where `vmap` gathers. Any gives the shape."""
    if type(index) is tuple:
        return tuple(map(_unread, index))
    is_integer = isinstance(index, Tensor) and index.dtype in (torch.int32, torch.int64)
    return 0 if is_integer and not index.dim() else index


def _run_node(tracer: Any, node: fx.Node, args: Any, *rest: Any) -> Any:
    if node.target in _SUBSCRIPTS and isinstance(args[0], Tensor):
        args = args[0], _unread(args[1]), *args[2:]
    return _usual_run_node(tracer, node, args, *rest)


def _getitem(value: Any, index: Any) -> Any:
    return value[_unread(index) if _in_subgraph.get() else index]


def _setitem(value: Any, index: Any, new: Any) -> None:
    value[_unread(index) if _in_subgraph.get() else index] = new


_SUBSCRIPTS: dict[Any, Any] = {operator.getitem: _getitem, operator.setitem: _setitem}


@contextlib.contextmanager
def discarded() -> Iterator[list[fx.Proxy]]:
    """What is traced in here leaves only its guards. The list then holds what it used."""
    used: list[fx.Proxy] = []
    with (
        translator().output.subtracer("discarded", None) as inner,
        mock.patch.object(SideEffects, "should_allow_side_effects_in_hop", lambda _: False),
    ):
        yield used
    used += inner.lifted_freevars


def new_input(like: Tensor) -> Variable:
    """Of the subgraph that is being made."""
    return wrap_fx_proxy(translator(), tracer().create_graph_input("example", Tensor, like), like)


def has_pending_changes() -> bool:
    """Whether the code so far changes a Python object, which happens only once the graph has run.

    A table of tensors does not count, as `functional_call` swaps those.
    """

    def is_table(value: Variable) -> bool:
        return isinstance(value, variables.ConstDictVariable) and all(
            is_tensor(x) or (is_constant(x) and constant(x) is None) for x in value.items.values()
        )

    existing = variables.base.AttributeMutationExisting, variables.base.ValueMutationExisting
    changed = translator().output.side_effects._get_modified_vars()
    return any(isinstance(x.mutation_type, existing) and not is_table(x) for x in changed)


def keep_apart(tensors: Sequence[Variable]) -> None:
    """Guards that these parameters stay different ones. Dynamo does so for other tensors only."""

    def NOT_TIED(builder: Any, guard: Any) -> None:
        is_parameter = isinstance(builder.get(guard), torch.nn.Parameter)
        if is_parameter and guard.name not in builder.no_tensor_aliasing_names:
            builder.no_tensor_aliasing_names.append(guard.name)
            builder.no_tensor_aliasing_guard_managers.append(builder.get_guard_manager(guard))

    for tensor in tensors:
        if (source := tensor.realize().source) is not None:
            install_guard(source.make_guard(NOT_TIED))


def allow_side_effects(allowed: bool) -> None:
    tracer().unsafe_allow_externally_visible_side_effects = allowed


def at_the_end(function: Callable[[bool], None]) -> None:
    """Calls it when tracing stops, with whether that is to make a graph."""
    output = translator().output
    output.add_cleanup_hook(lambda: function(output.should_exit))


def refuse_writes(tensors: Sequence[Tensor], reason: str) -> None:
    """Should the rest of the graph write to one of these examples."""
    tensors = [x for x in tensors if not x.is_inference()]
    versions = [x._version for x in tensors]

    def finish(makes_a_graph: bool) -> None:
        if makes_a_graph and [x._version for x in tensors] != versions:
            refuse(reason)

    at_the_end(finish)


def replacing_function_apply(replacement: Callable[..., Variable]) -> Any:
    """In this context `replacement(usual, cls, args)` traces each `Function.apply`."""
    kind = variables.AutogradFunctionVariable

    def call_apply(self: Any, tx: Any, args: Any, kwargs: Any) -> Variable:
        if kwargs:
            refuse(f"{self.fn_cls.__name__}.apply is given keyword arguments.")

        def trace(given: list[Variable]) -> Variable:
            parts: list[Variable] = []
            variables.base.VariableTracker.visit(parts.append, given)
            recorded = torch.is_grad_enabled() and any(
                is_tensor(x) and example(x).requires_grad for x in parts
            )
            return _usual_apply(_with_source(self) if recorded else self, tx, given, {})

        return replacement(trace, self.fn_cls, args)

    # Dynamo holds its lock while it traces.
    return mock.patch.object(kind, "call_apply", call_apply)


def _with_source(function: Variable) -> Variable:
    """Dynamo guards nothing that a Function with a `setup_context` reads. Its twin has none."""
    cls = function.fn_cls
    if cls.setup_context is torch.autograd.Function.setup_context:
        return function
    compute, set_up = cls.forward, cls.setup_context

    def forward(ctx: Any, *args: Any) -> Any:
        output = compute(*args)
        set_up(ctx, args, output)
        return output

    methods = {"forward": forward, "backward": cls.backward, "vjp": cls.vjp}
    twin = type(
        cls.__name__, (torch.autograd.Function,), {k: staticmethod(x) for k, x in methods.items()}
    )
    name = translator().output.install_global_by_id("__function", twin)
    return variables.AutogradFunctionVariable(twin, source=GlobalSource(name))


@contextlib.contextmanager
def replacing_calls(
    functional_call: Callable[..., Any], cond: Callable[..., Any], while_loop: Callable[..., Any]
) -> Iterator[None]:
    """In here Dynamo traces these in place of torch's function, and of its two operators."""

    def replacing(kind: type, replacement: Callable[..., Any]) -> Any:
        def call_function(_: Any, tx: Any, args: Any, kwargs: Any) -> Variable:
            return inline(replacement, *args, **kwargs)

        return mock.patch.object(kind, "call_function", call_function)

    with (
        replacing(FunctionalCallVariable, functional_call),
        replacing(CondHigherOrderVariable, cond),
        replacing(WhileLoopHigherOrderVariable, while_loop),
    ):
        yield
