"""The termination criterion of every second-order method: one error bound, as in LAPACK's `xGERFS`.

The candidate `x` minimises the Lagrangian at the latest duals, so it is exactly optimal for `b - r`, where
`r = b - A x`. Let `P` and `Q` be the blocks of the inverse KKT matrix that map a dual and a primal residual to a
change in `x`. The method's factor applies them. The candidate is accepted when

    rows             |r_i| <= tol row_scale_i
    forward error    max(|Q r|, |P e|, |x - iterate|)_j <= tol variable_scale_j
    backward error   |r - A clip(Q r)|_i <= backward_error min_term_i

`e` is the error in the reduced scores. `|x - iterate|` shows whether the linearisation holds. The factor is
regularised, so it misses part of `Q r` on nearly dependent rows. That part stays in the refined residual, which must
therefore be negligible beside the smallest term that a variable can give a row. `scales` defines the scales.
After the iterations, `conditioning` estimates the part of `Q r` that even this bound misses.

A set that is proved infeasible by a rounding is solved for `b - r` itself, so there `r` needs no correction.
"""

from glinsat._solver import constants, errors, results, scales
from glinsat._solver.candidates import OfColumn, evaluate_candidate
from glinsat._solver.primitives import Value, maximum, minimum, where
from glinsat._solver.protocol import Engine
from glinsat._solver.system import recover_move


def compute_error(engine: Engine, get_candidate: OfColumn, get_weight: errors.Weights) -> Value:
    """The largest of the three errors, in units of what is allowed. It also prepares the results."""
    distance, min_relative_term, perturbations = evaluate_candidate(engine, get_candidate)
    row_error = _compute_row_error(engine)
    if engine.traits.is_double_or_higher:
        row_error = maximum(row_error, errors.compute_propagated_row_error(engine))
    for perturbation in perturbations:
        distance = maximum(distance, errors.estimate_perturbation_error(engine, perturbation, get_weight))
    if perturbations:
        distance = maximum(distance, errors.estimate_nonlinear_error(engine, get_weight))
    results.weigh_inactive_slacks(engine)
    engine.solve("correction")
    correction, dual_error = errors.ErrorNorm(engine), engine.reduction("max")
    for column in engine.columns():
        dz = column.dot("correction")
        move = engine.working(recover_move(engine, column, "correction", get_weight(column), 0.0, dz))
        correction.add(column, move)
        column.add_to("refined_residual", -errors.clip_to_box(engine, column, move))
        if engine.traits.has_unregularized:
            dual_error.add(errors.estimate_dual_residual_effect(engine, column))
        results.convert_to_user_units(engine, column)
    forward_error = maximum(maximum(distance, correction.value), dual_error.value) / engine.setting("tol")
    backward_error = _compute_backward_error(engine, min_relative_term)
    engine.log(violation=engine.state.violation, forward_error=forward_error, backward_error=backward_error)
    return maximum(maximum(forward_error, row_error), backward_error)


def _compute_row_error(engine: Engine) -> Value:
    """The worst residual, in units of what is allowed. It also sets `state.violation` as a user would find it."""
    state, tol = engine.state, engine.setting("tol")
    violation, error = engine.reduction("max"), engine.reduction("max")
    for row in engine.rows():
        residual = engine.working(row.residual)
        size = row.tolerance_scale + row.underflow * (constants.SMALLEST_SINGLE / tol)
        returned = engine.working(row.residual + row.slack_term) - row.rounding
        excess = where(row.is_inequality > 0.0, maximum(-returned, 0.0), abs(returned))
        allowed = tol * size + where(state.is_relaxed, scales.get_rhs_error(engine, row), 0.0)
        violation.add(excess / size)
        if engine.traits.has_unregularized:
            row.relative_terms = (row.max_term + row.rhs_magnitude) / row.tolerance_scale
        error.add(maximum(excess / allowed, abs(residual) / (allowed + tol * abs(row.slack_term))))
        removable = where(state.is_relaxed, 0.0, scales.discard_rounding(engine, row, row.residual))
        row.refined_residual = row.correction = engine.system(removable)
        rounding = engine.traits.precision.epsilon * abs(residual) + constants.DOUBLE.epsilon * (
            size + abs(row.slack_term)
        )
        row.residual_error = constants.FEW_ROUNDINGS * rounding + scales.get_rhs_error(engine, row)
    state.violation = violation.value
    return error.value


def _compute_backward_error(engine: Engine, min_relative_term: Value) -> Value:
    """The refined residual, in units of what is allowed. A first stage is held to the precision of the scores."""
    precision, tol = engine.traits.precision, engine.setting("tol")
    term = minimum(min_relative_term * maximum(engine.state.term_count / constants.CHANCE_TERM_COUNT, 1.0), 1.0)
    is_single = (engine.setting("is_careful") == 0.0) & (engine.setting("has_single_output") > 0.0)
    single_error = term * minimum(tol, constants.SINGLE.backward_error)
    single_error = minimum(single_error, constants.ROUNDINGS_OF_B * constants.SINGLE.epsilon)
    allowed = where(is_single, single_error, term * precision.backward_error)
    allowed = maximum(allowed, engine.state.min_backward_error)
    allowed, error = maximum(allowed, constants.FEW_ROUNDINGS * constants.DOUBLE.epsilon), engine.reduction("max")
    for row in engine.rows():
        residual, size = abs(engine.working(row.refined_residual)), row.potential_scale + abs(row.slack_term)
        if engine.traits.regularizer.has_unit_box:
            can_absorb = errors.can_slack_absorb(engine, row, residual)
            residual, row.refined_residual = (where(can_absorb, 0.0, r) for r in (residual, row.refined_residual))
        if precision is constants.SINGLE:  # redundant rows disagree by the rounding of `b`
            residual = residual - minimum(scales.get_rhs_error(engine, row), tol * size)
        error.add(residual / size)
    return error.value / allowed
