"""Farkas certificates. A ray `y` with `b . y > max (A'y) . v` over the box proves that no point meets the rows."""

from glinsat._solver import constants
from glinsat._solver.primitives import INFINITY, Value, maximum, where
from glinsat._solver.protocol import Engine
from glinsat._solver.scales import get_row_tolerance
from glinsat._solver.system import term_size


def look_for_certificate(engine: Engine, dual_step_norm: Value) -> Value:
    """Tries the duals and their step as certificates.

    Rows are relaxed only once there is one: on a feasible but ill-conditioned set it would move the answer far.
    The step that proves it runs along the certificate, so it is not taken. Returns the norm of the step that is.
    """
    state = engine.state
    is_diverging = dual_step_norm > constants.PATH_LENGTH_RATIO * (state.max_score + state.dual_norm)
    is_suspect = state.should_step & (
        (engine.setting("is_careful") > 0.0) | (state.step_length < constants.PROGRESS) | is_diverging
    )
    for _ in engine.if_any(is_suspect):
        _purify_step(engine)
        for vector in ("y", "step", "correction"):
            certificate_strength = _measure_certificate(engine, vector)
            is_better = is_suspect & (certificate_strength > state.certificate_strength)
            state.certificate_strength = where(is_better, certificate_strength, state.certificate_strength)
            for row in engine.rows():
                row.ray = where(is_better, engine.double(row.trial), row.ray)
        cutoff = state.ray_cutoff * constants.SMALL_FRACTION
        cutoff = where(cutoff > engine.traits.precision.dual_epsilon, cutoff, constants.SMALL_FRACTION)
        state.ray_cutoff = where(is_suspect, cutoff, state.ray_cutoff)
    is_newly_relaxed = (state.certificate_strength > 0.0) & ~state.is_relaxed
    state.step_length = where(is_newly_relaxed, 0.0, state.step_length)
    state.is_relaxed = state.certificate_strength > 0.0
    return where(is_newly_relaxed, 0.0, dual_step_norm)


def _purify_step(engine: Engine) -> None:
    """One inverse iteration, into `correction`. It keeps only the part of the step that no variable resists.

    Redundant rows that disagree by a rounding prove little, so the least trace of any other part would hide the proof.
    """
    for row in engine.rows():
        row.correction = engine.system(row.dual_regularization * row.step)
    for column in engine.columns() if engine.traits.has_uneliminated else ():
        column.set_uneliminated("correction", 0.0)
    engine.solve("correction")


def _measure_certificate(engine: Engine, vector: str) -> Value:
    precision, rounding = engine.traits.precision, constants.MANY_ROUNDINGS * constants.DOUBLE.epsilon
    largest = engine.reduction("max")
    for row in engine.rows():
        largest.add(abs(engine.working(getattr(row, vector))))
    gain, needed, support = (engine.reduction("sum") for _ in range(3))
    for row in engine.rows():
        ray = engine.working(getattr(row, vector)) / largest.value
        row.trial = ray = where(abs(ray) > engine.state.ray_cutoff, ray, 0.0)
        target = engine.working(row.target)
        gain.add(ray * target - rounding * abs(ray) * (abs(target) + row.rhs_magnitude + row.max_fixed_term))
        needed.add(abs(ray) * get_row_tolerance(engine, row))
    for column in engine.columns():
        coefficient = column.dot("trial")
        coefficient = where(
            abs(coefficient) > rounding * column.gather_reduce("trial", "sum", term_size), coefficient, 0.0
        )
        end = where(coefficient > 0.0, column.hi, column.lo)
        max_term = where(
            abs(end) < precision.huge, coefficient * end, where(coefficient == 0.0, engine.working(0.0), INFINITY)
        )
        support.add(max_term + rounding * abs(max_term))
    return maximum((gain.value - support.value) / needed.value, 0.0)
