"""Converts between Dynamo's variables and real containers of fake tensors. See Note [Compiling]."""

import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import Tensor, fx

from torchext._torch import dynamo, export
from torchext._torch.dynamo import Variable
from torchext.core import trees
from torchext.core.compiler import OpaqueResult
from torchext.gradients.example_grads import ExampleGrads
from torchext.transforms.linearize import Pushforward
from torchext.transforms.reverse import Pullback

_OPAQUE_RESULTS = (ExampleGrads, Pullback, Pushforward)
# The leaf for a value that the graph supplies.
INPUT = object()


class Unknown:
    """The leaf for an argument that only the user's function looks into."""


class Tree:
    """A variable, flattened. All but `inputs` can be kept after tracing."""

    def __init__(self, value: Variable, containers: "Containers", specialize: bool = True) -> None:
        self.inputs: list[Variable] = []
        self.leaves: list[Any] = []
        # Every container and leaf, parents first.
        self.parts: list[Variable] = []
        self._containers, self._specialize = containers, specialize
        self.structure = self._flatten(value.realize())

    def _flatten(self, value: Variable) -> trees.Structure:
        self.parts.append(value)
        is_number = self._specialize and dynamo.is_symbolic(value)
        if (is_number or dynamo.is_constant(value)) and value.python_type() is not tuple:
            self.leaves.append(dynamo.constant(value))
            return None
        if dynamo.overrides_functions(value):
            reason = "An argument or a result has a __torch_function__, which a node would lose."
            dynamo.refuse(reason)
        opened = value if dynamo.is_tensor(value) else dynamo.inline(_opened, value)
        if dynamo.is_constant(opened):
            self.leaves.append(Unknown())
        elif dynamo.is_tensor(opened) or isinstance(opened, dynamo.Opaque):
            self.inputs.append(opened)
            self.leaves.append(INPUT)
        else:
            kind, context, children = dynamo.items(opened)
            label = self._containers.note(kind, context)
            return *label, tuple(self._flatten(x.realize()) for x in dynamo.items(children))
        return None

    @property
    def proxies(self) -> list[fx.Proxy]:
        return [x.as_proxy() for x in self.inputs]

    def builder(self) -> Callable[[Iterator[Any]], Any]:
        """A function from the inputs' values to the real tree. It holds nothing of Dynamo's."""
        structure, leaves = self.structure, self.leaves
        return lambda given: trees.unflatten(
            structure, [next(given) if x is INPUT else x for x in leaves]
        )

    def fake(self) -> Any:
        return self.builder()(map(dynamo.example, self.inputs))

    def with_inputs(self, inputs: Sequence[Variable]) -> Variable:
        """The variable, with others in place of its inputs."""
        left = iter(inputs)
        return self._containers.variable(self.fake(), lambda _: next(left))

    def by_identity(self, real: Any) -> dict[int, Variable]:
        """The variable for each container and leaf of a real tree, by id."""
        return dict(zip(map(id, _parts(real, self.structure)), self.parts))


def _parts(real: Any, structure: trees.Structure) -> Iterator[Any]:
    yield real
    if structure and (opened := trees.open_node(real)):
        for child, inner in zip(opened[2], structure[2]):
            yield from _parts(child, inner)


def _opened(value: Any) -> Any:
    if isinstance(value, OpaqueResult):
        return getattr(value, "_in_graph", None)
    opened = trees.open_node(value)
    return None if opened is None else (opened[0], opened[1], list(opened[2]))


class Containers:
    """The container types that a call has seen. Its results may use these and the builtin ones."""

    def __init__(self) -> None:
        self._seen: list[tuple[tuple[Any, Any], tuple[Variable, Variable]]] = []

    def note(self, kind: Variable, context: Variable) -> tuple[Any, Any]:
        label = dynamo.constant(kind), dynamo.constant(context)
        self._seen.append((label, (kind, context)))
        return label

    def adopt(self, other: "Containers") -> None:
        self._seen += other._seen

    def variable(self, real: Any, leaf: Callable[[Any], Variable], known: Any = ()) -> Variable:
        """The variable for a real tree. `known` has those of some of its parts, by id."""
        if id(real) in known:
            return known[id(real)]
        if (opened := trees.open_node(real)) is None:
            is_object = isinstance(real, Tensor | OpaqueResult | Unknown)
            return leaf(real) if is_object else dynamo.variable(real)
        kind, context, children = opened
        parts = [self.variable(child, leaf, known) for child in children]
        if kind in (tuple, list, dict):
            return dynamo.variable(trees.close_node(kind, context, parts))
        if kind is getattr(sys.modules.get("tensordict"), "TensorDict", None):
            return _tensordict(real, parts)
        label = next((found for seen, found in self._seen if seen == (kind, context)), None)
        if label is None:
            dynamo.refuse(f"A {type(real).__name__} is rebuilt in another form than it was given.")
        return dynamo.inline(trees.close_node, *label, dynamo.variable(parts))


def _tensordict(real: Any, parts: list[Variable]) -> Variable:
    """Rebuilds a `TensorDict`, whose pytree context holds a shape that a transform changes."""
    sized = [i for i, x in enumerate(real.values()) if trees.tensors_in(x)]
    shape = () if sized else tuple(map(int, real.batch_size))
    settings = tuple(real.keys()), tuple(sized), shape, tuple(real.names), real.device
    return dynamo.inline(_new_tensordict, dynamo.variable(parts), *map(dynamo.variable, settings))


def _new_tensordict(values: Any, keys: Any, sized: Any, shape: Any, names: Any, device: Any) -> Any:
    from tensordict import TensorDict

    shape = values[sized[0]].shape[: len(names)] if sized else shape
    named = list(names) if any(names) else None
    return TensorDict(dict(zip(keys, values)), shape, device, names=named)


def outputs_of(result: Any) -> tuple[Any, ...]:
    """The leaves of `result` that a node returns."""
    return tuple(x for x in trees.flatten(result)[0] if isinstance(x, Tensor | OpaqueResult))


def add_call(
    name: str, run: Callable[..., Any], inputs: Sequence[Any], containers: Containers
) -> Variable:
    """Adds a node for `run(*inputs)`, and returns the variable for its result."""

    def call(*given: Any) -> tuple[Any, ...]:
        with export.traced_below():
            return outputs_of(run(*given))

    call.__name__ = call.__qualname__ = name

    def on_fakes() -> Any:
        with dynamo.on_fake_tensors():
            return run(*(dynamo.example(x) if isinstance(x, fx.Proxy) else x for x in inputs))

    try:
        result = on_fakes()
    except dynamo.Refusal:
        # Some of torch's formulas take no symbolic number.
        inputs = dynamo.with_constant_numbers(inputs)
        result = on_fakes()
    outputs = outputs_of(result)
    node, places = dynamo.node(call, inputs, outputs), iter(range(len(outputs)))

    def leaf(real: Any) -> Variable:
        if isinstance(real, Unknown):
            dynamo.refuse(f"{name} returns something that is neither a tensor nor a constant.")
        found = dynamo.element(node, next(places))
        if isinstance(real, Tensor):
            return found
        found.containers = containers
        return dynamo.inline(_holding, dynamo.variable(_OPAQUE_RESULTS.index(type(real))), found)

    return containers.variable(result, leaf)


def _holding(kind: int, value: Any) -> Any:
    """An empty object of the class, whose methods become nodes on `value`."""
    made = object.__new__(_OPAQUE_RESULTS[kind])
    made._in_graph = value
    return made
