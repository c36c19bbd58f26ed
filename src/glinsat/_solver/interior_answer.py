"""The answer that the interior-point method offers to the termination criterion, from its predictor."""

from glinsat._solver import semidefinite
from glinsat._solver.candidates import Candidate
from glinsat._solver.constants import DOUBLE, FEW_ROUNDINGS, INDICATOR_MARGIN, MANY_ROUNDINGS
from glinsat._solver.errors import estimate_primal_rounding, get_inverse_scale
from glinsat._solver.primitives import INFINITY, Value, maximum, minimum, where
from glinsat._solver.protocol import Column, Engine
from glinsat._solver.scales import get_score_scale, get_tie_tolerance
from glinsat._solver.scaling import clipped_point, exact_reduced_score, rounding_at_bounds, scaled_score, user_point
from glinsat._solver.system import get_max_relative_entry, get_pseudorandom_value, term_size


def find_active_bounds(engine: Engine, column: Column) -> tuple[Value, Value]:
    """A bound holds a variable if the predictor shrinks the distance to it more than it does its multiplier.

    A projection waits until each bound is decided, so there a tie counts as active, as in the active-set method.
    """
    fraction = 0.5 if engine.traits.regularizer.is_entropy else INDICATOR_MARGIN
    is_low, is_high = -column.dv > fraction * column.p, column.dv > fraction * column.q
    # The dual regularisation keeps the predictor from deciding a slack that is tied.
    if engine.traits.is_double_or_higher:
        is_low = is_low | _is_tied(engine, column, _get_reduced_score(engine, column), "tolerance_scale")
    if semidefinite.is_supported(engine):  # or a variable that the rows force to a bound
        is_negligible = engine.state.is_semidefinite & ~column.is_slack & _is_near_bound(engine, column)
        is_low = is_low | (is_negligible & (column.p < column.q) & (column.s > column.p))
        is_high = is_high | (is_negligible & (column.q < column.p) & (column.w > column.q))
    return is_low, is_high


def get_candidate(engine: Engine, column: Column) -> Candidate:
    z, predicted = _get_reduced_score(engine, column), column.v + column.dv
    is_low, is_high = find_active_bounds(engine, column)
    if engine.traits.regularizer.is_entropy:
        found = _get_entropy_candidate(engine, column, z, predicted)
    else:
        found = _get_quadratic_candidate(engine, column, z, predicted, ~is_low & ~is_high)
    found = found._replace(distance=where(column.scale > 0.0, found.distance + 0.0 * z, 0.0))
    if engine.traits.has_unregularized:
        x = where(is_low, column.lower, where(is_high, column.upper, _convert_to_user_units(engine, column, predicted)))
        is_active = is_low | is_high
        # A row whose terms vanish resolves a slack that is a tie to its variables.
        if engine.traits.is_double_or_higher:
            is_active = is_active | _is_tied(engine, column, z, "potential_scale")
        inverse_hessian = where(is_active, engine.working(0.0), INFINITY)
        imbalance = semidefinite.get_imbalance(z, is_low, is_high)
        if engine.traits.is_double_or_higher:  # rounding the matrix leaves this much where free columns are dependent
            imbalance = maximum(
                imbalance
                - MANY_ROUNDINGS
                * DOUBLE.epsilon
                * column.gather_reduce("cumulative_step_norm", "sum", term_size)
                * where(column.is_slack, 0.0, engine.working(1.0)),
                0.0,
            )
        linear = x, z, inverse_hessian, imbalance, rounding_at_bounds(column, x)
        found = Candidate(*(where(column.is_unregularized, *pair) for pair in zip(linear, found)))
    if not engine.traits.is_double_or_higher:
        return found
    jitter = get_pseudorandom_value(engine, column.index)
    rounding = engine.traits.precision.dual_epsilon * column.gather_reduce("cumulative_step_norm", "sum", term_size)
    scatter = where(
        column.is_slack & column.is_unregularized, 0.0, jitter * rounding
    )  # its row's others carry a slack's
    accumulated_error = engine.working(exact_reduced_score(engine, column) - column.z)
    found = found._replace(perturbations=(scatter, accumulated_error), z_error=FEW_ROUNDINGS * rounding)
    return _adapt_to_semidefinite(engine, column, found, is_low, is_high) if engine.traits.has_metric else found


def _get_reduced_score(engine: Engine, column: Column) -> Value:
    return engine.working(column.z + engine.state.final_fraction * column.dz)


def _is_near_bound(engine: Engine, column: Column) -> Value:
    inverse_scale = maximum(get_max_relative_entry(column, "tolerance_scale"), get_inverse_scale(engine, column))
    return minimum(column.p, column.q) * inverse_scale < get_tie_tolerance(engine)


def _adapt_to_semidefinite(
    engine: Engine, column: Column, found: Candidate, is_low: Value, is_high: Value
) -> Candidate:
    """The predicted point, which `is_dual_feasible` has tested. A tie counts as active, but is not moved."""
    is_semidefinite, predicted = engine.state.is_semidefinite, column.v + column.dv
    v = where(is_low, column.lo, where(is_high, column.hi, predicted))
    remaining, distance = where(is_low, column.p + column.dv, column.q - column.dv), where(is_low, column.p, column.q)
    is_tie = (remaining > INDICATOR_MARGIN * distance) & ~_is_near_bound(engine, column)
    is_tie = is_tie & (distance * get_inverse_scale(engine, column) <= semidefinite.MAX_TIE_DISTANCE)
    point, residual = (
        where(is_tie, predicted, v),
        found.z - where(semidefinite.is_linear(engine, column), 0.0, predicted),
    )
    x = where(
        point <= column.lo,
        column.lower,
        where(point >= column.hi, column.upper, _convert_to_user_units(engine, column, point)),
    )
    z = where(is_low, minimum(residual, 0.0), where(is_high, maximum(residual, 0.0), 0.0))
    inverse_hessian = where(is_low | is_high, 0.0, where(column.diagonal == 0.0, INFINITY, engine.working(1.0)))
    is_scored, is_free = is_semidefinite & ~column.is_unregularized, is_semidefinite & (column.scale > 0.0)
    return Candidate(
        where(is_free, x, found.x),
        where(is_scored, z + where(column.diagonal == 0.0, 0.0, v), found.z),
        where(is_scored, inverse_hessian, found.inverse_hessian),
        where(is_free, where(is_scored, abs(point - predicted), 0.0) + 0.0 * residual, found.distance),
        found.rounding,
        tuple(where(is_semidefinite, 0.0, perturbation) for perturbation in found.perturbations),
        where(is_semidefinite, 0.0, found.z_error),
    )


def _is_tied(engine: Engine, column: Column, z: Value, row_scales: str) -> Value:
    """Whether it is a slack that is negligible beside that scale of its row, and smaller than its multiplier."""
    gap = column.p * get_max_relative_entry(column, row_scales)
    return column.is_slack & (gap * get_score_scale(engine) < -z) & (gap < get_tie_tolerance(engine))


def _convert_to_user_units(engine: Engine, column: Column, v: Value) -> Value:
    return engine.working(column.offset) + column.scale * v


def _get_entropy_candidate(engine: Engine, column: Column, z: Value, predicted: Value) -> Candidate:
    p, q, inverse_hessian = engine.traits.regularizer.compute_primal(z, 0.0, column.hi - column.lo)
    x, x_rounding = user_point(column, p, q)
    distance = abs(where(q < p, q - (column.q - column.dv), p - (column.p + column.dv)))
    if not engine.traits.is_double_or_higher:  # they may agree only by rounding
        return Candidate(x, z, inverse_hessian, distance + estimate_primal_rounding(engine, p, q), x_rounding)
    # Far from both bounds, the primal minimiser cannot resolve a small `x`, but the iterate can.
    # Without rows, nothing checks that the iterate has arrived.
    is_remote = engine.state.has_rows & (2.0 * abs(predicted) < minimum(p, q))
    rounding = engine.traits.precision.epsilon * minimum(p, q)
    distance = where(is_remote, maximum(distance - FEW_ROUNDINGS * (1.0 + abs(z)) * rounding, 0.0), distance)
    return Candidate(
        where(is_remote, _convert_to_user_units(engine, column, predicted), x), z, inverse_hessian, distance, x_rounding
    )


def _get_quadratic_candidate(engine: Engine, column: Column, z: Value, predicted: Value, is_inside: Value) -> Candidate:
    epsilon = engine.traits.precision.epsilon
    if engine.traits.has_metric:
        z = z - column.coupled("v") - column.coupled("dv")
    if engine.traits.is_double_or_higher:  # the score's own rounding may be wider than a narrow box
        is_rounding = abs(z - predicted) <= FEW_ROUNDINGS * epsilon * abs(scaled_score(engine, column))
        z = where(is_inside & is_rounding, predicted, z)
    v, _, inverse_hessian = engine.traits.regularizer.compute_primal(z, column.lo, column.hi)
    x = clipped_point(column, v)
    return Candidate(
        x, z, inverse_hessian, abs(v - predicted) + epsilon * inverse_hessian * abs(v), rounding_at_bounds(column, x)
    )
