"""`per_example`: each example's gradient, and their clipped sum, from an ordinary training loop."""

import dataclasses
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeVar, get_args

import torch
from torch import Tensor, nn

from torchext import _torch
from torchext._torch import modules
from torchext._torch.modules import Slot
from torchext.core import errors, swaps, trees
from torchext.core.compiler import eagerly, inline_only
from torchext.core.forwards import ForwardWrapper, check_module
from torchext.core.native import C
from torchext.core.scopes import check_choice
from torchext.core.transformed import describe
from torchext.gradients import bound
from torchext.gradients.clipping import ClippedSum, bounds_for, checked_bounds
from torchext.gradients.collecting import Collector
from torchext.gradients.example_grads import ExampleGrads
from torchext.gradients.factors.param_grads import ParamGrads
from torchext.gradients.pullbacks import Pullbacks
from torchext.gradients.rows import Rows, agreed, check_in_dims
from torchext.gradients.runs import Outcome
from torchext.transforms.batching.joining import Examples

M = TypeVar("M", bound=nn.Module)
Reduction = Literal["mean", "sum"]


def per_example(
    module: M,
    max_norm: Any = None,
    *,
    observe: Callable[[ExampleGrads], Any] | None = None,
    in_dims: Any = 0,
    loss_reduction: Reduction = "mean",
    scaler: torch.amp.GradScaler | None = None,
) -> M:
    """Gives each backward pass through `module` the gradient of each example, and returns it.

    While gradients are enabled, a call runs each row of its batch as a batch of one, under `vmap`.
    The class, the state dict and the signature of `forward` stay as they are.

    Args:
        max_norm: `.grad` gains the sum of the examples' gradients, each of L2 norm at most this,
            and not the ordinary gradient. It is as for `clipped_grad`, with parameters by name.
        observe: Is called in each backward pass with the `ExampleGrads`, before any clipping.
        in_dims: The dimension of the rows. Or a tuple for the positional arguments, or a dict by
            their names, with None for one that all rows share. Those left out have 0.
        loss_reduction: Whether the loss is the `"mean"` or the `"sum"` of the examples' losses. An
            output with no dimensions, such as the module's own loss, is reduced in that way.
        scaler: The `GradScaler` that scales the loss. `.grad` is scaled too, as it expects.
    """
    check_module("per_example", module)
    check_choice("per_example", "loss_reduction", loss_reduction, get_args(Reduction))
    if not (observe is None or callable(observe)):
        raise errors.TypeError(
            f"per_example: observe must be a function or None, but is {describe(observe)}"
        )
    if not (scaler is None or isinstance(scaler, torch.amp.GradScaler)):
        raise errors.TypeError(
            f"per_example: scaler must be a torch.amp.GradScaler or None, but is {describe(scaler)}"
        )
    # Each rank runs its own examples, and DDP reduces what they leave.
    inner = module.module if isinstance(module, nn.parallel.DistributedDataParallel) else module
    check_in_dims(in_dims, inner.forward)
    bounds = None if max_norm is None else checked_bounds("per_example", max_norm)
    _PerExampleForward(inner, _Settings(bounds, observe, in_dims, loss_reduction, scaler))
    return module


@dataclasses.dataclass(frozen=True)
class _Settings:
    max_norm: Any
    observe: Callable[[ExampleGrads], Any] | None
    in_dims: Any
    reduction: str
    scaler: Any

    @property
    def clips(self) -> bool:
        return self.max_norm is not None


class _PerExampleForward(ForwardWrapper):
    def __init__(self, module: nn.Module, settings: _Settings) -> None:
        super().__init__(module)
        self.settings = settings
        # Of the latest call outside a backward pass. A reentrant checkpoint repeats it inside one.
        self._ranks = 1
        # For a copy, whose module is still empty when it gets its state.
        self._guarded = dict(module.named_parameters())
        self.__setstate__({})

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        for name, parameter in self._guarded.items():
            bound.guard(name, parameter) if self.settings.clips else bound.release(parameter)

    @inline_only
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.is_grad_enabled():
            return self._with_gradients(args, kwargs)
        if not torch.compiler.is_compiling():
            self._ranks = modules.ranks_averaging(self.module)
        return self._forward(*args, **kwargs)

    @eagerly
    def _with_gradients(self, args: Any, kwargs: dict[str, Any]) -> Any:
        slots: dict[str, Slot] = {}
        modules.find_slots(self.module, "", slots)
        # A transform takes its own derivatives.
        if C.current_frame() or not any(x.requires_grad for _, _, x in slots.values()):
            return self._forward(*args, **kwargs)
        rows = Rows(self._forward, self.settings.in_dims, args, kwargs)
        if _recomputing_pass() < 0:
            self._ranks = modules.ranks_averaging(self.module)
        return _Call(self.module, self.settings, slots, rows, self._ranks).run(self._forward)


# For each module: the latest backward pass that has clipped its gradients.
_last_passes: weakref.WeakKeyDictionary[nn.Module, int] = weakref.WeakKeyDictionary()


class _Call:
    """One forward pass, and the backward passes through it."""

    def __init__(
        self, module: nn.Module, settings: _Settings, slots: dict[str, Slot], rows: Rows, ranks: int
    ) -> None:
        self._module, self._settings, self._rows = module, settings, rows
        self._slots = [slot for slot in slots.values() if slot[2].requires_grad]
        self._constants = {name: slot for name, slot in slots.items() if not slot[2].requires_grad}
        names = {id(x): name for name, (_, _, x) in reversed(slots.items())}
        self._params = {names[id(x)]: x for _, _, x in self._slots}
        self._structure = trees.flatten(self._params)[1]
        _check_can_run(module, self._params)
        if settings.clips:
            bound.check_module(module, self._params)
            self._bounds = bounds_for("per_example", settings.max_norm, self._structure)
        # DDP averages what the ranks leave, and the clipped sum is over all their examples.
        self._ranks = ranks
        # Under a reentrant checkpoint, this is the pass that the user has started.
        self._outer_pass = _recomputing_pass()
        self._has_clipped = False
        self.sums: Sequence[Tensor | None] = ()

    def run(self, forward: Callable[..., Any]) -> Any:
        rows, params = self._rows, list(self._params.values())
        versions = {name: _version(x) for name, (_, _, x) in self._constants.items()}
        self.pullbacks = made = Pullbacks(
            "per_example", forward, self._invoke, params, rows.tensors, rows.dims
        )
        self._check_buffers(versions, made.has_read)
        self._check_captured(vars(made).pop("captured"))
        scalars = [x.detach() for x in made.outputs if x.dim() == 1 and x.is_floating_point()]
        self._losses = scalars[0].clone() if scalars else None
        token = _ToParameters.apply(self, *params)
        outputs = _ThroughExamples.apply(self, token, *rows.tensors, *made.outputs)
        stacked, leaves = dict(zip(made.places, outputs)), []
        for i, column in enumerate(vars(made).pop("columns")):
            path = lambda i=i: trees.paths(made.structure, "output")[i]  # noqa: E731
            if i in stacked:
                leaves.append(rows.joined(stacked[i], self._settings.reduction, path))
            else:
                leaves.append(agreed(column, path))
        del self._rows
        return trees.unflatten(made.structure, leaves)

    def _invoke(
        self, forward: Callable[..., Any], params: Sequence[Tensor], tensors: Sequence[Tensor]
    ) -> Any:
        own = dict(zip(map(id, self._params.values()), params))
        with swaps.swapped([(table, key, own[id(x)]) for table, key, x in self._slots]):
            return self._rows.call(forward, tensors)

    def _check_buffers(self, versions: dict[str, int], has_read: bool) -> None:
        for name, (table, key, old) in self._constants.items():
            if (now := table.get(key)) is old and _version(old) == versions[name]:
                continue
            if has_read or (isinstance(now, Tensor) and C.mapping_level(now)):
                swaps.assign(self._constants.values())
                raise RuntimeError(
                    f"per_example: the module sets its buffer {name} from its batch, through which "
                    "one example would reach the others. Update it outside forward."
                )

    def _check_captured(self, captured: list[Tensor]) -> None:
        is_watched = self._settings.clips or self._settings.observe
        reached = set(map(id, C.leaves_behind(captured) if is_watched else ()))
        for name in (name for name, x in self._params.items() if id(x) in reached):
            raise RuntimeError(
                f"per_example: forward uses {name} through another reference, or a tensor that was "
                "computed from it beforehand, as by the module's own hook. Read it from the module "
                "in forward, or wrap that module in an nn.Sequential."
            )

    def backward(self, cotangents: Sequence[Tensor | None], wants_parameters: bool) -> Any:
        """Leaves the parameters' gradients in `sums`, and returns those of the arguments."""
        settings, made = self._settings, self.pullbacks
        if torch.is_grad_enabled():
            raise RuntimeError(
                "per_example: a backward pass with create_graph=True is not possible. For a "
                "penalty on a gradient, take it with torchext.grad inside forward."
            )
        if not wants_parameters:
            return made.pull_back(cotangents, None, _torch.keeps_graph())
        params = made.params
        loss_scale = (
            settings.scaler.scale(params[0].new_ones((), dtype=torch.float32))
            if settings.scaler
            else 1
        )
        # What takes an example's part of the loss's gradient to that of its own loss.
        scale = (made.size if settings.reduction == "mean" else 1) / loss_scale
        clipped = self._start_clipping(loss_scale) if settings.clips else None
        totals: list[Tensor] = []
        observed: list[ParamGrads] = []

        def consume(grads: list[ParamGrads], examples: Examples | None) -> None:
            if not clipped:
                ones = torch.ones(grads[0].count, device=grads[0].device)
                parts = [grad.weighted_sum(ones) for grad in grads]
                totals[:] = map(torch.add, totals, parts) if totals else parts
            grads[:] = [dataclasses.replace(grad, scale=scale) for grad in grads]
            observed.extend(grads if settings.observe else ())
            if clipped:
                clipped.add(grads, examples)

        collector = Collector(params, made.size, consume, streaming=not settings.observe)
        if not made.size:
            collector.add((), [None] * len(params))
        of_arguments = made.pull_back(cotangents, collector, _torch.keeps_graph())
        if settings.observe:
            settings.observe(self._example_grads(observed))
        if clipped:
            # Whether a `.grad` is None must not tell of the examples.
            self.sums = list(map(bound.mark, clipped.sums()))
        else:
            used = [is_used or not made.size for is_used in collector.is_used]
            self.sums = [x.to(p.dtype) if u else None for x, p, u in zip(totals, params, used)]
        return of_arguments

    def _start_clipping(self, loss_scale: Any) -> ClippedSum:
        present = self._outer_pass if self._outer_pass >= 0 else _torch.current_graph_task_id()
        if self._has_clipped:
            raise bound.broken(
                "a second backward pass goes through one call", "Add the losses up first"
            )
        if _last_passes.get(self._module) == present:
            raise bound.broken(
                "one loss has two calls of the module",
                "Make one call, whose forward takes both inputs",
            )
        self._has_clipped, _last_passes[self._module] = True, present
        return ClippedSum(self._bounds, "propagate", gain=loss_scale * self._ranks)

    def _example_grads(self, grads: list[ParamGrads]) -> ExampleGrads:
        unknown = torch.full((grads[0].count,), torch.nan, device=grads[0].device)
        losses = unknown if self._losses is None else self._losses
        return ExampleGrads(grads, self._structure, Outcome(losses, None, []))


def _recomputing_pass() -> int:
    """The pass in which a Function's backward, such as a checkpoint's, is running; or else -1."""
    is_in_function = isinstance(_torch.current_node(), torch.autograd.function.BackwardCFunction)
    return _torch.current_graph_task_id() if is_in_function else -1


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else _torch.version_of(tensor)


def _check_can_run(module: nn.Module, params: dict[str, Tensor]) -> None:
    for name, parameter in params.items():
        if nn.parameter.is_lazy(parameter):
            raise RuntimeError(
                f"per_example: {name} has no shape yet. Call the module once under torch.no_grad()."
            )
    for name, each in module.named_modules():
        if each.training and getattr(each, "track_running_stats", False):
            raise RuntimeError(
                f"per_example: {name or 'the module'} updates running statistics, through which "
                "one example would reach the others. Use GroupNorm, or call its eval()."
            )


class _ToParameters(torch.autograd.Function):
    """A node of its own, so that a pass which wants no parameter's gradient leaves it out."""

    @staticmethod
    def forward(ctx: Any, call: _Call, *params: Tensor) -> Tensor:
        ctx.call = call
        return torch.zeros((), device=params[0].device)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> Any:
        sums, ctx.call.sums = ctx.call.sums, ()
        return None, *sums


class _ThroughExamples(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _Call, token: Tensor, *_: Tensor) -> tuple[Tensor, ...]:
        """The rest are the arguments, and then the outputs with the history of what is captured."""
        ctx.call, ctx.token = call, token
        ctx.set_materialize_grads(False)
        outputs = call.pullbacks.take_outputs()
        constants = (x for x, has in zip(outputs, call.pullbacks.has_history) if not has)
        ctx.mark_non_differentiable(*constants)
        return tuple(outputs)

    @staticmethod
    @eagerly
    def backward(ctx: Any, *cotangents: Tensor | None) -> Any:
        of_arguments = ctx.call.backward(cotangents, _torch.will_execute(ctx.token.grad_fn))
        needs = ctx.needs_input_grad[-len(cotangents) :]
        captured = (x if is_needed else None for x, is_needed in zip(cotangents, needs))
        return None, ctx.token.detach(), *of_arguments, *captured
