"""All that is used of Dynamo's internals. See Note [Compiling]."""

import contextlib
import operator
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor, fx
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo import exc, utils, variables
from torch._dynamo.guards import install_guard
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.variables.builder import SourcelessBuilder, wrap_fx_proxy
from torch._dynamo.variables.higher_order_ops import speculate_subgraph
from torch.fx.experimental.symbolic_shapes import free_symbols, guard_scalar
from torch.types import py_sym_types

from torchext._context import setting

F = TypeVar("F", bound=Callable[..., Any])
# A `VariableTracker`: Dynamo's symbolic form of a Python value.
Variable = Any
Refusal = exc.Unsupported

# Whether fake tensors are running in a subgraph, without the transforms that will be around it.
_in_subgraph = ContextVar("in_subgraph", default=False)
# What `patches/tracing.py` reads. Dynamo traces as it always does while the flags are unset.
intrinsics: list[Callable[..., Any]] = []
is_in_body = ContextVar("is_in_body", default=False)
is_discarding = ContextVar("is_discarding", default=False)
# What to trace in place of `Function.apply`, and of some of torch's functions, by name.
substitutes: ContextVar[dict[str, Callable[..., Any]] | None] = ContextVar("others", default=None)


def translator() -> Any:
    return InstructionTranslator.current_tx().output.current_tx


def tracer() -> Any:
    """The tracer of the graph or subgraph that is being built."""
    return translator().output.current_tracer


def intrinsic(function: F) -> F:
    """Makes Dynamo call `function` on its arguments' variables, in place of tracing it."""
    intrinsics.append(function)
    return function


def inline(function: Callable[..., Any], *args: Variable, **kwargs: Variable) -> Variable:
    return utils._make_inlined(translator(), function)(*args, **kwargs)


def variable(value: Any) -> Variable:
    """The variable for a constant, or for a tuple, list or dict of constants and variables."""
    return SourcelessBuilder.create(translator(), value)


def items(sequence: Variable) -> list[Variable]:
    return list(sequence.realize().items)


def is_constant(value: Variable) -> bool:
    """Whether `value` is a number, a string, a dtype or the like."""
    return isinstance(value.realize(), variables.ConstantVariable)


def is_symbolic(value: Variable) -> bool:
    return isinstance(value.realize(), variables.SymNodeVariable)


def is_tensor(value: Variable) -> bool:
    return isinstance(value.realize(), variables.TensorVariable)


def overrides_functions(value: Variable) -> bool:
    return isinstance(value.realize(), variables.torch_function.TensorWithTFOverrideVariable)


def constant(value: Variable) -> Any:
    """The Python value of a variable. A symbolic number is specialized, with a guard."""
    value = value.realize()
    if is_symbolic(value):
        return value.evaluate_expr()
    if not value.is_python_constant():
        refuse(f"A setting is a {value.python_type().__name__}, which is not a constant.")
    return value.as_python_constant()


def with_constant_numbers(inputs: Sequence[fx.Proxy]) -> list[Any]:
    """`inputs`, with each symbolic number that is no tensor's size specialized."""
    values = list(map(example, inputs))
    sizes = free_symbols([x for x in values if isinstance(x, Tensor)])
    return [
        guard_scalar(x) if isinstance(x, py_sym_types) and not free_symbols(x) & sizes else proxy
        for x, proxy in zip(values, inputs)
    ]


def specialize_numbers(numbers: Sequence[Any], besides: Sequence[Any]) -> None:
    """Specializes the symbolic `numbers`, except the sizes of the tensors among `besides`."""
    sizes = free_symbols([x for x in besides if isinstance(x, Tensor)])
    for x in numbers:
        if isinstance(x, py_sym_types) and not free_symbols(x) <= sizes:
            guard_scalar(x)


def example(value: Variable | fx.Proxy) -> Any:
    proxy = value if isinstance(value, fx.Proxy) else value.as_proxy()
    return proxy.node.meta["example_value"]


def refuse(reason: str) -> NoReturn:
    """Breaks the graph, which under `fullgraph` is an error."""
    exc.unimplemented(
        gb_type="torchext cannot put this call in the graph",
        context="",
        explanation=reason,
        hints=["Without fullgraph=True, the call runs eagerly."],
    )


@contextlib.contextmanager
def on_fake_tensors() -> Iterator[None]:
    """Enters fake mode. An error breaks the graph, and the eager run raises it if it is real."""
    is_nested = setting(_in_subgraph, tracer().parent is not None)
    try:
        with is_nested, translator().fake_mode, enable_python_dispatcher():
            yield
    except exc.TorchDynamoException:
        raise
    except Exception as error:
        refuse(f"On fake tensors it raises {type(error).__name__}: {error}")


class Opaque(variables.base.VariableTracker):
    """An object that passes from node to node. It cannot leave the graph."""

    _nonvar_fields = {"proxy", "containers", *variables.base.VariableTracker._nonvar_fields}  # noqa: RUF012

    def __init__(self, proxy: fx.Proxy, **options: Any) -> None:
        super().__init__(**options)
        self.proxy = proxy
        # The container types that its methods may return.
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
    proxy = tx.output.create_proxy("call_function", operator.getitem, (results, index), {})
    return wrap_fx_proxy(tx, proxy)


@dataclass
class Subgraph:
    module: fx.GraphModule
    # The lifted free variables, which it takes after its own arguments.
    captured: list[fx.Proxy]
    # Whether it uses Python's `random`. Dynamo makes such a draw once, before the graph runs.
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
        with setting(is_in_body, True):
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
        if each.target in SUBSCRIPTS:
            each.target = SUBSCRIPTS[each.target]
    module = fx.GraphModule(dict(tx.output.nn_modules), graph)
    return Subgraph(module, list(lifted), len(tx.output.random_calls) > draws)


def checkpoints(module: fx.GraphModule) -> Iterator[tuple[Callable[..., Any], list[Any]]]:
    """Yields the body of each checkpoint in `module`, with its fake arguments."""
    for each in module.graph.nodes:
        if each.target is torch.ops.higher_order.tag_activation_checkpoint:
            body, *args = each.args
            examples = fx.map_arg(args, lambda x: x.meta["example_value"])
            yield getattr(module, body.target).forward, list(examples)


def unread(index: Any) -> Any:
    """Replaces integer tensors, which torch would read, with 0: any index gives the shape."""
    if type(index) is tuple:
        return tuple(map(unread, index))
    is_integer = isinstance(index, Tensor) and index.dtype in (torch.int32, torch.int64)
    return 0 if is_integer and not index.dim() else index


def _getitem(value: Any, index: Any) -> Any:
    return value[unread(index) if _in_subgraph.get() else index]


def _setitem(value: Any, index: Any, new: Any) -> None:
    value[unread(index) if _in_subgraph.get() else index] = new


SUBSCRIPTS: dict[Any, Any] = {operator.getitem: _getitem, operator.setitem: _setitem}


@contextlib.contextmanager
def discarded() -> Iterator[list[fx.Proxy]]:
    """Traces for the guards alone. Afterwards the list holds the free variables that were used."""
    used: list[fx.Proxy] = []
    with translator().output.subtracer("discarded", None) as inner, setting(is_discarding, True):
        yield used
    used += inner.lifted_freevars


def new_input(like: Tensor) -> Variable:
    """Adds an input to the subgraph that is being built."""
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


def guard_untied(tensors: Sequence[Variable]) -> None:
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


def on_trace_end(function: Callable[[bool], None]) -> None:
    """Calls `function` when tracing stops, with whether a graph will be compiled."""
    output = translator().output
    output.add_cleanup_hook(lambda: function(output.should_exit))


def watch_writes(tensors: Sequence[Tensor]) -> Callable[[], bool]:
    """Returns a function that tells whether any of `tensors` has been written to since."""
    versions = [(x, x._version) for x in tensors if not x.is_inference()]
    return lambda: any(x._version != version for x, version in versions)


def refuse_writes(tensors: Sequence[Tensor], reason: str) -> None:
    """Breaks the graph if the rest of it writes to one of these fake tensors."""
    was_written = watch_writes(tensors)

    def finish(makes_a_graph: bool) -> None:
        if makes_a_graph and was_written():
            refuse(reason)

    on_trace_end(finish)
