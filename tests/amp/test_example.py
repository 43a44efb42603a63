import runpy
from pathlib import Path

import pytest
from amp.explicit import BF16, FP16, FP32
from devices import only_on_the_cpu

EXAMPLES = Path(__file__).parents[2] / "examples"


@only_on_the_cpu("the example chooses its own devices")
def test_low_precision_trains_to_float32s_accuracy(monkeypatch):
    for needed in ("sklearn", "tqdm"):
        pytest.importorskip(needed, reason="the examples extra is not installed")
    monkeypatch.syspath_prepend(EXAMPLES)
    train = runpy.run_path(str(EXAMPLES / "mixed_precision.py"))["train"]
    full, *low = (train(dtype, "cpu", epochs=4) for dtype in (FP32, BF16, FP16))
    assert full > 0.95
    # One held-out image is 0.3%.
    assert min(low) > full - 0.015
