"""A seeded slice of each sweep. `make coverage` and `make derivatives` run every sample."""

import contextlib
from types import SimpleNamespace

import pytest
import torch
from devices import DEVICE
from sweeps import batching, derivatives, modes, samples
from sweeps.verdicts import Verdict
from torch.utils import _pytree as pytree

import torchext
from torchext import _shortcuts
from torchext.core import operators
from torchext.core.native import C
from torchext.rules import registry

pytestmark = pytest.mark.filterwarnings("ignore")  # The samples include deprecated calls.

OPERATORS, MODULES = samples.operators(), batching.modules()

# How many samples that test something each mode takes of an entry.
SLICES = {
    **{"vmap": 8, "vmap(grad)": 8, "backward": 8, "derivatives": 3},
    **{"outer": 1, "autocast": 2, "autocast(grad)": 2},
}
VALUES = ("vmap", "autocast")
GRADIENTS = ("vmap(grad)", "backward", "autocast(grad)")

# Each verdict that is not VECTORIZED and does not follow from the OpInfo: in which modes, and why.
EXCEPTIONS = [
    # None has a natural form for a batch.
    (
        Verdict.LOOPS,
        VALUES + GRADIENTS,
        "histogram histogramdd _segment_reduce.lengths _segment_reduce.offsets "
        "torch._scaled_mm torch._scaled_mm_v2",
    ),
    # It reads values that differ between examples, so the batch splits.
    (Verdict.LOOPS, VALUES + GRADIENTS, "tensor_split"),
    # torch lacks a formula that one of the compositions needs.
    (
        Verdict.RAISES,
        ("derivatives",),
        "nn.functional.ctc_loss _segment_reduce.lengths _segment_reduce.offsets linalg.eig",
    ),
    # It neither takes a tensor nor returns one.
    (Verdict.UNTESTED, VALUES, "broadcast_shapes"),
    # Its sample is a product, which autocast makes bfloat16, and pinv refuses that.
    (Verdict.UNTESTED, ("autocast", "autocast(grad)"), "linalg.pinv.singular"),
    # Plain autograd raises, as autocast lowers the result. `test_under_autocast.py` has these.
    (Verdict.UNTESTED, ("autocast(grad)",), "linalg.pinv linalg.pinv.hermitian"),
    # They round more coarsely than any step.
    (Verdict.UNTESTED, ("derivatives",), " ".join(derivatives.NO_FINITE_DIFFERENCES)),
]
if torch.__version__ < "2.12":
    # torch lacks their second derivatives.
    EXCEPTIONS += [
        (Verdict.RAISES, ("derivatives",), "nn.functional.grid_sample grid_sampler_2d"),
        (Verdict.RAISES, ("derivatives",), "grid_sampler_3d"),
    ]
PINNED = {
    (name, mode): verdict
    for verdict, where, names in EXCEPTIONS
    for name in names.split()
    for mode in where
}
# Only some of their samples split, and a slice differs between versions of torch.
UNSLICED = {"item", "tensor_split", "masked_select", "__getitem__"}

# With whether this torch must have it.
NOT_IN_EVERY_TORCH = {
    "cholesky": torch.__version__ < "2.14",
    **dict.fromkeys(
        ("_upsample_lanczos2d_aa", "_upsample_lanczos2d_aa_backward"), torch.__version__ >= "2.13"
    ),
    **dict.fromkeys(
        ("_upsample_inter_area2d", "linalg_matrix_sqrth", "linalg_polar"),
        torch.__version__ >= "2.16",
    ),
}


def runs_any_sample(info, dtype):
    for sample in samples.samples_of(info, dtype):
        with contextlib.suppress(Exception):
            sample(*sample.draws[0])
            return True
    return False


def why_untested(info, mode):
    dtype = torch.float32 if mode.startswith("autocast") else samples.best_dtype(info)
    if info.name.startswith("jiterator_"):
        return "runs only on CUDA"
    if dtype not in info.supported_dtypes(DEVICE):
        return "takes no float32, so autocast has nothing to cast"
    if info.name == "torch._scaled_mm_v2" and not runs_any_sample(info, dtype):
        return "older versions of torch refuse all of its samples on the CPU"
    if mode not in VALUES and not info.supports_autograd:
        return "has no derivative"
    if mode not in VALUES and dtype not in info.supported_backward_dtypes(DEVICE):
        return "has no backward on the CPU, or takes only integers"
    return None


@pytest.mark.parametrize("name", OPERATORS)
def test_operator(name):
    info = OPERATORS[name]
    for mode, limit in SLICES.items():
        usual = PINNED.get((name, mode), Verdict.VECTORIZED)
        expected = Verdict.UNTESTED if why_untested(info, mode) else usual
        limit = None if name in UNSLICED else limit
        verdict, detail = modes.check_operator(torchext, mode, info, limit)
        # The verdicts were pinned on the CPU. Elsewhere a sample may be refused, or have no rule.
        most = usual if info.supported_dtypes("cpu") else Verdict.LOOPS
        is_expected = verdict == expected if DEVICE == "cpu" else verdict <= most
        assert is_expected, f"{mode}: {verdict.name}, not {expected.name}: {detail}"


@pytest.mark.parametrize("when", ["never", "always"])
@pytest.mark.parametrize("name", OPERATORS)
def test_operator_with_shortcuts_forced(name, when):
    # Fewer samples, which may miss the one that earns the pinned verdict.
    for mode in ("vmap", "vmap(grad)", "backward", "derivatives"):
        with _shortcuts.taken(when):
            verdict, detail = modes.check_operator(torchext, mode, OPERATORS[name], 2)
        usual = Verdict.VECTORIZED if OPERATORS[name].supported_dtypes("cpu") else Verdict.LOOPS
        assert verdict <= PINNED.get((name, mode), usual), f"{mode}: {detail}"


@pytest.mark.usefixtures("each_way")
@pytest.mark.parametrize("name", MODULES)
def test_module(name):
    verdict, detail = batching.check_module(torchext, MODULES[name], limit=4)
    assert verdict == Verdict.VECTORIZED, detail


def test_the_sweep_tells_the_verdicts_apart():
    x = torch.tensor([1.0, -1.0])
    runs = {
        Verdict.VECTORIZED: lambda: torchext.vmap(torch.abs)(x),
        Verdict.LOOPS: lambda: torchext.vmap(lambda v: v.abs() + torch.histogram(v, 1)[0][0] * 0)(
            x
        ),
        Verdict.RAISES: lambda: torchext.vmap(torch.abs, 1)(x),
        Verdict.WRONG: lambda: x,
    }
    assert [batching.judge(torchext, run, x.abs())[0] for run in runs.values()] == list(runs)


def spoiled(change):
    """torchext, with `change` applied to the results of whatever it transforms."""

    def spoil(transform):
        def spoilt(func, *args, **kwargs):
            return transform(lambda *a: pytree.tree_map(change, func(*a)), *args, **kwargs)

        return spoilt

    names = ("vmap", "grad", "jvp", "vjp")
    return SimpleNamespace(**{name: spoil(getattr(torchext, name)) for name in names})


@pytest.mark.parametrize("mode", SLICES)
def test_each_sweep_sees_an_error_of_one_part_in_a_thousand(mode):
    def verdict(factor):
        def change(x):
            # The sweeps under autocast look for what it adds to the error.
            spared = mode.startswith("autocast") and not torch.is_autocast_enabled(DEVICE)
            return x if spared else x * factor

        return modes.check_operator(spoiled(change), mode, OPERATORS["sin"])[0]

    assert [verdict(1.0), verdict(1.001)] == [Verdict.VECTORIZED, Verdict.WRONG]


def test_every_rule_names_an_operator():
    tables = registry.rules, registry.decompositions, registry.differentiable_forms
    names = set(C.names_with_rules()).union(*tables)
    missing = set()
    for name in (name for name in names if name.startswith("aten::")):
        try:
            operators.by_name(name)
        except AttributeError:
            missing.add(name.removeprefix("aten::"))
    assert missing <= {name for name, present in NOT_IN_EVERY_TORCH.items() if not present}
