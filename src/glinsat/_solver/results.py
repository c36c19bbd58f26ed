"""Turns a method's last candidate into the arrays of a `Result`."""

from glinsat._solver import constants
from glinsat._solver.primitives import INFINITY, Value, maximum, negated, reciprocal, where
from glinsat._solver.protocol import Column, Engine
from glinsat._solver.semidefinite import is_linear
from glinsat._status import Status


def weigh_inactive_slacks(engine: Engine) -> None:
    """The tolerance leaves the weight of an inactive row's slack undecided. Too small a one would block derivatives.

    So it is taken from the row's remaining range, which is at least rounding. Its row notes the slack's `z`.
    """
    if not engine.traits.regularizer.has_unit_box:
        return
    for row in engine.rows():
        row.slack_z = engine.working(0.0)
    for column in engine.columns(slacks_only=True):
        is_inactive = column.gather_reduce("max_width_term", "max", lambda _, term: term) < constants.SMALL_FRACTION
        z = where(column.is_unregularized, 0.0, where(is_inactive, column.reduced, 0.0))
        column.scatter_reduce("slack_z", "max", lambda _, value: value, z)
        slack_fraction = engine.working(1.0 - column.x * column.inverse_scale - column.dot("residual"))
        weight = where(is_inactive, slack_fraction * (1.0 - slack_fraction), column.inverse_hessian)
        has_small_terms = column.gather_reduce("min_range_term", "max", lambda _, term: term) < constants.SMALL_FRACTION
        weight = where(
            is_inactive | (has_small_terms & (column.reduced > 0.0)),
            maximum(weight, constants.DOUBLE.epsilon),
            weight,
        )
        column.inverse_hessian = where(column.is_unregularized, column.inverse_hessian, weight)


def masked_reduced_score(score: Value) -> Value:
    """A fixed variable keeps its score only if that is infinite, and so says which bound is active."""
    return where(abs(score) == INFINITY, score, 0.0)


def convert_to_user_units(engine: Engine, column: Column) -> None:
    """Puts `reduced` and `inverse_hessian` in the user's units."""
    theta, z, column_scale = engine.working(engine.state.theta), column.reduced, column.scale
    weight = column.inverse_hessian
    reduced = where(column_scale > 0.0, z * (1.0 / column_scale) * (1.0 / theta), masked_reduced_score(column.score))
    if engine.traits.has_unregularized:
        is_unregularized = column.is_unregularized | (is_linear(engine, column) & (column_scale > 0.0))
        reduced = where(is_unregularized, column.x + where(weight > 0.0, 0.0, z * reciprocal(column_scale)), reduced)
    weight = where(column_scale > 0.0, weight * theta * column_scale * column_scale, 0.0)
    if engine.traits.is_double_or_higher:
        is_bound_active = weight <= constants.SMALLEST_SINGLE * engine.setting("has_single_output")
        # A slack's tiny weight can outweigh its row's.
        is_bound_active = is_bound_active & (column.is_unregularized | ~column.is_slack)
        weight = where(is_bound_active, -engine.traits.precision.mark, weight)
    column.reduced, column.inverse_hessian = reduced, weight


def store_results(engine: Engine, is_infeasible: Value = False, is_unbounded: Value = False) -> None:
    """Stores the last candidate. The duals take `final_fraction` of their step, or the `ray` if infeasible."""
    state = engine.state
    for row in engine.rows():
        dual = engine.double(row.y + state.final_fraction * row.dy)
        row.dual = (dual if is_infeasible is False else where(is_infeasible, row.ray, dual)) * row.scale / state.theta
    engine.store_rows("dual", "dual")
    for array_name, vector in (("x", "x"), ("reduced", "reduced"), ("weight", "inverse_hessian")):
        engine.store_columns(array_name, vector)
    status = where(
        state.iteration_count >= engine.setting("max_iter"),
        engine.working(float(Status.MAX_ITER)),
        float(Status.STALLED),
    )
    status = where(negated(is_unbounded), status, float(Status.UNBOUNDED))
    status = where(negated(is_infeasible), status, float(Status.INFEASIBLE))
    engine.report(where(state.is_solved, float(Status.SOLVED), status), state.iteration_count, state.violation)
