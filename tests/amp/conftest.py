import pytest
import torch

import torchext


@pytest.fixture(autouse=True)
def _fresh_counts():
    torchext.amp.clear_cache()


@pytest.fixture
def layer():
    return torch.nn.Linear(6, 6)


@pytest.fixture
def x():
    return torch.randn(3, 6)


@pytest.fixture
def lib():
    with torch.library._scoped_library("amp_test", "FRAGMENT") as library:
        yield library
