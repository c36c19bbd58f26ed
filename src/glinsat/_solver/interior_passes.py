"""The three passes of an iteration of the interior-point method. `steps` has their formulas."""

from typing import NamedTuple

from glinsat._solver import constants, scales, semidefinite, steps
from glinsat._solver.errors import ErrorNorm
from glinsat._solver.interior_start import compute_primal_rhs, get_barrier_fraction
from glinsat._solver.primitives import Value, clip, maximum, minimum, where
from glinsat._solver.protocol import Column, Engine, Row
from glinsat._solver.regularizers import SHANNON
from glinsat._solver.scaling import exact_reduced_score
from glinsat._solver.system import eliminate_column, recover_move, regularize_for_uneliminated, update_where


class Prediction(NamedTuple):
    move: Value  # the largest, as a fraction of its variable's scale
    blocking: Value  # the inverse of the longest step
    curvature: Value  # of the gap along the step
    price: Value  # of the rows' residual, at the predicted duals
    residual: Value  # the largest
    dual_price: Value  # of the dual residual that the primal regularisation leaves, towards the bounds
    ambiguity: Value  # the largest distance to a bound that may or may not be active, relative to its scale


def step_and_form(engine: Engine) -> Value:
    """Takes the pending step, then forms the predictor's equations. Returns the gap."""
    state, traits = engine.state, engine.traits
    engine.begin_assembly()
    for row in engine.rows():
        row.residual, row.max_term = row.target, row.max_fixed_term
        row.dy, row.dual_regularization = engine.system(0.0), engine.working(0.0)
    for column in engine.columns():  # three short passes overlap better on a CPU than one long one
        _take_step(engine, column)
    gap, largest, max_weight = engine.reduction("sum"), engine.reduction("max"), engine.reduction("max")
    for column in engine.columns():
        v, p, q = column.v, column.p, column.q
        over_p, over_q = steps.reciprocals(p, q)
        curvature = traits.regularizer.curvature(over_p, over_q)
        curvature = where(semidefinite.is_linear(engine, column), engine.working(0.0), curvature)
        if semidefinite.is_supported(engine):
            curvature = curvature + semidefinite.get_primal_regularization(engine, column)
        column.weight = weight = where(
            column.scale > 0.0, 1.0 / (column.s * over_p + column.w * over_q + curvature), 0.0
        )
        column.dv = compute_primal_rhs(engine, column, v, p, over_q)
        gap.add((p * column.s + q * column.w) / get_barrier_fraction(engine, column))
        if traits.has_unregularized:
            max_weight.add(where(semidefinite.is_linear(engine, column), 0.0, weight))
    # An auxiliary variable's weight is capped in proportion to the others, or it would swamp them in the pivots.
    weight_scale = maximum(max_weight.value, state.initial_scale / state.max_score)
    for column in engine.columns():
        v, p, q, weight, primal_rhs = column.v, column.p, column.q, column.weight, column.dv
        # A weight is in the square of its variable's units, and a free variable may be far larger than the others.
        # Dependent variables can then drift without limit, so the last stage keeps one cap for all.
        is_relative = traits.has_unregularized and traits.precision is not constants.EXTENDED
        relative = maximum(abs(v) / state.initial_scale, 1.0) if is_relative else 1.0
        natural_weight = weight_scale * (relative * relative)
        if traits.has_unregularized:
            capped = minimum(weight, traits.precision.max_free_weight * natural_weight)
            column.weight = weight = where(column.is_unregularized & ~column.is_slack, capped, weight)
        # At a vertex the bound cancels `b`, leaving the distance to it, which float32 would lose beside the bound.
        is_high = q < minimum(abs(v), p)
        point = engine.wide(where(is_high, column.hi, 0.0)) + where(is_high, -q, v)
        moved = eliminate_column(engine, column, "dy", weight, primal_rhs)
        if traits.is_double_or_higher:
            column.add_to("residual", -point)
            column.add_to("dy", -moved)
            scales.add_terms(engine, column, v + column.offset * column.inverse_scale, largest)
        else:
            column.add_to("residual", -(point + moved))
        column.assemble(weight)
        is_linear = semidefinite.is_linear(engine, column)
        weight = where(is_linear, minimum(weight, natural_weight), weight)
        regularize_for_uneliminated(engine, column, semidefinite.raise_dual_regularization(engine, column, weight))
    if traits.is_double_or_higher:
        scales.compute_row_scales(engine, largest)
    for row in engine.rows():
        if traits.is_double_or_higher:  # a residual well within the criterion then at most doubles the duals
            negligible = constants.INDICATOR_MARGIN * traits.precision.backward_error * row.tolerance_scale
            amount = negligible / (state.score_scale + state.dual_norm)
            row.dual_regularization = row.dual_regularization + amount
            _relax_row(engine, row)
            row.residual = scales.discard_rounding(engine, row, row.residual)
        row.dy = row.dy + row.residual
    return gap.value + traits.precision.tiny  # a block may have no columns


def _relax_row(engine: Engine, row: Row) -> None:
    """On a set that is proved infeasible, `b` may move. Half of that move follows the row's dual, as under a Huber
    penalty, which shares a conflict among its rows. The other half is a dead zone, so that the duals stop growing.
    """
    state = engine.state
    fraction = minimum(constants.RELAXATION_MARGIN * state.certificate_strength, constants.RELAXATION)
    half = where(state.is_relaxed, 0.5 * fraction * scales.get_row_tolerance(engine, row), 0.0)
    compliance = half / maximum(constants.RELAXATION_MARGIN * state.max_score, abs(engine.working(row.y)))
    residual = row.residual - compliance * row.y
    row.dual_regularization = row.dual_regularization + compliance
    row.residual = residual - clip(engine.working(residual), -half, half)


def _take_step(engine: Engine, column: Column) -> None:
    """No other equation holds a multiplier, so each is limited on its own, and none cuts the step short."""
    should_step, length = engine.state.should_step, engine.state.step_length
    v, p, q = steps.moved_point(column.v, column.p, column.q, length * column.dv, column.lo, column.hi)
    s = maximum(column.s + length * column.weight, column.s / constants.MAX_STEP_RATIO)
    w = maximum(column.w + length * column.dw, column.w / constants.MAX_STEP_RATIO)
    update_where(column, should_step, dict(v=v, p=p, q=q, s=s, w=w, z=column.z + length * column.dz))


def predict(engine: Engine) -> Prediction:
    """Completes the predictor, and sums the two parts of the corrector's right-hand side."""
    price, residual = engine.reduction("sum"), engine.reduction("max")
    for row in engine.rows():
        row.centring = row.second_order = engine.system(0.0)
        price.add(engine.working(row.y + row.dy) * engine.working(row.residual))
        residual.add(abs(engine.working(row.residual)))
    blocking, curvature, move = engine.reduction("max"), engine.reduction("sum"), ErrorNorm(engine)
    largest, ambiguity, dual_price = engine.reduction("max"), engine.reduction("max"), engine.reduction("sum")
    for column in engine.columns():
        column.dz, weight, fraction = column.dot("dy"), column.weight, get_barrier_fraction(engine, column)
        column.dv = dv = engine.working(recover_move(engine, column, "dy", weight, column.dv, column.dz))
        terms = steps.predictor_terms(dv, column.p, column.q, column.s, column.w)
        blocking.add(terms.blocking)
        curvature.add(terms.curvature / fraction)
        move.add(column, where(semidefinite.is_semidefinite(engine, column), 0.0, dv))
        if semidefinite.is_supported(engine):
            term = semidefinite.get_primal_regularization(engine, column) * dv * dv
            dual_price.add(where(semidefinite.is_unblocked(engine, column, dv), 0.0, term))
        if not engine.traits.regularizer.is_entropy:
            ambiguity.add(_measure_ambiguity(engine, column, dv))
        elif engine.traits.is_double_or_higher:
            ambiguity.add(where(column.is_unregularized, _measure_ambiguity(engine, column, dv), 0.0))
        for rows, primal_rhs in (("centring", terms.centring * fraction), ("second_order", terms.second_order)):
            column.add_to(rows, -eliminate_column(engine, column, rows, weight, primal_rhs))
        largest.add(where(column.is_slack | column.is_unregularized | (column.scale == 0.0), 0.0, abs(column.v)))
    if not engine.traits.is_double_or_higher:
        engine.state.answer_scale = maximum(largest.value, engine.state.min_answer_scale)
    return Prediction(
        move.value, blocking.value, curvature.value, price.value, residual.value, dual_price.value, ambiguity.value
    )


def _measure_ambiguity(engine: Engine, column: Column, dv: Value) -> Value:
    """The predictor removes all of the distance to an active bound, and none to another (Tapia's indicator).

    In between, or where rounding could swap the distance and its multiplier, the derivative is not yet decided.
    """
    is_lower = column.p < column.q
    distance, multiplier = where(is_lower, column.p, column.q), where(is_lower, column.s, column.w)
    scale = minimum(engine.state.answer_scale, column.implied_range)
    is_undecided = abs(where(is_lower, -dv, dv) / distance - 0.5) < 0.5 - constants.INDICATOR_MARGIN
    is_rounding = distance + multiplier < constants.FEW_ROUNDINGS * engine.traits.precision.epsilon * scale
    return where((column.scale > 0.0) & (is_undecided | is_rounding), distance / scale, 0.0)


def correct(engine: Engine, gap: Value, prediction: Prediction) -> Value:
    """Turns the predictor into the full step, and finds its length. Returns the largest move of a dual.

    `ds` overwrites the weights.
    """
    state = engine.state
    target, fraction = steps.centring_target(gap, prediction.curvature, prediction.blocking, state.bound_count)
    if engine.traits.is_double_or_higher:  # a barrier far below the residual's price traps the iterate in a corner
        price = where(state.is_relaxed, 0.0, prediction.price)  # a relaxed row's residual need not vanish
        target = target * clip(constants.PROGRESS * price / gap, 1.0, constants.MAX_STEP_RATIO)
    if semidefinite.is_supported(engine):  # and so does one far below the price of the dual residual
        target = maximum(target, minimum(prediction.dual_price, gap) / state.bound_count)
    target = maximum(target, _compute_min_barrier(engine))
    for row in engine.rows():
        row.centring = target * row.centring + fraction * row.second_order
    for column in engine.columns() if engine.traits.has_uneliminated else ():
        column.set_uneliminated(
            "centring",
            target * column.get_uneliminated("centring") + fraction * column.get_uneliminated("second_order"),
        )
    engine.solve("centring")
    dual_step_norm, blocking = engine.reduction("max"), engine.reduction("max")
    for row in engine.rows():
        row.step = row.dy + row.centring
        # The two parts may cancel, but their rounding in `dz` stays.
        dual_step_norm.add(maximum(abs(engine.working(row.step)), abs(engine.working(row.centring))))
    for column in engine.columns():
        dz, point = column.dot("centring"), (column.p, column.q, column.s, column.w)
        up, down = steps.compute_centring_rhs(
            column.dv, *point, target * get_barrier_fraction(engine, column), fraction
        )
        dv = column.dv + engine.working(recover_move(engine, column, "centring", column.weight, up - down, dz))
        column.weight, column.dw, own_blocking = steps.multiplier_steps(dv, *point, up, down)
        column.dv, column.dz = dv, column.dz + dz
        blocking.add(own_blocking)
    state.step_length = steps.step_length(blocking.value)
    return where(state.should_step, state.step_length * dual_step_norm.value, 0.0)


def _compute_min_barrier(engine: Engine) -> Value:
    """A degenerate variable is left at the barrier's square root, which must be well within the tolerance of a tie."""
    resolution = constants.INDICATOR_MARGIN * scales.get_tie_tolerance(engine)
    smallest = engine.state.min_scale
    min_barrier = resolution * resolution * smallest * engine.traits.regularizer.get_score_unit(smallest)
    if engine.traits.regularizer is SHANNON:  # an entry's weight is its distance from `lower`, and not its magnitude
        min_barrier = min_barrier * minimum(smallest / engine.state.min_depth, 1.0)
    return maximum(min_barrier, engine.traits.precision.min_fraction)


def recompute_reduced_scores(engine: Engine, chosen: Value) -> None:
    for _ in engine.if_any(chosen):
        for column in engine.columns():
            column.z = where(chosen, exact_reduced_score(engine, column), column.z)
        for row in engine.rows():
            row.cumulative_step_norm = where(chosen, abs(engine.working(row.y)), row.cumulative_step_norm)
        engine.state.cumulative_step_norm = where(chosen, 0.0, engine.state.cumulative_step_norm)


def move_duals(engine: Engine, dual_step_norm: Value) -> None:
    """The columns follow in the next pass."""
    state, size = engine.state, engine.reduction("max")
    for row in engine.rows():
        move = where(state.should_step, state.step_length * row.step, 0.0)
        row.y, row.cumulative_step_norm = row.y + move, row.cumulative_step_norm + abs(engine.working(move))
        size.add(abs(engine.working(row.y)))
    state.cumulative_step_norm, state.dual_norm = state.cumulative_step_norm + dual_step_norm, size.value
