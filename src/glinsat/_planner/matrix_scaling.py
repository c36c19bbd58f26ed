"""The stage of Sinkhorn's method, which goes ahead of the others on an assignment, a transport or a softmax."""

from typing import Any

import numpy as np

from glinsat._arrays import to_numpy
from glinsat._codegen.descriptors import Placeholder
from glinsat._context import Context
from glinsat._options import Options
from glinsat._planner.structures import memoise
from glinsat._runtime.cpu.matrix_scaling import Engine
from glinsat._solver.constants import Precision
from glinsat._solver.matrix_scaling import matrix_scaling, matrix_scaling_derivative
from glinsat._solver.protocol import Traits
from glinsat._solver.regularizers import SHANNON
from glinsat._solver.softmax import softmax, softmax_derivative
from glinsat._solver.stages import MATRIX_SCALING, DerivativeKind, Stage
from glinsat._solver.sweep import SCALING_ARRAYS, SCALING_DERIVATIVE_ARRAYS
from glinsat._solver.tasks import NormalProblem, Problem, Settings
from glinsat._symbolic.blocks import Pattern

_MIN_COLUMN_COUNT = 16  # shorter rows leave so many lanes empty that Newton's method is faster


class MatrixScaling:
    """As `ActiveSet`. The kernel checks the bounds."""

    def __init__(self, engine: Engine, precision: Precision) -> None:
        self.engine, self._precision = engine, precision
        self._methods = (
            (matrix_scaling, matrix_scaling_derivative)
            if engine.grid.column_sum_count
            else (softmax, softmax_derivative)
        )

    def plan_solve(self, problem: Problem, settings: Settings) -> tuple[tuple[Stage, ...], None]:
        is_suited = problem.warm_dual is None and _are_all_ones(problem.values)
        return (self.get_stage(settings),) * is_suited, None

    def plan_derivative(self, problem: NormalProblem, kind: DerivativeKind) -> tuple[tuple[Stage, ...], None]:
        has_one_dtype = problem.weight.dtype == problem.direction.dtype
        is_suited = kind is DerivativeKind.PLAIN and has_one_dtype and _are_all_ones(problem.values)
        return (self.get_stage(None),) * is_suited, None

    def get_stage(self, settings: Settings | None) -> Stage:
        """With no settings, it is that of a derivative."""
        traits = Traits(SHANNON, self._precision)
        if settings is not None:
            return Stage(MATRIX_SCALING, MATRIX_SCALING.get_task(self._methods[0], SCALING_ARRAYS, traits), settings)
        task = MATRIX_SCALING.get_task(self._methods[1], SCALING_DERIVATIVE_ARRAYS, traits)
        return Stage(MATRIX_SCALING, task, Settings(self._precision.step_tolerance / 10, max_iter=np.inf))


def may_scale(options: Options) -> bool:
    is_free = options.method == options.linear_solver == "auto" and options.engine in ("auto", "numba")
    return is_free and options.regularizer == "shannon"


def plan_matrix_scaling(pattern: Pattern, options: Options, context: Context, precision: Precision) -> Any:
    """None unless the rows are a matrix's row sums, and perhaps its column sums, each group in order."""
    (row, column), (constraint_count, size) = pattern.entries, pattern.shape
    if not (may_scale(options) and context.device_type == "cpu" and size and len(row) in (size, 2 * size)):
        return None
    group_count = len(row) // size
    if pattern.kinds != (size, size, size) or (np.bincount(column, minlength=size) != group_count).any():
        return None
    groups = row[np.lexsort((row, column))].reshape(size, group_count).T
    for has_rows_first in (True, False)[:group_count]:
        by_row, *by_column = groups if has_rows_first else groups[::-1]
        row_count = size // (column_count := int(np.count_nonzero(by_row == by_row[0])))
        grid = (engine := Engine(row_count, column_count, group_count == 2, has_rows_first)).grid
        i, j = np.divmod(np.arange(size), column_count)
        is_grid = (by_row == grid.first_row + i).all() and all(
            (own == grid.first_column + j).all() for own in by_column
        )
        if is_grid and (row_count + grid.column_sum_count, row_count * column_count) == (constraint_count, size):
            return MatrixScaling(engine, precision) if column_count >= _MIN_COLUMN_COUNT else None
    return None


def _are_all_ones(values: Any) -> bool:
    if type(values) is Placeholder or values.ndim > 1:
        return False
    return memoise("all ones", [values], lambda: bool((to_numpy(values) == 1).all()))
