"""The first iterate of the interior-point method. It takes every scale from the data."""

from glinsat._solver import checks, constants, semidefinite, steps
from glinsat._solver.primitives import INFINITY, Value, clip, exp, maximum, minimum, negated, reciprocal, where
from glinsat._solver.protocol import Column, Engine
from glinsat._solver.scaling import exact_reduced_score, load_duals, load_scores, scale_problem, scaled_score


def start(engine: Engine) -> None:
    state, is_careful = engine.state, engine.setting("is_careful") > 0.0
    for _ in engine.constants():
        scale_problem(engine, from_lower=False, allows_semidefinite=semidefinite.is_supported(engine))
    load_scores(engine)
    if semidefinite.is_supported(engine):
        semidefinite.initialise_scales(engine)
        state.best_dual_error = INFINITY
        # Float32 takes no such problem, so this is its first start.
        is_careful = is_careful & ~(state.is_semidefinite & (engine.setting("is_last") == 0.0))
    for row in engine.rows():
        row.y, row.cumulative_step_norm, row.ray = engine.wide(0.0), engine.working(0.0), engine.double(0.0)
    _choose_initial_scale(engine)
    checks.initialise_checks(engine, state.score_scale)
    if semidefinite.is_supported(engine):
        state.min_backward_error = where(state.is_semidefinite, engine.working(constants.DOUBLE.step_tolerance), 0.0)
    _initialise_interior_point(engine)
    _set_multipliers(engine, _compute_first_barrier(engine, is_careful), is_careful)
    for _ in engine.if_any(engine.setting("has_warm_start") > 0.0):
        _apply_warm_start(engine)
    stage_limit = where(engine.setting("is_last") > 0.0, INFINITY, engine.working(constants.MAX_STAGE_ITERATIONS))
    state.iteration_limit = minimum(state.iteration_count + stage_limit, engine.setting("max_iter"))
    state.step_length = state.stalled_iteration_count = state.certificate_strength = 0.0
    state.ray_cutoff = constants.SMALL_FRACTION
    state.best_gap = state.best_move = state.best_residual = state.best_growth = INFINITY


def compute_primal_rhs(engine: Engine, column: Column, v: Value, p: Value, over_q: Value) -> Value:
    """`z - f'`: how far the variable is from its own optimum, bounds aside."""
    gradient = engine.traits.regularizer.gradient(v, p, over_q)
    if engine.traits.has_metric:
        gradient = gradient + column.coupled("v")
    return engine.working(column.z - where(semidefinite.is_linear(engine, column), 0.0, gradient))


def get_barrier_fraction(engine: Engine, column: Column) -> Value:
    """A range below the start's rounding gets a barrier in proportion, or the duals would lose all their digits."""
    narrow = constants.DOUBLE.epsilon * engine.traits.regularizer.get_score_unit(constants.DOUBLE.epsilon)
    fraction = column.implied_range / (narrow * engine.state.initial_scale)
    return clip(fraction, constants.SMALLEST_FACTOR, 1.0) if engine.traits.is_double_or_higher else 1.0


def _choose_initial_scale(engine: Engine) -> None:
    """Sets `initial_scale`, a `v` that is rather too large than too small, and `score_scale`, the `z` that is typical.

    A start that is too large costs an iteration for each factor of a hundred. One that is too small stalls.
    """
    state, regularizer = engine.state, engine.traits.regularizer
    top, max_score, data, auxiliary = (engine.reduction("max") for _ in range(4))
    total, count, bounds = (engine.reduction("sum") for _ in range(3))
    for column in engine.columns():
        z, counts = scaled_score(engine, column), (column.scale > 0.0) & ~(column.is_slack | column.is_unregularized)
        column.z = engine.system(z)
        bounds.add(engine.working(2.0))
        auxiliary.add(where(column.is_unregularized & ~column.is_slack, engine.working(1.0), 0.0))
        is_bounded = (column.scale > 0.0) & (column.implied_range < 0.5 * engine.traits.precision.huge)
        data.add(where(is_bounded, column.implied_range, 0.0))
        if regularizer.is_entropy:
            top.add(where(counts, -column.lo, 0.0))  # a low score takes the variable that far from its start
            counts = counts & (z > -constants.OUTLIER_RATIO)
            top.add(where(counts, exp(minimum(z, constants.SATURATED)), 0.0))
            total.add(where(counts, z, 0.0))
            count.add(where(counts, engine.working(1.0), 0.0))
        else:
            is_curved = counts & negated(semidefinite.is_linear(engine, column))
            top.add(where(is_curved, abs(clip(z, column.lo, column.hi)), 0.0))
        max_score.add(where(counts, abs(z), 0.0))
    for row in engine.rows():
        data.add(abs(engine.working(row.target)))
    natural, state.has_auxiliary = maximum(state.forced_scale, top.value), auxiliary.value > 0.0
    # An auxiliary variable need not be unique, and at 0 it would make its rows look active.
    is_at_origin = (natural == 0.0) & ~state.has_auxiliary
    if semidefinite.is_supported(engine):
        natural, is_at_origin = maximum(natural, state.linear_scale), is_at_origin & ~state.is_semidefinite
    if not regularizer.is_entropy:  # if even this is 0, so is the answer
        fallback = minimum(where(max_score.value > 0.0, max_score.value, 1.0), state.min_implied_range)
        natural = where(natural > 0.0, natural, fallback)
    size = minimum(data.value, constants.OUTLIER_RATIO * natural)
    if regularizer.has_unit_box:
        size = 0.5
    elif regularizer.is_entropy:  # a large score says little: its exponential is rarely reached
        typical = exp(clip(total.value * reciprocal(count.value), -constants.SATURATED, constants.SATURATED))
        size = maximum(state.forced_scale, where(size > 0.0, size, typical))
    else:  # the iterates would approach an answer of 0 only linearly, so they start within its tie tolerance
        unresolved = constants.DOUBLE.epsilon * constants.SMALL_FRACTION**2 * natural
        size = where(is_at_origin, unresolved, maximum(size, natural))
    state.initial_scale, state.bound_count = size, maximum(bounds.value, 1.0)
    state.score_scale = regularizer.get_score_unit(natural)
    state.max_score = max_score.value + state.score_scale


def _get_margin(engine: Engine, column: Column) -> Value:
    return minimum(0.5 * column.implied_range, engine.state.initial_scale)


def _move_to(column: Column, v: Value, margin: Value, lo: Value, hi: Value) -> None:
    v = clip(v, lo + margin, hi - margin)
    column.v, column.p, column.q = v, maximum(v - lo, margin), maximum(hi - v, margin)


def _initialise_interior_point(engine: Engine) -> None:
    """Each variable starts near 0, but clear of its bounds. A slack with no entropy absorbs its row's residual."""
    for row in engine.rows():
        row.slack = engine.working(row.target)
    for column in engine.columns():
        _move_to(column, engine.working(0.0), _get_margin(engine, column), column.lo, column.hi)
        column.dv = column.dw = column.weight = engine.working(0.0)
        column.dz = engine.system(0.0)
        column.add_to("slack", -where(column.is_slack, 0.0, column.v))
    if engine.traits.has_unregularized:
        for column in engine.columns(slacks_only=True):
            row_slack = column.gather_reduce("slack", "sum", lambda entry, row_slack: row_slack * reciprocal(entry))
            _move_to(
                column,
                where(column.is_unregularized, row_slack, 0.0),
                _get_margin(engine, column),
                column.lo,
                column.hi,
            )


def _is_masked(engine: Engine, column: Column, primal_rhs: Value, is_careful: Value) -> Value:
    """A guess, which only the start depends on."""
    is_close = where(primal_rhs > 0.0, column.q, column.p) < constants.OUTLIER_RATIO * _get_margin(engine, column)
    return ~is_careful & is_close & (abs(primal_rhs) > constants.OUTLIER_RATIO * engine.state.score_scale)


def _compute_first_barrier(engine: Engine, is_careful: Value) -> Value:
    total, count = engine.reduction("sum"), engine.reduction("sum")
    for column in engine.columns():
        over_p, over_q = steps.reciprocals(column.p, column.q)
        column.dv = primal_rhs = compute_primal_rhs(engine, column, column.v, column.p, over_q)
        margin, is_free = _get_margin(engine, column), column.scale > 0.0
        curvature = where(
            semidefinite.is_linear(engine, column),
            engine.state.score_scale / margin,
            engine.traits.regularizer.curvature(over_p, over_q),
        )
        size = where(_is_masked(engine, column, primal_rhs, is_careful), 0.0, abs(primal_rhs)) + margin * curvature
        total.add(where(is_free, margin * size, 0.0))
        count.add(where(is_free, engine.working(1.0), 0.0))
    return where(count.value > 0.0, total.value / count.value, 1.0)


def _set_multipliers(engine: Engine, barrier: Value, is_careful: Value) -> None:
    """A masked variable starts on the central path, and so next to its bound."""
    for column in engine.columns():
        primal_rhs, margin = column.dv, _get_margin(engine, column)
        is_masked = _is_masked(engine, column, primal_rhs, is_careful)
        own = barrier * get_barrier_fraction(engine, column)
        margin = where(is_masked, minimum(own / abs(primal_rhs), margin), margin)
        v = where(is_masked, where(primal_rhs > 0.0, column.hi, column.lo), column.v)
        _move_to(column, v, margin, column.lo, column.hi)
        _initialise_multipliers(column, primal_rhs, own, margin)


def _initialise_multipliers(column: Column, primal_rhs: Value, barrier: Value, margin: Value) -> None:
    """Multipliers that are centred, and that absorb `primal_rhs` unless their bound is far."""
    primal_rhs = where(column.scale > 0.0, primal_rhs, 0.0)
    for name, distance, bound_force in (("s", column.p, -primal_rhs), ("w", column.q, primal_rhs)):
        setattr(
            column,
            name,
            barrier / distance + where(distance > constants.OUTLIER_RATIO * margin, 0.0, maximum(bound_force, 0.0)),
        )


def _apply_warm_start(engine: Engine) -> None:
    """A warm start: the earlier answer, moved in from its bounds as far as the scores have changed."""
    state, regularizer = engine.state, engine.traits.regularizer
    load_duals(engine, "warm_dual", "earlier_y", state.theta)
    engine.load_columns("warm_reduced", "dv")
    for row in engine.rows():
        row.y, row.cumulative_step_norm = row.earlier_y, abs(row.earlier_y)
    change, spread, count = (engine.reduction("sum") for _ in range(3))
    for column in engine.columns():
        counts = (column.scale > 0.0) & ~(column.is_slack | column.is_unregularized)
        counts = counts & (abs(engine.working(column.z)) < constants.OUTLIER_RATIO * state.score_scale)
        spread.add(where(counts, abs(engine.working(column.z)), 0.0))
        column.z = exact_reduced_score(engine, column)
        old_z = engine.working(state.theta) * column.scale * column.dv
        change.add(where(counts, abs(engine.working(column.z) - old_z), 0.0))
        count.add(where(counts, engine.working(1.0), 0.0))
    typical = spread.value * reciprocal(count.value) + state.score_scale
    moved = minimum(change.value * reciprocal(count.value), typical)
    blend = clip(constants.WARM_MARGIN * moved / typical, constants.SMALL_FRACTION, 1.0)
    for column in engine.columns():
        lo, hi, old_z = column.lo, column.hi, engine.working(state.theta) * column.scale * column.dv
        v = lo + regularizer.compute_primal(old_z, 0.0, hi - lo)[0] if regularizer.is_entropy else old_z
        unregularized = engine.working((column.dv - column.offset) * column.inverse_scale)
        v = where(semidefinite.is_linear(engine, column), unregularized, v)
        bound_force = maximum(abs(engine.working(column.z)) / state.score_scale, 1.0)
        _move_to(column, where(column.scale > 0.0, v, 0.0), blend * _get_margin(engine, column) / bound_force, lo, hi)
    for column in engine.columns():
        margin = _get_margin(engine, column)
        primal_rhs = compute_primal_rhs(engine, column, column.v, column.p, 1.0 / column.q)
        _initialise_multipliers(
            column, primal_rhs, blend * (moved + constants.WARM_MARGIN * state.score_scale) * margin, margin
        )
