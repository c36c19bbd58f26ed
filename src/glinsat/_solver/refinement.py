"""The linear solve behind every derivative: iterative refinement on a regularised factor.

It refines the step `d` itself, and not the multiplier, which keeps its precision where it is far smaller than the
input `g`. As in LAPACK's `xGERFS`, it has converged when the backward error and the last correction are both small:

    primal residual   |target - A d|_i <= backward_error (|A| |d| + |target|)_i + input_error
    dual residual     |g - A'v|_j      <= step_tolerance (|g| + |v|)              on free unregularised columns
    forward error     |correction|_j   <= step_tolerance |d| + input_error       on regularised columns

`input_error` is the step that rounding `g` would cause. Without it, a step that vanishes could never converge. It can
hide the multipliers of saturated rows, so only the last stage allows all of it, once refinement gains nothing more.
Free unregularised columns may be dependent. Their step is then not unique, so only their residual is tested.
"""

from functools import partial
from typing import NamedTuple

from glinsat._solver import constants
from glinsat._solver.conditioning import check_numerical_rank, screen_matrix
from glinsat._solver.declarations import declare_state
from glinsat._solver.null_space import remove_null_component
from glinsat._solver.primitives import INFINITY, NAN, Value, maximum, minimum, reciprocal, where
from glinsat._solver.protocol import Column, Engine
from glinsat._solver.state import Conditioning, NullSpace, Refinement
from glinsat._solver.system import eliminate_column, recover_move, regularize_for_uneliminated, summed, term_size
from glinsat._status import Status


class _Norms(NamedTuple):
    """Of one refinement."""

    correction: Value
    step: Value
    typical_step: Value  # the mean entry, weighted by how much each affects the loss
    dual_error: Value  # the dual residual, relative to its terms


@declare_state(Refinement, Conditioning, NullSpace)
def refinement(engine: Engine) -> None:
    state, precision = engine.state, engine.traits.precision
    is_extended = precision is constants.EXTENDED  # only it can tell a redundant row from a nearly redundant one
    _start(engine)
    engine.factor("dual_regularization", drop_dependent_rows=is_extended)
    if is_extended:
        remove_null_component(engine)
        _form_first_rhs(engine)
    for _ in engine.while_any("is_running"):
        engine.solve("dy")
        norms = _refine(engine)
        state.iteration_count = where(state.is_running, state.iteration_count + 1.0, state.iteration_count)
        input_error, is_inconsistent = precision.epsilon * state.input_error, False
        if is_extended:
            is_final = (norms.correction >= constants.PROGRESS * state.correction) | (
                state.iteration_count >= precision.refinements
            )
            input_error, state.correction = where(is_final, state.input_error, input_error), norms.correction
            # A target may ask redundant rows to differ. What remains on the dropped rows is that part of it.
            is_inconsistent = is_final & (state.target_norm > 0.0)
        row_error = _compute_row_error(engine, norms.typical_step, input_error)
        has_met_rows = (row_error <= 1.0) | is_inconsistent
        has_converged = norms.correction <= precision.step_tolerance * norms.step + input_error
        has_converged = has_converged & (norms.step < INFINITY) & (norms.dual_error <= precision.step_tolerance)
        state.is_solved = state.is_solved | (state.is_running & has_converged & has_met_rows & state.can_resolve)
        state.is_running = state.is_running & ~state.is_solved & (state.iteration_count < precision.refinements)
        engine.log(iteration=state.iteration_count, correction=norms.correction, step=norms.step, row_error=row_error)
    if not is_extended:
        check_numerical_rank(engine, partial(factored_weight, engine), partial(_get_test_weight, engine))
    if engine.traits.has_unregularized:
        _zero_inactive_multipliers(engine)
    # Where the caller cannot raise, NaN shows the failure.
    for row in engine.rows():
        row.multiplier = _unless_failed(engine, engine.double(row.y) * -row.scale)
    engine.store_rows("multiplier", "multiplier")
    for column in engine.columns() if engine.traits.is_double_or_higher else ():
        column.direction = _unless_failed(engine, engine.working(column.step))
    engine.store_columns("step", "direction" if engine.traits.is_double_or_higher else "step")
    status = where(state.is_solved, engine.working(float(Status.SOLVED)), float(Status.STALLED))
    engine.report(status, state.iteration_count, INFINITY)  # only a probe bounds the multiplier's error


def _form_first_rhs(engine: Engine) -> None:
    for row in engine.rows():
        row.dy = row.target
    for column in engine.columns():
        column.add_to("dy", -eliminate_column(engine, column, "dy", column.weight, column.dual_residual))


def _is_linear(engine: Engine, column: Column) -> Value:
    """Only an infinite weight shows that a metric gives a variable no curvature."""
    if not (engine.traits.has_unregularized and engine.traits.is_double_or_higher):
        return column.is_unregularized
    is_free = (column.true_weight == INFINITY) & (engine.setting("has_linear_variables") > 0.0)
    return column.is_unregularized | is_free


def _get_inverse_norm(engine: Engine, column: Column) -> Value:
    """A linear column that is in no row still has its dual residual tested."""
    return where(_is_linear(engine, column) & (column.max_norm == 0.0), 1.0, reciprocal(column.max_norm))


def _zero_inactive_multipliers(engine: Engine) -> None:
    """A free slack with no input makes its row's multiplier 0. Unscaling a tiny row would magnify any remainder."""
    for row in engine.rows():
        row.is_inactive = engine.working(0.0)
    for column in engine.columns(slacks_only=True):
        is_free = (column.true_weight == INFINITY) & (column.direction == 0.0)
        column.scatter_reduce("is_inactive", "max", term_size, where(is_free, engine.working(1.0), 0.0))
    for row in engine.rows():
        row.y = where(row.is_inactive > 0.0, 0.0, row.y)


def _get_test_weight(engine: Engine, column: Column) -> Value:
    """A coupled variable keeps its own, which its coupling needs."""
    is_free = _get_scaled_weight(column) > engine.traits.precision.pivot_fraction * engine.state.max_weight
    is_linear = _is_linear(engine, column)
    weight = where(is_linear, 1.0, factored_weight(engine, column)) if engine.traits.has_metric else engine.working(1.0)
    return where(is_free, weight, 0.0)


def _get_scaled_weight(column: Column) -> Value:
    return column.true_weight * column.max_norm * column.max_norm


def _unless_failed(engine: Engine, value: Value) -> Value:
    """A float32 stage is never the last one."""
    return where(engine.state.is_solved, value, NAN) if engine.traits.is_double_or_higher else value


def _has_dual_residuals(engine: Engine) -> bool:
    """Whether a solve can leave a column's own equation unmet, so that it too needs refining."""
    return engine.traits.has_unregularized or engine.traits.has_uneliminated


def _start(engine: Engine) -> None:
    state, precision = engine.state, engine.traits.precision
    for _ in engine.constants():
        _scale(engine)
    engine.load_columns("weight", "true_weight")
    engine.load_columns("direction", "direction")
    engine.load_rows("target", "given_target")
    max_weight, regularised = engine.reduction("max"), engine.reduction("max")
    for column in engine.columns():
        max_weight.add(where(column.true_weight < INFINITY, _get_scaled_weight(column), 0.0))
        regularised.add(where(_is_linear(engine, column), 0.0, column.true_weight))
    state.max_weight = where(max_weight.value > 0.0, max_weight.value, 1.0)
    engine.begin_assembly()
    target_norm = engine.reduction("max")
    for row in engine.rows():
        row.target = engine.system(where(row.scale > 0.0, row.given_target * row.scale, 0.0))
        row.sum, row.y, row.dy = summed(engine, row.target), engine.system(0.0), engine.system(0.0)
        row.dual_regularization = engine.working(0.0)
        target_norm.add(abs(engine.working(row.target)))
    min_weight, min_free_weight = engine.reduction("min"), engine.reduction("min")
    input_max_norm, input_one_norm = engine.reduction("max"), engine.reduction("sum")
    for column in engine.columns():
        min_weight.add(column.true_weight)
        column.true_weight = weight = natural = maximum(column.true_weight, 0.0)
        if (
            engine.traits.has_unregularized
        ):  # an infinite weight becomes a large one, and refinement removes the difference
            natural = state.max_weight / where(column.max_norm > 0.0, column.max_norm * column.max_norm, 1.0)
            column.weight = weight = where(
                weight < INFINITY,
                weight,
                where(column.is_slack, precision.max_free_weight * natural, natural) * precision.max_free_weight,
            )
            natural = minimum(weight, natural)
            if engine.traits.has_metric:  # it may be singular
                column.weight = weight = where(
                    column.is_uneliminated, weight * (1.0 - constants.NULL_EIGENVALUE), weight
                )
        # NaN on a variable that cannot move, such as padding, does no harm.
        column.direction = direction = where(weight > 0.0, column.direction, 0.0)
        column.step, column.dual_residual = engine.system(0.0), engine.system(direction)
        column.add_to("sum", -eliminate_column(engine, column, "dy", weight, direction))
        column.assemble(weight)
        regularize_for_uneliminated(engine, column, natural)
        min_free_weight.add(where(weight > 0.0, natural, INFINITY))
        input_max_norm.add(abs(direction))
        input_one_norm.add(abs(direction) * _get_inverse_norm(engine, column))
    for row in engine.rows():
        row.dy = row.sum
    weight_scale = where(min_free_weight.value < INFINITY, min_free_weight.value, 0.0)
    if precision is constants.EXTENDED:
        weight_scale = maximum(weight_scale, _compute_weight_scale(engine)) + precision.tiny / precision.epsilon
    input_scale = weight_scale * input_max_norm.value + target_norm.value
    state.input_error = constants.MANY_ROUNDINGS * precision.epsilon * input_scale
    state.can_resolve = ~(min_weight.value < -1.5 * precision.mark)  # see `Result`
    state.can_resolve = state.can_resolve & (regularised.value < INFINITY)  # or float32 could not hold a weight
    state.input_norm, state.target_norm, state.correction = input_one_norm.value, target_norm.value, INFINITY
    state.iteration_count, state.is_running, state.is_solved = 0.0, True, False


def _compute_weight_scale(engine: Engine) -> Value:
    """The weight of the narrowest variable, if it were as far from saturation as any variable is.

    A weight that is small because its box is narrow must be resolved. One that is small by saturation need not be.
    """
    engine.load_columns("box_lower", "box_lower")
    engine.load_columns("box_upper", "box_upper")
    max_relative_weight, min_width = engine.reduction("max"), engine.reduction("min")
    for column in engine.columns():
        width = where(column.box_upper > column.box_lower, column.box_upper - column.box_lower, 1.0)
        is_counted = (column.true_weight > 0.0) & ~(column.is_slack | _is_linear(engine, column))
        max_relative_weight.add(where(is_counted, column.true_weight / width / width, 0.0))
        min_width.add(where(is_counted, width, INFINITY))
    return where(min_width.value < INFINITY, max_relative_weight.value * min_width.value * min_width.value, 0.0)


def _scale(engine: Engine) -> None:
    engine.load_matrix()
    screen_matrix(engine)
    engine.load_rows("rhs", "b")
    for row in engine.rows():
        row.scale = engine.double(0.0)
    for column in engine.columns():
        column.scatter_reduce("scale", "max", term_size, 1.0)
    for row in engine.rows():
        row.scale, row.one = where(row.b < INFINITY, reciprocal(row.scale), 0.0), engine.working(1.0)
    engine.scale_matrix("scale", None)
    min_column_norm = engine.reduction("min")
    for column in engine.columns():
        column.max_norm = column.gather_reduce("one", "max", term_size)
        min_column_norm.add(where(column.max_norm > 0.0, column.max_norm, 1.0))
    engine.state.min_column_norm = minimum(min_column_norm.value, 1.0)


def factored_weight(engine: Engine, column: Column) -> Value:
    return column.weight if engine.traits.has_unregularized else column.true_weight


def _refine(engine: Engine) -> _Norms:
    """Adds the solved correction to the step, and forms the next right-hand side."""
    state, traits = engine.state, engine.traits
    multiplier_norm = engine.reduction("max")
    for row in engine.rows():
        row.y = row.y + where(state.is_running, row.dy, 0.0)
        row.sum, row.one_norm, row.column_rhs = summed(engine, row.target), engine.working(0.0), engine.system(0.0)
        multiplier_norm.add(abs(engine.working(row.y)))
    correction_norm, step_norm, effect = engine.reduction("max"), engine.reduction("sum"), engine.reduction("sum")
    dual_residual_norm = engine.reduction("max")
    for column in engine.columns():
        dz, weight, is_linear = column.dot("dy"), factored_weight(engine, column), _is_linear(engine, column)
        correction = recover_move(engine, column, "dy", weight, column.dual_residual, dz)
        correction = where(state.is_running & (weight > 0.0), correction, 0.0)
        column.step = step = column.step + correction
        column.add_to("sum", -step)
        column.scatter_reduce("one_norm", "sum", term_size, engine.working(step))
        if _has_dual_residuals(engine):
            is_exact = (column.true_weight < INFINITY) & (not traits.has_uneliminated or ~column.is_uneliminated)
            curvature = 1.0 / (column.true_weight + traits.precision.tiny)  # as in the factor
            residual = column.dual_residual + dz - correction * curvature
            column.correction = engine.system(correction)
            column.dual_residual = residual = where(is_exact | (weight == 0.0), 0.0, residual)
            dual_residual_norm.add(
                where(is_linear, abs(engine.working(residual)) * _get_inverse_norm(engine, column), 0.0)
            )
        else:
            column.dual_residual = 0.0
        effect.add(abs(engine.working(step) * column.direction))
        correction_norm.add(where(is_linear, 0.0, abs(engine.working(correction))))
        step_norm.add(abs(engine.working(step)) * where(is_linear, column.max_norm, 1.0))
    for column in engine.columns() if _has_dual_residuals(engine) else ():
        if traits.has_metric:
            residual = column.dual_residual - column.coupled("correction")
            column.dual_residual = where(column.true_weight > 0.0, residual, 0.0)
        weight = factored_weight(engine, column)
        column.add_to("column_rhs", -eliminate_column(engine, column, "dy", weight, column.dual_residual))
    dual_scale = state.input_norm + multiplier_norm.value + state.target_norm / state.max_weight
    dual_error = dual_residual_norm.value * reciprocal(dual_scale)
    return _Norms(correction_norm.value, step_norm.value, effect.value * reciprocal(state.input_norm), dual_error)


def _compute_row_error(engine: Engine, typical_step: Value, input_error: Value) -> Value:
    """The largest primal residual, in units of what is allowed.

    Terms that vanish count as the typical step. That and `input_error` are steps of any variable, so they count through
    the smallest column, or a residual that only such a variable can remove would pass.
    """
    precision, error = engine.traits.precision, engine.reduction("max")
    typical_term, input_error = (step * engine.state.min_column_norm for step in (typical_step, input_error))
    for row in engine.rows():
        scale = maximum(row.one_norm + abs(engine.working(row.target)), typical_term) + precision.tiny
        error.add(abs(engine.working(row.sum)) / (precision.backward_error * scale + input_error))
        row.dy = row.sum + row.column_rhs
    return error.value
