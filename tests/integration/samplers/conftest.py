import pytest


@pytest.fixture
def numpy_backend():
    """Evaluate PyTensor graphs with NumPy: Numba takes seconds to compile each small model."""
    import pytensor

    with pytensor.config.change_flags(mode="FAST_COMPILE"):
        yield
