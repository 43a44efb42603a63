"""Results that record no graph, and are computed again if someone differentiates them.

It is a checkpoint that finds its own inputs. Those that the function captured are read from the
graph of its forward pass, which is then dropped.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torchext import _torch
from torchext.amp.region import bind
from torchext.core import rerun, trees
from torchext.core.native import C
from torchext.gradients.factors.norms import is_transformed, total_norms
from torchext.transforms.batching.loops import loop_fallback


def may_postpone() -> bool:
    """Whether only a later, ordinary backward pass could differentiate what is computed here."""
    return not (is_transformed() or _torch.is_in_dual_level() or C.saved_tensor_hook_count())


class Replay:
    """Captures the state that a run starts in, so that it can be repeated for a backward pass."""

    def __init__(self, name: str, arguments: Any, draws: bool) -> None:
        self._name = name
        self._since = _torch.next_sequence_nr()
        self._arguments = trees.tensors_in(arguments)
        self._versions = _versions(self._arguments)
        generators = rerun.generators(self._arguments) if draws else None
        # The first run has already reported any loop.
        no_warnings = partial(loop_fallback, "allow")
        self._states = torch.enable_grad, generators, rerun.parameters(), no_warnings
        # The tensors that take gradients.
        self.inputs = C.graph_inputs(self._arguments, self._since)

    def detached(self, results: Any) -> Any:
        """Detaches `results`, after adding the inputs of their graph to `self.inputs`."""
        roots = [x for x in trees.tensors_in(results) if x.requires_grad]
        if not roots:
            return results
        self.inputs = C.graph_inputs(self.inputs + roots, self._since)
        return trees.map_tensors(Tensor.detach, results)

    def bind(self, run: Callable[..., Any]) -> Callable[..., Any]:
        """Binds `run` to the captured state, and to the current autocast region."""
        watched = self._arguments + self.inputs
        versions = self._versions + _versions(self.inputs)
        bound = rerun.bind(bind(run), *self._states)

        def again(*args: Any) -> Any:
            if _versions(watched) != versions:
                reason = "an argument, or a tensor that it uses, has been written to"
                raise _cannot_repeat(self._name, reason)
            return bound(*args)

        return lambda *args: C.run_in_frame(None, again, args)

    def check_losses(self, first: Tensor, second: Tensor) -> None:
        if not _agree(first, second, torch.promote_types(first.dtype, torch.float32)):
            raise _cannot_repeat(self._name, "it now returns other losses")


def check_norms(name: str, first: list[Tensor], second: list[Tensor]) -> None:
    """Raises if two runs' gradient norms differ. A changed hook does not show in the losses."""

    def check() -> None:
        # The two runs reach them by different routes, in whatever precision `func` chose.
        if first and not _agree(total_norms(first), total_norms(second), torch.bfloat16):
            raise _cannot_repeat(name, "it now has other gradients")

    with torch.no_grad():
        C.run_in_frame(None, check, ())


def _agree(first: Tensor, second: Tensor, precision: torch.dtype) -> bool:
    tolerance = torch.finfo(precision).eps ** 0.5
    scale = first.nan_to_num(0, 0, 0).abs().mean().item() if len(first) else 0
    return torch.allclose(second, first, tolerance, tolerance * scale, equal_nan=True)


def _versions(tensors: Sequence[Tensor]) -> list[int]:
    return [0 if x.is_inference() else _torch.version_of(x) for x in tensors]


def _cannot_repeat(name: str, reason: str) -> RuntimeError:
    return RuntimeError(
        f"{name}: to differentiate its result, func must run again, but {reason}. Call backward "
        "before that changes, or differentiate with torchext.grad, which runs func once."
    )


def with_history(name: str, results: Any, again: Callable[[], Any], inputs: list[Tensor]) -> Any:
    """`results`, differentiable by `inputs`. `again` returns the same, with their real history."""
    versions = _versions(inputs)

    def checked() -> Any:
        # Those that take no gradient count too.
        if _versions(inputs) != versions:
            raise _cannot_repeat(name, "one of its inputs has been written to")
        return again()

    # `cut_at_inputs` needs each edge only once.
    ends = C.graph_inputs(inputs, _torch.next_sequence_nr())
    outputs = iter(_Recomputed.apply(name, trees.tensors_in(results), checked, *ends))
    return trees.map_tensors(lambda _: next(outputs), results)


class _Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, name: str, results: list[Tensor], again: Callable[[], Any], *inputs: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.name, ctx.again, ctx.inputs = name, again, inputs
        ctx.set_materialize_grads(False)
        # Autograd forbids writing to a view that a Function returns.
        return tuple(x.detach() for x in results)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> Any:
        def repeat() -> list[Tensor]:
            with torch.enable_grad():
                # Each result gets a node of its own, in case it is one of the inputs.
                return [x.clone() for x in trees.tensors_in(ctx.again())]

        results = zip(C.run_in_frame(None, repeat, ()), cotangents)
        pairs = [(x, seed) for x, seed in results if seed is not None and x.requires_grad]
        if not pairs:
            return None, None, None, *[None] * len(ctx.inputs)
        roots, seeds = map(list, zip(*pairs))
        ends = C.run_in_frame(None, C.cut_at_inputs, (roots, ctx.inputs))
        if ends is None:
            raise _cannot_repeat(ctx.name, "it now uses another tensor that requires grad")
        create_graph = torch.is_grad_enabled()
        grads = torch.autograd.grad(roots, ends, seeds, True, create_graph, allow_unused=True)
        return None, None, None, *grads
