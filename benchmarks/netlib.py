"""Runs models in MPS form under each regulariser that suits them, and checks each status against HiGHS.

    python -m benchmarks.netlib PATH ...

Infinite bounds are kept, except under "binary": there they are twice the LP optimum's largest entry, or 1000 if there
is no optimum. A time is the longest of three calls on one sample, at theta 1, 100 and 1e4. The first has the analysis.
"""

import argparse
import itertools
from pathlib import Path

import numpy as np
import torch

import glinsat
from benchmarks.harness import report
from benchmarks.harness.cells import LIMITS, Row
from benchmarks.harness.timing import clocked
from benchmarks.harness.worker import COMPILE_TIMEOUT, JobFailed, Worker

REGULARIZERS = "binary", "shannon", "euclidean"
THETAS = 1.0, 100.0, 1e4
CAP_SECONDS = 5.0


def by_highs(path):
    """Whether the model is feasible, a box that holds its optimum, and whether some variable has no lower bound."""
    import highspy

    highs = highspy.Highs()
    highs.setOptionValue("output_flag", False)
    highs.setOptionValue("solve_relaxation", True)
    highs.readModel(str(path))
    highs.run()
    feasible, lower = highs.getModelStatus() == highspy.HighsModelStatus.kOptimal, np.array(highs.getLp().col_lower_)
    reach = max(1, 2 * np.abs(highs.getSolution().col_value).max()) if feasible else 1e3
    return feasible, dict(lower=-reach, upper=np.maximum(reach, lower + 1)), np.isinf(lower).any()


def solve_model(path, box, regularizer):
    """A worker's job. Returns the longest time, the statuses, the most iterations and the worst violation."""
    yield COMPILE_TIMEOUT
    for side, total in itertools.product((2, 30), (1.0, 99.0)):  # compiles for small and large sets, and for failures
        totals = torch.full((2 * side,), total)
        glinsat.solve(torch.randn(side**2), glinsat.sets.assignment(side), regularizer=regularizer, b_eq=totals)
    constraints = glinsat.Constraints.from_mps(path, **box)
    scores = torch.randn(constraints.n, generator=torch.Generator().manual_seed(0))
    if regularizer == "binary":
        scores /= (constraints.upper - constraints.lower).clamp_min(1)
    elif regularizer == "shannon":  # or the answer along an unbounded ray would be exp(1e4)
        scores = torch.where(constraints.upper.isinf(), -scores.abs(), scores)
    solutions, seconds = [], 0.0
    for theta in THETAS:
        yield CAP_SECONDS
        solution, elapsed = clocked(glinsat.solve, scores, constraints, theta, regularizer=regularizer)
        solutions, seconds = [*solutions, solution], max(seconds, elapsed)
    violations = [float(solution.violation) for solution in solutions if solution.ok]
    statuses = [glinsat.Status(int(solution.status)).name for solution in solutions]
    return seconds, statuses, max(int(solution.iterations) for solution in solutions), max(violations, default=None)


def model_rows(paths):
    """A row for each model and regulariser. A path is a file or a directory."""
    files = itertools.chain.from_iterable(sorted(path.rglob("*.mps")) if path.is_dir() else [path] for path in paths)
    with Worker() as worker:
        for file in files:
            feasible, box, has_free_variables = by_highs(file)
            for regularizer in REGULARIZERS:
                if not (regularizer == "shannon" and has_free_variables):
                    yield _row(worker, file, feasible, box if regularizer == "binary" else {}, regularizer)


def _row(worker, file, feasible, box, regularizer):
    row = Row("netlib", f"{file.stem}, {'feasible' if feasible else 'infeasible'}", regularizer)
    try:
        row.seconds, statuses, iterations, row.violation = worker.run(solve_model, file, box, regularizer)
    except JobFailed as failure:
        row.failure = str(failure)
        return row
    row.note = f"{', '.join(statuses if len(set(statuses)) > 1 else statuses[:1])}; {iterations} iterations"
    allowed = {"SOLVED"} if feasible else {"INFEASIBLE", "SOLVED"}  # a model may be feasible to within `tol`
    if not set(statuses) <= allowed or not (row.violation or 0) <= LIMITS["violation"]:
        row.failure = "neither solved nor certified"
    return row


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("paths", nargs="+", type=Path, metavar="PATH", help="models, or directories of them")
    rows = report.printed(model_rows(parser.parse_args().paths))
    slowest = report.duration(max((row.seconds or 0 for row in rows), default=0))
    print(f"\n{sum(not row.failure for row in rows)} of {len(rows)} solved or certified. The slowest took {slowest}.")


if __name__ == "__main__":
    main()
