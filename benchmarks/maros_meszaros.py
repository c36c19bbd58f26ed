"""Solves quadratic programs in the form of the Maros-Meszaros set, and checks each objective against Clarabel.

    python -m benchmarks.maros_meszaros PATH ...

A `.mat` file holds `minimise x'Px / 2 + q.x + r` subject to `l <= A x <= u`, and the last rows of `A` are the bounds.
A time is that of one call in float64 with the default options. It includes the checks of the metric and the analysis.
"""

import argparse
import itertools
from pathlib import Path
from typing import NamedTuple

import numpy as np
import scipy.io
import scipy.sparse as sp

import glinsat
from benchmarks.harness import report
from benchmarks.harness.cells import Row
from benchmarks.harness.timing import clocked
from benchmarks.harness.worker import COMPILE_TIMEOUT, JobFailed, Worker

TIMEOUT_SECONDS = 20.0
OBJECTIVE_TOLERANCE = 1e-5  # relative to the objective, or to 1 if that is larger


class Program(NamedTuple):
    metric: sp.csr_array
    scores: np.ndarray
    constant: float
    fields: dict

    def compute_objective(self, x):
        return x @ (self.metric @ x) / 2 - self.scores @ x + self.constant


def read_program(path):
    data = scipy.io.loadmat(path, spmatrix=False)
    low, high = (data[name].ravel().astype(float) for name in "lu")
    low, high = np.where(low <= -9e19, -np.inf, low), np.where(high >= 9e19, np.inf, high)
    matrix, row_count = sp.csr_array(data["A"], dtype=float), len(low) - data["P"].shape[0]
    fields, is_row = dict(lower=low[row_count:], upper=high[row_count:]), np.arange(len(low)) < row_count
    for kind, side, mask in (("eq", low, low == high), ("le", high, low < high), ("ge", low, low < high)):
        if (rows := np.flatnonzero(mask & is_row & np.isfinite(side))).size:
            fields |= {f"A_{kind}": matrix[rows], f"b_{kind}": side[rows]}
    return Program(sp.csr_array(data["P"], dtype=float), -data["q"].ravel().astype(float), data["r"].item(), fields)


def solve_with_clarabel(program):
    """The objective, or None if Clarabel does not converge."""
    import cvxpy as cp

    x, fields = cp.Variable(len(program.scores)), program.fields
    rows = [
        sign * x[mask] <= sign * bound[mask]
        for sign, bound in ((-1, fields["lower"]), (1, fields["upper"]))
        if (mask := np.isfinite(bound)).any()
    ]
    for kind, compare in (("eq", cp.Expression.__eq__), ("le", cp.Expression.__le__), ("ge", cp.Expression.__ge__)):
        if f"A_{kind}" in fields:
            rows.append(compare(fields[f"A_{kind}"] @ x, fields[f"b_{kind}"]))
    problem = cp.Problem(cp.Minimize(cp.quad_form(x, program.metric, assume_PSD=True) / 2 - program.scores @ x), rows)
    # With its default regularisation, it stops far from the optimum of an ill-conditioned program.
    for regularization in (1e-14, 1e-8):
        tolerances = dict(tol_gap_abs=1e-10, tol_gap_rel=1e-10, tol_feas=1e-11, max_iter=500)
        try:
            problem.solve(cp.CLARABEL, static_regularization_constant=regularization, **tolerances)
        except cp.SolverError:
            continue
        if problem.status == cp.OPTIMAL:
            return program.compute_objective(x.value)
    return None


def solve_program(program):
    constraints = glinsat.Constraints(**program.fields)
    return glinsat.solve(program.scores, constraints, regularizer="euclidean", metric=program.metric)


def time_program(path):
    """A worker's job. Returns the time, the status, the iterations, the violation and the objective."""
    yield COMPILE_TIMEOUT
    glinsat.GLinSAT(glinsat.sets.simplex(2), regularizer="euclidean").warm_up()
    program = read_program(path)
    yield TIMEOUT_SECONDS
    solution, seconds = clocked(solve_program, program)
    status, objective = glinsat.Status(int(solution.status)).name, program.compute_objective(solution.x)
    return seconds, status, int(solution.iterations), float(solution.violation), objective


def measure_program(worker, path):
    row = Row("maros-meszaros", path.stem, "euclidean")
    try:
        row.seconds, status, iterations, row.violation, objective = worker.run(time_program, path)
    except JobFailed as failure:
        row.failure = str(failure)
        return row
    row.note, expected = f"{iterations} iterations; objective {objective:.8g}", solve_with_clarabel(read_program(path))
    if status != "SOLVED":
        row.failure = status
    elif expected is None:
        row.note += "; Clarabel did not converge"
    elif abs(objective - expected) > OBJECTIVE_TOLERANCE * max(abs(expected), 1):
        row.failure = f"Clarabel's objective is {expected:.8g}"
    return row


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("paths", nargs="+", type=Path, metavar="PATH", help="programs, or directories of them")
    paths = parser.parse_args().paths
    files = itertools.chain.from_iterable(sorted(path.rglob("*.mat")) if path.is_dir() else [path] for path in paths)
    with Worker() as worker:
        rows = report.printed(measure_program(worker, file) for file in files)
    slowest = report.duration(max((row.seconds or 0 for row in rows), default=0))
    print(f"\n{sum(not row.failure for row in rows)} of {len(rows)} solved. The slowest took {slowest}.")


if __name__ == "__main__":
    main()
