"""`vmap` of a function whose backward pass comes later, and keeps each example's gradient.

The forward pass is `vmap(vjp(func))`, less the pull. Each part of the batch leaves its graph, with
the level that it was recorded in. The backward pass enters that level again.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from torchext import _torch
from torchext._context import setting
from torchext.control.eager import entry
from torchext.control.eager.per_example import concretize
from torchext.core import trees
from torchext.core.compiler import OpaqueResult
from torchext.core.native import C
from torchext.core.transformed import Transformed
from torchext.gradients.collecting import Collector
from torchext.gradients.factors import deferral
from torchext.gradients.factors.snapshots import copying_on_write, snapshot
from torchext.transforms.autograd import recording
from torchext.transforms.autograd.differentiated import Differentiated
from torchext.transforms.autograd.recording import Recording
from torchext.transforms.batching import regroup
from torchext.transforms.batching.batch import Outputs
from torchext.transforms.batching.joining import Examples, Results
from torchext.transforms.vmap import Mapped

# Calls a function on one example, given that, the parameters, and the example's tensors.
Invoke = Callable[[Callable[..., Any], Sequence[Tensor], Sequence[Tensor]], Any]


class _Graph(OpaqueResult):
    """What one part of the batch has recorded."""

    # The function's result, with None for each tensor.
    leaves: list[Any]
    structure: trees.Structure
    places: list[int]
    # For each tensor of the result; None if it has no history. Unlike those, they hold no memory.
    edges: list[GradientEdge | None]
    # The parameters, and then the example's tensors that require grad.
    inputs: tuple[Tensor, ...]
    # A checkpoint may need them.
    adopted: Any
    # None for an example that ran alone.
    level: Any

    def pull_back(
        self, cotangents: Sequence[Tensor | None], start: int, keeps_graph: bool
    ) -> list[Tensor | None]:
        """The gradients for `inputs[start:]`. Like `cotangents`, they have the examples first."""
        level, inputs = self.level, self.inputs[start:]
        pairs = [(x, y) for x, y in zip(self.edges, cotangents) if x is not None and y is not None]
        if not pairs:
            return [None] * len(inputs)

        def rows_of(grad: Tensor) -> Tensor:
            value, batched = level.peel(grad) if level else (grad, False)
            return value if batched else value.expand(len(pairs[0][1]), *value.shape)

        def run() -> list[Tensor | None]:
            roots = tuple(edge for edge, _ in pairs)
            seeds = tuple(level.wrap_input(y, 0) if level else y[0] for _, y in pairs)
            # Past the check that the inputs' level is the roots', which edges cannot show.
            given = roots, seeds, keeps_graph, False, inputs
            options = {"allow_unreachable": True, "accumulate_grad": False}
            backward = partial(C.unhooked_backward, _torch.engine, given, options)
            return recording.run_first_order(backward, True)

        with setting(deferral.wants_dense, True):
            grads = level.run(run, (), {}) if level else run()
        return [None if x is None else rows_of(x) for x in grads]


class _Recorded(Transformed):
    """Returns the tensors of one example's result, and its `_Graph`."""

    def __init__(
        self, name: str, func: Any, invoke: Invoke, params: list[Tensor], tracked: list[int]
    ) -> None:
        super().__init__(name, func)
        self._invoke, self._tracked = invoke, tracked
        self._params = [x.detach() for x in params]
        self.stand_ins: list[Tensor] = []

    def __call__(self, *tensors: Tensor) -> tuple[list[Tensor], _Graph]:
        graph, frame, params = _Graph(), C.current_frame(), self._params
        graph.level = frame and frame.level
        if entry.is_running():
            # For the physical graph, in which a branch's NaN is found. See Note [Skipped nodes].
            params = C.run_in_frame(None, lambda: [x.detach().requires_grad_() for x in params], ())
            self.stand_ins += params

        def run(params: list[Tensor], tracked: list[Tensor]) -> list[Tensor]:
            # Copies, since the function may write to them.
            own = {i: x.clone() for i, x in zip(self._tracked, tracked)}
            result = self._invoke(
                self._func, params, [own.get(i, x) for i, x in enumerate(tensors)]
            )
            leaves, graph.structure = trees.flatten(concretize(result))
            graph.places = [i for i, x in enumerate(leaves) if isinstance(x, Tensor)]
            graph.leaves = [None if isinstance(x, Tensor) else x for x in leaves]
            outputs = [C.as_argument(leaves[i]) for i in graph.places]
            level = C.current_frame().level  # type: ignore[union-attr]
            graph.edges = [
                get_gradient_edge(x) if x.requires_grad and C.level_of(x) is level else None
                for x in outputs
            ]
            return outputs

        arguments = params, [tensors[i] for i in self._tracked]
        made = Recording(
            self._name, run, Differentiated(self._name, run, arguments, (0, 1)), {}, False
        )
        graph.inputs, graph.adopted = made.inputs, made.adopted
        return list(map(made.taken_out, made.output)), graph


class _Parts(Results):
    def __init__(self) -> None:
        super().__init__()
        self.graphs: list[tuple[Examples, _Graph]] = []

    def add_alone(self, examples: Examples, each: Iterable[Outputs]) -> None:
        for example, outputs in zip(examples, each):
            self.add([example], outputs.as_batch_of_one())

    def add(self, examples: Examples, outputs: Outputs) -> None:
        *tensors, graph = outputs.leaves
        self.graphs.append((examples, graph))
        # What is no tensor, such as a cache, is not compared.
        leaves = list(map(dict(zip(graph.places, tensors)).get, range(len(graph.leaves))))
        super().add(examples, Outputs(leaves, [0] * len(leaves), graph.structure))


class Pullbacks:
    """One forward pass over a batch. `dims` has the mapped dimension of each of `tensors`."""

    def __init__(
        self,
        name: str,
        func: Any,
        invoke: Invoke,
        params: list[Tensor],
        tensors: list[Tensor],
        dims: list[int | None],
    ) -> None:
        self._name, self.params, self._dims = name, params, dims
        self._tracked = [i for i, x in enumerate(tensors) if x.requires_grad]
        self._tensors = [x.detach() for x in tensors]
        recorded = _Recorded(name, func, invoke, params, self._tracked)
        batch = Mapped(recorded, tuple(dims), 0, "different", None).batch(tuple(self._tensors), {})
        self.size, parts, since = batch.size, _Parts(), _torch.next_sequence_nr()
        for _ in regroup.run_into(parts, batch, None, in_levels=True):
            pass
        self._graphs, self._versions = parts.graphs, self._present_versions()
        graphs, joined = [graph for _, graph in self._graphs], parts.joined().leaves
        self.structure, self.places = graphs[0].structure, graphs[0].places
        # For each leaf of the result, what each part has there.
        self.columns = list(zip(*(vars(graph).pop("leaves") for graph in graphs)))
        # Whether Python has seen any example's values.
        self.has_read = len(graphs) > 1 or not graphs[0].level or graphs[0].level.has_read
        # Each has a row for each example. Their history leads to what `func` has captured.
        self.outputs: list[Tensor] = [joined[i] for i in self.places]
        roots, own = [x for x in self.outputs if x.requires_grad], set(map(id, recorded.stand_ins))
        self.captured = [x for x in C.graph_inputs(roots, since) if id(x) not in own]
        if not self.captured:
            self.outputs = [x.detach() for x in self.outputs]
        self.has_history = [
            x.requires_grad or any(graph.edges[i] for _, graph in self._graphs)
            for i, x in enumerate(self.outputs)
        ]

    def take_outputs(self) -> list[Tensor]:
        """Copies: the graphs may have saved them, and would not notice a write."""
        outputs, self.outputs = self.outputs, []
        with copying_on_write(self._tensors):
            return [snapshot(x.detach()) if x.layout is torch.strided else x for x in outputs]

    def _present_versions(self) -> list[int]:
        return [
            _torch.version_of(x) for x in (*self.params, *self._tensors) if not x.is_inference()
        ]

    def pull_back(
        self, cotangents: Sequence[Tensor | None], collector: Collector | None, keeps_graph: bool
    ) -> list[Tensor | None]:
        """Gives `collector` the parameters' gradients, and returns those of the tensors."""
        if not self._graphs:
            raise RuntimeError(
                f"{self._name}: a backward pass has already freed this call's graph. Pass "
                "retain_graph=True to the first."
            )
        if self._present_versions() != self._versions:
            raise RuntimeError(
                f"{self._name}: a parameter or an argument has been written to since the forward "
                "pass. Call backward() first."
            )
        graphs, self._graphs = list(self._graphs), self._graphs if keeps_graph else []
        totals: list[Tensor | None] = [None] * len(self._tensors)
        count = len(self.params) if collector else 0
        with copying_on_write([*self._tensors, *(x for x in cotangents if x is not None)]):
            while graphs and self.size:
                examples, graph = graphs.pop(0)
                index = torch.tensor(examples, device="cpu") if examples else None
                own = [x if x is None or index is None else x[index] for x in cotangents]
                grads = graph.pull_back(own, len(self.params) - count, keeps_graph)
                for i, rows in zip(self._tracked, grads[count:]):
                    if rows is not None:
                        totals[i] = self._added(totals[i], i, index, rows)
                if collector:
                    collector.add(examples, grads[:count])
                del graph, grads
            if collector:
                collector.flush()
        self._tensors = self._tensors if keeps_graph else []
        return totals

    def _added(self, total: Tensor | None, i: int, index: Tensor | None, rows: Tensor) -> Tensor:
        if (dim := self._dims[i]) is None:
            return rows.sum(0) if total is None else total + rows.sum(0)
        if index is None:
            return rows.movedim(0, dim)
        total = torch.zeros_like(self._tensors[i]) if total is None else total
        return total.index_copy_(dim, index.to(total.device), rows.movedim(0, dim))
