"""Decodes a batch: by a fast method where the relaxation is integral, and by HiGHS otherwise."""

import functools
import math
import time

import numpy as np
import scipy.sparse as sp

from glinsat._basis import Columns, compress_columns
from glinsat._decode.assignment import find_assignment_shape, solve_assignment
from glinsat._decode.integer import solve_integer
from glinsat._decode.program import ROUNDING, Program, compute_magnitudes
from glinsat._decode.simplex import Batch, solve_unimodular
from glinsat._entries import join
from glinsat._host_call import as_rows
from glinsat._runtime.cpu.chunks import run_in_chunks
from glinsat._solver.constants import ROUNDINGS_OF_B
from glinsat._status import ConvergenceError, InfeasibleError, InvalidInputError, Status

_MAX_SIMPLEX_ROWS = 4096  # the inverse of its basis is dense, and then takes 128 MB
_MIN_ASSIGNMENT_SIZE = 600  # variables; with fewer, a call for each sample costs more than SciPy's solver saves
_BOUND_ULPS = 4  # the error of a few operations, in units of the last place
_ERRORS = {
    Status.INVALID_INPUT: (
        InvalidInputError,
        "have NaN, crossed bounds, a negative price or an unbounded optimum. Check their data",
    ),
    Status.INFEASIBLE: (InfeasibleError, "have no feasible point. Loosen the rows or bounds, or pass integer=False"),
    Status.MAX_ITER: (ConvergenceError, "were not proved optimal within time_limit. Raise it"),
}


def decode_batch(
    scores: np.ndarray,
    costs: np.ndarray,
    values: np.ndarray,
    rhs: np.ndarray,
    lower: np.ndarray,
    upper: np.ndarray,
    pattern: np.ndarray,
    is_integer: np.ndarray,
    rounding: np.ndarray,
    inequality_count: int,
    time_limit: float,
    is_strict: bool,
) -> tuple[np.ndarray, np.ndarray]:
    """Each sample's point and status, for a standard form. `rounding` is the unit roundoff of `rhs`."""
    batch, count, row_count = scores.shape[:-1], scores.shape[-1], rhs.shape[-1]
    column_count, entry_count = count + costs.shape[-1], values.shape[-1] - inequality_count  # without the slacks
    x, status = np.empty((math.prod(batch), count)), np.full(batch, int(Status.SOLVED))
    flags = np.zeros(column_count, bool)
    flags[:count] = is_integer
    values = join([values[..., :entry_count], np.ones(row_count)])
    data = [as_rows(array, batch) for array in (values, rhs, lower[..., :column_count], upper[..., :column_count])]
    dtype, scores = scores.dtype, as_rows(join([scores.astype(float), costs]), batch, True)
    problems, pattern = Batch._make((scores, *data, flags, inequality_count)), pattern[:, :entry_count]
    is_proved = np.zeros(len(x), bool)
    if (abs(problems.values) == (problems.values != 0)).all(1).any():
        columns, rows = _add_slacks(pattern.tobytes(), row_count, column_count)
        if count == column_count >= _MIN_ASSIGNMENT_SIZE and (shape := find_assignment_shape(columns, problems)):
            for sample, upper in enumerate(np.broadcast_to(problems.upper, x.shape)):
                is_proved[sample] = solve_assignment(scores[sample], upper > 0, shape, x[sample])
        if row_count <= _MAX_SIMPLEX_ROWS and not is_proved.all():
            run_in_chunks(functools.partial(solve_unimodular, columns, rows, problems, x, is_proved), *x.shape)
    for sample in np.flatnonzero(~is_proved).tolist():
        program = _build_program(problems, pattern, sample)
        status.flat[sample], point = _optimise(program, rounding, time.monotonic() + time_limit)
        x[sample] = point[:count]
    if is_strict:
        check_statuses(status, "samples")
    return x.astype(dtype, copy=False).reshape((*batch, count)), status


def check_statuses(status: np.ndarray, noun: str) -> None:
    for failure, (error, reason) in _ERRORS.items() if status.any() else ():
        if samples := np.flatnonzero(status == failure).tolist():
            raise error(f"decode: {noun} {samples[:8]} {reason}, or pass return_status=True", samples)


@functools.lru_cache(maxsize=16)
def _add_slacks(pattern: bytes, row_count: int, column_count: int) -> tuple[Columns, Columns]:
    """The pattern of `[A, I]`, by columns and by rows."""
    rows, shape = np.arange(row_count), (row_count, column_count + row_count)
    entries = np.c_[np.frombuffer(pattern, np.int64).reshape(2, -1), [rows, column_count + rows]]
    return compress_columns(entries, shape), compress_columns(entries[::-1], shape[::-1])


def _build_program(problems: Batch, pattern: np.ndarray, sample: int) -> Program:
    scores, values, rhs, lower, upper = (array[min(sample, len(array) - 1)].copy() for array in problems[:5])
    matrix = sp.csr_array((values[: pattern.shape[1]], pattern.astype(np.int32)), shape=(len(rhs), len(scores)))
    matrix.eliminate_zeros()
    row_lower = np.where(np.arange(len(rhs)) < problems.inequality_count, -math.inf, rhs)
    return Program(scores, matrix, row_lower, rhs, lower, upper, problems.is_integer)


def _optimise(program: Program, rounding: np.ndarray, deadline: float) -> tuple[Status, np.ndarray]:
    """The status and the point. A sample with no point gets the one of its box that is nearest to 0."""
    scores, matrix, row_lower, row_upper, lower, upper, integer, _ = program
    lower, upper = np.where(scores == math.inf, upper, lower), np.where(scores == -math.inf, lower, upper)
    fallback = np.nan_to_num(np.zeros_like(scores).clip(lower, upper), posinf=0.0, neginf=0.0)
    usable = (
        np.isfinite(scores[lower != upper]).all() and np.isfinite(matrix.data).all() and not np.isnan(row_upper).any()
    )
    if not (usable and ((lower <= upper) & (lower < math.inf) & (upper > -math.inf)).all()):
        return Status.INVALID_INPUT, fallback
    lower, upper = np.where(integer, [-_floor(-lower), _floor(upper)], [lower, upper])
    if (row_upper == -math.inf).any() or (lower > upper).any():
        return Status.INFEASIBLE, fallback
    fractional = (matrix.data % 1 != 0) | ~integer[matrix.indices]
    inexact = np.bincount(matrix.tocoo().row, fractional, len(row_upper)) + (
        abs(matrix) @ compute_magnitudes(lower, upper) > 2.0**53
    )
    scores = np.where(lower == upper, 0.0, scores)
    program = Program(scores, matrix, row_lower, row_upper, lower, upper, integer, ROUNDING * (inexact > 0))
    status, x = solve_integer(program, deadline)
    if status == Status.INFEASIBLE and rounding.any():  # such as marginals in float32, whose totals differ
        margin = ROUNDINGS_OF_B * rounding * compute_magnitudes(row_upper)
        status, x = solve_integer(
            program._replace(row_lower=row_lower - margin, row_upper=row_upper + margin), deadline
        )
    return status, fallback if x is None else x + 0.0


def _floor(bound: np.ndarray) -> np.ndarray:
    """Rounds down, unless rounding errors keep it from a whole number, as they do 0.3 / 0.1."""
    return np.where(
        np.ceil(bound) <= bound + _BOUND_ULPS * np.spacing(compute_magnitudes(bound)), np.ceil(bound), np.floor(bound)
    )
