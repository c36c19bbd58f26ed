"""Formulas for one step of the interior-point method, and for the pivots of every factor.

In Mehrotra's predictor-corrector method, `s` and `w` are the multipliers of the lower and upper bound. `p` and `q`,
the distances to those bounds, are kept apart from `v` for their precision. With centring terms `cs` and `cw`, which
are zero in the predictor:

    weight = 1 / (f'' + s / p + w / q)      primal_rhs = z - f' + cs / p - cw / q
    ds = (cs - s dv) / p - s                dw = (cw + w dv) / q - w
"""

from typing import NamedTuple

from glinsat._solver.constants import CUT_STEP, MANY_ROUNDINGS, MAX_STEP_RATIO, PROGRESS, Precision
from glinsat._solver.primitives import Value, maximum, minimum, where


def inverse_pivot(
    pivot: Value, diagonal: Value, precision: Precision, drop_dependent_rows: bool, uneliminated_part: Value = 0.0
) -> Value:
    """The size of a pivot's inverse. `diagonal` is what the pivot was before the elimination.

    A pivot of the wrong sign shows the size of the rounding. A smaller one in its place would amplify that later.
    `uneliminated_part` is what the pivot would gain if those columns went first. It counts in the test for a
    dependent row.
    """
    rounding = precision.pivot_fraction * abs(diagonal) + precision.tiny
    inverse = 1.0 / (abs(pivot) + rounding)
    return (
        where(abs(pivot) + uneliminated_part > MANY_ROUNDINGS * rounding, inverse, 0.0)
        if drop_dependent_rows
        else inverse
    )


def reciprocals(p: Value, q: Value) -> tuple[Value, Value]:
    both = 1.0 / (p * q)
    return q * both, p * both


class PredictorTerms(NamedTuple):
    """What the corrector needs from one column of the predictor."""

    blocking: Value  # the inverse of the longest step
    curvature: Value  # of the gap along the step
    centring: Value  # `primal_rhs` for each unit of the centring target
    second_order: Value  # `primal_rhs` that corrects for the predictor's second-order term


def predictor_terms(dv: Value, p: Value, q: Value, s: Value, w: Value) -> PredictorTerms:
    over_p, over_q = reciprocals(p, q)
    rise, fall = dv * over_p, dv * over_q
    ds, dw = -(s + s * rise), w * fall - w
    blocking = maximum(maximum(-rise, fall), 1.0 + maximum(rise, -fall))
    return PredictorTerms(blocking, dv * (ds - dw), over_p - over_q, -(ds * rise + dw * fall))


def centring_target(gap: Value, curvature: Value, blocking: Value, bound_count: Value) -> tuple[Value, Value]:
    """Mehrotra's target for each product `p s` and `q w`, and the fraction of the second-order term to correct for."""
    length = 1.0 / maximum(blocking, 1.0)
    shrink = maximum(1.0 - length + length * length * curvature / gap, 0.0)
    return shrink * shrink * shrink * gap / bound_count, where(length > PROGRESS, 1.0, length)


def compute_centring_rhs(
    dv: Value, p: Value, q: Value, s: Value, w: Value, target: Value, fraction: Value
) -> tuple[Value, Value]:
    """`cs / p` and `cw / q`, from the predictor's `dv`."""
    over_p, over_q = reciprocals(p, q)
    moved = fraction * dv
    return (target + moved * (s + s * dv * over_p)) * over_p, (target + moved * (w * dv * over_q - w)) * over_q


def multiplier_steps(
    dv: Value, p: Value, q: Value, s: Value, w: Value, upwards: Value, downwards: Value
) -> tuple[Value, Value, Value]:
    """`ds` and `dw` for the whole `dv` and those two terms, and the inverse of the step's longest length."""
    over_p, over_q = reciprocals(p, q)
    rise, fall = dv * over_p, dv * over_q
    return upwards - s * rise - s, downwards + w * fall - w, maximum(-rise, fall)


def step_length(blocking: Value) -> Value:
    full_step = 1.0 - 1.0 / MAX_STEP_RATIO
    return where(blocking * PROGRESS > 1.0, CUT_STEP / blocking, full_step / maximum(blocking, full_step))


def moved_point(v: Value, p: Value, q: Value, move: Value, lo: Value, hi: Value) -> tuple[Value, Value, Value]:
    """`v, p, q` after a move. The smallest has the least rounding, so the others follow it and cannot drift apart."""
    v, p, q = v + move, p + move, q - move
    is_near = minimum(p, q) <= abs(v)
    return where(is_near, where(q < p, hi - q, lo + p), v), where(is_near, p, v - lo), where(is_near, q, hi - v)
