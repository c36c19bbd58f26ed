"""One sample's linear program: its scaling, and the test of a point against its rows."""

from fractions import Fraction
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from glinsat._status import Status

ROUNDING = 2.0**-40  # the max violation of a row, relative to its terms: some thousands of float64 roundings
LARGE = 2.0**16  # the size at which HiGHS gets data, far above its tolerances of 1e-7 and far below its limits
RESOLUTION = 2.0**-30  # the min fraction of the largest score that one solve resolves
_SCALING_PASSES = 8  # each evens out the rows, then the columns
_MAX_EXPONENT = 40  # HiGHS refuses coefficients from 1e15
_SCORE_SCALE = 2.0**512  # with the largest score this size, no small one underflows and no unit makes it overflow

Outcome = tuple[Status, np.ndarray | None]


class Program(NamedTuple):
    """Maximise `scores . x` with `row_lower <= matrix x <= row_upper` and `lower <= x <= upper`."""

    scores: np.ndarray
    matrix: sp.csr_array
    row_lower: np.ndarray
    row_upper: np.ndarray
    lower: np.ndarray
    upper: np.ndarray
    integer: np.ndarray
    rounding: np.ndarray | float = ROUNDING  # for each row; one that sums whole numbers has none

    def compute_objective(self, x: np.ndarray) -> Fraction:
        """The objective, with no rounding."""
        used = (x != 0) & (self.scores != 0)
        return sum((Fraction(score) * Fraction(value) for score, value in zip(self.scores[used], x[used])), Fraction())

    def compute_violation(self, x: np.ndarray) -> np.ndarray:
        """The violation of each row, or 0 where rounding explains that."""
        activity = self.matrix @ x
        violation = np.maximum(self.row_lower - activity, activity - self.row_upper)
        return np.where(violation > self.compute_tolerance(x), violation, 0.0)

    def compute_tolerance(self, x: np.ndarray) -> np.ndarray:
        return self.rounding * (abs(self.matrix) @ np.abs(x))

    def reduce(self) -> tuple["Program", np.ndarray]:
        """The program over the variables that are not fixed, in units near 1, and the unit of each of those."""
        is_free = self.lower < self.upper
        fixed = np.where(is_free, 0.0, self.lower)
        matrix, fixed_activity, margin = self.matrix[:, is_free], self.matrix @ fixed, self.compute_tolerance(fixed) / 2
        # What is left of a side that the fixed variables nearly use up is known only to their rounding.
        is_cancelled = (
            np.minimum(abs(self.row_lower - fixed_activity), abs(self.row_upper - fixed_activity)) < margin / RESOLUTION
        )
        margin = np.where(is_cancelled | (np.diff(matrix.indptr) == 0), margin, 0.0)
        row_lower, row_upper = self.row_lower - fixed_activity - margin, self.row_upper - fixed_activity + margin
        reduced = Program(
            self.scores[is_free],
            matrix,
            row_lower,
            row_upper,
            self.lower[is_free],
            self.upper[is_free],
            self.integer[is_free],
        )
        rows, units = _compute_scales(reduced, np.where(is_cancelled, 0.0, compute_magnitudes(row_lower, row_upper)))
        matrix.data *= np.repeat(rows, np.diff(matrix.indptr)) * units[matrix.indices]
        scores = normalise_scores(reduced.scores, _SCORE_SCALE) * units
        bounds = reduced.lower / units, reduced.upper / units
        return Program(
            scores, matrix, rows * row_lower, rows * row_upper, *bounds, reduced.integer, self.rounding
        ), units

    def restore(self, x: np.ndarray) -> np.ndarray:
        """All the variables, given those that are not fixed."""
        full = self.lower.copy()
        full[self.lower < self.upper] = x
        return full


def compute_magnitudes(*sides: np.ndarray) -> np.ndarray:
    """Entry by entry, the largest finite size among the arrays."""
    return np.nan_to_num(np.abs(sides), posinf=0.0).max(0)


def normalise_scores(scores: np.ndarray, size: float = LARGE) -> np.ndarray:
    """Scaled by a power of two, so that the largest is just under `size`."""
    return np.ldexp(scores, int(np.log2(size)) - np.frexp(np.abs(scores).max(initial=0))[1])


def compute_min_gap(scores: np.ndarray) -> float:
    """The smallest difference between the sizes of two scores, or of one and 0."""
    return np.diff(np.unique(np.abs(scores)), prepend=0.0)[int(not scores.all()) :].min(initial=np.finfo(float).max)


def _compute_scales(program: Program, sides: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Powers of two for the rows and the continuous columns, which therefore round nothing."""
    from scipy.sparse.csgraph import connected_components

    entries, (row_count, column_count) = program.matrix.tocoo(), program.matrix.shape
    row, column, size = entries.row, entries.col, np.log2(np.abs(entries.data))
    continuous = ~program.integer[column]
    mixed = np.bincount(row, continuous, row_count) > 0
    counted = continuous | ~mixed[row]  # beside a continuous variable, an integer's coefficient may be a big M
    columns = np.zeros(column_count)
    for _ in range(_SCALING_PASSES):
        rows = -_compute_means(row, size + columns[column], counted, row_count)
        columns = -_compute_means(column, size + rows[row], continuous, column_count)

    # That leaves one unit open for each group of continuous variables that rows link. It stays as it is, unless all
    # the group's sides and bounds are large, or all its sides are small.
    links = row[continuous], row_count + column[continuous]
    count, group = connected_components(sp.coo_array((np.ones(len(links[0])), links), (row_count + column_count,) * 2))
    magnitudes = np.r_[sides * mixed, compute_magnitudes(program.lower, program.upper) * ~program.integer]
    magnitudes = np.log2(np.where(magnitudes > 0, magnitudes, np.nan)) + np.r_[rows, -columns]
    minimum, side, bound = np.full((3, count), np.nan)
    np.fmin.at(minimum, group, magnitudes)
    np.fmax.at(side, group[:row_count], magnitudes[:row_count])
    np.fmax.at(bound, group[row_count:], magnitudes[row_count:])
    units = np.fmin(np.fmax(minimum, 0), np.fmin(side, bound))[group]
    rows, columns = (rows - units[:row_count]).round(), (columns + units[row_count:]).round()
    np.minimum.at(rows, row, np.floor(_MAX_EXPONENT - size - columns[column]))
    return 2**rows, 2**columns


def _compute_means(group: np.ndarray, values: np.ndarray, weights: np.ndarray, count: int) -> np.ndarray:
    total = np.bincount(group, weights, count)
    return np.bincount(group, weights * values, count) / np.where(total > 0, total, 1)
