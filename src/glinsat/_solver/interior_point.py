"""Mehrotra's predictor-corrector method (1992), for every regulariser and kind of column.

In float64 and beyond it also looks for certificates of infeasibility, regularises the rows so that rounding
cannot inflate the duals, and counts the rounding of the duals as error.
"""

from glinsat._solver import checks, constants, semidefinite
from glinsat._solver import interior_passes as passes
from glinsat._solver.certificates import look_for_certificate
from glinsat._solver.declarations import declare_state
from glinsat._solver.errors import has_accumulated_rounding
from glinsat._solver.excesses import cancel_opposite_columns
from glinsat._solver.interior_answer import find_active_bounds, get_candidate
from glinsat._solver.interior_start import start
from glinsat._solver.primitives import INFINITY, Value, maximum, where
from glinsat._solver.protocol import Column, Engine
from glinsat._solver.recession import look_for_recession_direction
from glinsat._solver.results import store_results
from glinsat._solver.scales import get_tie_tolerance
from glinsat._solver.state import Conditioning, InteriorPoint, Scaling, SecondOrder, Semidefinite


@declare_state(Scaling, SecondOrder, Conditioning, InteriorPoint, Semidefinite)
def interior_point(engine: Engine) -> None:
    state, tol, traits = engine.state, engine.setting("tol"), engine.traits
    may_be_semidefinite = semidefinite.is_supported(engine)
    start(engine)
    for _ in engine.while_any("is_running"):
        gap = passes.step_and_form(engine)
        engine.factor("dual_regularization")
        engine.solve("dy")
        prediction = passes.predict(engine)
        move = prediction.move
        engine.log(
            iteration=state.iteration_count, residual=prediction.residual, gap=gap, step=state.step_length, move=move
        )

        is_near, must_recompute = move <= constants.GUARANTEED_ERROR * tol, _must_recompute(engine)
        is_finite = (gap < INFINITY) & (state.dual_norm < constants.SMALL_FRACTION * traits.precision.huge)
        is_finite = is_finite & ~(is_near & _has_unresolved_variable(engine))
        is_ready = is_finite & is_near & ~must_recompute & _is_barrier_small(engine, gap)
        is_stalled = (
            ~is_finite
            | (state.stalled_iteration_count >= traits.precision.max_stalled_iterations)
            | (state.iteration_count >= state.iteration_limit)
            | (state.certificate_strength > 1.0)
        )
        is_decided = is_stalled
        if may_be_semidefinite:
            # Ties converge as the barrier's square root, and rounding on the optimal face keeps that from vanishing.
            has_gap_stagnated = gap > constants.PROGRESS * state.best_gap
            is_tie = has_gap_stagnated & (prediction.ambiguity <= semidefinite.MAX_TIE_DISTANCE)
            is_decided = is_decided | (state.is_semidefinite & is_tie)
            is_ready = is_ready & semidefinite.is_dual_feasible(engine, find_active_bounds, has_gap_stagnated)
            is_stalled = is_stalled | state.is_unbounded
            engine.log(dual_error=state.dual_error, ambiguity=prediction.ambiguity)
        if traits.is_double_or_higher:
            is_ready = is_ready & ((prediction.ambiguity <= get_tie_tolerance(engine)) | is_decided)
        else:  # what float32 cannot decide is left to float64
            is_ambiguous = prediction.ambiguity > 0.0
            is_rounding = prediction.ambiguity <= constants.FEW_ROUNDINGS * traits.precision.epsilon
            is_ready, is_stalled = is_ready & ~is_ambiguous, is_stalled | (is_ready & is_ambiguous & is_rounding)
        # A multiplier past 0 would unsaturate its variable.
        if traits.is_double_or_higher and traits.regularizer.is_entropy:
            state.final_fraction = 1.0 / maximum(prediction.blocking, 1.0)
        checks.check_when_ready(engine, is_ready, is_stalled, get_candidate, _get_weight)
        if not traits.is_double_or_higher:
            checks.stop_after_failed_checks(engine)

        for _ in engine.if_any(state.should_step):
            dual_step_norm = passes.correct(engine, gap, prediction)
            if traits.is_double_or_higher:
                dual_step_norm = look_for_certificate(engine, dual_step_norm)
            if may_be_semidefinite:
                look_for_recession_direction(engine)
            has_arrived = is_near | (dual_step_norm < state.cumulative_step_norm / constants.PATH_LENGTH_RATIO)
            passes.recompute_reduced_scores(engine, state.should_step & must_recompute & has_arrived)
            passes.move_duals(engine, dual_step_norm)
            growth = 1.0 / (state.score_scale + state.dual_norm)
            optional = dict(dual_error=state.dual_error) if may_be_semidefinite else {}
            _count_iteration(engine, gap=gap, move=move, residual=prediction.residual, growth=growth, **optional)
            if may_be_semidefinite:
                semidefinite.reduce_regularization(engine)
    checks.check_conditioning(engine, _get_weight)
    if traits.has_unregularized:
        cancel_opposite_columns(engine)
    # Once the last stage has failed, it suffices that the rows needed all of their relaxation.
    enough = where(
        engine.setting("is_last") > 0.0, engine.working(constants.RELAXATION / constants.RELAXATION_MARGIN), 1.0
    )
    is_infeasible = traits.is_double_or_higher and ~state.is_solved & (state.certificate_strength > enough)
    for column in engine.columns() if may_be_semidefinite else ():
        column.reduced = where(state.is_unbounded, column.ray, column.reduced)
    store_results(engine, is_infeasible, may_be_semidefinite and state.is_unbounded)


def _get_weight(engine: Engine, column: Column) -> Value:
    return column.weight


def _has_unresolved_variable(engine: Engine) -> Value:
    """Whether a box is so narrow beside the answer that float32 cannot tell where in it a row leaves its variable."""
    state, traits = engine.state, engine.traits
    is_possible = not traits.is_double_or_higher and not traits.regularizer.has_unit_box
    return is_possible and state.has_rows & (state.min_implied_range < engine.setting("tol") * state.answer_scale)


def _is_barrier_small(engine: Engine, gap: Value) -> Value:
    """A large one holds the variables still, which would hide from the test what rounding does to them."""
    state, is_entropy = engine.state, engine.traits.regularizer.is_entropy
    smallest = engine.setting("tol") * maximum(state.min_scale, constants.SMALLEST_FACTOR)
    objective = smallest if is_entropy else state.answer_scale * state.answer_scale
    return not engine.traits.is_double_or_higher or ~state.has_rows | (gap <= state.bound_count * objective)


def _must_recompute(engine: Engine) -> Value:
    """Whether to recompute the reduced scores. In float64 the criterion covers their error, so only if it helps."""
    state, has_rounding_error = engine.state, has_accumulated_rounding(engine)
    if engine.traits.is_double_or_higher:
        max_path_length = constants.PATH_LENGTH_RATIO * (state.score_scale + state.dual_norm)
        return has_rounding_error & (state.cumulative_step_norm > max_path_length)
    return has_rounding_error


def _count_iteration(engine: Engine, **measures: Value) -> None:
    """An iteration is stalled unless one of the measures falls well below its best value."""
    state = engine.state
    state.iteration_count, state.stalled_iteration_count = (
        where(state.should_step, count + 1.0, count) for count in (state.iteration_count, state.stalled_iteration_count)
    )
    for name, value in measures.items():
        best = getattr(state, f"best_{name}")
        has_progressed = state.should_step & (value < constants.PROGRESS * best)
        setattr(state, f"best_{name}", where(has_progressed, value, best))
        state.stalled_iteration_count = where(has_progressed, 0.0, state.stalled_iteration_count)
