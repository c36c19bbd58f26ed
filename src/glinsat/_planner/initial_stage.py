"""Whether Newton's method goes first, and from where it starts. Only speed depends on either.

It has no barrier, so bounds that the regulariser ignores slow it.
"""

import math
from typing import Any

import numpy as np

from glinsat._arrays import get_namespace, to_device, to_numpy
from glinsat._codegen.descriptors import Placeholder
from glinsat._planner.solver import Solver
from glinsat._planner.structures import are_constant, mark_constant, memoise
from glinsat._solver.constants import FEW_ROUNDINGS, SHARP_SCORE, SINGLE
from glinsat._solver.regularizers import REGULARIZERS
from glinsat._solver.stages import SOLVE_ARRAYS, SolvePolicy, list_centre_stages
from glinsat._solver.tasks import REPORT_WIDTH, Problem, Result, Settings

_SAMPLED_SCORES = 1024
_CENTRE = Settings(tol=1e-9, max_iter=60, is_careful=True)
_CENTRE_WORK = 2e6  # multiply-adds for an iteration, beyond which a set's first call would wait too long for its centre


def can_inspect(solver: Solver, arrays: Any) -> bool:
    """Whether reading them makes no call wait for a device."""
    return (solver.is_on_host and Placeholder not in map(type, arrays)) or are_constant(*arrays)


def get_newton_spread(solver: Solver, problem: Problem) -> float:
    """The `measure_spread` below which Newton's method goes first. It is infinite or 0 where the scores do not matter.

    The first sample stands for all, and constant data is read once.
    """
    regularizer, data = solver.options.regularizer, (problem.upper, problem.lower, problem.values, problem.rhs)
    is_allowed = solver.options.method != "interior-point" and not solver.pattern.coupled.size
    if not is_allowed or all(backend.has_unregularized for backend in solver.backends):
        return 0.0
    if regularizer == "binary":
        return math.inf
    if can_inspect(solver, data) and memoise(regularizer, data, lambda: _are_bounds_harmless(solver, data)):
        return math.inf
    return SHARP_SCORE if regularizer == "shannon" and solver.is_on_host else 0.0


@np.errstate(all="ignore")
def measure_spread(scores: Any, theta: Any) -> float:
    """The standard deviation of the first few `theta * scores`. Those that cannot be read count as 0."""
    if isinstance(scores, Placeholder):
        return 0.0
    return float(to_numpy(scores).ravel()[:_SAMPLED_SCORES].std()) * to_numpy(theta).item(0)


def find_centre(solver: Solver, problem: Problem) -> Any:
    """The duals and reduced scores for scores of 0, if the set is constant and Newton's method can start from them.

    They include the duals that hold down each variable which the rows force to a bound.
    """
    data = problem.upper, problem.lower, problem.values, problem.rhs
    if not are_constant(*data) or any(array.ndim > 1 for array in data):
        return None
    return memoise((solver.options.regularizer, solver.block_count), data, lambda: _solve_centre(solver, problem))


def allocate_result(solver: Solver, scores: Any, block_count: int) -> Result:
    batch, (row_count, column_count), context = scores.shape[:-1], solver.pattern.shape, solver.context
    return Result(
        context.allocate(scores.shape, scores.dtype),
        context.allocate((*batch, row_count), context.float64),
        context.allocate((*batch, column_count), scores.dtype),
        context.allocate((*batch, column_count), scores.dtype),
        context.allocate((*batch, block_count * REPORT_WIDTH), context.float32),
    )


@np.errstate(all="ignore")
def _are_bounds_harmless(solver: Solver, data: tuple[Any, ...]) -> bool:
    """Whether each upper bound is infinite, or follows from a row with no negative entry."""
    upper, lower, values, rhs = (to_numpy(array)[(0,) * (array.ndim - 1)] for array in data)
    if solver.options.regularizer == "euclidean" and solver.links_rows and not np.isinf(lower).all():
        return False  # it can cycle unless the rows are apart, or no bound is met at all
    if np.isinf(upper).all():
        return True
    (row, column), (row_count, column_count) = solver.pattern.entries, solver.pattern.shape
    row_slack = rhs - np.bincount(row, values * lower[column], row_count)
    row_slack[row[values < 0]] = np.inf
    implied_range = np.full(column_count, np.inf)
    np.fmin.at(implied_range, column, row_slack[row] / abs(values))
    is_alone = np.bincount(column, minlength=column_count) == 0
    is_implied = implied_range <= (upper - lower) * (1 + FEW_ROUNDINGS * SINGLE.epsilon)
    return bool((is_implied | is_alone | (upper <= lower)).all())


def _solve_centre(solver: Solver, problem: Problem) -> tuple[Any, Any] | None:
    # Dense rows repay the centre at any size, since without it they take up to twice the iterations.
    sparse = [
        block_group
        for engines in solver.engines.values()
        for block_group in engines.block_groups
        if not block_group.is_dense
    ]
    work = sum(block_group.block_count * block_group.iteration_operations for block_group in sparse)
    if work > _CENTRE_WORK * solver.block_count or any(backend.name == "torch-cg" for backend in solver.backends):
        return None
    policy = SolvePolicy(True, REGULARIZERS[solver.options.regularizer], _CENTRE, solver.precision)
    program = solver.get_program("centre", SOLVE_ARRAYS, lambda: list_centre_stages(solver.backends, policy))
    with get_namespace(problem.upper).constant_scope():
        scores, theta = (
            to_device(a, solver.context.device) for a in (np.zeros(solver.pattern.kinds.scored), np.ones(1))
        )
        result = allocate_result(solver, scores, solver.block_count)
        data = map(get_namespace(problem.upper).stop_gradient, problem[2:6])
        arrays = *Problem(scores, theta, *data), *result
        if not program.bind(arrays, 1, (), solver.context)(arrays):
            return None
    mark_constant(result.dual, result.reduced)
    return result.dual, result.reduced
