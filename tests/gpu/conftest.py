"""The suite runs on a GPU where there is one, and otherwise in the emulator."""

import pytest
import torch

from glinsat._planner import structures
from glinsat._runtime.gpu import engine


@pytest.fixture
def gpu():
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    return torch.device("cuda")


@pytest.fixture
def emulator(monkeypatch):
    monkeypatch.setenv("GLINSAT_CUDA_EMULATOR", "1")
    return torch.device("cpu")


@pytest.fixture
def device(request):
    return request.getfixturevalue("gpu" if torch.cuda.is_available() else "emulator")


@pytest.fixture(autouse=True)
def thread_group(request, monkeypatch):
    """A test that asks for "one thread" gets that for its tiny blocks, even in a small batch."""
    if getattr(request, "param", None) == "one thread":
        monkeypatch.setattr(engine, "MIN_SINGLE_THREAD_PROBLEMS", 1)
    structures._analyse_pattern.cache_clear()  # which holds the engines
