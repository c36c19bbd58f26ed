"""The scales that the termination criterion's tolerances refer to.

A variable's scale is its implied range, or the answer's largest entry if that is less. A row's is its largest term
plus `|b|`. Both have a minimum, without which an answer or a row that vanishes could never converge.
"""

from glinsat._solver import constants
from glinsat._solver.primitives import INFINITY, Value, maximum, minimum, where
from glinsat._solver.protocol import Column, Engine, Reduction, Row
from glinsat._solver.scaling import get_norm_weight
from glinsat._solver.system import term_size


def initialise_scales(engine: Engine, score_scale: Value) -> None:
    """An answer that vanishes altogether is found to within what float64 can resolve of its data."""
    state, regularizer = engine.state, engine.traits.regularizer
    resolution = constants.DOUBLE.epsilon / engine.setting("tol")
    if regularizer.has_unit_box:
        state.min_answer_scale = resolution * state.min_implied_range
    elif regularizer.is_entropy:  # the scores give no scale, but `lower + exp(z)` cancels if `lower` is negative
        min_depth = engine.reduction("min")
        for column in engine.columns():
            min_depth.add(where((column.scale == 0.0) | column.is_unregularized, INFINITY, -column.lower))
        underflow = constants.SMALLEST_SINGLE * engine.setting("has_single_output")
        state.min_depth = where(min_depth.value < INFINITY, maximum(min_depth.value, 0.0), 0.0)
        state.min_answer_scale = maximum(maximum(underflow, constants.SMALLEST_FACTOR), resolution * state.min_depth)
    else:
        state.min_answer_scale = resolution * score_scale
    state.answer_scale = state.min_scale = (
        1.0 if regularizer.has_unit_box else minimum(score_scale, state.min_implied_range)
    )


def add_terms(engine: Engine, column: Column, scaled: Value, max_norm: Reduction) -> None:
    """Counts `scaled = x / column_scale` towards the scales of its rows and of the answer."""
    own = where(column.is_slack, 0.0, engine.working(scaled))
    column.scatter_reduce("max_term", "max", term_size, own)
    max_norm.add(where(column.is_unregularized, 0.0, abs(own) * get_norm_weight(engine, column)))


def compute_row_scales(engine: Engine, max_norm: Reduction) -> Value:
    """Sets each row's `tolerance_scale` and `potential_scale`.

    Returns the smallest fraction of a row's potential scale that one variable can give it.
    """
    state, tol = engine.state, engine.setting("tol")
    state.answer_scale = _compute_answer_scale(engine, max_norm.value)
    state.max_norm = max_norm.value
    # A homogeneous row takes the minimum scale in the data, or it would leave a narrow variable beside it undecided.
    data_scale = where(state.forced_scale > 0.0, minimum(state.answer_scale, state.forced_scale), state.answer_scale)
    data_scale = minimum(data_scale, state.min_implied_range)
    # Any other row can hold only to the rounding that its variables inherit from the rest of the answer.
    box_scale = minimum(state.answer_scale, state.min_width)
    inherited = minimum(constants.MANY_ROUNDINGS * constants.DOUBLE.epsilon / tol, constants.SMALL_FRACTION)
    min_row_scale, min_relative_term = engine.reduction("min"), engine.reduction("min")
    for row in engine.rows():
        has_rhs = row.rhs_magnitude > 0.0
        min_term = minimum(row.min_range_term, where(has_rhs, box_scale, data_scale) * row.min_relative_entry)
        size = maximum(row.max_term + row.rhs_magnitude, where(has_rhs, inherited, constants.SMALL_FRACTION) * min_term)
        row.tolerance_scale = size = maximum(size, engine.traits.precision.tiny)
        row.potential_scale = scale = maximum(size, min_term)
        min_row_scale.add(scale)
        min_relative_term.add(minimum(row.min_range_term, state.answer_scale * row.min_relative_entry) / scale)
    max_scale = 1.0 if engine.traits.regularizer.has_unit_box else minimum(state.answer_scale, state.min_implied_range)
    state.min_scale = minimum(min_row_scale.value, max_scale)
    return min_relative_term.value


def _compute_answer_scale(engine: Engine, max_norm: Value) -> Value:
    """A projection that is small beside its scores is still resolved, unless it is no more than their rounding."""
    min_scale = engine.state.min_answer_scale
    if engine.traits.regularizer.is_entropy:
        return maximum(max_norm, min_scale)
    has_vanished = constants.SMALL_FRACTION * max_norm <= engine.setting("tol") * min_scale
    return where(has_vanished, min_scale, max_norm)


def get_rhs_error(engine: Engine, row: Row) -> Value:
    """The error that the row's `b` may carry from its dtype."""
    return constants.ROUNDINGS_OF_B * (engine.setting("rounding") + engine.working(row.roundoff)) * row.rhs_magnitude


def get_row_tolerance(engine: Engine, row: Row) -> Value:
    """The largest residual that a row may keep on a set that is infeasible as given."""
    return engine.setting("tol") * row.tolerance_scale + get_rhs_error(engine, row)


def get_tie_tolerance(engine: Engine) -> Value:
    """The relative distance within which a bound may count as active or not.

    Where rows are nearly dependent, a slack that is tiny beside its row still moves `x` far.
    """
    tolerance, precision = constants.SMALL_FRACTION * engine.setting("tol"), engine.traits.precision
    return where(engine.state.may_be_ill_conditioned, minimum(tolerance, precision.backward_error), tolerance)


def discard_rounding(engine: Engine, row: Row, residual: Value) -> Value:
    """What must be removed of a residual. Removing the rounding of the row's terms would only perturb the duals."""
    if not engine.traits.is_double_or_higher:
        return residual
    rounding = constants.FEW_ROUNDINGS * constants.DOUBLE.epsilon * (row.max_term + row.rhs_magnitude)
    return where(abs(engine.working(residual)) <= rounding, 0.0, residual)


def get_score_scale(engine: Engine) -> Value:
    """The change in a reduced score that moves the smallest variable by its scale."""
    return engine.traits.regularizer.get_score_unit(minimum(engine.state.answer_scale, engine.state.min_scale))
