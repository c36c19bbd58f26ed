"""The regularisers `f`, in the solver's units: `x = offset + scale * v`, with `lo <= v <= hi`.

The solver maximises `z . v - sum f(v)`, where `z = theta * scale * (c + A'y)` is the reduced score. It writes
`p = v - lo` and `q = hi - v` for the distances to the bounds.
"""

from glinsat._solver.constants import MAX_DECAY, MAX_EXTRA_GROWTH, MAX_SECANT_FACTOR, SECANT_FRACTION
from glinsat._solver.primitives import INFINITY, NAN, Value, clip, exp, log, maximum, minimum, where

_SMALLEST = 1e-300  # keeps `0 log 0` at 0


def _compute_decay(step: Value) -> Value:
    """A cheap, capped substitute for `exp(step)`, by which a distance to a bound shrinks."""
    square = step * step
    return minimum((1.0 + step) + square * (1.0 + square), MAX_DECAY)


def _compute_secant_factor(column: Value, log_slope: Value) -> Value:
    """The weight part of the way to the minimiser, over that at the iterate. `log_slope` is `d log(weight) / dz`."""
    return clip(1.0 + (SECANT_FRACTION * log_slope) * column.primal_rhs, 1.0 / MAX_SECANT_FACTOR, MAX_SECANT_FACTOR)


def _compute_extra_growth(column: Value, quadratic_term: Value) -> Value:
    """Half that term is the second-order one of `exp`, without which a tiny distance would take many steps to grow."""
    return minimum(0.5 * quadratic_term, MAX_EXTRA_GROWTH * column.range_scale)


class Regularizer:
    name: str
    is_entropy: bool  # it is measured from the lower bound, which it keeps the variable away from
    has_unit_box: bool  # the scale is the box's width, so `lo = 0` and `hi = 1`; and slacks have an entropy too
    default_theta = 1.0  # at which the layer is softmax, or the projection

    def compute_scaling(self, lower: Value, upper: Value, huge: float = 1e60) -> tuple[Value, Value, Value, Value]:
        """A variable's offset, scale, `lo` and `hi`. `huge` replaces an infinite bound.

        A fixed variable has scale 0, and one with unusable bounds has scale NaN.
        """
        free = upper > lower
        offset = lower if self.is_entropy else where(free, 0.0, lower)
        scale = upper - lower if self.has_unit_box else where(free, 1.0, 0.0 * offset)
        usable = (lower <= upper) & (scale < INFINITY) & (abs(offset) < INFINITY)
        lo = maximum(lower - offset, -huge)
        hi = 1.0 + 0.0 * lo if self.has_unit_box else where(free, minimum(upper - offset, huge), 1.0)
        return offset, where(usable, scale, NAN), lo, hi

    def penalty(self, v: Value, q: Value) -> Value:
        """`f`."""
        raise NotImplementedError

    def gradient(self, v: Value, p: Value, over_q: Value) -> Value:
        """`f'`, given `over_q = 1 / q`."""
        raise NotImplementedError

    def curvature(self, over_p: Value, over_q: Value) -> Value:
        """`f''`."""
        raise NotImplementedError

    def compute_primal(self, z: Value, lo: Value, hi: Value) -> tuple[Value, Value, Value]:
        """The best `v` for a reduced score, its distance to `hi`, and `dv/dz`. An entropy has `lo = 0`."""
        raise NotImplementedError

    def get_score_unit(self, primal_scale: Value) -> Value:
        """The change in `z` that moves a variable of that scale by about as much."""
        return 1.0

    def get_norm_weight(self, column_scale: Value) -> Value:
        """The factor that makes the `v` of different variables comparable."""
        return 1.0

    def get_newton_point(self, column: Value) -> Value:
        """The `v` at which Newton's method linearises."""
        return column.p

    def get_newton_weight(self, column: Value) -> Value:
        """About `1 / f''` there, or 0 at an active bound."""
        raise NotImplementedError

    def take_newton_step(self, column: Value, change: Value, min_distance: Value) -> dict[str, Value]:
        """The column's new distances to its bounds, by name, when `f'` is asked to change by that much."""
        return {}


class Binary(Regularizer):
    """`f = p log p + q log q`: the paper's layer."""

    name, is_entropy, has_unit_box = "binary", True, True
    default_theta = 10.0

    def penalty(self, v: Value, q: Value) -> Value:
        return v * log(maximum(v, _SMALLEST)) + q * log(maximum(q, _SMALLEST))

    def gradient(self, v: Value, p: Value, over_q: Value) -> Value:
        return log(p * over_q)

    def curvature(self, over_p: Value, over_q: Value) -> Value:
        return over_p + over_q

    def compute_primal(self, z: Value, lo: Value, hi: Value) -> tuple[Value, Value, Value]:
        low = z < 0.0
        odds = exp(where(low, z, -z))
        large = 1.0 / (1.0 + odds)
        small = odds * large
        return where(low, small, large), where(low, large, small), small * large

    def compute_bound_derivatives(self, z: Value, v: Value, q: Value, derivative: Value) -> tuple[Value, Value]:
        """The derivatives of `x` by its lower and upper bound, with the duals held fixed."""
        return q - z * derivative, v + z * derivative

    def get_norm_weight(self, column_scale: Value) -> Value:
        return column_scale

    def get_newton_weight(self, column: Value) -> Value:
        return column.p * column.q * _compute_secant_factor(column, column.q - column.p)

    def take_newton_step(self, column: Value, change: Value, min_distance: Value) -> dict[str, Value]:
        """The distance that grows takes the linear step, and the other decays. Only their ratio matters."""
        p, q, rises, size = column.p, column.q, change > 0.0, abs(change)
        growing, shrinking = where(rises, p, q), where(rises, q, p)
        step = growing * size
        grown = (growing + step * shrinking) * _compute_decay(step) + _compute_extra_growth(column, step * size)
        p, q, normaliser = where(rises, grown, p), where(rises, q, grown), 1.0 / (grown + shrinking)
        return dict(p=maximum(p * normaliser, min_distance), q=maximum(q * normaliser, min_distance))


class Shannon(Regularizer):
    """`f = p (log p - 1)`: softmax on a simplex, Sinkhorn's limit on transport."""

    name, is_entropy, has_unit_box = "shannon", True, False

    def penalty(self, v: Value, q: Value) -> Value:
        return v * (log(maximum(v, _SMALLEST)) - 1.0)

    def gradient(self, v: Value, p: Value, over_q: Value) -> Value:
        return log(p)

    def curvature(self, over_p: Value, over_q: Value) -> Value:
        return over_p

    def compute_primal(self, z: Value, lo: Value, hi: Value) -> tuple[Value, Value, Value]:
        unclipped = exp(z)
        v = minimum(unclipped, hi)
        return v, hi - v, where(unclipped < hi, unclipped, 0.0)

    def get_newton_weight(self, column: Value) -> Value:
        return column.p * _compute_secant_factor(column, 1.0)

    def take_newton_step(self, column: Value, change: Value, min_distance: Value) -> dict[str, Value]:
        grown = column.p * (1.0 + change) + _compute_extra_growth(column, column.p * change * change)
        p = where(change > 0.0, grown, column.p / _compute_decay(-change))
        return dict(p=maximum(p, min_distance))


class Euclidean(Regularizer):
    """`f = v^2 / 2`: the nearest feasible point, and sparsemax on a simplex."""

    name, is_entropy, has_unit_box = "euclidean", False, False

    def penalty(self, v: Value, q: Value) -> Value:
        return 0.5 * v * v

    def gradient(self, v: Value, p: Value, over_q: Value) -> Value:
        return v

    def curvature(self, over_p: Value, over_q: Value) -> Value:
        return 1.0

    def compute_primal(self, z: Value, lo: Value, hi: Value) -> tuple[Value, Value, Value]:
        v = clip(z, lo, hi)
        return v, hi - v, where((z > lo) & (z < hi), 1.0, 0.0 * v)

    def get_score_unit(self, primal_scale: Value) -> Value:
        return primal_scale

    def get_newton_point(self, column: Value) -> Value:
        return clip(column.z, column.lo, column.hi)

    def get_newton_weight(self, column: Value) -> Value:
        return self.compute_primal(column.z, column.lo, column.hi)[2]


BINARY, SHANNON, EUCLIDEAN = Binary(), Shannon(), Euclidean()
REGULARIZERS = {regularizer.name: regularizer for regularizer in (BINARY, SHANNON, EUCLIDEAN)}
