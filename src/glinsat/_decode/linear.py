"""Linear programs, solved beyond HiGHS's tolerances by iterative refinement."""

import time
from fractions import Fraction
from typing import Any

import numpy as np
import scipy.sparse as sp

from glinsat._decode.program import (
    LARGE,
    RESOLUTION,
    ROUNDING,
    Outcome,
    Program,
    compute_magnitudes,
    compute_min_gap,
    normalise_scores,
)
from glinsat._status import Status

STATUSES = {0: Status.SOLVED, 2: Status.INFEASIBLE, 3: Status.INVALID_INPUT}  # by SciPy's code
_MIN_REDUCED_COST = 2.0**-20  # a reduced cost above this fraction of the largest score fixes its variable at its bound
_MAX_STEP = 2.0**26  # of a round, in units of the max violation; the rounding of a longer one would show
_MIN_EXPONENT = -950  # a violation below this power of two cannot be magnified without overflow


def solve_linear(program: Program, deadline: float) -> Outcome:
    """Ignores integrality. Each round fixes the variables that the largest scores decide."""
    if (program.lower == program.upper).all():
        return (
            (Status.INFEASIBLE, None)
            if program.compute_violation(program.lower).any()
            else (Status.SOLVED, program.lower)
        )
    reduced, units = program.reduce()
    min_gap, x = compute_min_gap(reduced.scores), None
    # From here on, each row's activity is a variable too, after the others.
    matrix = sp.hstack([reduced.matrix, -sp.eye_array(len(reduced.row_upper), format="csr")], format="csr")
    scores = np.append(reduced.scores, np.zeros_like(reduced.row_upper))
    box = np.array([np.append(reduced.lower, reduced.row_lower), np.append(reduced.upper, reduced.row_upper)])
    while True:
        status, found, result = _find_vertex(normalise_scores(scores.astype(float)), matrix, box, deadline)
        if found is None:
            if status == Status.INFEASIBLE and x is not None:  # the face is thinner than rounding
                status = Status.SOLVED
            break
        x, largest = found[: len(units)], float(np.abs(scores).max())
        if RESOLUTION * largest <= min_gap:
            break
        box = _restrict_to_face(box, result, _MIN_REDUCED_COST)
        duals = np.ldexp(result.eqlin.marginals / LARGE, np.frexp(largest)[1])
        scores = _shift_scores(scores, matrix, duals, box[0] < box[1])
    return status, None if x is None else program.restore(units * x)


def _restrict_to_face(box: np.ndarray, result: Any, fraction: float) -> np.ndarray:
    """The box, with each variable fixed whose reduced cost is above that fraction of the largest score."""
    at_lower, at_upper = (np.abs([result.lower.marginals, result.upper.marginals]) > fraction * LARGE) & np.isfinite(
        box
    )
    return np.where([at_upper, at_lower], box[::-1], box)


def _shift_scores(scores: np.ndarray, matrix: sp.csr_array, duals: np.ndarray, is_free: np.ndarray) -> np.ndarray:
    """The same objective on the free variables, less the large part that the rows explain, in exact fractions."""
    shifted = np.array([Fraction(score) if is_used else 0 for score, is_used in zip(scores, is_free)], object)
    entries = matrix.tocoo()
    used = is_free[entries.col] & (duals[entries.row] != 0)
    for column, entry, dual in zip(entries.col[used], entries.data[used], duals[entries.row[used]]):
        shifted[column] += Fraction(entry) * Fraction(dual)
    return shifted


def _find_vertex(scores: np.ndarray, matrix: sp.csr_array, box: np.ndarray, deadline: float) -> tuple[Status, Any, Any]:
    """A point that meets, to rounding, every row and each bound that its reduced cost calls for.

    Each round solves for a correction, magnified so that HiGHS sees the remaining violation.
    """
    from scipy.optimize import linprog  # slow to import, and only decoding needs it

    row_count, magnitudes = matrix.shape[0], compute_magnitudes(*box)
    is_row = np.arange(len(scores)) >= len(scores) - row_count
    negligible = max(
        ROUNDING * magnitudes[magnitudes > 0].min(initial=1.0), 2.0**_MIN_EXPONENT
    )  # for terms that tend to 0

    def append_activities(x: np.ndarray, rows: sp.csr_array = matrix) -> np.ndarray:
        return np.append(x[~is_row], rows @ (x * ~is_row))

    x = append_activities(np.zeros(len(scores)).clip(*box))
    scale, max_step = _compute_scale(LARGE, max((magnitudes * is_row).max(), np.abs(x).max())), np.inf
    slack, relaxation, max_violation, target_size, is_retry = box - x, ROUNDING / 4 * magnitudes, np.inf, 1.0, False
    while True:
        with np.errstate(over="ignore"):
            step_bounds = scale * slack
        options = dict(time_limit=max(deadline - time.monotonic(), 0.0), presolve=not is_retry)
        result = linprog(
            -scores,
            A_eq=matrix,
            b_eq=np.zeros(row_count),
            bounds=step_bounds.clip(-max_step, max_step).T,
            options=options,
        )
        if result.status in (2, 3, 4) and not is_retry:
            # Presolve can be wrong, rows may conflict by their rounding, and HiGHS takes a far bound for none.
            is_retry, max_step, slack = True, max_step * LARGE, slack + [[-1], [1]] * relaxation * is_row
            scale = min(scale, _compute_scale(_MAX_STEP, magnitudes.max())) if result.status == 3 else scale
            continue
        if result.status != 0:
            return STATUSES.get(result.status, Status.MAX_ITER), None, result
        x = np.select([result.x <= step_bounds[0], result.x >= step_bounds[1]], list(box), x + result.x / scale)
        x = append_activities(x.clip(*box))
        tolerance = ROUNDING * append_activities(np.abs(x), abs(matrix))
        violations = np.abs(x - x.clip(*_restrict_to_face(box, result, RESOLUTION)))
        previous_violation, max_violation = max_violation, violations[violations > tolerance].max(initial=0)
        if max_violation <= negligible:
            return Status.SOLVED, np.where(np.abs(x) <= negligible * (max_violation > 0), 0.0, x), result
        if 2 * max_violation > previous_violation:  # a large coefficient multiplied HiGHS's violation of a bound
            target_size *= LARGE
        if target_size > LARGE**2:
            return Status.MAX_ITER, None, result
        scale, max_step, is_retry = _compute_scale(target_size, max_violation), _MAX_STEP, False
        slack = np.where(is_row & (np.abs(box - x) <= tolerance), 0.0, box - x)  # a row at its side, to rounding, stays
        relaxation = (tolerance / 2 + [[1], [-1]] * np.where(slack == 0, x - box, 0)).clip(0, row_count * max_violation)


def _compute_scale(size: float, magnitude: float) -> float:
    """The power of two that brings `magnitude` to about `size`."""
    return np.ldexp(size, -max(np.frexp(magnitude)[1], _MIN_EXPONENT))
