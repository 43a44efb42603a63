"""The module."""

import contextlib
import operator
from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from torchext import _errors
from torchext._compiler import is_compiled, never_compiled, only_inlined
from torchext._scopes import check_choice
from torchext.ensemble import chunks, likeness, state
from torchext.ensemble.call import Call
from torchext.ensemble.optimizer import EnsembleOptimizer
from torchext.ensemble.per_member import beside, spread
from torchext.ensemble.running import run_member
from torchext.transforms.modules import functional_call
from torchext.transforms.value import trees
from torchext.transforms.value.base import check_chunk_size, describe
from torchext.transforms.vmap import RANDOMNESS, Randomness, vmap

_SHARED_TABLES = ("_parameters", "_buffers", "_non_persistent_buffers_set", "_modules")
_STATE_DICT_HOOKS = ("_state_dict_pre_hooks", "_state_dict_hooks", "_load_state_dict_post_hooks")


class Ensemble(nn.Module):
    """Modules of one structure as one module. Calling it stacks the members' outputs.

    It has the parameters, buffers and submodules of a member, under the same names, and each
    tensor is the stack of copies of the members' own.

    Args:
        members: Modules that differ only in the values of their tensors. They are left alone.
        in_dims: None gives all members the same inputs. An int gives each its own, along that
            dimension of every tensor. A tuple has an entry for each positional argument.
        randomness: Whether members draw `"different"` random numbers or the `"same"`, or raise.
        chunk_size: Run at most this many members at a time. By default it is chosen by shape.
    """

    def __init__(
        self,
        members: Iterable[nn.Module],
        in_dims: Any = None,
        *,
        randomness: Randomness = "different",
        chunk_size: int | None = None,
    ) -> None:
        super().__init__()
        check_choice("Ensemble", "randomness", randomness, RANDOMNESS)
        check_chunk_size("Ensemble", chunk_size)
        if not (in_dims is None or type(in_dims) is int or isinstance(in_dims, tuple | list)):
            raise _errors.ValueError(
                "Ensemble: in_dims must be None, an int, or a tuple with an entry for each "
                f"positional argument, not {in_dims!r}"
            )
        members = likeness.checked(members)
        stacked = state.stacked_copy(members)
        self._size = len(members)
        self._in_dims = in_dims
        self._randomness = randomness
        self._chunk_size = chunk_size
        self._attributes = likeness.variables(members[0])
        self._version = stacked._version
        self.training = stacked.training
        # As a submodule it would prefix every name. So the two share their tables instead.
        vars(self).update({name: vars(stacked)[name] for name in _SHARED_TABLES})
        for name in _STATE_DICT_HOOKS:
            vars(self)[name].update(vars(stacked)[name])
        self._stacked: nn.Module
        vars(self)["_stacked"] = stacked

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._run(args, kwargs)

    @only_inlined
    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not is_compiled() or self._attributes:
            return self._run_eagerly(args, kwargs)
        # A member that assigns anything breaks the graph, and this call then runs eagerly.
        tensors = dict(self._stacked.named_parameters()) | dict(self._stacked.named_buffers())
        in_dims = None, 0, *self._dims_of(args, kwargs)
        mapped = vmap(functional_call, in_dims, 0, self._randomness, chunk_size=self._chunk_size)
        return mapped(self._stacked, tensors, args, kwargs)

    @never_compiled
    def _run_eagerly(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        dims = self._dims_of(args, kwargs)
        call = Call(self._stacked, self._size, self._attributes)
        chunk_size = self._chunk_size or chunks.choose(call, (args, kwargs), dims)
        mapped = vmap(run_member, (None, 0, *dims), 0, self._randomness, chunk_size=chunk_size)
        try:
            output, assigned = mapped(call, call.tensors, args, kwargs)
        finally:
            call.restore()
        call.keep(assigned)
        return output

    def _dims_of(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        """vmap's `in_dims` for the two. Only tensors are mapped, so that flags can be passed."""
        given = self._in_dims
        if given is None:
            return None, None
        found = []
        named_dim = given if type(given) is int else None
        for root, tree, wanted in (("args", args, given), ("kwargs", kwargs, named_dim)):
            try:
                leaves, dims, structure = trees.flatten_beside(tree, wanted)
            except trees.Mismatch as error:
                raise _errors.ValueError(
                    f"Ensemble: in_dims{error.path} {error}. It must mirror the positional "
                    "arguments, with an int or None for each tensor or container."
                ) from None
            dims = [dim if isinstance(x, Tensor) else None for x, dim in zip(leaves, dims)]
            for i, (x, dim) in enumerate(zip(leaves, dims)):
                if dim is not None and not (-x.dim() <= dim < x.dim() and x.size(dim) == len(self)):
                    raise _errors.ValueError(
                        f"Ensemble: {trees.paths(structure, root)[i]} is {describe(x)}, but "
                        f"in_dims asks for one entry for each of {len(self)} members along its "
                        f"dimension {dim}. Use None in in_dims for what all members share."
                    )
            found.append(trees.unflatten(structure, dims))
        return found[0], found[1]

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, index: int) -> nn.Module:
        """A copy of that member, of its own class. Changing it does not change the ensemble."""
        if not hasattr(index, "__index__"):
            raise _errors.TypeError(
                f"Ensemble: an index must be an int, not {index!r}. For several members, write "
                "Ensemble([ensemble[i] for i in chosen])."
            )
        if not -self._size <= (number := operator.index(index)) < self._size:
            raise IndexError(f"Ensemble: there is no member {number} among {self._size}")
        return state.member_copy(self._stacked, number, self._attributes)

    def optimizer(self, cls: type[torch.optim.Optimizer], **settings: Any) -> torch.optim.Optimizer:
        """An optimizer that trains each member as `cls(member.parameters(), ...)` would.

        A setting that is a list has a value for each member. `param_groups[i]` holds the settings
        of member `i`. `params=` narrows it to some of the ensemble's parameters.
        """
        own = {id(p): p for p in self.parameters()}
        params = list(settings.pop("params", own.values()))
        if not params or not all(id(p) in own for p in params):
            raise _errors.ValueError(
                "Ensemble.optimizer: params must be one or more of ensemble.parameters(). For "
                "groups with different settings, make an optimizer for each."
            )
        return EnsembleOptimizer(cls, params, self._size, settings)

    @torch.no_grad()
    def clip_grad_norm_(self, max_norm: float | Sequence[float], norm_type: float = 2.0) -> Tensor:
        """Clips each member's gradient as torch's function would. Returns the norms from before.

        `max_norm` may be a list, with a value for each member.
        """
        limits = spread("Ensemble.clip_grad_norm_", "max_norm", max_norm, self._size)
        if not all(isinstance(limit, int | float) and limit >= 0 for limit in limits):
            raise _errors.ValueError(
                "Ensemble.clip_grad_norm_: max_norm must be a number that is not negative, or a "
                f"list of those, not {max_norm!r}"
            )
        grads = [p.grad for p in self.parameters() if p.grad is not None]
        if not grads:
            return torch.zeros(self._size)
        # The new dimension is for a parameter that is one number in each member.
        each = [
            torch.linalg.vector_norm(g.unsqueeze(-1), norm_type, tuple(range(1, g.dim() + 1)))
            for g in grads
        ]
        device = each[0].device
        table = state.gathered(torch.stack([norm.to(device) for norm in each], 1))
        norms = torch.linalg.vector_norm(table, norm_type, 1)
        factors = (norms.new_tensor(limits) / (norms + 1e-6)).clamp(max=1.0)
        for grad in grads:
            grad.mul_(beside(factors.to(grad.device), grad))
        return norms

    def extra_repr(self) -> str:
        return f"{self._size} x {type(self._stacked).__name__}"

    # A member's class may have its own form of each of the following.

    def train(self, mode: bool = True) -> Self:
        self._stacked.train(mode)
        self.training = mode
        return self

    def _apply(self, fn: Callable[..., Any], recurse: bool = True) -> Self:
        if not recurse:
            return super()._apply(fn, recurse)
        # After a move, an RNN would pack its weights for cuDNN as if they were one member's.
        packs = any(isinstance(module, nn.RNNBase) for module in self._stacked.modules())
        with torch.backends.cudnn.flags(enabled=False) if packs else contextlib.nullcontext():
            self._stacked._apply(fn)
        return self

    def _save_to_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self._stacked._save_to_state_dict(*args, **kwargs)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        for hook in self._load_state_dict_pre_hooks.values():
            hook(*args, **kwargs)
        self._stacked._load_from_state_dict(*args, **kwargs)

    # A member's plain attributes are the ensemble's, as those of its submodules are.

    def _is_members(self, name: str) -> bool:
        own = vars(self)
        return (
            "_stacked" in own
            and name in vars(own["_stacked"])
            and name not in own
            and not hasattr(type(self), name)
        )

    def __getattr__(self, name: str) -> Any:
        return vars(self._stacked)[name] if self._is_members(name) else super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(value, nn.Module):
            self._check_exists(name, self._modules)
        if self._is_members(name) or (name == "training" and "_stacked" in vars(self)):
            setattr(self._stacked, name, value)
        if not self._is_members(name):
            super().__setattr__(name, value)

    # Whatever were added would become part of every member.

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
            raise _errors.ValueError(
                f"Ensemble: cannot add {name}, which the members do not have. Add it to each "
                "member first, or to a module that holds the ensemble."
            )
