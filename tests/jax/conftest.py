import jax
import pytest


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture(params=[False, True], ids=["float32", "x64"])
def tol(request):
    """Sets the precision, and gives a tolerance for it."""
    with jax.enable_x64(request.param):
        yield 1e-7 if request.param else 2e-4
