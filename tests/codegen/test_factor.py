"""The CPU engine's factor against dense linear algebra. A wrong one would only show as extra refinements elsewhere."""

import numpy as np
import pytest
import scipy.sparse as sp

from benchmarks import families
from glinsat._context import NUMPY
from glinsat._options import Options
from glinsat._planner.solver import Solver
from glinsat._planner.structures import Structure
from glinsat._runtime.cpu import engine as cpu_engine
from glinsat._solver.constants import DOUBLE, EXTENDED, SINGLE
from glinsat._solver.regularizers import BINARY
from glinsat._solver.stages import NORMAL_ARRAYS, DerivativeKind, list_derivative_stages
from glinsat._solver.tasks import ITERATIONS, REPORT_WIDTH, NormalProblem, NormalResult
from glinsat._symbolic.blocks import ColumnKinds, Pattern


def scattered(rows, columns, share):
    return np.random.default_rng(0).random((rows, columns)) < share


def bordered():
    """Dense blocks that share some rows, so that their supernodes lie below the root."""
    blocks = sp.block_diag([sp.coo_array(np.ones((rows, 40))) for rows in (17, 23, 9)]).toarray()
    return np.r_[blocks[:20], np.ones((14, 120)), blocks[20:]]


PATTERNS = {
    "dense": lambda: np.ones((113, 121)),
    "half full": lambda: scattered(58, 107, 0.5),
    "fills in": lambda: scattered(230, 460, 0.01) | np.tile(np.eye(230, dtype=bool) | np.eye(230, k=1, dtype=bool), 2),
    "bipartite": lambda: families._margins(107, 104).toarray(),
    "bordered": bordered,
}


@pytest.mark.parametrize("has_one_lane", [False, True])
@pytest.mark.parametrize("precision", [SINGLE, DOUBLE, EXTENDED], ids=lambda precision: precision.name)
@pytest.mark.parametrize("name", PATTERNS)
def test_one_refinement_confirms_the_first_solve(monkeypatch, name, precision, has_one_lane):
    monkeypatch.setattr(cpu_engine, "_MAX_SCRATCH_BYTES", 0 if has_one_lane else np.inf)
    rng, cells = np.random.default_rng(1), PATTERNS[name]()
    A = np.c_[cells * rng.standard_normal(cells.shape), 3 * np.eye(len(cells))]
    (height, width), entries = A.shape, np.array(A.nonzero())
    weight, direction = rng.uniform(0.5, 2, (3, width)), rng.standard_normal((3, width))
    pattern = Pattern(entries, np.zeros((2, 0), int), A.shape, ColumnKinds(width, width, width))
    solver = Solver(Structure(pattern), Options(engine="numba"), 8, NUMPY, 3, False)
    problem = NormalProblem(weight, direction, None, A[tuple(entries)], np.zeros(height))
    found = NormalResult(np.zeros((3, height)), np.zeros((3, width)), np.zeros((3, REPORT_WIDTH), np.float32))
    initial, *_, last = list_derivative_stages(solver.backends, DerivativeKind.PLAIN, BINARY, precision, False)
    stage = initial._replace(task=last.task) if precision is EXTENDED else initial
    program, arrays = solver.get_program(None, NORMAL_ARRAYS, lambda: [stage]), (*problem, *found)

    assert solver.block_count == 1
    assert program.bind(arrays, 3, (), NUMPY)(arrays)
    assert (found.report[:, ITERATIONS] == 2).all()
    for w, g, step in zip(weight, direction, found.step):
        expected = w * (g - A.T @ np.linalg.solve((A * w) @ A.T, A @ (w * g)))
        np.testing.assert_allclose(step, expected, atol=1e-4 if precision is SINGLE else 1e-11)
