"""Records a function until its plan settles, finds its kernel, and runs that."""

import functools
import struct
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

from torchext import _torch
from torchext.control.fused import cpu, cuda, operators, program, runtime, source  # noqa: F401
from torchext.control.fused.flow import Branch, Flow, Loop
from torchext.control.fused.program import Buffer, Compute, Plan, Replan, Unfusable, Unfused, View
from torchext.control.fused.recording import thread, traced
from torchext.core import call_site, errors, trees

T = TypeVar("T")
F = TypeVar("F", bound=Flow)

# Each teaches the plan one thing.
_MOST_RECORDINGS = 100

# By a function's code. A call takes its plan out, so that no other thread changes it.
_plans: weakref.WeakKeyDictionary[Any, Plan] = weakref.WeakKeyDictionary()


class Refusal(Exception):
    def __init__(self, reason: str, site: call_site.CallSite) -> None:
        self.reason, self.site = reason, site


class Failure(Exception):
    """An example has stopped the kernel. `error` stands for what a loop raises for it."""

    def __init__(self, flow: Flow, example: int, error: Exception) -> None:
        self.flow, self.example, self.error = flow, example, error


@dataclass
class Draws:
    are_apart: bool
    # One for the whole call: a second try with another would favour the draws that do not fail.
    seed: Tensor | None = None


class _ZeroDivision(ZeroDivisionError, RuntimeError):
    """Python raises the first, and torch the second."""


def obstacle(is_transformed: bool) -> str:
    """What on this thread keeps any function from being fused."""
    if (
        is_transformed
        or _torch.is_traced()
        or _torch.is_in_functorch()
        or _torch.is_in_dual_level()
    ):
        return "it is inside another transform or a tracer"
    return "autocast is on" if _torch.is_any_autocast_enabled() else ""


def planned(code: Any, attempt: Callable[[Plan], T]) -> T:
    """Tries the last call's plan, and then a new one: what that has learnt may no longer be so."""
    if plan := _plans.pop(code, None):
        try:
            result = attempt(plan)
        except (Refusal, Failure) as error:
            if type(error) is Failure and not plan.raising:
                raise
            plan = None
    if plan is None:
        result = attempt(plan := Plan())
    _plans[code] = plan
    return result


# ---- Recording


def record(start: Callable[[], F], body: Callable[[F], T]) -> tuple[F, T]:
    first: tuple[str, call_site.CallSite] | None = None
    outer, grad_mode = thread.recording, torch.is_grad_enabled()
    for _ in range(_MOST_RECORDINGS):
        thread.recording = flow = start()
        try:
            result = body(flow)
            _check(flow, grad_mode)
            return flow, result
        except Replan:
            flow.release()
        except (Unfusable, Exception) as error:
            flow.release()
            if _leaves_out_the_branch(flow, error):
                continue
            first = first or (_reason(error), _site(error, flow))
            if not _unrolls_a_loop(flow):
                break
        finally:
            thread.recording = outer
            torch.set_grad_enabled(grad_mode)
    raise Refusal(*first or ("its loops do not settle on types", flow.site))


def example_of(flow: Flow, batch: Tensor, dim: int) -> Tensor:
    rows = batch.detach().movedim(dim, 0) if dim or batch.requires_grad else batch
    if not rows.is_contiguous():
        flow.has_relaid |= not rows[0].is_contiguous()
    example = traced(flow.given("mapped", rows.contiguous(), skipped=1), batch.device)
    return example.requires_grad_() if batch.requires_grad else example


def stored(flow: Flow, tensor: Tensor) -> tuple[View, torch.device]:
    if tensor.requires_grad:
        raise Unfusable("a derivative is needed through it")
    return kept(flow, flow.view_of(tensor)), tensor.device


def kept(flow: Flow, view: View) -> View:
    """A copy that outlasts the kernel, for `rows_of`."""
    output = flow.declared("mapped", view.dtype, view.shape)
    flow.add(Compute(operators.copy, (output,), (view,)))
    return output


def _check(flow: Flow, grad_mode: bool) -> None:
    if torch.is_grad_enabled() is not grad_mode:
        raise Unfusable("it leaves grad mode changed")
    if flow.open or flow.has_blanks:
        raise Unfusable("it makes text of a value, or leaves a generator unfinished")
    if flow.has_relaid and flow.has_reshaped and flow.has_written:
        raise Unfusable("what it writes may depend on the strides of an argument or of a join")
    if flow.has_handlers and (flow.has_drawn or any(type(x) is Unfused for x in flow.steps)):
        # To run it again for the sake of a handler would favour the draws that need none.
        raise Unfusable("it has a `try`, and draws or calls an operator that is not fused")
    if not (flow.loops or flow.branch_count):
        raise Unfusable("it has no loop and no branch")


def _leaves_out_the_branch(flow: Flow, error: BaseException) -> bool:
    """A side that raises cannot be recorded to its end. The kernel will stop where it starts."""
    branch = flow.open[-1] if flow.open else None
    is_own = isinstance(error, Exception) and (flow.is_raising or type(error) is AssertionError)
    if not (is_own and type(branch) is Branch and branch.number):
        return False
    flow.plan.raising[branch.number] = branch.side, error.with_traceback(None)  # type: ignore[assignment]
    return True


def _unrolls_a_loop(flow: Flow) -> bool:
    """With an index that Python knows, it may subscript a list or append to one."""
    loop = next((x for x in reversed(flow.rolled) if type(x) is Loop and x.may_unroll), None)
    if loop:
        loop.plan.is_unrolled = True
        flow.plan.raising.clear()
    return bool(loop)


def _reason(error: BaseException) -> str:
    return str(error) if type(error) is Unfusable else f"it raises {type(error).__name__}: {error}"


def _site(error: BaseException, flow: Flow) -> call_site.CallSite:
    traceback, site = error.__traceback__, flow.site
    while traceback:
        if not call_site.is_in_library(name := traceback.tb_frame.f_code.co_filename):
            site = name, traceback.tb_lineno
        traceback = traceback.tb_next
    return site


# ---- Running


@functools.lru_cache(256)
def _kernels(steps: Any, buffers: Any, device: torch.device, _: torch.dtype) -> tuple[Any, Any]:
    """The default dtype decides how an integer tensor is compared with a float."""
    if device.type not in ("cpu", "cuda"):
        raise Unfusable(f"its tensors are on {device}")
    layout = source.lay_out(steps, buffers)
    return layout, (cpu if device.type == "cpu" else cuda).Module(layout.source, device)


def kernel_count() -> int:
    return _kernels.cache_info().misses


def run(flow: Flow, size: int, draws: Draws | None = None, mapping: Any = None) -> None:
    """`mapping` is `vmap`, for unfused operators."""
    buffers, draws = flow.buffers, draws or Draws(False)
    device, *others = sorted(flow.devices, key=lambda x: x.type == "cpu")
    try:
        if any(x.type != "cpu" and x != device for x in others):
            raise Unfusable("its tensors are on several devices")
        described = tuple([(x.kind, x.dtype, x.size) for x in buffers])
        layout, module = _kernels(
            program.frozen(flow.steps), described, device, torch.get_default_dtype()
        )
        rows = {n: _rows(buffers[n], size, device) for n in layout.spilled}
        for buffer in buffers:
            if buffer.kind == "mapped" and buffer.data is None:
                buffer.data = _rows(buffer, size, device)
            elif others and isinstance(buffer.data, Tensor):
                buffer.data = _on(device, buffer)
        if flow.has_drawn and draws.seed is None:
            draws.seed = torch.randint(2**63 - 1, (), device=device)
        head = _word(0 if draws.seed is None else draws.seed) + _word(draws.are_apart)
        for stage in layout.stages:
            if isinstance(stage, Unfused):
                _run_unfused(stage, buffers, rows, mapping)
                continue
            words = b"".join([_word(rows[~n] if n < 0 else buffers[n].data) for n in stage[1]])
            if failure := module.launch(stage[0], head + words, size):
                raise Failure(flow, failure >> 16, _error(flow, failure & 0xFFFF))
    except Unfusable as error:
        raise Refusal(str(error), flow.site) from None


def rows_of(flow: Flow, output: View, device: Any) -> Tensor:
    rows: Tensor = flow.buffers[output.buffer].data
    return rows.resize_(len(rows), *output.shape).to(device)


def _rows(buffer: Buffer, size: int, device: torch.device) -> Tensor:
    return torch.empty(size, buffer.size, dtype=buffer.dtype, device=device)


def _on(device: torch.device, buffer: Buffer) -> Tensor:
    """With the same strides."""
    data: Tensor = buffer.data
    return (data if buffer.kind == "mapped" else data.as_strided([buffer.size], [1])).to(device)


def _word(value: Any) -> bytes:
    if isinstance(value, Tensor):
        return struct.pack("Q", value.data_ptr())
    return struct.pack("d" if type(value) is float else "q", value)


def _error(flow: Flow, code: int) -> Exception:
    known = {
        program.OUT_OF_RANGE: IndexError("vmap: an index is out of range"),
        program.BY_ZERO: _ZeroDivision("vmap: division by zero"),
        program.UNSURE: errors.ValueError(
            "vmap: an example has a number outside its function's domain or too large for a "
            "kernel, or reads an unassigned variable. To see which, pass fuse=False."
        ),
        **dict(enumerate(flow.errors, program.UNSURE + 1)),
    }
    return known[code]


def _run_unfused(
    step: Unfused, buffers: list[Buffer], rows: dict[int, Tensor], mapping: Any
) -> None:
    def is_mapped(view: View) -> bool:
        return view.buffer in rows or buffers[view.buffer].kind == "mapped"

    def real(view: View) -> Tensor:
        data = rows.get(view.buffer, buffers[view.buffer].data)
        if is_mapped(view):
            strides = buffers[view.buffer].size, *view.strides
            view = view._replace(shape=(len(data), *view.shape), strides=strides)
        return program.as_strided(data, view)

    def call(*tensors: Tensor) -> Any:
        def placed(value: Any) -> Any:
            if type(value) is View:
                return next(given)
            return tuple(map(placed, value)) if type(value) is tuple else value

        given = iter(tensors)
        return step.op(*placed(step.args), **dict(placed(step.kwargs)))

    views = list(source.views_in((step.args, step.kwargs)))
    dims = tuple(0 if is_mapped(view) else None for view in views)
    with torch.no_grad():
        results = (mapping(call, dims) if 0 in dims else call)(*map(real, views))
        for view, result in zip(step.outputs, trees.tensors_in(results)):
            real(view).copy_(result)
