"""`vmap(fuse=True)`: runs a function as a kernel, or else each of its loops. See Note [Fusing]."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from torchext.control.fused import calls, entry, py_builtins
from torchext.control.fused.flow import Flow
from torchext.control.fused.parts import Fuser
from torchext.control.fused.program import Plan, Unfusable, Unfused
from torchext.core import call_site, trees
from torchext.core.native import C
from torchext.core.transformed import innermost_function
from torchext.transforms import control_flow, forward, reverse
from torchext.transforms.batching import history, loops, ragged, regroup, slicing
from torchext.transforms.batching.batch import Batch, Outputs

_PASSED_ON = bool, int, float, str, type(None)


def run(batch: Batch, chunk_size: int | None, mapping: Callable[..., Any]) -> Any:
    """`mapping` is `vmap`."""
    try:
        outputs, flow = _as_a_whole(batch, chunk_size, mapping)
    except entry.Refusal as refusal:
        site, reason = refusal.site, refusal.reason
    else:
        if loops.settings().observers:
            sites = [site for site in flow.loops if not call_site.is_in_library(site[0])]
            _report(dict.fromkeys(sites or [flow.site], ""))
        return outputs.placed()
    if batch.is_ragged:
        _report({site: reason})
        return ragged.run(batch)
    batch.fuser = Fuser()
    result = regroup.run(batch, chunk_size)
    own = batch.fuser.reasons
    history.note_fusing(batch.func, "" in own.values())
    is_known = any(not x or x.startswith(reason) for x in own.values())
    _report(own if is_known else {site: reason} | own)
    return result


def _report(reasons: dict[call_site.CallSite, str]) -> None:
    for site, reason in reasons.items():
        loops.report(loops.Event("fusing", reason, site, ""), 0)


def _as_a_whole(batch: Batch, chunk_size: int | None, mapping: Any) -> tuple[Outputs, Flow]:
    def call(function: Any, leaves: list[Any]) -> Any:
        return function(*trees.unflatten(batch.structure, leaves), **batch.kwargs)

    def record(flow: Flow) -> Outputs:
        pairs = zip(batch.leaves, batch.dims)
        inputs = [x if dim is None else entry.example_of(flow, x, dim) for x, dim in pairs]
        with flow:
            result = call(calls.callee(batch.func), inputs)
        leaves, structure = trees.flatten(result)
        dims = batch.flatten_result(trees.unflatten(structure, [None] * len(leaves))).dims
        if None in dims or not all(isinstance(x, Tensor) or type(x) in _PASSED_ON for x in leaves):
            raise Unfusable("it returns a number that differs, an object, or an unmapped output")
        if chunk_size and any(type(step) is Unfused for step in flow.steps):
            raise Unfusable("it has chunk_size, and an operator that is not fused")
        leaves = [entry.stored(flow, x) if isinstance(x, Tensor) else x for x in leaves]
        return Outputs(leaves, dims, structure)

    def attempt(plan: Plan) -> tuple[Outputs, Flow]:
        flow, outputs = entry.record(partial(Flow, plan, batch.randomness != "error"), record)
        try:
            entry.run(flow, batch.size, draws, mapping)
            leaves = [entry.rows_of(flow, *x) if type(x) is tuple else x for x in outputs.leaves]
        finally:
            flow.release()
        return Outputs(leaves, outputs.dims, outputs.structure), flow

    is_odd = batch.has_lazy or batch.is_ragged or not batch.size
    odd = "its batch is lazy, nested or empty" if is_odd else ""
    if reason := entry.obstacle(C.current_frame() is not None) or odd:
        raise entry.Refusal(reason, call_site.find())
    function, draws = innermost_function(batch.func), entry.Draws(batch.randomness == "different")
    try:
        return entry.planned(getattr(function, "__code__", type(function)), attempt)
    except entry.Failure as error:
        failure = error
    if failure.flow.has_drawn:
        raise failure.error
    if not failure.flow.has_handlers:
        # By itself it raises the loop's own error, unless Python can do what the kernel cannot.
        call(batch.func, next(slicing.singles(batch, [failure.example], keep_dim=False)))
    reason = f"example {failure.example} catches an error, or has a number that only Python can"
    raise entry.Refusal(reason, failure.flow.site)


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
