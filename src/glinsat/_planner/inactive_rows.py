"""Spares most calls the pass in `_solver/inactive_rows.py`."""

from typing import Any

import numpy as np

from glinsat._arrays import to_numpy
from glinsat._planner.initial_stage import can_inspect
from glinsat._planner.solver import Solver
from glinsat._planner.structures import memoise
from glinsat._solver.constants import SMALL_FRACTION
from glinsat._solver.tasks import Problem
from glinsat._symbolic.blocks import Pattern


def may_have_inactive_rows(solver: Solver, problem: Problem) -> bool:
    """The slacks with an entropy come after the unregularised columns."""
    pattern, data = solver.pattern, (problem.upper, problem.lower, problem.values)
    if solver.options.regularizer != "binary" or pattern.kinds.unregularized_end == pattern.shape[1]:
        return False
    return not can_inspect(solver, data) or memoise("inactive rows", data, lambda: _any_is_inactive(pattern, problem))


@np.errstate(all="ignore")
def _any_is_inactive(pattern: Pattern, problem: Problem) -> bool:
    """It looks at the batch's extremes, which is quick. NaN counts as inactive, since it hides the other samples."""
    first, end, _ = pattern.kinds

    def weigh_entries() -> tuple[np.ndarray, ...]:
        """Those of columns with an entropy. A slack's count against their row."""
        (row, column), sizes = pattern.entries, abs(to_numpy(problem.values))
        sizes = _get_extremes(sizes, len(column) - (pattern.shape[1] - end))  # the slacks' entries come last
        counts = (column < first) | (column >= end)
        return row[counts], column[counts], np.where(column < end, sizes, -SMALL_FRACTION * sizes)[counts]

    row, column, sizes = memoise(("entries", pattern.kinds), [problem.values], weigh_entries)
    terms = sizes * _get_extremes(to_numpy(problem.upper) - to_numpy(problem.lower), end).take(column)
    return not np.bincount(row, terms).min() >= 0


def _get_extremes(array: Any, split: int) -> np.ndarray:
    """Over the batch: the minima of the elements before `split`, and the maxima of the others."""
    axes = tuple(range(array.ndim - 1))
    return np.concatenate([array[..., :split].min(axes), array[..., split:].max(axes)]) if axes else array
