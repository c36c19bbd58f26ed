"""The norm of an error in `x`, and the estimates that the termination criterion combines."""

from collections.abc import Callable

from glinsat._solver import constants
from glinsat._solver.primitives import INFINITY, Value, clip, exp, log, maximum, minimum, reciprocal, where
from glinsat._solver.protocol import Column, Engine, Row
from glinsat._solver.scales import get_score_scale
from glinsat._solver.scaling import get_norm_weight
from glinsat._solver.system import eliminate_column, get_max_relative_entry, recover_move, term_size

Weights = Callable[[Column], Value]


def get_inverse_scale(engine: Engine, column: Column) -> Value:
    """The inverse of a regularised variable's scale."""
    return maximum(1.0 / column.implied_range, get_norm_weight(engine, column) * (1.0 / engine.state.answer_scale))


class ErrorNorm:
    """The largest error of a regularised variable, as a fraction of its scale."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self._by_range, self._by_norm = engine, engine.reduction("max"), engine.reduction("max")

    def add(self, column: Column, error: Value) -> None:
        error = where(column.is_slack | column.is_unregularized, 0.0, abs(error))
        self._by_range.add(error * (1.0 / column.implied_range))
        self._by_norm.add(error * get_norm_weight(self._engine, column))

    @property
    def value(self) -> Value:
        state, traits = self._engine.state, self._engine.traits
        error = maximum(self._by_range.value, self._by_norm.value / state.answer_scale)
        return error if traits.has_metric else where(state.has_rows, error, 0.0)  # else the minimiser is exact


def estimate_perturbation_error(engine: Engine, perturbation: str, get_column_weight: Weights) -> Value:
    """The move that this vector of changes in `z` causes. Each has its own solve, or they could by chance cancel.

    The duals change to absorb it, which may free a variable that a bound holds. So that change counts as `z_error` too.
    """
    for row in engine.rows():
        row.perturbed_dy = engine.system(0.0)
    for column in engine.columns():
        move = eliminate_column(
            engine, column, "perturbed_dy", get_column_weight(column), getattr(column, perturbation)
        )
        column.add_to("perturbed_dy", -move)
    engine.solve("perturbed_dy")
    effect = ErrorNorm(engine)
    for column in engine.columns():
        own, from_rows = getattr(column, perturbation), column.dot("perturbed_dy")
        move = recover_move(engine, column, "perturbed_dy", get_column_weight(column), own, from_rows)
        effect.add(column, engine.working(move))
        shift = abs(engine.working(from_rows + own))
        column.z_error = maximum(column.z_error, shift)
        if engine.traits.has_unregularized:
            is_released = column.is_unregularized & (column.inverse_hessian == 0.0) & (shift > abs(column.reduced))
            column.dual_residual = maximum(column.dual_residual, where(is_released, shift, 0.0))
    return effect.value


def estimate_nonlinear_error(engine: Engine, get_column_weight: Weights) -> Value:
    """A bound or a saturated entropy attenuates a perturbation, but rounding alone may be what put the variable there.

    So each moves as far as its minimiser does over its `z_error`, unless a row's other variables cannot follow.
    The move of a slack or a wide variable may be much to those that follow it, so it also counts against its rows.
    """
    regularizer, effect, on_rows = engine.traits.regularizer, ErrorNorm(engine), engine.reduction("max")
    for row in engine.rows():
        row.secant_weight = engine.working(0.0)
    for column in engine.columns():
        z, z_error, lo, hi = column.reduced, column.z_error, column.lo, column.hi
        box = (0.0, hi - lo) if regularizer.is_entropy else (lo, hi)
        low, high = (regularizer.compute_primal(z + side * z_error, *box)[0] for side in (-1.0, 1.0))
        unregularized_width = where(abs(z) < z_error, column.implied_range, 0.0)
        width = where(column.is_unregularized, unregularized_width, minimum(high - low, column.implied_range))
        column.interval_width = width = where(column.scale > 0.0, width, 0.0)
        column.secant_weight = weight = maximum(get_column_weight(column), where(z_error > 0.0, width / z_error, 0.0))
        column.scatter_reduce("secant_weight", "sum", lambda entry, value: entry * entry * value, weight)
    for column in engine.columns():
        whole = column.gather_reduce("secant_weight", "min", _divide_by_square)
        # Twice the linear move, which `estimate_perturbation_error` covers.
        seen = 4.0 * get_column_weight(column) * column.z_error
        move = maximum(minimum(column.interval_width - seen, (whole - column.secant_weight) * column.z_error), 0.0)
        effect.add(column, move)
        on_rows.add(where(column.is_unregularized, 0.0, move * get_max_relative_entry(column, "potential_scale")))
    return maximum(effect.value, on_rows.value)


def _divide_by_square(entry: Value, weight: Value) -> Value:
    return where(entry == 0.0, INFINITY, weight / entry / entry)


def has_accumulated_rounding(engine: Engine) -> Value:
    """Whether rounding in the updates of `z` may matter. Each rounds the terms of `A'dy`."""
    state, allowed = engine.state, engine.setting("tol") * get_score_scale(engine)
    return state.cumulative_step_norm * state.max_column_norm * engine.traits.precision.dual_epsilon > allowed


def estimate_primal_rounding(engine: Engine, p: Value, q: Value) -> Value:
    """The error of an entropy's minimiser, from its own rounding and from what `z` has gathered.

    It can outweigh a small answer in the middle of a wide box.
    """
    growth = 1.0 + engine.state.cumulative_step_norm
    return engine.traits.precision.epsilon * growth * minimum(p, q)


def compute_propagated_row_error(engine: Engine) -> Value:
    """The error of the rows whose terms vanish, by what removing their residual would do to other rows.

    A variable that is all but 0 by its own scale may still be large to another row.
    """
    for row in engine.rows():
        row.max_harmless_term = engine.working(0.0)
    for column in engine.columns():
        is_counted = ~column.is_slack & (column.scale > 0.0)
        move = where(is_counted, reciprocal(get_max_relative_entry(column, "tolerance_scale")), 0.0)
        column.scatter_reduce("max_harmless_term", "max", term_size, move)
    error = engine.reduction("max")
    for row in engine.rows():
        has_vanished = (row.tolerance_scale > row.max_term + row.rhs_magnitude) & ~engine.state.is_relaxed
        error.add(where(has_vanished, abs(engine.working(row.residual)) * reciprocal(row.max_harmless_term), 0.0))
    return error.value / engine.setting("tol")


def estimate_dual_residual_effect(engine: Engine, column: Column) -> Value:
    """`P e` for an unregularised column: the fraction of their scale by which the variables of its rows may move."""
    if engine.traits.regularizer.is_entropy:  # they move in proportion to their values, which may vanish
        is_tight = column.is_slack & (column.reduced < 0.0)
        fraction = where(is_tight, column.gather_reduce("relative_terms", "max", term_size), 1.0)
        if not engine.traits.regularizer.has_unit_box:
            fraction = fraction * maximum(engine.state.max_norm / engine.state.answer_scale, constants.SMALL_FRACTION)
        return column.dual_residual * where(column.dual_residual < 1.0, fraction, 1.0)
    row_scale = 1.0 / get_max_relative_entry(column, "potential_scale")
    return column.dual_residual / minimum(row_scale, engine.state.answer_scale)


def can_slack_absorb(engine: Engine, row: Row, residual: Value) -> Value:
    """Whether an inactive row's slack could take the residual, at a change in its dual that moves no variable.

    The dual regularisation outweighs such a slack, so the correction does not move it.
    """
    change = row.slack_z + log(exp(-row.slack_z) + residual + engine.traits.precision.tiny)
    return (row.slack_z > 0.0) & (row.max_width_term * change < engine.setting("tol"))


def clip_to_box(engine: Engine, column: Column, move: Value) -> Value:
    """An entropy's inverse Hessian never exceeds the distance to the nearer bound."""
    if engine.traits.regularizer.is_entropy and not engine.traits.has_unregularized:
        return clip(move, -column.inverse_hessian, column.inverse_hessian)
    inverse_scale = reciprocal(column.scale)
    below, above = (
        ((bound - column.x) + (column.x_rounding - rounding)) * inverse_scale  # to the bound as it was given
        for bound, rounding in ((column.lower, column.lower_rounding), (column.upper, column.upper_rounding))
    )
    return clip(move, below, above)
