import gc

import numpy as np
import pytest
import torch

from glinsat._planner import structures


def pytest_collection_finish():
    gc.freeze()  # every full collection would otherwise visit the million objects of the imports


def pytest_unconfigure():
    gc.unfreeze()  # or extension modules report their frozen objects as leaks at exit


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def without_active_set(monkeypatch):
    """On small sets, that attempt would hide the methods that all engines share."""
    for name in ("plan_solve", "plan_derivative"):
        monkeypatch.setattr(f"glinsat._planner.active_set.ActiveSet.{name}", lambda *_: ((), None))


@pytest.fixture(params=["numba", "torch"])
def engine(request, without_active_set):
    return request.param


@pytest.fixture(
    params=[
        dict(engine="numba"),
        dict(engine="torch"),
        dict(linear_solver="cg"),
        dict(method="apdagd", tol=2e-5, engine="numba"),
    ],
    ids=["numba", "torch", "cg", "apdagd-numba"],
)
def route(request):
    """The options for each way to solve on the CPU. `test_apdagd.py` holds APDAGD's torch engine to its numba one."""
    return request.param


@pytest.fixture
def mixed():
    """A small case with every kind of row, signed coefficients and uneven bounds."""
    rng = np.random.default_rng(3)
    lower, upper = -rng.uniform(0, 1, 6), rng.uniform(0.5, 2, 6)
    inside = lower + (upper - lower) * rng.uniform(0.3, 0.7, 6)
    A_le, A_ge, A_eq = rng.standard_normal((3, 2, 6))
    rows = dict(A_le=A_le, b_le=A_le @ inside + 0.3, A_ge=A_ge, b_ge=A_ge @ inside - 0.3, A_eq=A_eq, b_eq=A_eq @ inside)
    return rows | dict(lower=lower, upper=upper)


@pytest.fixture
def new_programs():
    """For a test that changes how programs are made: it gets none from other tests, and leaves them none."""
    structures._analyse_pattern.cache_clear()
    yield
    structures._analyse_pattern.cache_clear()
