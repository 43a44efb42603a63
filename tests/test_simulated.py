"""The CPU's suite holds what a GPU needs, by running a part of itself on the simulated one."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch


@pytest.mark.skipif(torch.backends.cuda.is_built(), reason="its key for CUDA is taken")
@pytest.mark.skipif(torch.__version__ < "2.13", reason="its streams cannot say that they capture")
def test_on_the_simulated_device():
    paths = "gpu", "control/test_rejoining.py", "control/test_members.py"
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "--slice", *paths],
        cwd=Path(__file__).parent,
        env={k: v for k, v in os.environ.items() if not k.startswith("PYTEST_")}
        | {"TORCHEXT_TEST_DEVICE": "simulated"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout[-5000:] + done.stderr[-2000:]
