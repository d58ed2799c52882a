import pytest

import opsreg


@pytest.fixture(scope="session")
def routed(on_kernels):
    return lambda route: on_kernels() if route == "triton" else opsreg.pin(route)
