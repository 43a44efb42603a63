import pytest
import torch

import torchext


@pytest.fixture(autouse=True)
def _reproducible():
    torch.manual_seed(0)
    # The suite runs in two processes.
    torch.set_num_threads(1)


@pytest.fixture
def no_loop():
    with torchext.loop_fallback("error"):
        yield


@pytest.fixture
def may_loop():
    with torchext.loop_fallback("allow"):
        yield
