"""Finds the slacks and excesses that can absorb a change in `b` at a degenerate vertex.

The duals are then not unique. They may move as long as the free columns' reduced scores stay fixed, and no active
bound's multiplier changes sign. A slack whose multiplier can reach 0 in this way is free at nearby data. The search is
Dikin's affine scaling (1967): each step asks every slack's multiplier to vanish, in relative least squares.

Only a multiplier that reaches 0 releases its slack. Two that fall together may differ by a constant, and to release
both would free a variable that their rows hold.
"""

from glinsat._solver import constants
from glinsat._solver.primal import MAX_WEIGHT
from glinsat._solver.primitives import Value, maximum, reciprocal, where
from glinsat._solver.protocol import Column, Engine
from glinsat._solver.system import eliminate_column, get_pseudorandom_value, regularize_for_uneliminated

_SMALL = constants.SMALL_FRACTION
_ZERO = _SMALL * _SMALL  # a multiplier below it has vanished


def release_slacks(engine: Engine) -> None:
    """Sets `is_released`. `multiplier` is each bound's, about 1 for a typical one, and 0 for a free column.

    It changes by `multiplier_gain` for each unit of the column's reduced score.
    """
    state, candidate_count = engine.state, engine.reduction("sum")
    for column in engine.columns():
        column.is_released = engine.working(0.0)
        column.target = 1.0 + 0.5 * get_pseudorandom_value(engine, column.index)  # it breaks ties
        candidate_count.add(where(_is_candidate(column), engine.working(1.0), 0.0))
    state.is_running, state.iteration_count = candidate_count.value > 0.0, 0.0
    for _ in engine.while_any("is_running"):
        _solve_for_dual_step(engine)
        length, max_slack_decrease = _measure_dual_step(engine)
        is_moving = state.is_running & (length * max_slack_decrease > _SMALL)
        for column in engine.columns():
            decrease = where(is_moving, length * column.decrease, 0.0)
            multiplier = column.multiplier * (1.0 - decrease)
            has_vanished = (multiplier < _ZERO) & (decrease > 0.0)
            column.is_released = where(has_vanished & _is_candidate(column), 1.0, column.is_released)
            column.multiplier, column.target = where(has_vanished, 0.0, multiplier), 1.0
        state.iteration_count = state.iteration_count + 1.0
        state.is_running = is_moving & (state.iteration_count < constants.DOUBLE.max_stalled_iterations)


def _measure_dual_step(engine: Engine) -> tuple[Value, Value]:
    """Sets `decrease`. Returns the step's length, and the largest `decrease` of a slack.

    A free column's weight is finite, so its reduced score changes a little. That is the error of the step.
    """
    error, max_decrease, max_slack_decrease = (engine.reduction("max") for _ in range(3))
    for column in engine.columns():
        column.decrease = -column.multiplier_gain * column.dot("dy")
        error.add(where(column.multiplier > 0.0, 0.0, abs(column.decrease)))
    for column in engine.columns():
        is_significant = _SMALL * abs(column.decrease) > error.value
        column.decrease = decrease = where(is_significant, column.decrease / column.multiplier, 0.0)
        max_decrease.add(where(_is_candidate(column), decrease, decrease / constants.CUT_STEP))
        max_slack_decrease.add(where(_is_candidate(column), decrease, 0.0))
    return reciprocal(maximum(max_decrease.value, error.value / _ZERO)), max_slack_decrease.value


def _is_candidate(column: Column) -> Value:
    return (column.is_active_slack > 0.0) & (column.multiplier > 0.0)


def _solve_for_dual_step(engine: Engine) -> None:
    """A slack's weight is capped, so that it never outweighs a free column."""
    engine.begin_assembly()
    for row in engine.rows():
        row.dy, row.dual_regularization = engine.system(0.0), (1.0 - row.is_present) * MAX_WEIGHT
    for column in engine.columns():
        gain, is_candidate = column.multiplier_gain, _is_candidate(column)
        relative_gain = gain / maximum(column.multiplier, where(is_candidate, engine.working(_SMALL), _ZERO))
        weight = relative_gain * relative_gain
        primal_rhs = where(is_candidate, column.target * column.multiplier / gain, 0.0)
        column.add_to("dy", -eliminate_column(engine, column, "dy", weight, primal_rhs))
        column.assemble(weight)
        regularize_for_uneliminated(engine, column, gain * gain * (_SMALL / constants.DOUBLE.uneliminated_fraction))
    engine.factor("dual_regularization")
    engine.solve("dy")
