"""What the interior-point method adds for a semidefinite metric, in float64 and beyond.

That concerns the columns whose diagonal is 0, and all those of a metric that is singular apart from such columns.
Their optimum need not be unique, so it has no forward error bound by the scores. Like other
unregularised columns, they get a primal regularisation, and only their dual residual is tested.
"""

from collections.abc import Callable

from glinsat._solver import constants
from glinsat._solver.primitives import CONVENTIONAL_INFINITY, INFINITY, Value, exp, log, maximum, minimum, where
from glinsat._solver.protocol import Column, Engine
from glinsat._solver.system import term_size

ActiveBounds = Callable[[Engine, Column], tuple[Value, Value]]  # whether the lower and the upper bound are active
_MIN_MASK = constants.OUTLIER_RATIO**2  # a guess, which only the scales depend on
MAX_TIE_DISTANCE = constants.MANY_ROUNDINGS * constants.DOUBLE.epsilon**0.5  # of a variable's scale


def is_supported(engine: Engine) -> bool:
    return engine.traits.has_metric and engine.traits.is_double_or_higher


def is_semidefinite(engine: Engine, column: Column) -> Value:
    return is_supported(engine) and ~column.is_unregularized & (
        (column.diagonal == 0.0) | (engine.state.null_eigenvalue > 0.0)
    )


def is_linear(engine: Engine, column: Column) -> Value:
    """Whether its term in the objective is linear."""
    return column.is_unregularized | (column.diagonal == 0.0) if is_supported(engine) else column.is_unregularized


def initialise_scales(engine: Engine) -> None:
    """Finds a typical `v` for the linear columns, which their scores do not give.

    `theta` does not affect a linear program, so there it is chosen to make `z` as large as `v`, as a metric would.
    """
    state = engine.state
    state.null_eigenvalue = engine.working(engine.load_sample("null_eigenvalue"))
    marked, linear, curved = (engine.reduction("max") for _ in range(3))
    for column in engine.columns():
        column.ray = engine.working(0.0)
        is_free = (column.scale > 0.0) & ~column.is_unregularized
        for reduction, is_counted in (
            (marked, is_semidefinite(engine, column)),
            (linear, column.diagonal == 0.0),
            (curved, column.diagonal > 0.0),
        ):
            reduction.add(where(is_free & is_counted, engine.working(1.0), 0.0))
    state.is_semidefinite, state.is_unbounded = marked.value > 0.0, False
    state.linear_scale = state.min_score = 0.0
    state.dual_error, state.linear_curvature = INFINITY, 1.0
    for _ in engine.if_any(state.is_semidefinite):
        (score_scale, min_score), data_scale = _measure_scores(engine), _measure_data(engine)
        state.linear_scale = where(state.is_semidefinite & ((linear.value > 0.0) | (min_score == 0.0)), data_scale, 0.0)
        factor = where(linear.value > curved.value, data_scale / score_scale, 1.0)
        state.theta, state.min_score = state.theta * factor, min_score * factor


def _measure_scores(engine: Engine) -> tuple[Value, Value]:
    """The mean magnitude without masks, or 1; and the smallest that is not negligible beside it, or 0."""
    min_score, total, count = engine.reduction("min"), engine.reduction("sum"), engine.reduction("sum")
    for column in engine.columns():
        score = _get_score(engine, column)
        min_score.add(where(score > 0.0, score, INFINITY))
        is_counted = (score > 0.0) & (abs(column.score) < _MIN_MASK)
        total.add(where(is_counted, score, 0.0))
        count.add(where(is_counted, engine.working(1.0), 0.0))
    has_scores = min_score.value < INFINITY
    mean = where(count.value > 0.0, total.value / count.value, where(has_scores, min_score.value, 1.0))
    return mean, where(has_scores, maximum(min_score.value, constants.SMALL_FRACTION * mean), 0.0)


def _measure_data(engine: Engine) -> Value:
    """The geometric mean of the finite ranges and right-hand sides, or 1; and at least what the rows force."""
    total, count = engine.reduction("sum"), engine.reduction("sum")

    def add(value: Value) -> None:
        is_counted = (value > 0.0) & (value < CONVENTIONAL_INFINITY)
        total.add(log(where(is_counted, value, 1.0)))
        count.add(where(is_counted, engine.working(1.0), 0.0))

    for column in engine.columns():
        add(where(column.scale > 0.0, column.implied_range, 0.0))
    for row in engine.rows():
        add(abs(engine.working(row.target)))
    return maximum(exp(total.value / maximum(count.value, 1.0)), engine.state.forced_scale)


def get_primal_regularization(engine: Engine, column: Column) -> Value:
    """It is added to the curvature in the factor, which keeps that quasi-definite."""
    state = engine.state
    curvature = where(
        column.diagonal == 0.0, state.linear_curvature * minimum(state.score_scale / state.initial_scale, 1.0), 1.0
    )
    return where(is_semidefinite(engine, column), curvature / engine.traits.precision.max_free_weight, 0.0)


def raise_dual_regularization(engine: Engine, column: Column, weight: Value) -> Value:
    """The weight that sets it. A row that goes first adds its pivot's inverse to the metric, and the rounding of that
    must stay below the primal regularisation. Otherwise a variable with no box would drift far along the optimal face.
    """
    if not is_supported(engine):
        return weight
    can_drift = (engine.state.null_eigenvalue > 0.0) & (column.hi - column.lo >= engine.traits.precision.huge)
    return where(can_drift, weight / constants.SMALL_FRACTION, weight)


def reduce_regularization(engine: Engine) -> None:
    """It limits the steps along an edge that is all but flat. Extended precision has the digits to do with less."""
    state, precision = engine.state, engine.traits.precision
    if precision is constants.EXTENDED:
        is_slow = state.should_step & (state.stalled_iteration_count > constants.MAX_FAILED_CHECKS)
        is_slow = is_slow & (state.dual_error > precision.backward_error)
        reduced = maximum(
            constants.PROGRESS**2 * state.linear_curvature, precision.pivot_fraction**0.5 * precision.max_free_weight
        )
        state.linear_curvature = where(is_slow, reduced, state.linear_curvature)


def is_unblocked(engine: Engine, column: Column, move: Value) -> Value:
    """Whether no bound lies in that direction."""
    return where(move > 0.0, column.hi, -column.lo) >= engine.traits.precision.huge


def _compute_dual_residual(engine: Engine, column: Column) -> Value:
    """`z - M v` after the predictor, with no bound's multiplier."""
    curved = where(is_linear(engine, column), 0.0, column.v + column.dv)
    return engine.working(column.z + column.dz - curved - column.coupled("v") - column.coupled("dv"))


def get_score_tolerance(engine: Engine) -> Value:
    """The null space is known only as well as the metric, so the scores' part in it may have that error too."""
    return maximum(engine.setting("tol"), engine.state.null_eigenvalue)


def get_imbalance(residual: Value, is_low: Value, is_high: Value) -> Value:
    """The part of a dual residual that no active bound's multiplier can balance."""
    return maximum(where(is_low, residual, where(is_high, -residual, abs(residual))), 0.0)


def is_dual_feasible(engine: Engine, find_active_bounds: ActiveBounds, has_gap_stagnated: Value) -> Value:
    """Whether the predicted point is optimal for scores within `tol` of the given ones. It sets `dual_error`.

    A small residual can hide a large error in `x`, so it must also be as small as a backward error, or stop falling.
    """
    state = engine.state
    state.previous_dual_error = state.dual_error
    for _ in engine.if_any(state.is_semidefinite):
        state.dual_error = where(state.is_semidefinite, _measure_dual_error(engine, find_active_bounds), INFINITY)
    tol, has_stagnated = get_score_tolerance(engine), state.dual_error > constants.PROGRESS * state.previous_dual_error
    allowed = where(has_gap_stagnated, tol, engine.working(constants.DOUBLE.step_tolerance))
    allowed = minimum(tol, where(has_stagnated, allowed, constants.DOUBLE.backward_error))
    return ~state.is_semidefinite | (state.dual_error <= allowed)


def _measure_dual_error(engine: Engine, find_active_bounds: ActiveBounds) -> Value:
    """The largest dual residual beyond its rounding, relative to its score. Masks must set no scale for the others."""
    state, max_term, max_curved = engine.state, engine.reduction("max"), engine.reduction("max")
    for column in engine.columns():
        is_low, is_high = find_active_bounds(engine, column)
        curved = where(is_linear(engine, column) | (column.scale == 0.0), 0.0, column.v)
        max_term.add(
            maximum(abs(curved + column.coupled("v")), where(is_low | is_high, 0.0, _get_score(engine, column)))
        )
        max_curved.add(abs(curved))
    # Without scores, the gradient may vanish as a whole.
    min_scale = where(state.min_score > 0.0, state.min_score, constants.SMALL_FRACTION * state.score_scale)
    min_scale, error = maximum(min_scale, constants.SMALL_FRACTION * max_term.value), engine.reduction("max")
    for column in engine.columns():
        (is_low, is_high), residual = find_active_bounds(engine, column), _compute_dual_residual(engine, column)
        score, dual_terms = _get_score(engine, column), column.gather_reduce("cumulative_step_norm", "sum", term_size)
        rounding = constants.MANY_ROUNDINGS * constants.DOUBLE.epsilon * (dual_terms + max_curved.value)
        imbalance = get_imbalance(residual, is_low, is_high) - rounding
        # Duals that masks have inflated can lose a score altogether, which no residual shows.
        lost = constants.FEW_ROUNDINGS * engine.traits.precision.dual_epsilon * dual_terms
        lost = maximum(lost - where(is_low | is_high, abs(residual), 0.0), imbalance + rounding)
        is_lost = (score > 0.0) & (lost > constants.SINGLE.backward_error * (score + min_scale))
        error.add(where(column.scale > 0.0, where(is_lost, lost, imbalance) / (score + min_scale), 0.0))
    return error.value


def _get_score(engine: Engine, column: Column) -> Value:
    """The magnitude of `z` at duals of 0."""
    score = engine.working(engine.state.theta) * column.scale * column.score - column.fixed_coupling
    return where(column.scale > 0.0, abs(score), 0.0)
