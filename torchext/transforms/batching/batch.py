"""One run of a mapped function, on the whole batch or on a part of it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchext._torch import StopRecomputation
from torchext.control.eager import entry
from torchext.control.fused.parts import Fuser
from torchext.core import call_site, errors, trees
from torchext.core.native import C
from torchext.lazy import Lazy
from torchext.transforms import results, subclasses
from torchext.transforms.batching import collectives, draws, loops
from torchext.transforms.lazy_inputs import built, map_lazily

# Without a limit, an empty batch would retry without end at a real error after a loop.
_MAX_EMPTY_RETRIES = 256


@dataclass(slots=True)
class Outputs:
    """The flattened result of a run. Tensors with a `dim` have the examples first."""

    leaves: list[Any]
    dims: list[int | None]
    structure: trees.Structure

    def as_batch_of_one(self, copy: bool = False) -> "Outputs":
        """For an example that ran alone, and so has no batch dimension."""
        for i, (leaf, dim) in enumerate(zip(self.leaves, self.dims)):
            if dim is not None and isinstance(leaf, Tensor):
                self.leaves[i] = leaf.unsqueeze(0).clone() if copy else leaf.unsqueeze(0)
        return self

    def placed(self) -> Any:
        """The function's result, with each batch dimension where `out_dims` puts it."""
        leaves = self.leaves
        for i, dim in enumerate(self.dims) if any(self.dims) else ():
            if dim and isinstance(leaf := leaves[i], Tensor):
                if not -leaf.dim() <= dim < leaf.dim():
                    raise errors.ValueError(
                        f"vmap: out_dims is {dim} for {trees.paths(self.structure, 'output')[i]}, "
                        f"which has shape {list(leaf.shape[1:])} in each example. Use an int from "
                        f"{-leaf.dim()} to {leaf.dim() - 1}."
                    )
                leaves[i] = leaf.movedim(0, dim)
        return leaves[0] if self.structure is None else trees.unflatten(self.structure, leaves)


@dataclass(slots=True)
class Divergence:
    """Why a run was abandoned."""

    # One row for each example; None if each must run alone.
    keys: Tensor | None
    # If the rows are for only some of the examples: which those are.
    places: Tensor | None
    event: loops.Event
    # None if there has been no run, since an earlier call's did not pay.
    level: C.VmapLevel | None
    # The run raised after its examples had diverged, which may or may not be what a loop does.
    raised: bool = False
    # If the run went on to its end for the first example: its outputs, unless those are of no use.
    first: Outputs | None = None
    # The time of the reruns that it has caused.
    seconds: float = 0.0

    @property
    def followed(self) -> C.VmapLevel | None:
        """Its level, if that has run the first example. See Note [Following the first example]."""
        return self.level if self.level and self.level.has_followed_to_end else None

    @property
    def has_drawn(self) -> bool:
        return bool(self.level and self.level.has_drawn)

    def rewind_generators(self) -> None:
        if self.level:
            self.level.rewind_generators()


@dataclass(frozen=True, slots=True)
class RunOptions:
    """How a run differs from the first."""

    converted: bool = False
    # The arguments are copies, so the run must be abandoned if it writes.
    on_copies: bool = False
    tape: C.Tape | None = None
    # The run is only to fill the tape, and must be abandoned however it ends.
    records: bool = False
    # The level that has run the first example already. See Note [Following the first example].
    first: C.VmapLevel | None = None


class RunReport(NamedTuple):
    # Whether converting it made any difference.
    has_diverged: bool = False
    # Whether it was given up at code that cannot be converted.
    hit_unconvertible: bool = False
    # If a loop would have been faster: why.
    loss: loops.Event | None = None


_NO_REPORT = RunReport()


@dataclass(slots=True)
class Batch:
    """A call of a mapped function, with its positional arguments flattened."""

    func: Callable[..., Any]
    leaves: list[Any]
    dims: list[int | None]
    structure: trees.Structure
    kwargs: dict[str, Any]
    size: int
    out_dims: Any
    randomness: str
    has_lazy: bool
    # A nested tensor is mapped.
    is_ragged: bool = False
    # Under `randomness="same"`, from the first run.
    generators: draws.States | None = None
    # For an empty batch: the reads that are not to give what zeros would.
    flipped_reads: tuple[int, ...] = ()
    earlier_error: Exception | None = None
    # Of the latest run that had options.
    report: RunReport = _NO_REPORT
    # Under `fuse=True`: what runs single loops as kernels.
    fuser: Fuser | None = None

    def run(
        self, leaves: list[Any], size: int, seeds: C.Seeds | None, options: RunOptions | None = None
    ) -> Outputs | Divergence:
        """Runs the function once, vectorized over `size` examples."""
        level, inputs = C.start_vmap(leaves, self.dims, size, self.randomness, seeds)
        if seeds is not None:
            self.generators = self.generators or draws.States()
            self.generators.rewind()
        if self.flipped_reads:
            level.flipped_reads = list(self.flipped_reads)
        for i, dim in enumerate(self.dims) if self.has_lazy else ():
            if dim is not None and type(inputs[i]) is Lazy:
                inputs[i] = map_lazily(inputs[i], partial(_wrap, level, dim))
        args, grad_mode = trees.unflatten(self.structure, inputs), torch.is_grad_enabled()
        try:
            if options is None:
                result = level.run(self.func, args, self.kwargs)
            else:
                result = self._rerun(level, args, options)
        except (errors.AbandonRun, Exception) as error:
            outcome = self.recover(level, error, grad_mode, options)
        else:
            return self.outcome(result, level, inputs)
        return outcome or self.run(leaves, size, seeds, options)

    def recover(
        self, level: C.VmapLevel, error: BaseException, grad_mode: bool, options: RunOptions | None
    ) -> Divergence | None:
        """Undoes a run that raised, or re-raises. None means that it is to be repeated as it is."""
        outcome = _divergence(level, error, options, self.report)
        if outcome is None and not self._flip_last_read(level, error):
            raise
        torch.set_grad_enabled(grad_mode)
        first = options.first if options else None
        has_repeated = first and first.revoke_writes(level.written)
        level.undo_writes()
        if not (first and has_repeated):
            return outcome
        first.undo_writes()
        level.rewind_generators()
        return None

    def _flip_last_read(self, level: C.VmapLevel, error: BaseException) -> bool:
        """For an empty batch that raised: prepares a retry in which its last read differs."""
        last, answers = level.placeholder_reads - 1, self.flipped_reads
        if not isinstance(error, Exception) or len(answers) == _MAX_EMPTY_RETRIES:
            return False
        if last > max(answers, default=-1):
            self.flipped_reads, self.earlier_error = (*answers, last), error
            return True
        # Either answer fails, and so one of the two errors is real.
        if self.earlier_error and not isinstance(self.earlier_error, AssertionError | ValueError):
            raise self.earlier_error
        return False

    def outcome(self, result: Any, level: C.VmapLevel, inputs: list[Any]) -> Outputs | Divergence:
        """Of a run that has returned."""
        if not level.follows_first:
            return self._outputs(result, level, inputs)
        divergence = _divergence(level, errors.AbandonRun(), None, self.report)
        assert divergence
        first = divergence.first = self._outputs(result, level, inputs)
        for i, (leaf, dim) in enumerate(zip(first.leaves, first.dims)):
            first.leaves[i] = (
                _first_row(leaf) if dim is not None and isinstance(leaf, Tensor) else leaf
            )
        return divergence

    def _outputs(self, result: Any, level: C.VmapLevel, inputs: list[Any]) -> Outputs:
        outputs = self.flatten_result(result)
        for i in level.peel_batched(outputs.leaves, outputs.dims):
            leaf = outputs.leaves[i]
            if outputs.dims[i] is None:
                outputs.leaves[i] = _shared(level, leaf, outputs, i)
            elif isinstance(leaf, Tensor):
                outputs.leaves[i] = _stacked(level, leaf)
        # As after `stack`, no output shares memory with an input or with another output.
        others = results.used(inputs) if self.has_lazy else inputs
        if None not in outputs.dims:
            C.unshare(outputs.leaves, others)
            return outputs
        places = [i for i, dim in enumerate(outputs.dims) if dim is not None]
        C.unshare(stacked := [outputs.leaves[i] for i in places], others)
        for i, leaf in zip(places, stacked):
            outputs.leaves[i] = leaf
        return outputs

    def _rerun(self, level: C.VmapLevel, args: Any, options: RunOptions) -> Any:
        level.tape = options.tape
        attempt, settings = entry.Attempt(level, self.fuser), loops.settings()
        cost, is_outermost = attempt.cost, not entry.is_running()
        if is_outermost:
            cost.rejoined = {} if settings.observers else None
            cost.size = level.batch_size if settings.mode != "error" and options.converted else 0

        def call() -> Any:
            return entry.converted(self.func)(*args, **self.kwargs)

        def body() -> Any:
            if options.converted:
                result = attempt.call_mapped(call, not options.on_copies, bool(options.first))
            else:
                result = call()
            if options.first and options.first.revoke_writes(level.written):
                level.split("it has repeated a write of the first run's", "")
            if options.records:
                level.split("its random numbers have been recorded", "")
            if options.on_copies and level.has_written:
                reason = "the function writes to an argument or an outside tensor"
                level.split(reason, "Write to a clone(), and return that")
            return result

        try:
            result = level.run(body, (), {})
        except BaseException as error:
            # What a function has changed before it raises stays changed.
            is_own = isinstance(error, Exception) and not (
                attempt.has_diverged or level.refused_memory
            )
            attempt.keep() if is_own else attempt.discard()
            raise
        finally:
            self.report = RunReport(attempt.has_diverged, attempt.hit_unconvertible)
        attempt.discard() if options.first and level.batch_size == 1 else attempt.keep()
        if is_outermost:
            if verdict := cost.verdict():
                self.report = self.report._replace(loss=loops.Event("split", *verdict))
            for site, (count, seconds) in (cost.rejoined or {}).items():
                cause = "the examples take different paths"
                event = loops.Event("split", cause, site, "They rejoin", rejoined=count)
                loops.report(event, seconds)
        return result

    def run_alone(self, leaves: list[Any], seeds: C.Seeds | None) -> Outputs:
        """Runs the function on one example as it is. The outputs have no batch dimension."""
        args, func = trees.unflatten(self.structure, leaves), entry.converted(self.func)
        if seeds is not None:
            self.generators = self.generators or draws.States()
            self.generators.rewind()
        may_draw = self.randomness != "error"
        return self.flatten_result(C.run_alone(may_draw, seeds, func, args, self.kwargs))

    def flatten_result(self, result: Any) -> Outputs:
        dims = self.out_dims
        if type(result) is Tensor and type(dims) is int:
            return Outputs([result], [dims], None)
        if isinstance(result, Tensor) and isinstance(dims, tuple) and len(dims) == 1:
            dims = dims[0]
        try:
            outputs = Outputs(*trees.flatten_beside(result, dims))
            if Lazy in map(type, outputs.leaves):
                outputs = Outputs(*trees.flatten_beside(result := built(result), dims))
            outputs.structure = trees.with_rank_changed(1, result, outputs.structure, outputs.dims)
            return outputs
        except trees.Mismatch as error:
            raise errors.ValueError(
                f"vmap: out_dims{error.path} {error}. It must mirror what the function returns, "
                "with an int or None for each tensor or container."
            ) from None


def _first_row(rows: Tensor) -> Tensor:
    if type(rows) is Tensor or rows.is_nested:
        return rows[:1]
    # A gradient that is kept as factors would be built for a view of it.
    return rows.index_select(0, torch.zeros(1, dtype=torch.int64, device=rows.device))


def _wrap(level: C.VmapLevel, dim: int, tensor: Tensor) -> Tensor:
    return level.wrap_input(tensor, dim)


def _stacked(level: C.VmapLevel, result: Tensor) -> Tensor:
    """Gives a batch dimension to a result that all examples share, or that is of a subclass."""
    value, batched = level.peel(result)
    if not batched:
        if examples := subclasses.examples_within(level, value):
            return torch.stack(examples)
        # A copy, as `stack` makes: writing to one row must not change the others.
        value = _repeated(value, level.batch_size)
    return subclasses.like(result, value, lambda attribute: level.peel(attribute)[0])


def _repeated(value: Tensor, size: int) -> Tensor:
    if value.layout is not torch.strided:
        return torch.stack([value] * size)
    return value.expand(size, *value.shape).clone(memory_format=torch.contiguous_format)


def _shared(level: C.VmapLevel, tree: Any, outputs: Outputs, position: int) -> Any:
    def peel(tensor: Tensor) -> Tensor:
        value, batched = level.peel(tensor)
        if batched:
            raise errors.ValueError(
                f"vmap: out_dims is None for {trees.paths(outputs.structure, 'output')[position]}, "
                "but it depends on the mapped inputs. Give it a dimension in out_dims."
            )
        return subclasses.like(tensor, value, peel)

    return trees.map_tensors(peel, tree)


def _divergence(
    level: C.VmapLevel, error: BaseException, options: RunOptions | None, report: RunReport
) -> Divergence | None:
    """None if `error` is simply the function's, or another level's signal."""
    keys = places = None
    raised = False
    if (split := level.take_split()) is not None:
        keys, places, reason, advice, site = split
    elif level.refused_memory and isinstance(error, RuntimeError):
        reason, advice = "a tensor's memory is read directly", "Use torch operators on it"
    elif options and _is_suspect(error, report) and not level.irreversible_write:
        reason = f"{type(error).__name__} is raised after the examples have parted"
        advice, raised = "Give that line the same kinds of value in every example", True
    else:
        return None
    event = loops.Event("split", reason, site if split else _site_of(error), advice)
    if level.batch_size == 0:
        raise RuntimeError(f"vmap: {event.problem()}. But the batch is empty.") from None
    collectives.check_rerun(level, event.problem())
    if level.irreversible_write and not (options and options.on_copies):
        raise RuntimeError(
            f"vmap: {event.problem()}. But {level.irreversible_write} has already changed an input "
            "or a tensor from outside the function, in a way that cannot be undone under a tracer "
            "or an enclosing derivative. Write to a clone(), or write after that line."
        ) from None
    return Divergence(keys, places, event, level, raised)


def _is_suspect(error: BaseException, report: RunReport) -> bool:
    """Whether the function as written might not have raised it."""
    is_error = isinstance(error, Exception) and not isinstance(error, StopRecomputation)
    return is_error and report.has_diverged


def _site_of(error: BaseException) -> call_site.CallSite:
    traceback = error.__traceback__
    while traceback and traceback.tb_next:
        traceback = traceback.tb_next
    return call_site.find(traceback.tb_frame if traceback else None)
