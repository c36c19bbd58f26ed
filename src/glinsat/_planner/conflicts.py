"""Reduces infeasible rows to an irreducible conflict, by a deletion filter over Farkas certificates (Chinneck).

It uses HiGHS and not the layer's kernels, since an error message must compile nothing.
"""

import contextlib
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from glinsat._planner.solver import DOUBLE_TOL
from glinsat._solver.constants import ROUNDINGS_OF_B
from glinsat._status import ConvergenceError

ALWAYS_KEPT = -1  # the group of a row that, like a bound, is never part of a conflict
_LP_TOLERANCE = 1e-10  # HiGHS's tightest
_LP_OPTIONS = dict(primal_feasibility_tolerance=_LP_TOLERANCE, dual_feasibility_tolerance=_LP_TOLERANCE)
# An error message spends at most one linear program of this size, and one smaller one for each group.
_MAX_QUICK_ENTRY_COUNT, _MAX_QUICK_GROUP_COUNT = 20_000, 32


class System(NamedTuple):
    """One sample's `A x <= b`, or `=` where `is_equality`, within bounds. A row whose `b` is `inf` is absent."""

    matrix: sp.csr_array
    rhs: np.ndarray
    is_equality: np.ndarray
    rounding: np.ndarray  # the unit roundoff of each entry of `rhs`
    lower: np.ndarray
    upper: np.ndarray


def build_system(
    values: np.ndarray,
    rhs: np.ndarray,
    lower: np.ndarray,
    upper: np.ndarray,
    pattern: np.ndarray,
    counts: Sequence[int],
    column_count: int,
    rounding: np.ndarray | float,
) -> System:
    """From one sample's standard form. The columns from `column_count` on are the slacks, which it drops."""
    matrix = sp.csr_array((values, tuple(pattern)), (len(rhs), len(lower)))[:, :column_count]
    matrix.eliminate_zeros()
    is_equality, rounding = np.arange(len(rhs)) >= counts[0] + counts[1], np.broadcast_to(rounding, rhs.shape)
    return System(matrix, rhs, is_equality, rounding, lower[:column_count], upper[:column_count])


def find_conflicting_groups(system: System, groups: np.ndarray, is_quick: bool = False) -> list[int] | None:
    """Groups of rows that are infeasible together, and feasible without any one. `groups` has each row's.

    None if the system is feasible, or if `is_quick` and the search would not be.
    """
    if is_quick and system.matrix.nnz > _MAX_QUICK_ENTRY_COUNT:
        return None

    def find_support(chosen: set[int]) -> set[int] | None:
        rows = np.flatnonzero(np.isin(groups, [ALWAYS_KEPT, *chosen]) & (system.rhs < math.inf))
        support = _find_certificate_rows(system, rows)
        return None if support is None else set(groups[support].tolist()) - {ALWAYS_KEPT}

    # An error message must not turn into another error.
    with contextlib.suppress(ConvergenceError) if is_quick else contextlib.nullcontext():
        conflict = find_support(set(groups.tolist()))
        if conflict is None or (is_quick and len(conflict) > _MAX_QUICK_GROUP_COUNT):
            return None
        for group in sorted(conflict):
            if group in conflict and (smaller := find_support(conflict - {group})) is not None:
                conflict = smaller
        return sorted(conflict)
    return None


@np.errstate(all="ignore")
def _find_certificate_rows(system: System, rows: np.ndarray) -> np.ndarray | None:
    """Those of `rows` that have a multiplier when the largest violation is minimised. None if that is negligible."""
    from scipy.optimize import linprog  # slow to import

    if not len(rows):
        return None
    if len(impossible := rows[system.rhs[rows] == -math.inf]):
        return impossible[:1]
    negated = rows[system.is_equality[rows]]
    rows, signs = np.r_[rows, negated], np.r_[np.ones(len(rows)), -np.ones(len(negated))]
    matrix = system.matrix[rows]
    columns = np.unique(matrix.indices)
    row_norms = abs(matrix).max(axis=1).toarray()
    row_scale = signs / np.where(row_norms > 0, row_norms, 1.0)
    matrix, rhs = sp.diags_array(row_scale) @ matrix[:, columns], row_scale * system.rhs[rows]
    bounds = np.c_[system.lower[columns], system.upper[columns]]
    unit = _choose_unit(rhs, bounds)  # HiGHS's tolerances are absolute
    rhs = (rhs + ROUNDINGS_OF_B * system.rounding[rows] * abs(rhs)) / unit
    cost, matrix = np.eye(1, len(columns) + 1, len(columns))[0], sp.hstack([matrix, -np.ones((len(rows), 1))])
    result = linprog(cost, matrix, rhs, bounds=np.r_[bounds / unit, [[0, math.inf]]], options=_LP_OPTIONS)
    if not result.success:
        raise ConvergenceError(f"HiGHS could not minimise the violation of {len(rows)} rows: {result.message}")
    multipliers, terms = abs(result.ineqlin.marginals), abs(matrix) @ abs(result.x) + abs(rhs)
    # Half of the solver's tolerance, since `terms` counts both sides of a row.
    return rows[multipliers > 0] if result.fun > DOUBLE_TOL / 2 * (multipliers @ terms) + _LP_TOLERANCE else None


def _choose_unit(rhs: np.ndarray, bounds: np.ndarray) -> float:
    """A typical magnitude of the variables: the smaller of what the rows and the bounds suggest.

    A right-hand side that is only rounding error, beside the bounds, suggests nothing.
    """
    finite_bounds = abs(bounds[np.isfinite(bounds) & (bounds != 0)])
    bound_scale = np.median(finite_bounds) if len(finite_bounds) else math.inf
    significant = abs(rhs[abs(rhs) > (np.finfo(float).eps * bound_scale if len(finite_bounds) else 0)])
    unit = min(bound_scale, np.median(significant) if len(significant) else math.inf)
    return float(unit) if unit < math.inf else 1.0
