"""Moves a problem into the solver's units, and measures the sizes that its tolerances refer to.

In those units `x = offset + scale * v` with `lo <= v <= hi`, each row has a largest entry of 1, and the reduced score
is `z = theta * scale * (c + A'y)`. A fixed variable has scale 0: it leaves the rows and becomes a harmless dummy.
Unusable data turns into NaN, so that the method fails on it and the planner can name the cause.
"""

from glinsat._solver.conditioning import screen_matrix
from glinsat._solver.constants import DOUBLE, EXTENDED, FEW_ROUNDINGS, MANY_ROUNDINGS, SINGLE, SMALL_FRACTION
from glinsat._solver.primitives import INFINITY, NAN, Value, clip, maximum, minimum, reciprocal, sqrt, where
from glinsat._solver.protocol import Column, Engine
from glinsat._solver.regularizers import EUCLIDEAN, SHANNON
from glinsat._solver.semidefinite import is_linear
from glinsat._solver.system import get_nonzero_term_size, term_size


def scale_problem(engine: Engine, from_lower: bool, allows_semidefinite: bool = False) -> None:
    """The offset is each variable's lower bound if `from_lower`, and otherwise as near to 0 as is of use."""
    engine.load_matrix()
    screen_matrix(engine)
    _choose_column_scales(engine, from_lower, allows_semidefinite)
    if engine.traits.has_unregularized:
        _choose_unregularized_scales(engine)
    if engine.traits.has_metric:
        for column in engine.columns():
            column.fixed_coupling = engine.working(column.exact_scale * column.coupled("offset"))
    _scale_rows(engine)
    engine.scale_matrix("scale", "exact_scale")
    _scale_bounds(engine, from_lower)
    _compute_ranges(engine)


def load_scores(engine: Engine) -> None:
    theta = engine.load_sample("theta")
    engine.state.theta = where((theta > 0.0) & (theta < INFINITY), theta, NAN)
    engine.load_columns("scores", "score")


def scaled_score(engine: Engine, column: Column, exact: bool = False) -> Value:
    """`z` for duals of 0. It is capped where a bound stops the variable long before the cap."""
    cap, theta = engine.traits.precision.huge, engine.state.theta
    gain = theta * column.exact_scale if exact else engine.working(theta) * column.scale
    z = where(gain == 0.0, 0.0, gain * column.score)
    if engine.traits.has_metric:
        z = z - column.fixed_coupling
    if engine.traits.regularizer.has_unit_box and not engine.traits.has_unregularized:
        return clip(z, -cap, cap)
    is_stopped = where(z > 0.0, column.hi, -column.lo) < SMALL_FRACTION * cap
    return where(abs(z) > cap, where(is_stopped, clip(z, -cap, cap), NAN), z)


def exact_reduced_score(engine: Engine, column: Column, continuation: Value = 1.0) -> Value:
    """`z` from the duals, without the rounding that its updates have gathered."""
    return column.dot("y") + continuation * scaled_score(engine, column, exact=True)


def load_duals(engine: Engine, array_name: str, vector: str, theta: Value) -> None:
    engine.load_rows(array_name, vector)
    for row in engine.rows():
        setattr(row, vector, where(row.scale > 0.0, getattr(row, vector) * theta / row.scale, 0.0))


def user_point(column: Column, p: Value, q: Value) -> tuple[Value, Value]:
    """`x` from its distances to the bounds, measured from the nearer one; and what rounding has added to it."""
    bound, offset = where(q < p, column.upper, column.lower), column.scale * where(q < p, -q, p)
    x = bound + offset
    return x, ((x - bound) - offset) + where(q < p, column.upper_rounding, column.lower_rounding)


def clipped_point(column: Column, v: Value) -> Value:
    """`x` without an entropy. On a bound it is that bound exactly."""
    return where(v <= column.lo, column.lower, where(v >= column.hi, column.upper, column.scale * v))


def rounding_at_bounds(column: Column, x: Value) -> Value:
    return where(x <= column.lower, column.lower_rounding, where(x >= column.upper, column.upper_rounding, 0.0))


def get_norm_weight(engine: Engine, column: Column) -> Value:
    return engine.traits.regularizer.get_norm_weight(column.scale)


def _choose_column_scales(engine: Engine, from_lower: bool, allows_semidefinite: bool) -> None:
    regularizer, zero = engine.traits.regularizer, engine.double(0.0)
    engine.load_columns("lower", "exact_lower", double=True)
    engine.load_columns("upper", "exact_upper", double=True)
    if engine.traits.has_metric:
        engine.load_columns("diagonal", "diagonal", double=True)
    for row in engine.rows():
        row.max_norm = zero
        row.exact_max_fixed_term = zero
        row.at_offset = engine.wide(0.0)
        row.fixed_sum = engine.wide(0.0)
    for column in engine.columns():
        lower, upper = column.exact_lower, column.exact_upper
        column_offset, column_scale, *_ = regularizer.compute_scaling(lower, upper)
        if engine.traits.has_metric:  # a weight is a change of units
            diagonal = where(allows_semidefinite and column.diagonal == 0.0, 1.0, column.diagonal)
            column_scale = column_scale / sqrt(where((diagonal > 0.0) & (diagonal < INFINITY), diagonal, NAN))
        column_scale = where(column.is_unregularized, EUCLIDEAN.compute_scaling(lower, upper)[1], column_scale)
        is_near_zero = (regularizer.is_entropy and not from_lower) or column.is_unregularized
        column_offset = where(is_near_zero, clip(0.0, lower, upper), column_offset)
        fixed_value = where(column_scale == 0.0, column_offset, 0.0)
        column.offset, column.exact_scale = column_offset, column_scale
        column.add_to("at_offset", column_offset)
        column.add_to("fixed_sum", fixed_value)
        column.scatter_reduce("exact_max_fixed_term", "max", term_size, fixed_value)
        column.scatter_reduce("max_norm", "max", term_size, where(is_linear(engine, column), 0.0, column_scale))


def _choose_unregularized_scales(engine: Engine) -> None:
    """Sizes each column with no regulariser to its rows. A second round reaches rows that hold only such columns."""
    for is_last in (False, True):
        for row in engine.rows():
            row.scale = reciprocal(row.max_norm)
        for column in engine.columns():
            scale = reciprocal(column.gather_reduce("scale", "max", term_size)) * (
                column.exact_scale / column.exact_scale
            )
            is_found = is_linear(engine, column) & (scale > 0.0)
            column.exact_scale = where(is_found, scale, column.exact_scale)
            column.scatter_reduce("max_norm", "max", term_size, where(is_last or is_found, column.exact_scale, 0.0))


def _scale_rows(engine: Engine) -> None:
    engine.load_rows("rhs", "b")
    engine.load_rows("rounding", "roundoff")
    for row in engine.rows():
        b, is_empty = row.b, ~(row.max_norm > 0.0)
        is_present, size = ~(b == INFINITY), abs(b) + row.exact_max_fixed_term
        scale = where(is_present, 1.0 / where(is_empty, maximum(size, DOUBLE.tiny), row.max_norm), 0.0)
        b = where(b == -INFINITY, NAN, b)
        if engine.traits.precision is SINGLE:  # it would take so small a `b` for 0, so it leaves that to float64
            b = where((abs(b) > 0.0) & (abs(b) * scale < SINGLE.tiny), NAN, b)
        free_rhs = b - row.fixed_sum
        row.scale, row.free_target = scale, where(is_present, free_rhs * scale, 0.0)
        row.target = where(is_present, (b - row.at_offset) * scale, 0.0)
        row.rhs_magnitude = engine.working(where(is_present, abs(b) * scale, 0.0))
        row.max_fixed_term = engine.working(row.exact_max_fixed_term * scale)


def _scale_bounds(engine: Engine, from_lower: bool) -> None:
    """Also finds `inverse_slack`."""
    far = engine.traits.precision.huge
    for row in engine.rows():
        row.min_entry, row.at_lower = engine.working(0.0), engine.double(0.0)
    for column in engine.columns():
        column_scale, lower, upper = column.exact_scale, column.exact_lower, column.exact_upper
        column.inverse_scale = inverse = reciprocal(column_scale)
        lo = where(column_scale > 0.0, maximum((lower - column.offset) * inverse, -far), 0.0)
        hi = where(column_scale > 0.0, minimum((upper - column.offset) * inverse, far), 1.0)
        column.scale, column.lower, column.upper, column.lo, column.hi = map(
            engine.working, (column_scale, lower, upper, lo, hi)
        )
        column.lower_rounding, column.upper_rounding = (
            engine.working(where(abs(bound) < far, engine.working(bound) - bound, 0.0)) for bound in (lower, upper)
        )
        column.scatter_reduce("min_entry", "min", lambda entry, _: entry, engine.working(0.0))
        if not from_lower:
            column.add_to("at_lower", where(lo > -far, lo, -INFINITY))
    for row in engine.rows():
        row_slack = engine.double(row.target) - row.at_lower
        is_clear = row_slack > MANY_ROUNDINGS * DOUBLE.epsilon * abs(row.at_lower)
        row.inverse_slack = engine.working(where((row.min_entry >= 0.0) & is_clear, 1.0 / row_slack, 0.0))


def _compute_ranges(engine: Engine) -> None:
    """Finds each variable's `implied_range`, and the scales of the rows."""
    regularizer, state = engine.traits.regularizer, engine.state
    for row in engine.rows():
        row.weighted_one_norm = row.is_inequality = row.max_width_term = engine.working(0.0)
        row.min_range_term, row.min_relative_entry = map(
            engine.working, (1.0, INFINITY) if regularizer.has_unit_box else (INFINITY, 1.0)
        )
    forced, min_implied_range, linked = engine.reduction("max"), engine.reduction("min"), engine.reduction("max")
    terms, min_width, column_norm = engine.reduction("sum"), engine.reduction("min"), engine.reduction("max")
    for column in engine.columns():
        column_norm.add(column.gather_reduce("inverse_slack", "sum", lambda entry, _: abs(entry)))
        terms.add(column.gather_reduce("inverse_slack", "sum", lambda entry, _: where(entry == 0.0, entry, 1.0)))
        width, inverse_slack = column.hi - column.lo, column.gather_reduce("inverse_slack", "max", term_size)
        column.implied_range = implied_range = minimum(width, 1.0 / inverse_slack)
        if regularizer is SHANNON and engine.traits.precision is not EXTENDED:
            # An upper bound that a row implies changes no answer, but a variable that all but reaches it, as in a
            # confident softmax, would leave the duals undecided, and with them the digits of every small entry.
            # The last stage keeps the bound, since a relaxed row no longer implies it.
            is_implied = width * inverse_slack >= 1.0 - FEW_ROUNDINGS * engine.traits.precision.epsilon
            column.hi = where(is_implied & (width < engine.traits.precision.huge), column.hi + 3.0 * width, column.hi)
        counts = ~column.is_slack & (column.scale > 0.0)
        if regularizer.has_unit_box and engine.traits.has_unregularized:
            counts = counts & ~column.is_unregularized
        inverse_norm_weight = where(counts, 1.0 / (get_norm_weight(engine, column) + 0.0 * implied_range), 0.0)
        column.scatter_reduce("weighted_one_norm", "sum", term_size, inverse_norm_weight)
        column.scatter_reduce("min_relative_entry", "min", get_nonzero_term_size, inverse_norm_weight)
        column.scatter_reduce("min_range_term", "min", get_nonzero_term_size, where(counts, implied_range, 0.0))
        column.scatter_reduce(
            "is_inequality", "max", lambda _, flag: flag, where(column.is_slack, engine.working(1.0), 0.0)
        )
        from_zero = engine.working(abs(clip(0.0, column.exact_lower, column.exact_upper)) * column.inverse_scale)
        forced.add(where(counts, from_zero * get_norm_weight(engine, column), 0.0))
        if regularizer.is_entropy:  # the minimiser alone would lose the digits of a small `x` far from its bounds
            linked.add(where((column.lower < 0.0) & (column.upper > 0.0), engine.working(1.0), 0.0))
        if regularizer.has_unit_box:
            column.scatter_reduce("max_width_term", "max", term_size, where(column.is_slack, 0.0, width))
        min_implied_range.add(where(counts, implied_range * get_norm_weight(engine, column), INFINITY))
        min_width.add(where(counts, width * get_norm_weight(engine, column), INFINITY))
    by_rows = engine.reduction("max")
    for row in engine.rows():
        target = engine.working(row.free_target)
        linked.add(engine.working(1.0))
        by_rows.add(where(row.is_inequality > 0.0, -target, abs(target)) * reciprocal(row.weighted_one_norm))
    state.forced_scale = maximum(forced.value, by_rows.value)  # what the data makes some variable reach
    state.min_implied_range, state.min_width, state.term_count = min_implied_range.value, min_width.value, terms.value
    state.has_rows, state.max_column_norm = linked.value > 0.0, maximum(column_norm.value, 1.0)
