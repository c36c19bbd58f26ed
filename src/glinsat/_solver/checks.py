"""When a second-order method checks the termination criterion, and what follows from the result."""

import functools
import math

from glinsat._solver import constants, scales
from glinsat._solver.candidates import OfColumn
from glinsat._solver.conditioning import check_numerical_rank, estimate_hidden_error
from glinsat._solver.errors import get_inverse_scale
from glinsat._solver.primitives import INFINITY, Value, where
from glinsat._solver.protocol import Column, Engine
from glinsat._solver.termination import compute_error


def initialise_checks(engine: Engine, score_scale: Value) -> None:
    """The state that every method has. `score_scale` is the size of the scores, for the Euclidean regulariser."""
    state = engine.state
    state.iteration_count = engine.earlier_iterations()
    state.is_running = True
    state.should_step = False
    state.is_solved = False
    state.cumulative_step_norm = state.dual_norm = state.max_norm = 0.0
    state.violation = state.min_backward_error = state.error = state.failed_check_count = 0.0
    state.best_error, state.final_fraction, state.is_relaxed = INFINITY, 1.0, False
    scales.initialise_scales(engine, score_scale)


def check_when_ready(
    engine: Engine, is_ready: Value, is_stalled: Value, get_candidate: OfColumn, get_weight: OfColumn
) -> None:
    """Updates `is_solved`, `is_running` and `should_step`. It needs the factor for the weights of `get_weight`.

    A problem that is ready waits until all are, so that the costly check runs once or twice for a group.
    """
    state = engine.state
    is_checked = state.is_running & (is_ready | is_stalled)
    state.should_step = state.is_running & ~is_checked
    for _ in engine.once_all(~state.should_step):
        state.error = compute_error(engine, get_candidate, lambda column: get_weight(engine, column))
        # The check rewrites the results of every problem in the group, so one that has passed must pass again.
        state.is_solved = (state.is_solved | (is_checked & is_ready)) & (state.error <= 1.0)
        has_progressed = is_checked & (state.error < constants.PROGRESS * state.best_error)
        state.best_error = where(has_progressed & ~state.is_solved, state.error, state.best_error)
        count = state.failed_check_count
        state.failed_check_count = where(is_checked & ~has_progressed, count + 1.0, count)
        state.should_step = state.is_running = state.is_running & ~state.is_solved & ~is_stalled


def stop_after_failed_checks(engine: Engine) -> None:
    """Leaves a problem to the next stage once several checks have failed with no progress."""
    state = engine.state
    state.is_running = state.is_running & (state.failed_check_count < constants.MAX_FAILED_CHECKS)
    state.should_step = state.should_step & state.is_running


def check_conditioning(engine: Engine, get_weight: OfColumn) -> None:
    """The part of the criterion that follows the iterations, since more of them would not remove its error."""
    state, get_column_weight = engine.state, functools.partial(get_weight, engine)

    def get_test_weight(column: Column) -> Value:
        is_masked = abs(engine.working(column.z)) > constants.OUTLIER_RATIO * scales.get_score_scale(engine)
        is_inactive = (
            where(
                column.is_unregularized,
                column.inverse_hessian,
                engine.working(column.z) - math.log(constants.SMALL_FRACTION),
            )
            > 0.0
        )
        return where((column.scale > 0.0) & ~is_masked & (is_inactive | ~column.is_slack), engine.working(1.0), 0.0)

    if engine.traits.precision is not constants.EXTENDED:
        error = estimate_hidden_error(engine, get_column_weight, functools.partial(get_inverse_scale, engine))
        state.is_solved = state.is_solved & (error <= engine.setting("tol"))
        check_numerical_rank(engine, get_column_weight, get_test_weight)
