"""A seeded slice of each sweep. `make coverage` and `make derivatives` run every sample."""

import pytest
import torch
from sweeps import batching, derivatives, samples
from sweeps.batching import Verdict

import torchext
from torchext import _operators
from torchext._native import C

pytestmark = pytest.mark.filterwarnings("ignore")  # The samples include deprecated calls.

OPERATORS, MODULES = samples.operators(), batching.modules()

# Right, but by a loop. None has a natural form for a batch.
LOOPING = {
    *("histogram", "histogramdd", "_segment_reduce.lengths", "_segment_reduce.offsets"),
    *("torch._scaled_mm", "torch._scaled_mm_v2"),
}
# The shapes of their results depend on values, which the samples vary.
SPLITTING = {"tensor_split", "masked_select", "__getitem__"}
# torch lacks a formula that one of the six compositions needs.
RAISING = {
    *("nn.functional.embedding_bag", "nn.functional.ctc_loss"),
    *("_segment_reduce.lengths", "_segment_reduce.offsets", "linalg.eig"),
}


if torch.__version__ < "2.13":
    RAISING |= {"nn.functional.grid_sample", "grid_sampler_2d", "grid_sampler_3d"}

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


@pytest.mark.parametrize("name", OPERATORS)
def test_operator(name):
    allowed = Verdict.LOOPS if name in LOOPING | SPLITTING else Verdict.VECTORIZED
    for mode in ("vmap", "vmap(grad)", "backward"):
        verdict, detail = batching.check_operator(torchext, mode, OPERATORS[name], limit=8)
        assert verdict <= allowed, f"{mode}: {verdict.name}: {detail}"
    verdict, detail = derivatives.check_operator(torchext, OPERATORS[name], limit=3)
    assert verdict <= (Verdict.RAISES if name in RAISING else Verdict.VECTORIZED), detail


@pytest.mark.parametrize("name", MODULES)
def test_module(name):
    verdict, detail = batching.check_module(torchext, MODULES[name], limit=4)
    assert verdict <= Verdict.VECTORIZED, detail


def test_the_sweep_tells_the_verdicts_apart():
    x = torch.tensor([1.0, -1.0])
    runs = {
        Verdict.VECTORIZED: lambda: torchext.vmap(torch.abs)(x),
        Verdict.LOOPS: lambda: torchext.vmap(lambda v: v if v > 0 else -v)(x),
        Verdict.RAISES: lambda: torchext.vmap(torch.abs, 1)(x),
        Verdict.WRONG: lambda: x,
    }
    assert [batching.judge(torchext, run, x.abs())[0] for run in runs.values()] == list(runs)
    for mode in ("vmap", "vmap(grad)", "backward"):
        assert batching.check_operator(torchext, mode, OPERATORS["sin"])[0] == Verdict.VECTORIZED
    assert derivatives.check_operator(torchext, OPERATORS["sin"])[0] == Verdict.VECTORIZED
    assert batching.check_module(torchext, MODULES["nn.Linear"])[0] == Verdict.VECTORIZED


def test_every_rule_names_an_operator():
    from torchext.rules import recipes

    tables = recipes.tables
    names = {
        *C.names_with_rules(),
        *tables.rules,
        *tables.decompositions,
        *tables.differentiable_forms,
    }
    missing = set()
    for name in (name for name in names if name.startswith("aten::")):
        try:
            _operators.by_name(name)
        except AttributeError:
            missing.add(name.removeprefix("aten::"))
    assert missing <= {name for name, present in NOT_IN_EVERY_TORCH.items() if not present}
