"""The public class `Ensemble`."""

import contextlib
import copy
import inspect
import types
import weakref
from collections.abc import Callable, Container, Iterable, Sequence
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.optim.lr_scheduler import LRScheduler

from torchext.control.eager.entry import call_converted
from torchext.core import errors, swaps
from torchext.core.checks import require
from torchext.core.compiler import disable_dynamo, inline_only, is_compiled
from torchext.core.scopes import check_callable, check_choice
from torchext.core.transformed import check_chunk_size
from torchext.ensemble import comparison, each_member, editing, holders, hooks, scheduling, state
from torchext.ensemble.call import Call
from torchext.ensemble.chunks import choose_chunk_size
from torchext.ensemble.inputs import check_in_dims, dims_of
from torchext.ensemble.optimizer import EnsembleOptimizer
from torchext.ensemble.per_member import spread, vector
from torchext.ensemble.roster import ForEachMember, Roster
from torchext.ensemble.running import call_member, run_member
from torchext.ensemble.scaling import member_norms
from torchext.transforms.functional_call import functional_call
from torchext.transforms.vmap import RANDOMNESS, Randomness, vmap

_SHARED_TABLES = ("_parameters", "_buffers", "_non_persistent_buffers_set", "_modules")
_STATE_DICT_HOOKS = ("_state_dict_pre_hooks", "_state_dict_hooks", "_load_state_dict_post_hooks")


class _WithMembersSignature:
    """A method that shows the signature of the members' own, from which trainers pick columns."""

    def __init__(self, method: Callable[..., Any]) -> None:
        self._method = method

    @inline_only
    def __get__(self, ensemble: Any, owner: type | None = None) -> Any:
        if ensemble is None:
            return self._method
        shown = self._method if is_dynamo_compiling() else ensemble._roster.forward
        return shown.__get__(ensemble)


def _with_signature(method: Any, shown: inspect.Signature) -> Callable[..., Any]:
    copied: Any = types.FunctionType(method.__code__, method.__globals__)
    first = inspect.Parameter("__ensemble", inspect.Parameter.POSITIONAL_ONLY)
    copied.__signature__ = shown.replace(parameters=[first, *shown.parameters.values()])
    return copied


class Ensemble(nn.Module):
    """Modules of one structure as one module. Calling it stacks the members' outputs.

    It has the parameters, buffers and submodules of a member, under the same names, and each
    tensor is the stack of copies of the members' own.

    Args:
        members: Modules that differ only in their tensors' values and in numbers. They are copied.
        in_dims: None gives all members the same inputs. An int gives each its own, along that
            dimension of every tensor. A tuple has an entry for each positional argument.
        randomness: Whether members draw `"different"` random numbers or the `"same"`, or raise.
        chunk_size: Run at most this many members at a time. By default it is chosen by shape.
        share_frozen: Hold each frozen parameter that is equal in all members only once.
    """

    _has_scalars = False
    _has_selected = False

    def __init__(
        self,
        members: Iterable[nn.Module],
        in_dims: Any = None,
        *,
        randomness: Randomness = "different",
        chunk_size: int | None = None,
        share_frozen: bool = False,
    ) -> None:
        super().__init__()
        check_choice("Ensemble", "randomness", randomness, RANDOMNESS)
        check_chunk_size("Ensemble", chunk_size)
        check_in_dims("Ensemble", in_dims)
        if type(share_frozen) is not bool:
            raise errors.TypeError(f"Ensemble: share_frozen must be a bool, not {share_frozen!r}")
        members = comparison.checked(members)
        columns = state.columns(members)
        stacks = {name: state.stack(each, share_frozen) for name, each in columns.items()}
        stacked = copy.deepcopy(members[0], {id(columns[k][0]): x for k, x in stacks.items()})
        holders.take_numbers(stacked, len(members), dict(enumerate(members)))
        self._roster = Roster()
        self._size = len(members)
        self._in_dims = in_dims
        self._randomness = randomness
        self._chunk_size = chunk_size
        self._attributes = comparison.variables(members[0])
        self._version = stacked._version
        self.training = stacked.training
        # As a submodule it would prefix every name. So the two share their tables instead.
        vars(self).update({name: vars(stacked)[name] for name in _SHARED_TABLES})
        for name in _STATE_DICT_HOOKS:
            vars(self)[name].update(vars(stacked)[name])
        self._stacked: nn.Module
        vars(self)["_stacked"] = stacked
        self._refresh()
        for name, each in columns.items():
            hooks.give_members(stacks[name], list(map(hooks.of, each)), name, self._roster.usage)

    def _members(self) -> state.Members:
        return state.Members(self._stacked, self._size, self._attributes, self._roster.usage)

    def _refresh(self) -> None:
        """Updates what is derived from the stacked module, after a change to it."""
        self._roster.ensemble = weakref.ref(self)
        shown = inspect.signature(self._stacked.forward)
        self._roster.forward = _with_signature(Ensemble.forward, shown)
        self._has_scalars |= bool(holders.scalar_slots(self._stacked.modules()))
        ForEachMember.install(self._stacked, self._roster)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({"_roster": Roster()} | state)
        self._refresh()

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        with self._roster.lock:
            for param in filter(state.is_shared, self._stacked.parameters()):
                if id(param) not in memo:
                    clone = state.apply_keeping_shared(torch.clone, param)
                    memo[id(param)] = state.of_kind(param, clone)
            copied = memo[id(self)] = object.__new__(type(self))
            copied.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        return copied

    # ---- Calling

    @_WithMembersSignature
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._run(args, kwargs)

    def map(self, func: Callable[..., Any], in_dims: Any = None) -> Callable[..., Any]:
        """A function that calls `func(member, *args, **kwargs)` for each member, and stacks.

        Args:
            func: A function of a member, or a method of the members' class.
            in_dims: As the ensemble's own, which applies only to `forward`.
        """
        check_callable("Ensemble.map", func, "ensemble.map(Model.method)(x)")
        if isinstance(getattr(func, "__self__", None), nn.Module):
            raise errors.TypeError(
                "Ensemble.map: func is bound to one module. Pass the method of the class, as in "
                f"ensemble.map({type(func.__self__).__name__}.{func.__name__})."  # type: ignore[attr-defined]
            )
        check_in_dims("Ensemble.map", in_dims)
        return lambda *args, **kwargs: self._run_eagerly(func, in_dims, args, kwargs)

    @inline_only
    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not is_compiled() or self._attributes or self._has_scalars:
            return self._run_eagerly(call_member, self._in_dims, args, kwargs)
        # A member that assigns anything breaks the graph, and this call then runs eagerly.
        tensors = dict(self._stacked.named_parameters()) | dict(self._stacked.named_buffers())
        shared = [k for k, x in tensors.items() if not x.requires_grad and state.is_shared(x)]
        # vmap needs at least one mapped tensor.
        shared = shared if len(shared) < len(tensors) else []
        own = {k: None if k in shared else 0 for k in tensors}
        tensors = {k: x[0] if k in shared else x for k, x in tensors.items()}
        in_dims = None, own, *dims_of(self._in_dims, self._size, args, kwargs)
        mapped = vmap(functional_call, in_dims, 0, self._randomness, chunk_size=self._chunk_size)
        return mapped(self._stacked, tensors, args, kwargs)

    @disable_dynamo
    def _run_eagerly(self, func: Callable[..., Any], in_dims: Any, args: Any, kwargs: Any) -> Any:
        if self._has_selected:
            editing.check_wrapper_is_current()
        with self._roster.swapping():
            dims = dims_of(in_dims, self._size, args, kwargs)
            call = Call(self._members(), self._has_scalars, (args, kwargs), dims)
            chunk_size = self._chunk_size or choose_chunk_size(call)
            # Only in converted code does a `PerExampleScalar` act as a Python number.
            run = partial(run_member, call, func, self._randomness)
            run = partial(call_converted, run) if call.scalars.differ else run
            mapped = vmap(run, (0, *dims), 0, self._randomness, chunk_size=chunk_size)
            try:
                result = mapped(call.tensors, args, kwargs)
            finally:
                call.restore()
            call.commit(result)
            vars(self).update(training=self._stacked.training)
            if call.scalars.differ and not self._has_scalars:
                self._has_scalars = True
        return result[0]

    # ---- The members

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, index: int) -> nn.Module:
        """A copy of that member, of its own class. Changing it does not change the ensemble."""

        def copy_row(stack: Tensor) -> Tensor:
            row = state.of_kind(stack, state.row_of(stack, number).clone())
            hooks.give(row, hooks.of_members(stack)[number])
            return row

        with self._roster.lock:
            number = editing.member_number("Ensemble", index, self._size)
            return state.member_of(self._members(), number, copy_row)

    def __setitem__(self, index: int, module: nn.Module) -> None:
        """That member takes the values of `module`, and starts afresh in the optimizers."""
        with self._roster.lock, torch.inference_mode(False), torch.no_grad():
            number = editing.member_number("Ensemble", index, self._size)
            editing.replace(self._members(), number, module)
            self._refresh()
            for optimizer in self._optimizers():
                optimizer.restart(number)

    def select_(self, indices: Iterable[int], *schedulers: LRScheduler) -> Self:
        """The members become these, in this order. A repeat is a copy.

        They keep their gradients, and their settings and state in every optimizer that
        `optimizer` has made. The parameters are new tensors.

        Args:
            indices: Numbers of members, in a list or a vector.
            schedulers: All those of the optimizers.
        """
        with self._roster.lock, torch.inference_mode(False), torch.no_grad():
            chosen = editing.member_numbers(indices, self._size)
            optimizers, usage = self._optimizers(), self._roster.usage
            slots = scheduling.selected(schedulers, optimizers, chosen)
            new = editing.selected(self._members(), chosen)
            completions = [optimizer.select(chosen, new) for optimizer in optimizers]
            # Nothing has changed yet, and nothing fails from here on.
            editing.complete_selection(self._stacked, chosen, new)
            usage.select(chosen)
            for complete in completions:
                complete()
            swaps.assign(slots)
            self._size, self._has_selected = len(chosen), True
        return self

    def apply(self, fn: Callable[[nn.Module], None]) -> Self:
        """Calls `fn` on every module of each member in turn, as `member.apply(fn)` would."""
        self._stacked.apply(fn)
        return self

    def _for_each_member(self, module: nn.Module, func: Callable[[nn.Module], Any]) -> None:
        names = [name for name, each in self._stacked.named_modules() if each is module]
        if not names:
            raise RuntimeError("Ensemble: this stacked module is no longer part of its ensemble")
        with self._roster.swapping():
            each_member.call(self._members(), names[0] and f"{names[0]}.", func)
        vars(self)["training"] = self._stacked.training
        self._refresh()

    # ---- Training

    def optimizer(self, cls: type[torch.optim.Optimizer], **settings: Any) -> torch.optim.Optimizer:
        """An optimizer that trains each member as `cls(member.parameters(), ...)` would.

        A setting that is a list has a value for each member. `param_groups[i]` holds the settings
        of member `i`. `params=` narrows it to some of the ensemble's parameters.
        """
        names = {id(param): name for name, param in self.named_parameters()}
        params = list(settings.pop("params", self.parameters()))
        if not params or not all(id(p) in names for p in params):
            raise errors.ValueError(
                "Ensemble.optimizer: params must be one or more of ensemble.parameters(). For "
                "groups with different settings, make an optimizer for each."
            )
        named = {names[id(param)]: param for param in params}
        return EnsembleOptimizer(cls, named, self._roster, self._size, settings)

    def _optimizers(self) -> list[EnsembleOptimizer]:
        return [each for each in self._roster.optimizers if not each.is_stale()]

    @torch.no_grad()
    def clip_grad_norm_(
        self, max_norm: float | Sequence[float] | Tensor, norm_type: float = 2.0
    ) -> Tensor:
        """Clips each member's gradient as torch's function would. Returns the norms from before.

        `max_norm` may be a list, with a value for each member.
        """
        limits = spread("Ensemble.clip_grad_norm_", "max_norm", max_norm, self._size, True)
        numbers = (x for x in limits if not isinstance(x, Tensor))
        if not all(isinstance(x, int | float) and x >= 0 for x in numbers):
            raise errors.ValueError(
                "Ensemble.clip_grad_norm_: max_norm must be a number that is not negative, or a "
                f"list of those, not {max_norm!r}"
            )
        grads = [p.grad for p in self.parameters() if p.grad is not None]
        if not grads:
            return torch.zeros(self._size, device=next((p.device for p in self.parameters()), None))
        norms = member_norms(grads, norm_type)
        if not isinstance(max_norm, int | float):
            max_norm = vector(limits, norms.device).to(norms.dtype)
            require(max_norm.ge(0).all(), "Ensemble: max_norm must not be negative")
        factors = (max_norm / (norms + 1e-6)).clamp(max=1.0)
        for grad in grads:
            grad.mul_(state.broadcastable(factors.to(grad.device), grad))
        return norms

    def extra_repr(self) -> str:
        return f"{self._size} x {type(self._stacked).__name__}"

    # These delegate to the stacked module, whose class may override them.

    def train(self, mode: bool = True) -> Self:
        with self._roster.lock:
            self._stacked.train(mode)
            self.training = mode
        return self

    def _apply(self, fn: Callable[..., Any], recurse: bool = True) -> Self:
        if not recurse:
            return super()._apply(fn, recurse)
        # After a move, an RNN would pack its weights for cuDNN as if they were one member's.
        packs = any(isinstance(module, nn.RNNBase) for module in self._stacked.modules())
        with torch.backends.cudnn.flags(enabled=False) if packs else contextlib.nullcontext():
            self._stacked._apply(partial(state.apply_keeping_shared, fn))
        return self

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        with self._roster.lock:
            return super().state_dict(*args, **kwargs)

    def _save_to_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self._stacked._save_to_state_dict(*args, **kwargs)

    def _load_from_state_dict(self, stored: Any, prefix: str, metadata: Any, *rest: Any) -> None:
        for hook in self._load_state_dict_pre_hooks.values():
            hook(stored, prefix, metadata, *rest)
        if not metadata.get("assign_to_params_buffers"):
            state.load_shared(self._stacked, stored, prefix)
        self._stacked._load_from_state_dict(stored, prefix, metadata, *rest)

    # A member's plain attributes are the ensemble's, as those of its submodules are.

    def _is_delegated(self, name: str) -> bool:
        own = vars(self)
        is_stacked = "_stacked" in own and name in vars(own["_stacked"])
        return is_stacked and name not in own and not hasattr(type(self), name)

    def __getattr__(self, name: str) -> Any:
        return vars(self._stacked)[name] if self._is_delegated(name) else super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(value, nn.Module):
            self._check_exists(name, self._modules)
        if self._is_delegated(name) or (name == "training" and "_stacked" in vars(self)):
            setattr(self._stacked, name, value)
        if not self._is_delegated(name):
            super().__setattr__(name, value)

    # Adding is refused: the tables are shared, so it would become part of every member.

    def add_module(self, name: str, module: nn.Module | None) -> None:
        self._check_exists(name, self._modules)
        super().add_module(name, module)

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        self._check_exists(name, self._parameters)
        super().register_parameter(name, param)

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        self._check_exists(name, self._buffers)
        super().register_buffer(name, tensor, persistent)

    def _check_exists(self, name: str, table: Container[str]) -> None:
        if name not in table:
            raise errors.ValueError(
                f"Ensemble: cannot add {name}, which the members do not have. Add it to each "
                "member first, or to a module that holds the ensemble."
            )
