"""The *floor*: a tiny weight for the variables nearest to leaving their bounds.

It is negligible beside the free variables in each of a column's rows, in any units. So a wide box, a large
coefficient or a tiny marginal is not mistaken for saturation.
"""

import math

from glinsat._solver.constants import PROGRESS, SMALL_FRACTION
from glinsat._solver.crossover import release_slacks
from glinsat._solver.declarations import declare_state
from glinsat._solver.primal import ANSWER_ARRAYS, MAX_WEIGHT, BinaryMinimizer, build_minimizer, load_answer
from glinsat._solver.primitives import INFINITY, Value, clip, log, maximum, minimum, reciprocal, sqrt, where
from glinsat._solver.protocol import Column, Engine
from glinsat._solver.regularizers import EUCLIDEAN, SHANNON
from glinsat._solver.state import Answer, Crossover, Floor
from glinsat._solver.system import term_size

FLOOR_ARRAYS = *ANSWER_ARRAYS, "limits", "floored", "report"  # the limits are `rhs`, to tell absent rows

VISIBLE = 1e-5  # where the true weights suffice, the floor changes less than this fraction, and is then left out
_MAX_FRACTION = 1e-7  # of a row's weight, for the nearest variable: small, but with room for the others below it
_DECAY_DISTANCE = 0.2  # of the typical distance from leaving a bound: beyond it, a floor falls with the distance cubed
_MIN_PROXIMITY = 1e-4  # of the floor: any variable may be the only link between clusters, so float64 must resolve it
_TIE_FRACTION = 1e-4  # of the answer's size: a variable this near to leaving says nothing of the typical distance
_MASK_RATIO = 1e5  # times the typical distance: a variable this far away is masked, and gets no floor


@declare_state(Answer, Crossover, Floor)
def floor(engine: Engine) -> None:
    """Stores the solve's weights, each raised to its floor. It works in float64."""
    load_answer(engine, will_factor=engine.traits.has_unregularized)
    tie_distance = _measure_distances(engine)
    min_distance, typical = _compute_typical_distance(engine, tie_distance)
    if engine.traits.has_unregularized:
        _scale_unregularized_columns(engine)
        _compute_multipliers(engine, tie_distance, typical)
        release_slacks(engine)
    steepness = 1.0 / (_DECAY_DISTANCE * maximum(typical - min_distance, _TIE_FRACTION * typical))
    for column in engine.columns():
        decay = 1.0 / (1.0 + (column.distance - min_distance) * steepness)
        proximity = where(column.distance < _MASK_RATIO * typical, maximum(decay * decay * decay, _MIN_PROXIMITY), 0.0)
        if engine.traits.has_unregularized:
            proximity = where(column.is_unregularized, column.link_proximity, proximity)
        inverse_weight = 1.0 / column.interior_weight + column.gather_reduce("inverse_weight", "sum", _get_squared_term)
        min_weight = _MAX_FRACTION * proximity / inverse_weight
        min_weight = where((min_weight < INFINITY) & ~column.is_slack, min_weight, 0.0)
        if engine.traits.has_unregularized:
            min_weight = where(column.is_released > 0.0, 1.0 / inverse_weight, min_weight)
        column.weight = maximum(column.weight, min_weight)
    engine.store_columns("floored", "weight")
    engine.report(engine.working(0.0), 0.0, 0.0)


def added_weight(floored: Value, weight: Value) -> Value:
    """What the floor added to a solve's weight."""
    return where(floored > maximum(weight, 0.0), floored - maximum(weight, 0.0), 0.0)


def floor_shows(change: Value, force: Value) -> Value:
    """Whether to take the floored multiplier. Both are sums over the columns, of the added weight times a square:
    that of `A'(floored - true)`, and that of the force on the column.

    The choice matters under a log loss, whose gradient on a tiny entry is so large that even a floor would show.
    """
    return change >= VISIBLE**2 * force


def _get_squared_term(entry: Value, value: Value) -> Value:
    return entry * entry * value


def _invert_weight(weight: Value) -> Value:
    return minimum(reciprocal(weight), MAX_WEIGHT**2)


def _measure_distances(engine: Engine) -> Value:
    """Sets each row's `inverse_weight`, and each column's `distance` and `interior_weight`.

    Returns the distance that counts as none.
    """
    regularizer = engine.traits.regularizer
    for row in engine.rows():
        row.weight = row.one_norm = row.interior_norm = engine.double(0.0)
    max_primal, min_negated_z = engine.reduction("max"), engine.reduction("min")
    for column in engine.columns():
        primal = build_minimizer(engine, column)
        weight = clip(column.weight, 0.0, MAX_WEIGHT)
        column.scatter_reduce("weight", "sum", _get_squared_term, weight)
        if regularizer.is_entropy:
            column.scatter_reduce("one_norm", "sum", term_size, primal.x)
            column.scatter_reduce(
                "interior_norm", "sum", term_size, primal.unless_unregularized(weight * _invert_weight(primal.gain))
            )
        column.can_move = can_move = where((primal.upper > primal.lower) & ~primal.is_masked, engine.working(1.0), 0.0)
        if isinstance(primal, BinaryMinimizer):
            column.interior_weight, distance = minimum(primal.gain * primal.width, MAX_WEIGHT), primal.z
            column.multiplier_gain = primal.gain
        elif regularizer is EUCLIDEAN:
            inverse_scale, can_move = 1.0 / sqrt(primal.gain), where(primal.is_free, 0.0, can_move)
            column.interior_weight, distance = primal.gain, (primal.unclipped - primal.x) * inverse_scale
            column.multiplier_gain = sqrt(primal.gain)
            max_primal.add(primal.unless_unregularized(abs(primal.x) * inverse_scale))
        else:
            distance, column.multiplier_gain = primal.z, engine.state.theta
            max_primal.add(primal.unless_unregularized(primal.x - primal.lower))
            min_negated_z.add(primal.unless_unregularized(-primal.z, INFINITY))
        column.overshoot = where(column.is_unregularized, primal.reduced - primal.x, distance)
        column.distance = _mask_immovable(column, can_move, abs(distance))
    for column in engine.columns() if regularizer is SHANNON else ():
        column.interior_weight = engine.state.theta * where(max_primal.value > 0.0, max_primal.value, 1.0)
        threshold = minimum(-min_negated_z.value, log(minimum(column.upper - column.lower, 1e300)))
        column.overshoot = where(column.is_unregularized, column.overshoot, column.overshoot - threshold)
        column.distance = _mask_immovable(column, column.can_move, abs(column.overshoot))
    for row in engine.rows():  # under an entropy a row's weight shrinks as it saturates, and not only with its units
        row.inverse_weight = _invert_weight(
            row.weight * where(row.interior_norm > 0.0, maximum(row.one_norm / row.interior_norm, 1.0), 1.0)
        )
    # An entropy's variable saturates only beyond the floor.
    return -math.log(_MAX_FRACTION) if regularizer.is_entropy else _TIE_FRACTION * max_primal.value


def _mask_immovable(column: Column, can_move: Value, distance: Value) -> Value:
    return where(column.is_unregularized | (can_move == 0.0), MAX_WEIGHT, distance)


def _compute_typical_distance(engine: Engine, tie_distance: Value) -> tuple[Value, Value]:
    """The minimum distance, and a typical one."""
    typical, min_distance = engine.working(MAX_WEIGHT / 2 / _MASK_RATIO), engine.reduction("min")
    for is_first in (True, False, False):  # each mean leaves out the largest masks that remain
        total, count = engine.reduction("sum"), engine.reduction("sum")
        for column in engine.columns():
            is_counted = (column.distance <= typical) & (column.distance > tie_distance)
            total.add(where(is_counted, column.distance, 0.0))
            count.add(where(is_counted, engine.working(1.0), 0.0))
            if is_first:
                min_distance.add(column.distance)
        typical = where(count.value > 0.0, total.value / count.value, typical)
    return min_distance.value, typical


def _scale_unregularized_columns(engine: Engine) -> None:
    """Such a column takes its scale from its rows. A second round reaches rows that hold only such columns.

    An auxiliary link moves last.
    """
    engine.load_rows("limits", "limit")
    for column in engine.columns():
        column.interior_weight = where(column.is_unregularized, 0.0, column.interior_weight)
    for default in (0.0, 1.0):
        for row in engine.rows():
            row.weight, row.is_present = 0.0, where(abs(row.limit) < INFINITY, engine.working(1.0), 0.0)
        for column in engine.columns():
            column.scatter_reduce("weight", "sum", _get_squared_term, column.interior_weight)
        for row in engine.rows():
            row.weight = _invert_weight(row.weight)
        for column in engine.columns():
            inverse_weight = column.gather_reduce("weight", "sum", _get_squared_term)
            weight = where(inverse_weight > 0.0, 1.0 / inverse_weight, default)
            is_unset = column.is_unregularized & (column.interior_weight == 0.0)
            column.interior_weight = where(is_unset, weight, column.interior_weight)
    for column in engine.columns():
        rows = column.gather_reduce("is_present", "sum", lambda entry, is_present: where(entry == 0.0, 0.0, is_present))
        is_active = where(column.is_unregularized & (column.weight <= 0.0), column.can_move, 0.0)
        column.link_proximity = where(rows > 1.0, _MIN_PROXIMITY * is_active, 0.0)
        column.is_active_slack = where(rows == 1.0, is_active, 0.0)


def _compute_multipliers(engine: Engine, tie_distance: Value, typical: Value) -> None:
    """The input of `release_slacks`. An unregularised column's is in the same units as the distances of the others."""
    max_ratio = engine.reduction("max")
    for column in engine.columns():  # it is the same for each
        ratio = column.multiplier_gain * column.multiplier_gain * reciprocal(column.interior_weight)
        max_ratio.add(where(column.is_unregularized, 0.0, ratio))
    total, count = engine.reduction("sum"), engine.reduction("sum")
    for column in engine.columns():
        unregularized_gain = sqrt(where(max_ratio.value > 0.0, max_ratio.value, 1.0) * column.interior_weight)
        column.multiplier_gain = where(column.is_unregularized, unregularized_gain, column.multiplier_gain)
        linear = where(column.weight > 0.0, 0.0, abs(column.overshoot) * unregularized_gain / engine.state.theta)
        column.multiplier = where(column.is_unregularized, linear, maximum(abs(column.overshoot) - tie_distance, 0.0))
        total.add(where(column.is_active_slack > 0.0, linear, 0.0))
        count.add(column.is_active_slack)
    unit = where(
        typical < MAX_WEIGHT / 2 / _MASK_RATIO, typical, where(total.value > 0.0, total.value / count.value, 1.0)
    )
    for column in engine.columns():
        gain = where(column.can_move > 0.0, column.multiplier_gain / unit, 0.0)
        column.multiplier_gain = where(column.overshoot > 0.0, gain, -gain)
        column.multiplier = maximum(column.multiplier / unit, column.is_active_slack * SMALL_FRACTION**2 / PROGRESS)
