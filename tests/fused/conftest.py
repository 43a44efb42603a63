import devices
import pytest


@pytest.fixture(autouse=True)
def _needs_a_compiler():
    if devices.IS_SIMULATED:
        pytest.skip("the simulated device has no compiler")
