"""`cond` and `while_loop`: branches and loops that each example takes for itself."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor
from torch.compiler import is_exporting

from torchext import _torch
from torchext.control.eager import branches, entry, overloads
from torchext.control.eager.loops import Loop
from torchext.control.eager.per_example import PerExampleValue
from torchext.control.eager.run import thread
from torchext.core import compiler, errors, trees
from torchext.core.compiler import disable_dynamo, inline_only, is_compiled
from torchext.core.native import C
from torchext.core.transformed import describe

Function = Callable[..., Any]


@inline_only
def cond(
    pred: bool | int | float | Tensor,
    true_fn: Callable[..., Any],
    false_fn: Callable[..., Any],
    operands: tuple[Any, ...] | list[Any] = (),
) -> Any:
    """Returns `true_fn(*operands)` if `pred` is true, and otherwise `false_fn(*operands)`.

    Under `vmap`, each function runs once, on the examples that take it.

    Args:
        pred: A Python number, or a tensor with one element.
        true_fn, false_fn: They may be closures, and return any structure of tensors.
        operands: A tuple or a list.
    """
    _check("cond", "operands", operands, true_fn=true_fn, false_fn=false_fn)
    if is_compiled() and isinstance(pred, bool | int | float):
        return true_fn(*operands) if pred else false_fn(*operands)
    if is_compiled() and isinstance(pred, Tensor) and pred.numel() == 1:
        return compiler.load_compiling().control.cond(pred, true_fn, false_fn, operands)
    return _cond(pred, true_fn, false_fn, operands)


@disable_dynamo
def _cond(pred: Any, true_fn: Function, false_fn: Function, operands: Any) -> Any:
    fork = _truth("cond: pred", pred)

    def run(function: Callable[..., Any]) -> Any:
        return entry.converted(function)(*operands)

    sides = partial(run, true_fn), partial(run, false_fn)
    if isinstance(fork, bool):
        return branches.if_exp(fork, *sides)
    return _rejoining(fork, lambda: branches.if_exp(fork, *sides, explicit=True))


@inline_only
def while_loop(
    cond_fn: Callable[..., Any],
    body_fn: Callable[..., Any],
    carried_inputs: tuple[Any, ...] | list[Any],
) -> Any:
    """Replaces `carried_inputs` with `body_fn` of them while `cond_fn` of them is true.

    Returns their last values, in new tensors even after no step. Under `vmap`, an example drops out
    when its own condition fails.

    Args:
        cond_fn: Returns a Python number, or a tensor with one element.
        body_fn: Returns a tuple or a list, as long as `carried_inputs`.
        carried_inputs: A tuple or a list.
    """
    _check("while_loop", "carried_inputs", carried_inputs, cond_fn=cond_fn, body_fn=body_fn)
    if is_compiled():
        compiled = compiler.load_compiling().control.while_loop
        final = compiled(cond_fn, partial(_as_tuple, body_fn), tuple(carried_inputs))
    else:
        final = _while_loop(cond_fn, body_fn, tuple(carried_inputs))
    return list(final) if isinstance(carried_inputs, list) else final


def _as_tuple(body_fn: Function, *state: Any) -> Any:
    result = body_fn(*state)
    return tuple(result) if isinstance(result, list) else result


@disable_dynamo
def _while_loop(cond_fn: Function, body_fn: Function, state: tuple[Any, ...]) -> Any:
    def test() -> bool | C.Fork:
        return _truth("while_loop: the result of cond_fn", entry.converted(cond_fn)(*state))

    def step() -> None:
        nonlocal state
        result = entry.converted(body_fn)(*state)
        if not isinstance(result, tuple | list) or len(result) != len(state):
            is_sequence = isinstance(result, tuple | list)
            got = f"has {len(result)}" if is_sequence else f"is {describe(result)}"
            raise errors.TypeError(
                f"while_loop: body_fn must return a tuple of {len(state)}, like carried_inputs, "
                f"but its result {got}. For one value, return (x,)."
            )
        state = tuple(result)

    def finish(fork: C.Fork) -> tuple[Any, ...]:
        loop = Loop(None, lambda: state, ["state"], explicit=True)  # type: ignore[arg-type]
        loop.keeps(fork)
        step()
        while loop.resumes() and loop.keeps(test()):
            step()
        loop.join()
        return state

    fuser = thread.run and thread.run.fuser
    if fuser and (final := fuser.while_loop(cond_fn, body_fn, state)):
        return final
    while (fork := test()) is True:
        step()
    final = state if fork is False else _rejoining(fork, lambda: finish(fork))
    # Copies, or the results would alias the inputs only when the loop takes no step.
    return trees.map_tensors(lambda x: x.clone(), final)


class Flattener:
    """Keeps the structure of what it last flattened: one for all examples, even in a branch."""

    def __init__(self, structure: Any) -> None:
        self.structure = structure

    def flatten(self, tree: Any) -> tuple[Any, ...]:
        leaves, self.structure = _torch.pytree.tree_flatten(tree)
        return tuple(leaves)


def _check(name: str, argument: str, operands: Any, **functions: Any) -> None:
    for called, function in functions.items():
        if not callable(function):
            raise errors.TypeError(
                f"{name}: {called} must be callable, but is {describe(function)}. Pass the "
                "function, and not its result."
            )
    if not isinstance(operands, tuple | list):
        raise errors.TypeError(
            f"{name}: {argument} must be a tuple or a list, but is {describe(operands)}. For one "
            "value, pass (x,)."
        )


def _truth(what: str, value: Any) -> bool | C.Fork:
    if isinstance(value, Tensor) and value.numel() == 1:
        if is_exporting() and C.innermost(value).untyped_storage().device.type == "meta":
            raise RuntimeError(f"{what} has no value to read. Export with strict=True.")
        try:
            return C.fork_on(value)
        except RuntimeError as error:
            if not _torch.is_in_make_fx():
                raise
            raise RuntimeError(
                f"{what} has no value to read under make_fx. To keep it in a graph, use "
                "torch.compile, or torch.export with strict=True."
            ) from error
    if isinstance(value, bool | int | float | PerExampleValue):
        return branches.truth(value)
    raise errors.ValueError(
        f"{what} must be a bool or a tensor with one element, but is {describe(value)}. Reduce it "
        "with .any() or .all(), or choose between elements with torch.where."
    )


def _rejoining(fork: C.Fork, body: Callable[[], Any]) -> Any:
    """The branches are converted even if their caller is not, as they may change Python's state."""
    return body() if entry.is_running() else entry.attempt(fork.level, body)


# Converted code calls them directly: they pass per-example operands on to converted code.
overloads.overload(operator.call, cond, while_loop)
