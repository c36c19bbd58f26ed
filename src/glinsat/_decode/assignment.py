"""Large assignment problems, on which SciPy's own solver is several times as fast as the simplex method."""

import numpy as np

from glinsat._basis import Columns
from glinsat._decode.program import ROUNDING, compute_min_gap, normalise_scores
from glinsat._decode.simplex import Batch


def find_assignment_shape(columns: Columns, problems: Batch) -> tuple[int, int] | None:
    """`(p, q)` if the set is `sets.assignment(p, q)`, perhaps with some upper bounds of 0."""
    count, row_count = problems.scores.shape[1], problems.rhs.shape[1]
    is_unit = (problems.values == 1).all() and (problems.rhs == 1).all() and not problems.lower.any()
    if not (is_unit and np.array_equal(columns.start[: count + 1], 2 * np.arange(count + 1))):
        return None
    longer, shorter = (
        problems.inequality_count or row_count // 2,
        row_count - (problems.inequality_count or row_count // 2),
    )
    if longer < shorter or longer * shorter != count or not ((problems.upper == 0) | (problems.upper >= 1)).all():
        return None
    first, second = columns.row[: 2 * count : 2], columns.row[1 : 2 * count : 2] - longer
    for shape, index in (((longer, shorter), first * shorter + second), ((shorter, longer), second * longer + first)):
        if np.array_equal(index, np.arange(count)) and first.max() < longer and second.max() < shorter:
            return shape
    return None


def solve_assignment(scores: np.ndarray, is_allowed: np.ndarray, shape: tuple[int, int], x: np.ndarray) -> bool:
    """Writes `x`. Returns False if there is none, or the scores are spread too widely for SciPy's sums to be exact."""
    from scipy.optimize import linear_sum_assignment  # slow to import, and only decoding needs it

    scores = np.where(is_allowed, scores, -np.inf)
    finite = scores[scores != -np.inf]
    if not finite.max(initial=0) < np.inf or finite.max(initial=0) > (
        limit := float(compute_min_gap(finite)) / ROUNDING
    ):
        return False
    clipped = np.full(len(scores), -np.inf)
    clipped[scores != -np.inf] = normalise_scores(finite.clip(-limit))  # raising an unused mask is harmless
    try:
        chosen = np.ravel_multi_index(linear_sum_assignment(clipped.reshape(shape), maximize=True), shape)
    except ValueError:  # the masks leave no assignment
        return False
    x[:], x[chosen] = 0, 1
    return bool((scores[chosen] >= -limit).all())
