"""Passes that change a failed problem's data for another solve, and accept the result where it is the true one.

A pass that prepares a retry reports `STALLED` if there is one to make, and otherwise `INFEASIBLE`.
"""

from glinsat._solver.constants import DOUBLE, GUARANTEED_ERROR
from glinsat._solver.declarations import declare_state
from glinsat._solver.faults import is_finite
from glinsat._solver.primitives import CONVENTIONAL_INFINITY, INFINITY, Value, maximum, minimum, where
from glinsat._solver.protocol import Engine
from glinsat._solver.state import Double, Flag
from glinsat._solver.system import term_size
from glinsat._solver.tasks import ITERATIONS, STATUS, VIOLATION, Result
from glinsat._status import Status

MASK_RATIOS = 1e3, 1e6  # to the other scores: both decide every choice, and leave float64 digits for those

CHANGES = dict(low="scores", high="scores", new="rhs")  # the prefix of each retry's arrays, and the one that it changes
_LOW, _HIGH, _NEW = (tuple(f"{prefix}_{name}" for name in Result._fields) for prefix in CHANGES)
SHRINKING_ARRAYS = "scores", "theta", "lower", "upper", "changed", "report"
MASK_PROOF_ARRAYS = "scores", "theta", "lower", "upper", *_LOW, *_HIGH, *Result._fields
ZEROING_ARRAYS = "values", "rhs", "lower", "upper", "changed", "report"
ACCEPTANCE_ARRAYS = *_NEW, *Result._fields


class Retry:
    """In the user's units."""

    class Scalars:
        is_running: Flag
        visited: Double  # the search for a gap in the scores' magnitudes has come this far
        ordinary: Double  # the largest magnitude below the widest gap
        min_mask: Double  # the smallest above it

    class Rows:
        rhs: Double
        range: Double  # the largest magnitude of the row's terms over the box, summed
        old: Double
        new: Double
        low_dual: Double

    class Columns:
        scores: Double
        magnitude: Double  # of a free variable's finite score
        lower: Double
        upper: Double
        old: Double
        new: Double
        low_x: Double
        high_x: Double
        low_reduced: Double
        high_reduced: Double


@declare_state(Retry)
def shrink_masks(engine: Engine) -> None:
    """Scales down scores so large that no precision resolves the other scores beside them."""
    is_useful = _find_masks(engine)
    factor = _get_mask_factor(engine, engine.setting("mask_ratio"))
    for column in engine.columns():
        column.scores = where(column.magnitude >= engine.state.min_mask, factor * column.scores, column.scores)
    engine.store_columns("changed", "scores")
    _request_retry(engine, is_useful)


@declare_state(Retry)
def accept_smaller_masks(engine: Engine) -> None:
    """Suppose that the point is the same at both scales, and no reduced score moved against its variable's bound.

    Then extrapolating the duals proves that point optimal at every larger scale.
    """
    tol, max_x, fault = engine.setting("tol"), engine.reduction("max"), engine.reduction("max")
    _find_masks(engine)
    for name in ("low_x", "high_x", "low_reduced", "high_reduced"):
        engine.load_columns(name, name, double=True)
    for column in engine.columns():
        max_x.add(abs(column.high_x))
    for column in engine.columns():
        scale, change = minimum(column.upper - column.lower, max_x.value), column.high_reduced - column.low_reduced
        is_same = abs(column.high_x - column.low_x) <= GUARANTEED_ERROR * tol * scale
        is_outward = (change * column.high_reduced >= 0.0) | (
            abs(change) <= tol * MASK_RATIOS[1] * engine.state.ordinary
        )
        fault.add(where((is_same & is_outward) | (column.upper == column.lower), engine.working(0.0), 1.0))
    low, high = (_get_mask_factor(engine, ratio) for ratio in MASK_RATIOS)
    engine.load_rows("low_dual", "low_dual")
    engine.load_rows("high_dual", "new")
    for row in engine.rows():
        dual = row.new + (row.new - row.low_dual) * ((1.0 - high) / (high - low))
        row.new = where(is_finite(dual), dual, row.new)
    _store_if(engine, "high", (fault.value == 0.0) & _is_solved(engine, "low") & _is_solved(engine, "high"))


@declare_state(Retry)
def zero_negligible_rhs(engine: Engine) -> None:
    """Zeroes the entries of `b` below float64's machine epsilon times their row's range or the sample's largest `b`.

    A value that stands for no limit sets no scale: beside it, every real entry would be negligible.
    """
    engine.load_matrix()
    engine.load_rows("rhs", "rhs")
    for name in ("lower", "upper"):
        engine.load_columns(name, name, double=True)
    for row in engine.rows():
        row.range = engine.double(0.0)
    for column in engine.columns():
        bound = maximum(_get_magnitude_of_limit(column.lower), _get_magnitude_of_limit(column.upper))
        column.scatter_reduce("range", "sum", term_size, where(column.is_slack, 0.0, bound))
    max_rhs, found = engine.find_sample_max("rhs", _get_magnitude_of_limit), engine.reduction("max")
    for row in engine.rows():
        scale = maximum(row.range, max_rhs)
        is_negligible = (abs(row.rhs) > 0.0) & (abs(row.rhs) < 2.0 * DOUBLE.epsilon * scale) & is_finite(scale)
        found.add(where(is_negligible, engine.working(1.0), 0.0))
        row.rhs = where(is_negligible, 0.0, row.rhs)
    engine.store_rows("changed", "rhs")
    _request_retry(engine, found.value > 0.0)


@declare_state(Retry)
def accept_if_solved(engine: Engine) -> None:
    engine.load_rows("new_dual", "new")
    _store_if(engine, "new", _is_solved(engine, "new"))


def _find_masks(engine: Engine) -> Value:
    """Finds the widest gap in the scores' magnitudes. Returns whether it is wide enough to shrink.

    A score that moves its variable by less than its box counts as that large, so the gap may be below them all.
    """
    state, ratio, max_width = engine.state, MASK_RATIOS[1], engine.reduction("max")
    for name in ("scores", "lower", "upper"):
        engine.load_columns(name, name, double=True)
    for column in engine.columns():
        width = where(column.is_slack, 0.0, column.upper - column.lower)
        column.magnitude = where((width > 0.0) & is_finite(column.scores), abs(column.scores), 0.0)
        max_width.add(where((width > 0.0) & is_finite(width), maximum(width, 1.0 / width), 1.0))
    state.visited = state.ordinary = state.min_mask = max_width.value / engine.load_sample("theta")
    state.is_running = is_finite(state.visited)
    for _ in engine.while_any("is_running"):
        near, above = engine.reduction("max"), engine.reduction("min")
        for column in engine.columns():
            near.add(where(column.magnitude <= ratio * state.visited, column.magnitude, 0.0))
            above.add(where(column.magnitude > state.visited, column.magnitude, INFINITY))
        is_gap = ~(near.value > state.visited)
        is_widest = is_gap & is_finite(above.value) & (above.value / state.visited > state.min_mask / state.ordinary)
        state.ordinary = where(is_widest, state.visited, state.ordinary)
        state.min_mask = where(is_widest, above.value, state.min_mask)
        state.visited = where(is_gap, above.value, near.value)
        state.is_running = is_finite(state.visited)
    return state.min_mask > state.ordinary


def _get_mask_factor(engine: Engine, ratio: Value) -> Value:
    return ratio * engine.state.ordinary / engine.state.min_mask


def _get_magnitude_of_limit(value: Value) -> Value:
    return where(abs(value) < CONVENTIONAL_INFINITY, abs(value), 0.0)


def _request_retry(engine: Engine, is_useful: Value) -> None:
    engine.report(where(is_useful, engine.working(float(Status.STALLED)), float(Status.INFEASIBLE)), 0.0, INFINITY)


def _is_solved(engine: Engine, prefix: str) -> Value:
    return engine.load_report(f"{prefix}_report", STATUS) == float(Status.SOLVED)


def _store_if(engine: Engine, prefix: str, is_accepted: Value) -> None:
    """Replaces the results by those of a retry. The rows' vector `new` has its duals."""
    engine.load_rows("dual", "old")
    for row in engine.rows():
        row.new = where(is_accepted, row.new, row.old)
    engine.store_rows("dual", "new")
    for name in ("x", "reduced", "weight"):
        engine.load_columns(name, "old", double=True)
        engine.load_columns(f"{prefix}_{name}", "new", double=True)
        for column in engine.columns():
            column.new = where(is_accepted, column.new, column.old)
        engine.store_columns(name, "new")
    fields = STATUS, ITERATIONS, VIOLATION
    reports = ([engine.load_report(name, field) for name in (f"{prefix}_report", "report")] for field in fields)
    engine.report(*[where(is_accepted, new, old) for new, old in reports])
