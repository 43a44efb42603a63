"""`vmap(fuse=True)`: runs a batch as a kernel if it can. See Note [Fusing]."""

import time
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

from torchext import _torch
from torchext.control.fused import calls, entry, py_builtins
from torchext.control.fused.program import Plan
from torchext.core import call_site, trees
from torchext.core.native import C
from torchext.core.transformed import innermost_function
from torchext.transforms import control_flow, forward, reverse
from torchext.transforms.batching import loops, slicing
from torchext.transforms.batching.batch import Batch, Outputs

# By the function's code. A call takes its plan out, so that no other thread changes it.
_plans: weakref.WeakKeyDictionary[Any, Plan] = weakref.WeakKeyDictionary()


def run(batch: Batch, mapping: Callable[..., Any]) -> Outputs | None:
    """None if the batch is to run unfused."""
    started = time.perf_counter()
    function = innermost_function(batch.func)
    code = getattr(function, "__code__", type(function))
    try:
        if reason := _obstacle(batch):
            raise entry.Refusal(reason, call_site.find())
        outputs, sites = _run(batch, code, entry.Draws(batch.randomness == "different"), mapping)
    except entry.Refusal as refusal:
        event = loops.Event("unfused", refusal.reason, refusal.site, "", started)
        return loops.conclude(event)  # type: ignore[func-returns-value]
    for site in dict.fromkeys(sites or [call_site.find()]) if loops.settings().observers else ():
        loops.report(loops.Event("fused", "", site, ""), 0)
    return outputs


def _obstacle(batch: Batch) -> str:
    if (
        C.current_frame()
        or _torch.is_traced()
        or _torch.is_in_functorch()
        or _torch.is_in_dual_level()
    ):
        return "it is inside another transform or a tracer"
    if _torch.is_any_autocast_enabled():
        return "autocast is on"
    if batch.has_lazy or batch.is_ragged or not batch.size:
        return "its batch is lazy, nested or empty"
    return ""


def _run(
    batch: Batch, code: Any, draws: entry.Draws, mapping: Callable[..., Any]
) -> tuple[Outputs, list[Any]]:
    def call(callee: Any, leaves: list[Any]) -> Any:
        return callee(batch.func)(*trees.unflatten(batch.structure, leaves), **batch.kwargs)

    earlier, record = _plans.pop(code, None), None
    plan = earlier or Plan()
    try:
        record = entry.record(call, batch.leaves, batch.dims, plan, batch.randomness != "error")
        result = trees.unflatten(record.structure, [None] * len(record.leaves))
        dims = batch.flatten_result(result).dims
        if None in dims:
            raise entry.Refusal("an output is not mapped", call_site.find())
        leaves = entry.run(record, batch.size, draws, mapping)
        _plans[code] = plan
        return Outputs(leaves, dims, record.structure), record.flow.loops
    except (entry.Refusal, entry.Failure) as error:
        failure = error
    # What an earlier call has taught may no longer be so.
    if earlier and (type(failure) is entry.Refusal or plan.raising):
        _plans.pop(code, None)
        return _run(batch, code, draws, mapping)
    if type(failure) is not entry.Failure or record is None:
        raise failure
    if record.flow.has_drawn:
        raise failure.error
    if not record.flow.has_handlers:
        # By itself it raises the loop's own error, unless Python can do what the kernel cannot.
        leaves = next(slicing.singles(batch, [failure.example], keep_dim=False))
        call(lambda function: function, leaves)
    reason = f"example {failure.example} catches an error, or has a number that only Python can"
    raise entry.Refusal(reason, (record.flow.loops or [call_site.find()])[0])


def _with_converted(transform: Any, func: Any, /, *args: Any, **kwargs: Any) -> Any:
    return calls.opaque(transform, calls.callee(func), *args, **kwargs)


def _vjp(*args: Any, **kwargs: Any) -> Any:
    output, pull_back, *aux = _with_converted(reverse.vjp, *args, **kwargs)
    return output, partial(calls.opaque, pull_back), *aux


def add_overloads(*constructors: Any) -> None:
    """`constructors` only make a `Transformed`."""
    calls.OVERLOADS |= {x: x for x in (*constructors, calls.opaque)}
    calls.OVERLOADS |= {reverse.vjp: _vjp, forward.jvp: partial(_with_converted, forward.jvp)}
    for name in ("cond", "while_loop"):
        calls.OVERLOADS[getattr(control_flow, name)] = calls.converting(getattr(py_builtins, name))
