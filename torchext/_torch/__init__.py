"""torch's private names, under plain ones. Here and in `patches/` is where a new torch is met.

This module has the functions and attributes. `dynamo` imports the compiler, which takes seconds.
"""

# ruff: noqa: F401

import functools
from collections.abc import Callable
from operator import attrgetter, methodcaller, or_
from types import CodeType
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._C._dynamo import eval_frame
from torch._C._dynamo.eval_frame import get_eval_frame_callback
from torch._guards import TracingContext
from torch._higher_order_ops.associative_scan import generic_associative_scan
from torch._higher_order_ops.cond import cond_op
from torch._higher_order_ops.while_loop import while_loop_op
from torch._ops import OpOverload, OpOverloadPacket
from torch._subclasses.fake_tensor import FakeTensor, is_fake
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.autograd.graph import _engine_run_backward as run_backward
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode, is_in_torch_dispatch_mode
from torch.utils.checkpoint import _StopRecomputationError as StopRecomputation

_F = TypeVar("_F", bound=Callable[..., Any])
_C: Any = torch._C

# ---- Tensors

TensorBase = _C.TensorBase
version_of = attrgetter("_version")
is_view = methodcaller("_is_view")
is_lazy_zero = methodcaller("_is_zerotensor")
raw_indices, raw_values = methodcaller("_indices"), methodcaller("_values")
has_storage = _C._has_storage
is_alias_of = _C._is_alias_of
make_wrapper_subclass = Tensor._make_wrapper_subclass
no_torch_function = _C._disabled_torch_function_impl
DisableTorchFunctionSubclass = _C.DisableTorchFunctionSubclass
node_type_of = pytree._get_node_type
# The attributes that hold the hooks from before and after a gradient is accumulated.
GRADIENT_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")


def base_of(tensor: Tensor) -> Tensor:
    """Itself, if it is no view."""
    return tensor if tensor._base is None else tensor._base


# ---- Operators

schema_of = attrgetter("_schema")
base_name_of = attrgetter("_opname")
overload_name_of = attrgetter("_overloadname")
assert_async = torch._assert_async
attention_math = torch._scaled_dot_product_attention_math
foreach_add_, foreach_copy_ = torch._foreach_add_, torch._foreach_copy_
grouped_mm = torch._grouped_mm
lazy_clone = torch._lazy_clone
pack_padded_sequence = torch._pack_padded_sequence

# ---- The dispatcher

has_kernel = _C._dispatch_has_kernel
is_key_included = _C._dispatch_tls_is_dispatch_key_included
set_key_included = _C._dispatch_tls_set_dispatch_key_included
excluded_keys = _C._dispatch_tls_local_exclude_set
ExcludeKeys, PreserveKeys = _C._ExcludeDispatchKeyGuard, _C._PreserveDispatchKeyGuard
DisableSubclasses = _C.DisableTorchFunctionSubclass
AUTOCAST_DEVICES = "cpu", "cuda", "xpu", "mps"
DisableAutocast = _C._DisableAutocast
AUTOCAST_KEYS = functools.reduce(
    or_,
    (_C.DispatchKeySet(getattr(_C.DispatchKey, f"Autocast{x.upper()}")) for x in AUTOCAST_DEVICES),
)
is_any_autocast_enabled = _C._is_any_autocast_enabled
is_in_functorch = _C._are_functorch_transforms_active


DisableModes = _C._DisableTorchDispatch
wrapper_subclass, no_torch_function = (
    Tensor._make_wrapper_subclass,
    _C._disabled_torch_function_impl,
)
is_zero_tensor = Tensor._is_zerotensor


def is_operator(function: Any) -> bool:
    """Whether it is one of the C functions that torch generates for its operators."""
    homes = _C._VariableFunctions, _C._nn, _C._linalg, _C._special, _C._fft
    return any(getattr(home, function.__name__, None) == function for home in homes)


def decomposition_of(op: OpOverload) -> Callable[..., Any] | None:
    """One that gives other aten operators, and no prims."""
    return _core_decompositions().get(op)


@functools.cache
def _core_decompositions() -> Any:
    from torch._decomp import _core_aten_decompositions_post_autograd, get_decompositions

    names = "_softmax _log_softmax native_layer_norm gelu elu _native_batch_norm_legit_no_training"
    more = [
        getattr(torch.ops.aten, name)
        for name in f"{names} leaky_relu hardtanh repeat constant_pad_nd".split()
    ]
    return _core_aten_decompositions_post_autograd() | get_decompositions(more)


def call_kernel(op: OpOverload, key: torch.DispatchKey, /, *args: Any, **kwargs: Any) -> Any:
    return op._op_dk(key, *args, **kwargs)


def is_traced() -> bool:
    """Whether something may be recording the operators, to replay them on other tensors."""
    return _C._len_torch_dispatch_stack() > 0 or _C._get_tracing_state() is not None


def is_in_make_fx() -> bool:
    return _C._get_dispatch_mode(_C._TorchDispatchModeKey.PROXY) is not None


class EagerDispatchMode(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Skipping it would import it.


# ---- Autograd

next_sequence_nr = torch.autograd._get_sequence_nr
backward_class_of = attrgetter("_backward_cls")
current_node, current_graph_task_id = _C._current_autograd_node, _C._current_graph_task_id
top_saved_tensors_hooks = _C._autograd._top_saved_tensors_default_hooks
push_saved_tensors_hooks = _C._autograd._push_saved_tensors_default_hooks
engine = torch.autograd.Variable._execution_engine
keeps_graph = _C._autograd._get_current_graph_task_keep_graph
will_execute = _C._will_engine_execute_node
AccumulateGrad = _C._functions.AccumulateGrad
is_fwd_grad_enabled = _C._is_fwd_grad_enabled
set_fwd_grad_enabled = forward_ad._set_fwd_grad_enabled
make_dual, unpack_dual = torch._make_dual, torch._unpack_dual


def input_shape(node: Any, position: int) -> list[int]:
    """That of the tensor whose gradient `node` takes there."""
    return list(node._input_metadata[position].shape)


def is_loss_node(node: Any) -> bool:
    """Whether its operator has reduced a batch as its `reduction` says. 0 is "none"."""
    return bool(getattr(node, "_saved_reduction", 0))


def stacked_dim(tensor: Tensor) -> int | None:
    """The dimension that `torch.stack` has given it, if autograd has recorded that."""
    node: Any = tensor.grad_fn
    return node._saved_dim if node and node.name() == "StackBackward0" else None


def primal_of(tensor: Tensor) -> Tensor:
    return torch.ops.aten._fw_primal(tensor, 0)


def is_in_dual_level() -> bool:
    return forward_ad._current_level >= 0


# ---- What the compiler reads without being imported

disable_dynamo = torch._disable_dynamo


def assume_constant_result(function: _F) -> _F:
    """`torch.compiler.assume_constant_result`, which would import Dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def skip_own_frame(code: CodeType) -> None:
    actions = eval_frame._FrameAction.SKIP, eval_frame._FrameAction.DEFAULT
    eval_frame.set_code_exec_strategy(code, eval_frame._FrameExecStrategy(*actions))


def has_hooks(tensor: Tensor) -> bool:
    return any(getattr(tensor, name) for name in GRADIENT_HOOKS)


def hooks_of(tensor: Tensor) -> dict[int, Any]:
    """Those from `register_hook`, in the dict that autograd reads."""
    return tensor._backward_hooks or {}


def has_accumulation_hooks(leaf: Tensor) -> bool:
    return bool(leaf._post_accumulate_grad_hooks)
