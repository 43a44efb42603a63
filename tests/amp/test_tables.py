# expecttest keeps each message on one line.
"""The default tables, against the running torch's registrations and results."""

import contextlib
import itertools
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from amp.explicit import BF16, FP16, FP32, assert_same, torch_gpu_autocast
from devices import only_on_the_cpu
from expecttest import assert_expected_inline
from sweeps.samples import name_of, op_db
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import torchext
from torchext.amp import Policy

pytestmark = only_on_the_cpu("they name each device, and fake those that are absent")

KEYS = {"cpu": "AutocastCPU", "cuda": "AutocastCUDA", "xpu": "AutocastXPU", "mps": "AutocastMPS"}
# Listed by us and not by torch. docs/autocast.md gives the reasons.
OURS_ONLY = {
    "cpu": {"aten::lstm.input", "aten::_transformer_encoder_layer_fwd"},
    "cuda": set(),
    "mps": set(),
}
LEFT_TO_TORCH = {"aten::_cudnn_rnn", "aten::miopen_rnn", "aten::_lstm_mps"}
CAST_BY_NEWER_TORCH = {"aten::rms_norm"} if torch.__version__ < "2.13" else set()


def cast_by_torch(device):
    names = torch._C._dispatch_get_registrations_for_dispatch_key(KEYS[device])
    return {name for name in names if name.startswith("aten::")}


@pytest.mark.parametrize("device", KEYS)
def test_table_has_all_that_torch_casts(device):
    theirs = cast_by_torch(device)
    assert "aten::mm" in theirs
    assert theirs - set(Policy().table(device)) <= LEFT_TO_TORCH


@pytest.mark.parametrize("device", OURS_ONLY)
def test_table_adds_only_what_is_documented(device):
    existing = set(Policy().table(device)) & set(torch._C._dispatch_get_all_op_names())
    assert existing - cast_by_torch(device) - CAST_BY_NEWER_TORCH <= OURS_ONLY[device]


def test_torchs_kernels_never_run_for_an_operator_in_the_table():
    # In a process of its own, because it replaces torch's kernels.
    script = Path(__file__).with_name("tripwires.py")
    done = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def outcome(region, op, args, kwargs):
    """The tensors that the call returns, or None if it raises."""
    torch.manual_seed(0)
    args, kwargs = tree_map_only(torch.Tensor, torch.clone, (args, kwargs))
    try:
        with region, warnings.catch_warnings(action="ignore"):
            result = op(*args, **kwargs)
    except Exception:
        return None
    return [leaf for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)]


def calls(input_dtype, count):
    for info in op_db:
        # Uninitialized results cannot be compared, and jiterator needs a GPU.
        if FP32 not in info.supported_dtypes("cpu") or "empty" in info.name:
            continue
        if info.name.startswith(("jiterator", "resize", "as_strided", "sparse")):
            continue
        for sample in itertools.islice(info.sample_inputs_func(info, "cpu", FP32, False), count):
            parts = ((sample.input, *sample.args), sample.kwargs)
            if all(
                getattr(x, "layout", torch.strided) == torch.strided for x in tree_leaves(parts)
            ):
                narrow = lambda x: x.to(input_dtype) if x.dtype == FP32 else x  # noqa: E731
                yield name_of(info), info.op, *tree_map_only(torch.Tensor, narrow, parts)


@pytest.mark.parametrize(("dtype", "inputs"), [(BF16, FP32), (BF16, BF16), (FP16, FP16)], ids=str)
def test_opinfo_results_equal_torchs_on_the_cpu(dtype, inputs):
    compared, different = 0, set()
    for name, op, args, kwargs in calls(inputs, count=3):
        want = outcome(torch.autocast("cpu", dtype), op, args, kwargs)
        if want is None:
            continue
        got = outcome(torchext.autocast("cpu", dtype), op, args, kwargs)
        compared += 1
        try:
            # LAPACK's last bits vary with the alignment of its input.
            exact = {} if "lstsq" in name or "pinv" in name else {"rtol": 0, "atol": 0}
            torch.testing.assert_close(got, want, equal_nan=True, **exact)
        except (AssertionError, TypeError):
            different.add(name)
    assert compared > 1000
    assert not different


@pytest.mark.parametrize(("dtype", "inputs"), [(FP16, FP32), (BF16, BF16)], ids=str)
@pytest.mark.parametrize("device", ["cuda", "mps"])
def test_opinfo_dtypes_equal_torchs_on_a_fake_gpu(device, dtype, inputs, caplog):
    caplog.set_level("CRITICAL", "torch._subclasses.fake_tensor")
    mode = FakeTensorMode()
    changed, different = set(), set()

    def fake(x):
        return torch.empty(x.shape, dtype=x.dtype, device=device)

    for name, op, args, kwargs in calls(inputs, count=1):
        with mode:
            args, kwargs = tree_map_only(torch.Tensor, fake, (args, kwargs))
            want, got = (
                (result := outcome(region, op, args, kwargs)) and [x.dtype for x in result]
                for region in (torch_gpu_autocast(dtype, device), torchext.autocast(device, dtype))
            )
        if got != want:
            different.add(name)
        if want and want[0] == (dtype if inputs == FP32 else FP32):
            changed.add(name)
    assert len(changed) > 15
    assert different <= ({"nn.functional.rms_norm"} if CAST_BY_NEWER_TORCH else set())


@pytest.mark.parametrize("device", ["cuda", "xpu"])
def test_each_kind_of_policy_on_a_fake_gpu(device):
    with FakeTensorMode(), torchext.autocast(device):
        full, half = (torch.empty(2, 2, dtype=dtype, device=device) for dtype in (FP32, FP16))
        assert torch.mm(full, full).dtype == FP16
        assert half.exp().dtype == FP32
        assert half.sum().dtype == FP32
        assert half.sum(dtype=BF16).dtype == BF16
        assert torch.ops.aten.norm.Scalar(half, 2).dtype == FP32
        assert torch.ops.aten.norm.ScalarOpt_dim(half, 2, [0]).dtype == FP32
        assert torch.tensordot(half, full, 1).dtype == FP32
        assert torch.tensordot(half, half, 1).dtype == FP16
        assert half.exp_().dtype == FP16
        assert torch.empty(2, dtype=torch.float64, device=device).sum().dtype == torch.float64
        assert torch.empty(2, dtype=torch.int32, device=device).sum().dtype == torch.int64
        assert torch.mm(torch.empty(2, 2), torch.empty(2, 2)).dtype == FP32


def test_batch_norm_on_mps_updates_its_own_statistics():
    seen = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if "batch_norm" in op.name():
                seen.extend([args[0].dtype, args[3] is mean])
                raise StopIteration
            return op(*args, **(kwargs or {}))

    with FakeTensorMode(), torchext.autocast("mps"), pytest.raises(StopIteration):
        x, mean = (torch.empty(shape, dtype=FP16, device="mps") for shape in ((2, 3), 3))
        with Watch():
            F.batch_norm(x, mean, mean, training=True)
    assert seen == [FP32, True]


def test_banned_operator_points_to_the_logits_form():
    with FakeTensorMode(), torchext.autocast("cuda"), pytest.raises(RuntimeError) as caught:
        F.binary_cross_entropy(torch.empty(2, device="cuda"), torch.empty(2, device="cuda"))
    assert_expected_inline(
        str(caught.value),
        """autocast: aten::binary_cross_entropy is unsafe in low precision, where a probability rounds to 0 or 1. Pass the logits to torch.nn.functional.binary_cross_entropy_with_logits or torch.nn.BCEWithLogitsLoss, and leave out the sigmoid.""",
    )


def test_float64_and_integers_are_never_cast():
    for a in (torch.randn(3, 3, dtype=torch.float64), torch.arange(9).view(3, 3)):
        with torchext.autocast("cpu"):
            got = a @ a
        assert_same(got, a @ a)


@pytest.mark.parametrize(
    "call",
    [
        lambda a, out: out.addmm_(a, a),
        lambda a, out: torch.mm(a, a, out=out),
        lambda a, out: torch.linalg.multi_dot([a, a, a], out=out),
        lambda a, out: torch.tensordot(a, a, 1, out=out),
        lambda a, out: torch.linalg.matrix_power(a, 5, out=out),
    ],
    ids=["addmm_", "mm", "multi_dot", "tensordot", "matrix_power"],
)
def test_in_place_and_out_calls_are_left_alone(call):
    a = torch.randn(4, 4)
    results = []
    for region in (torchext.autocast("cpu"), contextlib.nullcontext()):
        with region:
            results.append(call(a, torch.ones(4, 4)))
    assert_same(*results)


@pytest.mark.parametrize(
    ("dtypes", "widest"),
    [((FP16, FP16), FP16), ((BF16, BF16), BF16), ((FP16, BF16), FP32), ((BF16, FP32), FP32)],
    ids=str,
)
def test_promotion_takes_either_low_precision(dtypes, widest):
    parts = [torch.randn(2).to(dtype) for dtype in dtypes]
    with torchext.autocast("cpu", BF16):
        got = torch.stack(parts)
    assert_same(got, torch.stack([part.to(widest) for part in parts]))
    assert tuple(part.dtype for part in parts) == dtypes
