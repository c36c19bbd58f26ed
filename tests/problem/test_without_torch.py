"""The library on NumPy arrays: where torch is not installed, where it is imported late, and beside it."""

import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from glinsat import GLinSAT, project, sets
from tests.problem.cases import CASES, SCORES

ROOT = Path(__file__).parents[2]
WITHOUT_TORCH = """
import sys

class HideTorch:
    def find_spec(self, name, *_):
        if name == "torch":
            raise ModuleNotFoundError("No module named 'torch'", name="torch")

sys.meta_path.insert(0, HideTorch())
"""


def run_python(source, *arguments):
    command = [sys.executable, "-W", "error::RuntimeWarning", "-c", source, *map(str, arguments)]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.fixture(scope="module")
def results_without_torch(tmp_path_factory):
    path = tmp_path_factory.mktemp("numpy") / "results.pickle"
    script = """
import pickle, numpy as np, glinsat
from tests.problem.cases import CASES

results = {name: case(np.asarray) for name, case in CASES.items()}
results["set"] = glinsat.sets.transport(np.float32([0.3, 0.7]), [0.2, 0.3, 0.5]) & glinsat.sets.l1_ball(6, 2)
open(sys.argv[1], "wb").write(pickle.dumps(results))
"""
    run_python(WITHOUT_TORCH + script, path)
    return pickle.loads(path.read_bytes())


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("name", CASES)
def test_numpy_arrays_give_the_results_of_tensors(results_without_torch, name):
    expected = CASES[name](torch.tensor)
    for results in (results_without_torch[name], CASES[name](np.asarray)):
        for actual, tensor in zip(results, expected, strict=True):
            assert type(actual) is np.ndarray and actual.dtype == tensor.numpy().dtype
            np.testing.assert_allclose(actual, tensor, atol=1e-7)


def test_a_set_that_was_pickled_without_torch_serves_a_layer(results_without_torch):
    rows = sets.transport(np.float32([0.3, 0.7]), [0.2, 0.3, 0.5]) & sets.l1_ball(6, 2)
    scores = torch.tensor(SCORES)
    torch.testing.assert_close(GLinSAT(results_without_torch["set"])(scores), project(scores, rows))


def test_the_readme_set_and_the_errors_without_torch():
    script = """
import numpy as np, pytest, scipy.sparse as sp
import glinsat

rows = glinsat.Constraints(A_eq=np.ones(5), b_eq=1, A_ge=[1, 1, 0, 0, 0], b_ge=0.5, lower=0, upper=0.4)
weights = glinsat.project(np.random.default_rng(0).normal(size=(128, 5)).astype(np.float32), rows)
assert weights.dtype == np.float32 and abs(weights.sum(1) - 1).max() < 1e-4
assert 0 <= weights.min() and weights.max() <= 0.4 + 1e-7 and weights[:, :2].sum(1).min() > 0.5 - 1e-4
assert sp.issparse(rows.A_ge) and type(rows.A_eq) is type(rows.b_eq) is np.ndarray
with pytest.raises(glinsat.InfeasibleError, match="A_eq row 0"):
    glinsat.project(np.zeros(5), rows, b_eq=3)
with pytest.raises(glinsat.InvalidInputError):
    glinsat.project(np.full(5, np.nan), rows)
for use_torch in (
    lambda: glinsat.GLinSAT,
    lambda: glinsat.distributions,
    lambda: glinsat.fenchel_young_loss,
    lambda: glinsat.project(np.zeros(5), rows, engine="torch"),
):
    with pytest.raises(ImportError, match=r"\\[torch\\]"):
        use_torch()
"""
    run_python(WITHOUT_TORCH + script)


def test_torch_may_be_imported_after_glinsat():
    script = """
import io, sys, numpy as np
import glinsat

rows = glinsat.sets.l1_ball(6, 1) & glinsat.sets.top_k(6, np.float32(0.5))
scores = np.linspace(0, 1, 12, dtype=np.float32).reshape(2, 6)
expected = glinsat.project(scores, rows, b_eq=0.7)
assert "torch" not in sys.modules

import torch

x, solution = torch.export.load(sys.argv[1]).module()(torch.load(sys.argv[2])["scores"])
assert type(solution) is glinsat.Solution and x.allclose(torch.load(sys.argv[2])["x"], atol=1e-5)
torch.save(rows, stored := io.BytesIO())
compiled = torch.compile(glinsat.project, fullgraph=True, backend="eager")
for constraints in (rows, torch.load(io.BytesIO(stored.getvalue()))):
    actual = compiled(torch.tensor(scores), constraints, b_eq=torch.tensor(0.7))
    np.testing.assert_allclose(actual, expected, atol=1e-5)
"""
    directory = ROOT / "tests" / "stored" / "0.1.0"
    run_python(script, directory / "exported.pt2", directory / "outputs.pt")
