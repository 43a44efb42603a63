"""Results that record no graph, and are computed again if someone differentiates them.

It is a checkpoint that finds its own inputs. Those that the function captured are read from the
graph of its forward pass, which is then dropped.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchext import _torch
from torchext.amp.region import bind
from torchext.core import rerun, trees
from torchext.core.native import C
from torchext.gradients.factors.norms import is_watched, total_norms
from torchext.transforms.batching.loops import loop_fallback


def may_postpone() -> bool:
    """Whether only plain reverse mode could differentiate what is computed here, and later."""
    return not (is_watched() or _torch.is_in_dual_level() or C.saved_tensor_hook_count())


def _quietly() -> loop_fallback:
    return loop_fallback("allow")


class Replay:
    """What a run depends on, beyond its function: taken before it, to repeat it afterwards."""

    def __init__(self, name: str, arguments: Any, draws: bool) -> None:
        self._name = name
        self._since = _torch.next_sequence_nr()
        self._arguments = trees.tensors_in(arguments)
        self._versions = _versions(self._arguments)
        generators = rerun.generators(self._arguments) if draws else None
        self._states = torch.enable_grad, generators, rerun.parameters(), _quietly
        # The tensors that take gradients.
        self.inputs = C.graph_inputs(self._arguments, self._since)

    def cut(self, results: Any) -> Any:
        """`results` without their history, whose inputs are noted."""
        roots = [x for x in trees.tensors_in(results) if x.requires_grad]
        if not roots:
            return results
        self.inputs = C.graph_inputs(self.inputs + roots, self._since)
        return trees.map_tensors(Tensor.detach, results)

    def later(self, run: Callable[[], Any]) -> Callable[[], Any]:
        """`run`, in the state that this one began in. Call it in the same autocast region."""
        watched = self._arguments + self.inputs
        versions = self._versions + _versions(self.inputs)
        bound = rerun.bind(bind(run), *self._states)

        def again() -> Any:
            if _versions(watched) != versions:
                raise self.error("an argument, or a tensor that it uses, has been written to")
            return bound()

        return lambda: C.run_in_frame(None, again, ())

    def check(self, first: Tensor, second: Tensor) -> None:
        """Raises unless both runs gave the same losses."""
        if not _agree(first, second, torch.promote_types(first.dtype, torch.float32)):
            raise self.error("it now returns other losses")

    def error(self, reason: str) -> RuntimeError:
        return _cannot_repeat(self._name, reason)


def check_norms(name: str, first: list[Tensor], second: list[Tensor]) -> None:
    """A change that only a backward pass reads, such as a hook's scale, leaves the losses alone."""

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
    leaves, structure = trees.flatten(results)
    places = [i for i, x in enumerate(leaves) if isinstance(x, Tensor)]
    versions = _versions(inputs)

    def checked() -> Any:
        # Those that take no gradient count too.
        if _versions(inputs) != versions:
            raise _cannot_repeat(name, "one of its inputs has been written to")
        return again()

    # Each edge once, as a cut needs.
    ends = C.graph_inputs(inputs, _torch.next_sequence_nr())
    tied = _Recomputed.apply(name, [leaves[i] for i in places], checked, *ends)
    for i, tensor in zip(places, tied):
        leaves[i] = tensor
    return trees.unflatten(structure, leaves)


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
