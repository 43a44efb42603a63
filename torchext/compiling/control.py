"""`cond` and `while_loop` as nodes of a graph. See Note [Compiling]."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import Tensor, fx

from torchext import _torch
from torchext._torch import dynamo, is_fake
from torchext._torch.dynamo import Variable
from torchext.amp.region import bind
from torchext.compiling import regions
from torchext.compiling.effects import RefusingEffects
from torchext.compiling.primitives import Branch, Flat, Loop, Values
from torchext.compiling.transforms import example_like, trace_call
from torchext.compiling.values import Containers, Tree, add_call
from torchext.core import trees
from torchext.core.native import C
from torchext.transforms import control_flow


class _Function:
    """A user's function as a subgraph. If `carried`, the tensors of `given` are its inputs."""

    def __init__(
        self, name: str, func: Variable, given: Tree, containers: Containers, carried: bool
    ) -> None:
        tensors = trees.tensors_in(given.fake()) if carried else []

        def body(examples: list[Variable]) -> list[Variable]:
            args = given.with_inputs(examples) if carried else given.parts[0]
            self.result = Tree(trace_call(func, args, dynamo.variable({})), containers)
            return self.result.inputs

        with dynamo.on_fake_tensors():
            examples = list(map(example_like, tensors))
        self.graph = dynamo.subgraph(name, body, examples, may_write=False)
        if self.graph.draws:
            dynamo.refuse(f"The function given to {name} draws from a generator of Python's.")
        self._count = len(examples)
        with dynamo.on_fake_tensors(), RefusingEffects("a branch or a loop"):
            captured = list(map(dynamo.example, self.graph.captured))
            self.examples = self.graph.module.forward(*examples, *captured)

    def with_captured(self, captured: list[fx.Proxy]) -> Flat:
        """The subgraph, as a function of the carried tensors and then all of `captured`."""
        places = {id(proxy): self._count + i for i, proxy in enumerate(captured)}
        order = [*range(self._count), *(places[id(proxy)] for proxy in self.graph.captured)]
        module = self.graph.module

        def run(*values: Any) -> Any:
            with regions.closed_on_error():
                return module.forward(*(values[i] for i in order))

        return run


def _captured_by(*functions: _Function) -> list[fx.Proxy]:
    return list({id(x): x for each in functions for x in each.graph.captured}.values())


def _check_alike(name: str, first: Tree, second: Tree) -> None:
    def form(tree: Tree) -> Any:
        leaves, structure = trees.flatten(tree.fake())
        # As numbers, 1 equals 1.0 and True.
        return structure, [
            (x.shape, x.dtype, x.device) if isinstance(x, Tensor) else (type(x), x) for x in leaves
        ]

    if not first.inputs or form(first) != form(second):
        dynamo.refuse(
            f"The paths through {name} must give tensors of the same shapes and dtypes, and "
            "agree in all else."
        )


def _refuse_writes_to_aliases(result: Variable, side: _Function) -> None:
    """The graph returns copies, where an eager `cond` returns the branch's own tensors."""
    outputs = list(map(dynamo.example, Tree(result, Containers()).inputs))
    captured = trees.tensors_in(list(map(dynamo.example, side.graph.captured)))
    # Each tensor as the branch has it, and as later code does.
    known = [(x, x) for x in captured]
    aliases = []
    for own, output in zip(side.examples, outputs):
        if isinstance(own, Tensor):
            for other, outside in known:
                if _torch.is_alias_of(own, other):
                    aliases += [output, outside]
            known.append((own, output))
    dynamo.refuse_writes(
        aliases,
        "cond may return a tensor that it was given, or one tensor twice, and later code writes to "
        "one of the two. Return a clone.",
    )


def _has_values(values: Values) -> bool:
    """Whether no tensor is fake, as under a backend that runs the graph eagerly."""
    return not any(is_fake(C.innermost(x)) for x in values if isinstance(x, Tensor))


def _on_operands(functions: Sequence[Flat], values: Values) -> tuple[tuple[Flat, ...], list[Any]]:
    """Binds floats and bools into `functions`, as torch's operators take no such operands."""
    kept = {i: x for i, x in enumerate(values) if isinstance(x, float | bool)}

    def call(function: Flat, *given: Any) -> Any:
        left = iter(given)
        return function(*(kept[i] if i in kept else next(left) for i in range(count)))

    count, operands = len(values), [x for i, x in enumerate(values) if i not in kept]
    # Copies: the backward pass starts from them, and later code may write to the originals.
    copies = [x.clone() if isinstance(x, Tensor) else x for x in operands]
    calls = [partial(call, function) for function in functions]
    # A backward pass runs them again, after any autocast region has ended.
    return tuple(map(bind, calls) if _torch.is_any_autocast_enabled() else calls), copies


@dynamo.intrinsic
def cond(pred: Variable, true_fn: Variable, false_fn: Variable, operands: Variable) -> Variable:
    containers = Containers()
    given = Tree(operands, containers, specialize=False)
    first, second = (_Function("cond", x, given, containers, False) for x in (true_fn, false_fn))
    _check_alike("cond", first.result, second.result)
    captured, build = _captured_by(first, second), first.result.builder()
    sides = first.with_captured(captured), second.with_captured(captured)

    def run(pred: Tensor, *values: Any) -> Any:
        if _has_values([pred]):
            return build(iter(control_flow.cond(pred, *sides, values)))
        bound, operands = _on_operands(sides, values)
        return build(iter(Branch.apply(bound, pred.reshape(()).bool().clone(), *operands)))

    result = add_call("cond", run, [pred.as_proxy(), *captured], containers)
    for side in (first, second):
        _refuse_writes_to_aliases(result, side)
    return result


@dynamo.intrinsic
def while_loop(cond_fn: Variable, body_fn: Variable, carried: Variable) -> Variable:
    containers = Containers()
    given = Tree(carried, containers)
    test, step = (_Function("while_loop", x, given, containers, True) for x in (cond_fn, body_fn))
    _check_alike("while_loop", given, step.result)
    if not isinstance(verdict := test.result.fake(), Tensor) or verdict.numel() != 1:
        dynamo.refuse("The cond_fn of while_loop does not return a tensor with one element.")
    captured, build, count = _captured_by(test, step), given.builder(), len(given.inputs)
    run_test, run_step = test.with_captured(captured), step.with_captured(captured)

    def continues(*values: Any) -> Any:
        return run_test(*values)[0].reshape(()).bool()

    def run(*values: Any) -> Any:
        if not _has_values(values):
            bound, operands = _on_operands((continues, run_step), values)
            return build(iter(Loop.apply((*bound, count), *operands)))
        rest = values[count:]
        final = control_flow.while_loop(
            lambda *x: continues(*x, *rest), lambda *x: run_step(*x, *rest), values[:count]
        )
        return build(iter(final))

    return add_call("while_loop", run, [*given.proxies, *captured], containers)
