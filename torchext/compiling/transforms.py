"""A transform as one node of a graph. See Note [Compiling]."""

import contextlib
import functools
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NoReturn

import torch
from torch import Tensor

from torchext._context import setting
from torchext._torch import dynamo, pytree
from torchext._torch.dynamo import Variable
from torchext.compiling import regions
from torchext.compiling.effects import RefusingEffects
from torchext.compiling.values import Containers, Tree, Unknown, add_call
from torchext.core import frames, trees
from torchext.core.compiler import OpaqueResult
from torchext.core.native import C
from torchext.core.transformed import Transformed, is_differentiable
from torchext.transforms.control_flow import cond, while_loop
from torchext.transforms.functional_call import functional_call

Func = Callable[..., Any]

# The kinds of level around the code being traced, which its fake tensors do not show.
_levels: ContextVar[frozenset[type]] = ContextVar("levels", default=frozenset())


def call(function: Func, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Traces a transform's `__call__`, a function of the user's function, or a result's method."""
    first, rest = (args[0], args[1:]) if args else (kwargs["func"], ())
    if isinstance(first, OpaqueResult):
        return _method(function, (args, kwargs))
    if isinstance(first, Transformed) and function.__name__ == "__call__":
        settings = {k: v for k, v in vars(first).items() if k[:2] != "__" and k != "_func"}
        return _transform(function, first._func, type(first), settings, (rest, kwargs))
    others = {name: value for name, value in kwargs.items() if name != "func"}
    return _transform(function, first, None, {}, (rest, others))


@dynamo.intrinsic
def _method(function: Variable, arguments: Variable) -> Variable:
    method, containers = dynamo.constant(function), Containers()
    given = Tree(arguments, containers)
    build = given.builder()

    def run(*inputs: Any) -> Any:
        args, kwargs = build(iter(inputs))
        return method(*args, **kwargs)

    # The result has the containers of the parameters, or of what the user's function returned.
    for each in given.inputs:
        if isinstance(each, dynamo.Opaque):
            containers.adopt(each.containers)
    return add_call(method.__name__, run, given.proxies, containers)


@dynamo.intrinsic
def _transform(
    function: Variable, func: Variable, cls: Variable, settings: Variable, arguments: Variable
) -> Variable:
    containers = Containers()
    options, given = Tree(settings, containers), Tree(arguments, containers, specialize=False)
    apply = functools.partial(_apply, dynamo.constant(function), dynamo.constant(cls))
    name = options.fake().get("_name") or dynamo.constant(function).__name__

    fake = given.fake()
    known = given.by_identity(fake)
    probe = _Probe()
    with dynamo.on_fake_tensors(), contextlib.suppress(_Probed):
        apply(options.fake(), fake, probe)
    leaves = trees.flatten(probe.arguments)[0]
    places = [i for i in probe.examples if id(leaves[i]) not in known]
    returned: list[Tree] = []
    levels = _levels.get() | probe.levels

    def body(examples: list[Variable]) -> list[Variable]:
        parts = known | {id(leaves[i]): x for i, x in zip(places, examples)}
        rebuild = functools.partial(containers.variable, leaf=lambda x: parts[id(x)], known=parts)
        args, kwargs = map(rebuild, probe.arguments)
        with setting(_levels, levels):
            returned.append(Tree(trace_call(func, args, kwargs), containers))
        return returned[0].inputs

    examples = [probe.examples[i] for i in places]
    graph = dynamo.subgraph(name, body, examples, probe.grad_enabled)
    if graph.draws and C.VmapLevel in levels:
        dynamo.refuse(f"The function given to {name} draws from a generator of Python's.")
    if options.fake().get("_chunk_size") and _writes_to_captured(graph, examples):
        dynamo.refuse("Each chunk would repeat a write to a tensor that all examples share.")
    if C.GradLevel in levels:
        # torch cannot repeat a draw when one graph holds both passes.
        for code, inputs in dynamo.checkpoints(graph.module):
            with dynamo.on_fake_tensors(), RefusingEffects("a checkpoint"):
                code(*inputs)
    module, build_result = graph.module, returned[0].builder()
    build_options, build_given = options.builder(), given.builder()

    def run(*inputs: Any) -> Any:
        left = iter(inputs)
        settings, arguments, captured = build_options(left), build_given(left), list(left)

        def replay(*args: Any, **kwargs: Any) -> Any:
            leaves = trees.flatten((args, kwargs))[0]
            with regions.closed_on_error():
                return build_result(iter(module.forward(*(leaves[i] for i in places), *captured)))

        return apply(settings, arguments, replay)

    return add_call(name, run, [*options.proxies, *given.proxies, *graph.captured], containers)


def _writes_to_captured(graph: dynamo.Subgraph, examples: list[Tensor]) -> bool:
    captured = list(map(dynamo.example, graph.captured))
    was_written = dynamo.watch_writes(trees.tensors_in(captured))
    with dynamo.on_fake_tensors(), torch.no_grad():
        graph.module.forward(*examples, *captured)
    return was_written()


def _apply(function: Func, cls: Any, settings: dict[str, Any], arguments: Any, func: Any) -> Any:
    if cls is not None:
        transformed = object.__new__(cls)
        vars(transformed).update(settings, _func=func)
        func = transformed
    return function(func, *arguments[0], **arguments[1])


def trace_call(func: Variable, args: Variable, kwargs: Variable) -> Variable:
    ours = {"functional_call": functional_call, "cond": cond, "while_loop": _while_loop}
    with setting(dynamo.substitutes, ours | {"apply": _function_apply}):
        return dynamo.inline(_call, func, args, kwargs)


def _call(func: Func, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return func(*args, **kwargs)


def _while_loop(cond_fn: Func, body_fn: Func, carried: Any, others: Any) -> Any:
    """torch's operator carries leaves, and returns them in the containers of the body's result."""
    structure = _trace_discarding(lambda: pytree.tree_structure(body_fn(*carried, *others)))
    final = while_loop(
        lambda *state: cond_fn(*state, *others),
        lambda *state: pytree.tree_leaves(body_fn(*state, *others)),
        carried,
    )
    return pytree.tree_unflatten(final, structure)


@dynamo.intrinsic
def _trace_discarding(function: Variable) -> Variable:
    """Traces `function` and discards its operators, so its result must hold no tensor."""
    with dynamo.discarded():
        return dynamo.inline(_call, function, dynamo.variable(()), dynamo.variable({}))


class _Probed(Exception):
    pass


class _Probe:
    """Takes the place of the user's function, notes what it is given, and ends the transform."""

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        self.arguments, self.grad_enabled = (args, kwargs), torch.is_grad_enabled()
        self.levels = set(map(type, frames.levels(C.Level)))
        leaves = enumerate(trees.flatten(self.arguments)[0])
        self.examples = {i: example_like(x) for i, x in leaves if isinstance(x, Tensor)}
        raise _Probed


def example_like(tensor: Tensor) -> Tensor:
    """A fake tensor that belongs to no level."""
    if tensor.layout is not torch.strided or tensor.is_nested:
        dynamo.refuse("An argument is a sparse or a nested tensor.")
    like = tensor.shape, tensor.stride(), tensor.dtype, tensor.device, tensor.requires_grad
    return C.run_in_frame(None, _empty, like)


def _empty(shape: Any, strides: Any, dtype: Any, device: Any, requires_grad: bool) -> Tensor:
    tensor = torch.empty_strided(shape, strides, dtype=dtype, device=device)
    with torch.enable_grad():
        # A leaf could not be written to.
        return tensor.requires_grad_().clone() if requires_grad else tensor


def _function_apply(trace: Func, cls: Any, args: list[Variable]) -> Variable:
    """Dynamo's form of a Function has no second derivative, so the node applies the real one.

    Its methods are traced all the same, for their guards.
    """
    containers = Containers()
    given = Tree(dynamo.variable(tuple(args)), containers)
    for rule in ("jvp", "vmap"):
        if getattr(cls, rule) is not getattr(torch.autograd.Function, rule):
            dynamo.refuse(f"{cls.__name__} defines {rule}, which Dynamo does not trace.")
    if dynamo.has_pending_changes():
        dynamo.refuse(
            f"The compiled code changes a Python object before it applies {cls.__name__}, which "
            "would not see the change. Make it outside, or afterwards."
        )
    if any(isinstance(x, Unknown) for x in given.leaves):
        dynamo.refuse(f"An argument of {cls.__name__}.apply is neither a tensor nor a constant.")
    with dynamo.discarded() as used:
        if C.JvpLevel in _levels.get():
            # Tangents come from its backward, which Dynamo traces only if it expects gradients.
            with torch.enable_grad():
                trace(dynamo.items(given.with_inputs(list(map(_taking_grad, given.inputs)))))
        else:
            trace(args)
    own = set(map(id, given.proxies))
    captured = [dynamo.example(x) for x in used if id(x) not in own]
    if any(isinstance(x, Tensor) for x in captured):
        dynamo.refuse(f"{cls.__name__} uses a tensor that is not among its arguments.")
    # The real Function reads its Python numbers once, and not from the graph.
    dynamo.specialize_numbers(captured, besides=list(map(dynamo.example, given.inputs)))
    build = given.builder()
    return add_call(cls.__name__, lambda *x: cls.apply(*build(iter(x))), given.proxies, containers)


def _taking_grad(value: Variable) -> Variable:
    x = dynamo.example(value)
    if not is_differentiable(x):
        return value
    with dynamo.on_fake_tensors():
        like = _empty(x.shape, x.stride(), x.dtype, x.device, True)
    return dynamo.new_input(like)
