"""The first iterate of Newton's method: an earlier answer, the set's centre, or an even fraction of each row."""

from glinsat._solver import checks, constants
from glinsat._solver.primitives import INFINITY, Value, clip, exp, log, maximum, minimum, where
from glinsat._solver.protocol import Column, Engine
from glinsat._solver.scaling import exact_reduced_score, load_duals, load_scores, scale_problem, scaled_score
from glinsat._solver.system import summed, term_size


def start(engine: Engine) -> None:
    state, regularizer, is_warm = engine.state, engine.traits.regularizer, engine.setting("has_warm_start") > 0.0
    for _ in engine.constants():
        scale_problem(engine, from_lower=regularizer.is_entropy)
        _compute_range_scales(engine)
        _find_centre(engine)
    load_scores(engine)
    for row in engine.rows():
        row.y, row.dy, row.current_scale = engine.wide(row.centre_y), engine.system(0.0), row.range_scale
    if regularizer.is_entropy:
        checks.initialise_checks(engine, state.initial_scale)
        _start_continuation(engine, is_warm)
    else:
        _start_projection(engine)
    state.iteration_limit = minimum(
        state.iteration_count + constants.DOUBLE.max_stalled_iterations, engine.setting("max_iter")
    )
    if regularizer.is_entropy and not regularizer.has_unit_box:
        _rescale_rows(engine)
    for _ in engine.if_any(is_warm):
        load_duals(engine, "warm_dual", "y", state.theta)
        engine.load_columns("warm_reduced", "primal_rhs")
        for column in engine.columns():
            if regularizer.is_entropy:
                old_z = engine.working(state.theta) * column.scale * column.primal_rhs
                old_z = clip(old_z, -constants.OUTLIER_RATIO, constants.OUTLIER_RATIO)
                column.p, q = _distances(engine, column, where(column.scale > 0.0, old_z, 0.0))
                if regularizer.has_unit_box:
                    column.q = q
            column.z = exact_reduced_score(engine, column)


def _distances(engine: Engine, column: Column, z: Value) -> tuple[Value, Value]:
    p, q, _ = engine.traits.regularizer.compute_primal(z, 0.0, column.hi)
    min_distance = engine.traits.precision.min_fraction * column.range_scale
    return maximum(p, min_distance), maximum(q, min_distance)


def _compute_range_scales(engine: Engine) -> None:
    """A variable's is its implied range or, if that is infinite, the scale that the rows force. A row's follows."""
    state, regularizer = engine.state, engine.traits.regularizer
    state.initial_scale = where(state.forced_scale > 0.0, state.forced_scale, 1.0 if regularizer.is_entropy else 0.0)
    for row in engine.rows():
        row.range_scale, row.start_residual = engine.working(engine.traits.precision.tiny), row.target
    depth, rows, homogeneous = engine.reduction("max"), engine.reduction("sum"), engine.reduction("max")
    for column in engine.columns():
        is_bounded = column.implied_range < 0.5 * engine.traits.precision.huge
        column.range_scale = range_scale = where(is_bounded, column.implied_range, state.initial_scale)
        column.inverse_range = 1.0 / range_scale
        column.scatter_reduce("range_scale", "max", term_size, range_scale)
        # A pass sums `x` and not `x - lower`, whose rounding could be far larger.
        column.at_zero = engine.working(clip(-column.offset * column.inverse_scale, column.lo, column.hi))
        column.add_to("start_residual", -column.at_zero)
        depth.add(column.gather_reduce("inverse_slack", "sum", lambda entry, inverse: where(inverse > 0.0, entry, 0.0)))
    for row in engine.rows():
        rows.add(engine.working(1.0))
        homogeneous.add(where(row.rhs_magnitude > 0.0, 0.0, engine.working(1.0)))
    state.has_homogeneous_rows = (homogeneous.value > 0.0) | (not regularizer.is_entropy)
    state.row_overlap, state.is_one_shift = depth.value, (rows.value == 1.0) & (depth.value > 0.0)


def _find_centre(engine: Engine) -> None:
    """The set's centre if that is known. Otherwise each variable takes the fraction that its tightest row allows."""
    load_duals(engine, "centre_dual", "centre_y", 1.0)
    if not engine.traits.regularizer.is_entropy:
        return
    engine.load_columns("centre_reduced", "centre_z")
    deepest = engine.reduction("max")
    for column in engine.columns():
        column.centre_z = where(column.scale > 0.0, column.scale * column.centre_z, 0.0)
        deepest.add(where(column.is_slack, 0.0, abs(column.centre_z)))
    engine.state.starts_forced = deepest.value > constants.SHARP_SCORE
    if not engine.traits.regularizer.has_unit_box:
        return
    for row in engine.rows():
        row.one_norm = engine.working(0.0)
    for column in engine.columns():
        column.add_to("one_norm", engine.working(1.0))
    for row in engine.rows():
        row.one_norm = row.one_norm * row.inverse_slack
    for column in engine.columns():
        tightest = column.gather_reduce("one_norm", "max", lambda entry, one_norm: where(entry > 0.0, one_norm, 0.0))
        fraction = minimum(1.0 / tightest, 0.5 * column.range_scale)
        p, q = _distances(engine, column, column.centre_z)
        has_centre = (engine.setting("has_centre") > 0.0) | (column.scale == 0.0)
        column.centre_p, column.centre_q = where(has_centre, p, fraction), where(has_centre, q, 1.0 - fraction)


def _start_continuation(engine: Engine, is_warm: Value) -> None:
    """Scales the scores down to a size at which the method converges at once. A masked variable starts at its bound."""
    state, has_unit_box = engine.state, engine.traits.regularizer.has_unit_box
    largest = engine.reduction("max")
    for column in engine.columns():
        column.z = z = scaled_score(engine, column)
        largest.add(abs(z))
    state.max_score = largest.value + 1.0
    _find_mask_threshold(engine)
    continuation = minimum(constants.INITIAL_MEAN_SCORE / state.mean_score, 1.0)
    is_exact = ~state.has_rows | (state.is_one_shift & (not has_unit_box))
    state.continuation = where(is_warm | is_exact, 1.0, continuation)
    for column in engine.columns():
        z = column.z * state.continuation + column.centre_z
        is_masked = abs(column.z) >= state.mask_threshold
        if has_unit_box:
            min_distance = engine.traits.precision.min_fraction * column.range_scale
            column.p = where(is_masked, where(z > 0.0, column.range_scale, min_distance), column.centre_p)
            column.q = where(is_masked, where(z > 0.0, min_distance, 1.0), column.centre_q)
        column.z = z


def _find_mask_threshold(engine: Engine) -> None:
    """A mask is far above both 1 and the mean of the other scores, so the threshold rises until that mean is stable."""
    state = engine.state
    state.mask_threshold, state.mean_score, state.is_threshold_rising = constants.OUTLIER_RATIO, 0.0, True
    for _ in engine.while_any("is_threshold_rising"):
        total, count = engine.reduction("sum"), engine.reduction("sum")
        for column in engine.columns():
            is_counted = (abs(column.z) < state.mask_threshold) & (column.scale > 0.0)
            total.add(where(is_counted, abs(column.z), 0.0))
            count.add(where(is_counted, engine.working(1.0), 0.0))
        state.mean_score = total.value / maximum(count.value, 1.0)
        threshold = constants.OUTLIER_RATIO**0.5 * state.mean_score
        state.is_threshold_rising = threshold > state.mask_threshold
        state.mask_threshold = maximum(state.mask_threshold, threshold)


def _rescale_rows(engine: Engine) -> None:
    """One step of generalised iterative scaling (Darroch and Ratcliff, 1972). For a softmax it is exact."""
    state, min_shift = engine.state, engine.reduction("min")
    for column in engine.columns():
        min_shift.add(where(column.scale > 0.0, -column.z, constants.OUTLIER_RATIO))
    for row in engine.rows():
        row.sum = summed(engine, 0.0)
    for column in engine.columns():
        column.add_to("sum", exp(minimum(column.z + min_shift.value, 0.0)))
    for row in engine.rows():
        filled = engine.working(row.sum) * row.inverse_slack
        row.dy = where(filled > 0.0, (min_shift.value - log(filled)) / state.row_overlap, 0.0)
        row.y = row.y + row.dy
    for column in engine.columns():
        column.z = z = column.z + column.dot("dy")
        min_distance = engine.traits.precision.min_fraction * column.range_scale
        column.p = clip(exp(minimum(z, constants.SATURATED)), min_distance, column.range_scale)
    state.cumulative_step_norm = abs(min_shift.value)


def _start_projection(engine: Engine) -> None:
    """On a lone row, the best variable starts by filling it. The residual then falls to 0 from one side."""
    state, min_shift, largest = engine.state, engine.reduction("min"), engine.reduction("max")
    max_score = engine.reduction("max")
    for column in engine.columns():
        column.z, column.primal_rhs = scaled_score(engine, column), engine.working(0.0)
        entry = column.gather_reduce("inverse_slack", "sum", lambda entry, _: entry)
        min_shift.add(where(entry > 0.0, (column.lo + column.implied_range - column.z) / entry, INFINITY))
        largest.add(abs(clip(column.z, column.lo, column.hi)))
        max_score.add(abs(column.z))
    checks.initialise_checks(engine, maximum(largest.value, state.initial_scale))
    state.max_score = max_score.value + state.initial_scale
    shift = where(state.is_one_shift, min_shift.value, 0.0)
    for row in engine.rows():
        row.y = row.dy = shift
    for column in engine.columns():
        column.z = column.z + column.dot("dy")
    state.continuation, state.cumulative_step_norm = 1.0, abs(shift)
