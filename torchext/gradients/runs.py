"""Runs `vmap(grad(func))` for `example_grads` and `clipped_grad`, and keeps each part's factors."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchext._context import setting
from torchext.control.eager.skipped import check_gradients
from torchext.core import call_site, errors, trees
from torchext.core.native import C
from torchext.core.scopes import check_choice
from torchext.core.transformed import Transformed, argument_name, check_chunk_size
from torchext.gradients import uses
from torchext.gradients.collecting import Collector, Consumer
from torchext.gradients.factors import deferral
from torchext.gradients.factors.deferred import Deferred
from torchext.gradients.factors.snapshots import copying_on_write
from torchext.gradients.recomputed import Replay, may_postpone
from torchext.transforms.batching import loops, ragged, regroup
from torchext.transforms.batching.batch import Outputs
from torchext.transforms.batching.joining import Examples, Results
from torchext.transforms.lazy_inputs import built
from torchext.transforms.results import unaliased
from torchext.transforms.reverse import Gradient
from torchext.transforms.vmap import RANDOMNESS, Mapped, Randomness

# With so few elements in all, building the gradients with their graph costs less than a rerun.
_SMALL = 1 << 20


class OverExamples(Transformed):
    """A transformed function of a shared first argument and a batch."""

    def __init__(
        self,
        name: str,
        func: Callable[..., Any],
        in_dims: Any,
        has_aux: bool,
        randomness: Randomness,
        chunk_size: int | None = None,
    ) -> None:
        super().__init__(name, func)
        if not isinstance(in_dims, tuple | list) or not in_dims or in_dims[0] is not None:
            raise errors.ValueError(
                f"{name}: in_dims must be a tuple that starts with None, for the argument "
                f"that all examples share, as in (None, 0, 0). It is {in_dims!r}."
            )
        check_choice(name, "randomness", randomness, RANDOMNESS)
        check_chunk_size(name, chunk_size)
        self._in_dims = in_dims
        self._has_aux = has_aux
        self._randomness = randomness
        self._chunk_size = chunk_size


class Outcome(NamedTuple):
    losses: Tensor
    aux: Any
    # If the results were detached: their graph's inputs, and a rerun that records that graph.
    inputs: list[Tensor]
    again: Callable[[Consumer], "Outcome"] | None = None


class ExampleRun:
    """One call of an `OverExamples`."""

    def __init__(self, owner: OverExamples, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._owner = owner
        self._gradient = _OneExample(owner._name, owner._func, 0, owner._has_aux)
        mapped = Mapped(self._gradient, owner._in_dims, 0, owner._randomness, None)
        self._batch = batch = mapped.batch(args, kwargs)
        # The first argument is not mapped, and so is one leaf.
        self.params, self.structure = trees.flatten(built(batch.leaves[0]))
        self.size = batch.size
        elements = sum(x.numel() for x in self.params if isinstance(x, Tensor))
        is_large = elements * batch.size > _SMALL
        self._may_rerun = may_postpone() and C.takes(C.Shortcut.deferral, is_large)

    def paths(self) -> list[str]:
        return trees.paths(self.structure, argument_name(self._owner._func, 0))

    def run(self, consume: Consumer, streaming: bool) -> Outcome:
        """With `streaming`, `consume` gets the gradients a chunk at a time, and not all at once."""
        name, batch = self._owner._name, self._batch
        if not (self._may_rerun and torch.is_grad_enabled()):
            return self._run(self.params, consume, streaming, None)
        arguments = self.params, batch.leaves[1:], batch.kwargs
        replay = Replay(name, arguments, draws=self._owner._randomness != "error")
        detached = [x.detach() if getattr(x, "requires_grad", False) else x for x in self.params]
        outcome = self._run(detached, consume, streaming, replay)
        if not replay.inputs:
            return outcome
        losses, rerun = outcome.losses.clone(), replay.bind(self._run)
        is_cast = torch.is_autocast_enabled(losses.device.type)
        is_low_precision = is_cast or any(x.itemsize < 4 for x in self.params)
        probe = replay.bind(
            lambda: self._run(detached, lambda *_: None, True, Replay(name, (), False))
        )

        def again(consume: Consumer) -> Outcome:
            second: Outcome = rerun(self.params, consume, streaming, None)
            # With a history other kernels may run, and low precision would hide a change.
            repeated = probe() if is_low_precision else second
            C.run_in_frame(None, replay.check_losses, (losses, repeated.losses.detach()))
            return second

        return Outcome(outcome.losses, outcome.aux, replay.inputs, again)

    def _run(
        self, params: list[Any], consume: Consumer, streaming: bool, replay: Replay | None
    ) -> Outcome:
        batch = self._batch
        batch.leaves[0] = trees.unflatten(self.structure, params)
        self._gradient.create_graph = False if replay else None
        collector = Collector(self.params, self.size, consume, streaming)
        parts = _Parts(self, collector, replay)
        mapped = [x for x, dim in zip(batch.leaves, batch.dims) if dim is not None]
        if batch.is_ragged:
            chunks = ragged.run_into(parts, batch)
        else:
            chunks = regroup.run_into(parts, batch, self._owner._chunk_size, self._may_rerun)
        with copying_on_write(mapped):
            for _ in chunks:
                if streaming:
                    collector.flush()
            collector.flush()
        if self.params and not any(collector.is_used):
            call_site.warn_at(
                f"{self._owner._name}: the loss does not depend on any tensor in "
                f"{argument_name(self._owner._func, 0)}, so every gradient is zero. To run a "
                "module on those tensors, call it with torchext.functional_call.",
                call_site.find(),
            )
        losses, aux = parts.joined().placed()
        return Outcome(losses, aux, [])


class _OneExample(Gradient):
    """Returns the gradients (None if unused), `explain`'s reason for each, and `(loss, aux)`."""

    create_graph: bool | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        _, recording, seed = self.record(args, kwargs)
        output, observed = recording.output, bool(loops.settings().observers)
        reasons = uses.reasons_to_build(recording, self.create_graph) if observed else []
        with setting(deferral.wants_dense, True):
            grads = recording.pull_back([output], [seed], False, self.create_graph, deferred=True)
        check_gradients([recording.peel(output)], map(_stand_in, grads))
        extras = unaliased((recording.taken_out(output), recording.aux), recording.inputs)
        return [x if used else None for x, used in zip(grads, recording.reached)], reasons, extras


def _stand_in(grad: Tensor) -> Tensor:
    """Has a NaN in the examples where `grad` has one, and builds no factors' product."""
    value = C.innermost(grad)
    if not (isinstance(value, Deferred) and (factored := value.factored())):
        return grad
    factors = [x for term in factored.terms for x in term.tensors]
    sums = C.run_in_frame(None, lambda: sum(x.reshape(len(x), -1).sum(1) for x in factors), ())
    return C.level_of(grad).wrap(sums, True)  # type: ignore[union-attr, arg-type]


class _Parts(Results):
    """Takes the gradients out of each part's outputs. The rest are joined as `vmap`'s are."""

    def __init__(self, run: ExampleRun, collector: Collector, replay: Replay | None) -> None:
        super().__init__()
        self._run, self._collector, self._replay = run, collector, replay

    def add_alone(self, examples: Examples, each: Iterable[Outputs]) -> None:
        for example, outputs in zip(examples, each):
            self.add([example], outputs.as_batch_of_one(), "the example ran alone")

    def add(self, examples: Examples, outputs: Outputs, reason: str | None = None) -> None:
        grads, reasons, extras = trees.unflatten(outputs.structure, outputs.leaves)
        outputs.leaves.clear()
        leaves, structure = trees.flatten(self._replay.detached(extras) if self._replay else extras)
        super().add(examples, Outputs(leaves, [0] * len(leaves), structure))
        built = self._collector.add(examples, grads)
        for path, size, why in zip(self._run.paths(), built, reasons) if reasons else ():
            if size is not None:
                event = loops.Event("built", reason or why, call_site.find(), "")
                event.parameter, event.bytes = path, size
                loops.report(event, 0)
