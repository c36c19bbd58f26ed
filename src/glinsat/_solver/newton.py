"""Newton's method with no barrier: two short passes and one solve for each iteration.

An entropy is its own barrier. The method keeps a point `p, q` at which to linearise, and limits each variable's step on
its own, so it needs no step length:

    weight = p q     primal_rhs = z - log(p / q)     z += A'dy     log(p / q) is asked to change by primal_rhs + A'dy

The weight leans towards its value at `z`, as in Halley's method, and that correction vanishes with `primal_rhs`.

Sharp scores start scaled down, and grow at each iteration until they are whole. Under the Euclidean regulariser, the
point is `z` clipped to the box, with a weight of 1 inside and 0 on a bound. Under Shannon's entropy, a variable that
is at an active upper bound has no `primal_rhs`, and a weight that decays as the method converges.
"""

from glinsat._solver import checks, constants
from glinsat._solver.candidates import Candidate
from glinsat._solver.declarations import declare_state
from glinsat._solver.errors import estimate_primal_rounding, has_accumulated_rounding
from glinsat._solver.newton_start import start
from glinsat._solver.primitives import INFINITY, Value, clip, log, log_ratio, maximum, minimum, sqrt, where
from glinsat._solver.protocol import Column, Engine
from glinsat._solver.results import store_results
from glinsat._solver.scales import get_score_scale
from glinsat._solver.scaling import clipped_point, exact_reduced_score, rounding_at_bounds, user_point
from glinsat._solver.state import Conditioning, Newton, Scaling, SecondOrder
from glinsat._solver.system import regularize_for_uneliminated, summed, term_size, update_where


@declare_state(Scaling, SecondOrder, Conditioning, Newton)
def newton(engine: Engine) -> None:
    state, tol = engine.state, engine.setting("tol")
    start(engine)
    state.capped_fraction = 1.0
    for _ in engine.while_any("is_running"):
        is_whole = state.continuation >= 1.0
        _update_row_scales(engine, is_whole & state.has_homogeneous_rows)
        decrement = _assemble_system(engine)
        engine.factor("dual_regularization")
        engine.solve("dy")
        decrement, dual_step_norm = _measure_step(engine, decrement)
        engine.log(
            iteration=state.iteration_count, sharpness=state.continuation, decrement=decrement, step=dual_step_norm
        )

        is_near = is_whole & ((decrement <= tol) | ~state.has_rows)
        is_finite = (decrement < INFINITY) & ~_has_lost_digits(engine)
        has_rounding_error = has_accumulated_rounding(engine)
        is_stalled = ~is_finite | (state.iteration_count >= state.iteration_limit)
        checks.check_when_ready(
            engine, is_finite & is_near & ~has_rounding_error, is_stalled, _get_candidate, _get_weight
        )
        checks.stop_after_failed_checks(engine)

        for _ in engine.if_any(state.should_step):
            has_arrived = is_near | (dual_step_norm < state.cumulative_step_norm / constants.PATH_LENGTH_RATIO)
            _recompute_reduced_scores(engine, state.should_step & is_whole & has_rounding_error & has_arrived)
            _take_step(engine, dual_step_norm)
            if engine.traits.has_caps:
                state.capped_fraction = where(state.should_step, minimum(sqrt(decrement), 1.0), state.capped_fraction)
    checks.check_conditioning(engine, _get_weight)
    store_results(engine)


def _has_lost_digits(engine: Engine) -> Value:
    """Whether the duals are so large that even float64 cannot recompute `z` from them, or that the cap could show."""
    resolvable = get_score_scale(engine) * engine.setting("tol") / constants.DOUBLE.epsilon
    return engine.state.dual_norm > minimum(resolvable, constants.SMALL_FRACTION * engine.traits.precision.huge)


def _get_weight(engine: Engine, column: Column) -> Value:
    if not engine.traits.has_caps:
        return engine.traits.regularizer.get_newton_weight(column)
    # The true weight of 0 would let the duals leap wherever bounds hold most of a row.
    fading = engine.state.capped_fraction / (1.0 + constants.CAP_FADING * column.primal_rhs)
    return where(_is_capped(column), column.p * fading, column.p)


def _is_capped(column: Column) -> Value:
    return (column.p >= column.hi) & (column.primal_rhs > 0.0)


def _unless_capped(engine: Engine, column: Column, move: Value) -> Value:
    return where(_is_capped(column), 0.0, move) if engine.traits.has_caps else move


def _update_row_scales(engine: Engine, chosen: Value) -> None:
    """The scale of a row with `b = 0` follows its terms. It sets the row's regularisation and weighs its residual."""
    state, is_entropy = engine.state, engine.traits.regularizer.is_entropy
    for _ in engine.if_any(chosen):
        largest = engine.reduction("max")
        for row in engine.rows():
            row.max_term = row.rhs_magnitude
        for column in engine.columns():
            term = engine.traits.regularizer.get_newton_point(column) - column.at_zero
            column.scatter_reduce("max_term", "max", term_size, term)
            largest.add(abs(term))
        for row in engine.rows():
            size = maximum(row.max_term, constants.SMALL_FRACTION * row.range_scale)
            row.current_scale = where(chosen, size, row.current_scale)
        if not is_entropy:
            state.answer_scale = state.min_scale = maximum(largest.value, state.min_answer_scale)


def _get_dual_regularization(engine: Engine) -> Value:
    """It keeps rounding from perturbing the duals of redundant rows. After a failed check it may be the cause."""
    state, amount = engine.state, constants.NEWTON_REGULARIZATION * engine.setting("tol")
    if engine.traits.regularizer.is_entropy:
        amount = where(state.starts_forced, constants.FORCED_REGULARIZATION * engine.setting("tol"), amount)
    return where(state.best_error < INFINITY, constants.NEWTON_REGULARIZATION * amount, amount)


def _assemble_system(engine: Engine) -> Value:
    """Forms the equations. Returns `sum(weight primal_rhs^2)`."""
    regularizer, amount = engine.traits.regularizer, _get_dual_regularization(engine)
    engine.begin_assembly()
    for row in engine.rows():
        row.sum = summed(engine, row.start_residual)
        row.dual_regularization = amount * row.current_scale if regularizer.is_entropy else amount
    decrement = engine.reduction("sum")
    for column in engine.columns():
        p = engine.traits.regularizer.get_newton_point(column)
        if regularizer.is_entropy:
            gradient = log_ratio(p, column.q) if regularizer.has_unit_box else log(p)
            column.primal_rhs = primal_rhs = clip(
                column.z - gradient, -constants.OUTLIER_RATIO, constants.OUTLIER_RATIO
            )
        weight, move = _get_weight(engine, column), 0.0  # the weight depends on `primal_rhs`
        if regularizer.is_entropy:
            move = _unless_capped(engine, column, weight * primal_rhs)
            decrement.add(move * (primal_rhs * column.inverse_range))
        column.add_to("sum", (column.at_zero - p) - move)
        column.assemble(weight)
        regularize_for_uneliminated(engine, column, weight)
        if engine.traits.has_uneliminated:
            column.set_uneliminated("dy", 0.0)
    for row in engine.rows():
        row.dy = row.sum
    return decrement.value


def _measure_step(engine: Engine, from_columns: Value) -> tuple[Value, Value]:
    """About `sum(weight (primal_rhs + A'dy)^2)`, whose half bounds the residual after the step; and the largest `dy`.

    A projection's equations are exact until a variable meets a bound, so there it is the residual itself.
    """
    from_rows, dual_step_norm = engine.reduction("sum"), engine.reduction("max")
    for row in engine.rows():
        residual = abs(engine.working(row.sum)) / row.current_scale
        from_rows.add(residual * abs(row.dy) if engine.traits.regularizer.is_entropy else residual)
        dual_step_norm.add(abs(row.dy))
    return from_columns + from_rows.value, dual_step_norm.value


def _take_step(engine: Engine, dual_step_norm: Value) -> None:
    """Takes the step, and sharpens the scores."""
    state = engine.state
    regularizer = engine.traits.regularizer
    should_step = engine.state.should_step
    size = engine.reduction("max")
    continuation = where(
        should_step, minimum(state.continuation * constants.CONTINUATION_GROWTH, 1.0), state.continuation
    )
    exact_growth = engine.double(continuation) / state.continuation
    for row in engine.rows():
        row.step = where(should_step, row.dy, 0.0)
        row.y = (row.y + row.step) * exact_growth
        size.add(abs(engine.working(row.y)))
    growth = engine.working(exact_growth)
    for column in engine.columns():
        dz, min_distance = column.dot("step"), engine.traits.precision.min_fraction * column.range_scale
        distances = regularizer.take_newton_step(column, column.primal_rhs + dz, min_distance)
        if engine.traits.has_caps:
            distances = {name: minimum(distance, column.hi) for name, distance in distances.items()}
        update_where(column, should_step, distances)
        column.z = (column.z + dz) * growth
    state.dual_norm = size.value
    state.cumulative_step_norm = where(
        should_step, (state.cumulative_step_norm + dual_step_norm) * growth, state.cumulative_step_norm
    )
    state.iteration_count = where(should_step, state.iteration_count + 1.0, state.iteration_count)
    is_free = should_step & (state.continuation < 1.0)  # only iterations on the whole scores count against the limit
    state.iteration_limit = where(
        is_free, minimum(state.iteration_limit + 1.0, engine.setting("max_iter")), state.iteration_limit
    )
    state.continuation = continuation


def _recompute_reduced_scores(engine: Engine, chosen: Value) -> None:
    for _ in engine.if_any(chosen):
        for column in engine.columns():
            z = where(chosen, engine.working(exact_reduced_score(engine, column)), column.z)
            is_unclipped = abs(column.primal_rhs) < constants.OUTLIER_RATIO
            column.primal_rhs = where(is_unclipped, column.primal_rhs + (z - column.z), column.primal_rhs)
            column.z = z
        engine.state.cumulative_step_norm = where(chosen, 0.0, engine.state.cumulative_step_norm)


def _get_candidate(engine: Engine, column: Column) -> Candidate:
    dz, regularizer = column.dot("dy"), engine.traits.regularizer
    z = column.z + dz
    if regularizer.is_entropy:
        v, q, inverse_hessian = regularizer.compute_primal(z, 0.0, column.hi)
        (x, x_rounding), rounding = user_point(column, v, q), estimate_primal_rounding(engine, v, q)
        change = column.primal_rhs + dz
    else:
        v, _, inverse_hessian = regularizer.compute_primal(z, column.lo, column.hi)
        x, change, rounding = clipped_point(column, v), dz, 0.0
        x_rounding = rounding_at_bounds(column, x)
    distance = abs(
        v
        - (
            engine.traits.regularizer.get_newton_point(column)
            + _unless_capped(engine, column, _get_weight(engine, column) * change)
        )
    )
    # They may agree only by rounding.
    return Candidate(x, z, inverse_hessian, distance + rounding + 0.0 * z, x_rounding)
