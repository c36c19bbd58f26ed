"""Times an exported safety layer beside OSQP's generated C and DAQP's C, one cold sample at a time. It needs gcc.

    python -m benchmarks.exported

A time is the mean over the samples, in the best of several passes. An error is the largest difference from a float64
solve. DAQP's time is what its own C timers report, without its set-up where the matrix is fixed.
"""

import ctypes
import subprocess
import tempfile
import time
from pathlib import Path

import daqp
import numpy as np
import osqp
import scipy.sparse as sp

import glinsat
from benchmarks import families
from benchmarks.harness import report

SAMPLES, PASSES = 2000, 15
LOOP = """
#include <string.h>
{head}
void run(int count, const double *all_scores, const double *all_A, const double *all_b, double *all_x) {{
    for (int sample = 0; sample < count; sample++) {{
        const double *scores = all_scores + sample * {n}, *A = all_A + sample * {m} * {n}, *b = all_b + sample * {m};
        double *x = all_x + sample * {n};
        (void)A;
        {body}
    }}
}}
"""


def compile_loop(directory, shape, head, body, *arguments):
    (directory / "loop.c").write_text(LOOP.format(head=head, body=body, m=shape[0], n=shape[1]))
    command = ["gcc", "-O3", "-march=native", "-shared", "-fPIC", "loop.c", *arguments, "-lm", "-o", "loop.so"]
    subprocess.run(command, cwd=directory, check=True)
    run = ctypes.CDLL(directory / "loop.so").run

    def solve(scores, A, b):
        x, start = np.empty_like(scores), time.thread_time()
        run(len(scores), *(ctypes.c_void_p(array.ctypes.data) for array in (scores, A, b, x)))
        return time.thread_time() - start, x

    return solve


def build_glinsat(directory, case, is_matrix_fixed):
    (m, n), inputs = case["A_le"].shape, ["b_le"] if is_matrix_fixed else ["A_le", "b_le"]
    layer = glinsat.GLinSAT(glinsat.Constraints(**case), regularizer="euclidean")
    glinsat.export_library(layer, directory, "safety", inputs)
    head = '#include "safety.h"\nstatic _Alignas(64) char workspace[SAFETY_WORKSPACE_BYTES];'
    body = f"""
        float given[{n}], point[{n}];
        for (int j = 0; j < {n}; j++) given[j] = scores[j];
        safety_solve(given, {"b" if is_matrix_fixed else "A, b"}, point, workspace);
        for (int j = 0; j < {n}; j++) x[j] = point[j];
    """
    return compile_loop(directory, (m, n), head, body, "safety.o")


def build_osqp(directory, case, is_matrix_fixed):
    (m, n), solver = case["A_le"].shape, osqp.OSQP()
    limits = np.r_[np.full(m, -np.inf), np.full(n, case["lower"])], np.r_[case["b_le"], np.full(n, case["upper"])]
    matrix = sp.csc_matrix(np.r_[case["A_le"], np.eye(n)])
    options = dict(eps_abs=1e-7, eps_rel=1e-7, warm_starting=False, verbose=False)
    solver.setup(sp.eye(n, format="csc"), np.zeros(n), matrix, *limits, **options)
    solver.codegen(str(directory / "osqp"), parameters="vectors" if is_matrix_fixed else "matrices", compile=False)
    update_matrix = f"""
        static double entries[{matrix.nnz}];
        for (int j = 0; j < {n}; j++)
            for (int i = 0; i <= {m}; i++) entries[j * {m + 1} + i] = i < {m} ? A[i * {n} + j] : 1;
        osqp_update_data_mat(&solver, 0, 0, 0, entries, 0, {matrix.nnz});
    """
    body = f"""
        double cost[{n}], upper[{m + n}];
        for (int j = 0; j < {n}; j++) cost[j] = -scores[j], upper[{m} + j] = {case["upper"]};
        memcpy(upper, b, {m} * sizeof *b);
        {"" if is_matrix_fixed else update_matrix}
        osqp_update_data_vec(&solver, cost, 0, upper);
        osqp_solve(&solver);
        memcpy(x, solver.solution->x, {n} * sizeof *x);
    """
    sources = [directory / "osqp/workspace.c", *(directory / "osqp/src").glob("*.c")]
    includes = [f"-Iosqp/{part}" for part in ("", "inc/public", "inc/private")]
    return compile_loop(directory, (m, n), '#include "osqp.h"\n#include "workspace.h"', body, *includes, *sources)


def build_daqp(directory, case, is_matrix_fixed):
    m, n = case["A_le"].shape
    lower = np.r_[np.full(n, case["lower"]), np.full(m, -1e30)]

    def solve(scores, A, b):
        seconds, x = 0.0, np.empty_like(scores)
        for sample in range(len(scores)):
            upper = np.r_[np.full(n, case["upper"]), b[sample]]
            x[sample], _, _, info = daqp.solve(np.eye(n), -scores[sample], A[sample], upper, lower)
            seconds += info["solve_time"] + info["setup_time"] * (not is_matrix_fixed)
        return seconds, x

    return solve


def compare(variable_count, row_count, is_matrix_fixed):
    case, batch = (families.safety(variable_count, row_count, size) for size in (None, SAMPLES))
    A = np.broadcast_to(case["A_le"], batch["A_le"].shape).copy() if is_matrix_fixed else batch["A_le"]
    scores = np.random.default_rng(1).standard_normal((SAMPLES, variable_count), np.float32).astype(float)
    expected = glinsat.nearest(scores, glinsat.Constraints(**batch | dict(A_le=A)), method="interior-point")
    builders = {"glinsat": build_glinsat, "DAQP": build_daqp, "OSQP": build_osqp}
    with tempfile.TemporaryDirectory() as root:
        solvers = {
            name: build(Path(tempfile.mkdtemp(dir=root)), case, is_matrix_fixed) for name, build in builders.items()
        }
    passes = [{name: solve(scores, A, batch["b_le"]) for name, solve in solvers.items()} for _ in range(PASSES)]
    cells = [f"{variable_count} by {row_count}, {'fixed' if is_matrix_fixed else 'per-call'} matrix"]
    for name in solvers:
        seconds, x = min((found[name] for found in passes), key=lambda result: result[0])
        cells.append(f"{name} {1e6 * seconds / SAMPLES:.1f} µs, error {abs(x - expected).max():.0e}")
    print(report.markdown_line(cells), flush=True)


def main():
    parser = report.argument_parser(__doc__)
    parser.add_argument("--sizes", nargs=2, type=int, default=(10, 200), metavar=("VARIABLES", "ROWS"))
    sizes = parser.parse_args().sizes
    print(report.machine())
    for is_matrix_fixed in (True, False):
        compare(*sizes, is_matrix_fixed)


if __name__ == "__main__":
    main()
