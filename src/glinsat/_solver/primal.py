"""The primal minimiser `x = X(reduced, theta, diagonal, lower, upper)` at a solution, and its partial derivatives.

The derivative rule applies it to whole arrays, which a framework differentiates, and the methods to one column.
"""

import math
from functools import cached_property

from glinsat._solver.primitives import INFINITY, Value, clip, exp, minimum, negated, where
from glinsat._solver.protocol import Column, Engine
from glinsat._solver.regularizers import BINARY, EUCLIDEAN, SHANNON

MAX_WEIGHT = 1e100  # the slack of a row as loose as `b = 1e200` would overflow its weight
_SATURATED = 1e3  # log-odds at which the sigmoid is exactly 0 or 1


class PrimalMinimizer:
    """All is float64. `is_free` comes from the solver's weights, so that rounding cannot change the active set.

    On arrays a pass costs about as much as a solver's iteration, so each part waits until it is needed. This class is
    the Euclidean minimiser, a clip. An unregularised column takes that under every regulariser.
    """

    def __init__(
        self, reduced: Value, gain: Value, box: tuple[Value, Value], is_free: Value, is_unregularized: Value
    ) -> None:
        """`gain` is `theta` over the metric's diagonal."""
        self.is_free, self.is_unregularized, self.is_masked = is_free, is_unregularized, abs(reduced) == INFINITY
        # An infinite score fixes its variable. Only its sign matters, and a product with 0 must not be NaN.
        self.reduced = where(self.is_masked, clip(reduced, -1.0, 1.0), reduced)
        self.lower, self.upper = box
        self.gain = self._scale_gain(gain)
        self.z = self.gain * self.unless_unregularized(self.reduced)

    def unless_unregularized(self, value: Value, otherwise: Value = 0.0) -> Value:
        return where(negated(self.is_unregularized), value, otherwise)

    @cached_property
    def weight(self) -> Value:
        weight = self._compute_weight()
        if self.is_unregularized is False:
            return weight
        return where(self.is_unregularized & self.is_free, INFINITY, self.unless_unregularized(weight))

    @cached_property
    def x(self) -> Value:
        return self._clipped

    def compute_theta_factor(self, theta: Value) -> Value:
        """The change in the reduced score that acts as a unit change in `theta`."""
        return self.unless_unregularized(self.reduced * (1.0 / theta))

    def scale_by_bound_derivative(self, is_upper: bool, amount: Value) -> Value:
        """`amount` times the derivative of `x` by that bound, with the reduced score held fixed."""
        return where(~self.is_free & (self._is_upper_active if is_upper else ~self._is_upper_active), amount, 0.0)

    def _scale_gain(self, gain: Value) -> Value:
        return gain

    def _compute_weight(self) -> Value:
        return where(self.is_free, self.gain, 0.0)

    def _compute_unclipped(self) -> Value:
        """The minimiser without the bounds that the regulariser ignores."""
        return self.z

    def _merge_bound_derivatives(self, regularized: Value, is_upper: bool, amount: Value) -> Value:
        if self.is_unregularized is False:
            return regularized
        return self.unless_unregularized(regularized, PrimalMinimizer.scale_by_bound_derivative(self, is_upper, amount))

    @cached_property
    def unclipped(self) -> Value:
        return self.unless_unregularized(self._compute_unclipped(), self.reduced)

    @cached_property
    def _clipped(self) -> Value:
        return where(self.is_free, self.unclipped, where(self._is_upper_active, self.upper, self.lower))

    @cached_property
    def _is_upper_active(self) -> Value:
        """For a variable with an active bound: whether that is the upper one."""
        is_nearer_upper = self.unclipped - self.lower > self.upper - self.unclipped
        return where((self.lower == self.upper) | self.is_masked, self.reduced > 0.0, is_nearer_upper)


class ShannonMinimizer(PrimalMinimizer):
    """An exponential above the lower bound, clipped at the upper one."""

    def scale_by_bound_derivative(self, is_upper: bool, amount: Value) -> Value:
        if is_upper:
            return super().scale_by_bound_derivative(is_upper, amount)
        return self._merge_bound_derivatives(where(self.is_free | ~self._is_upper_active, amount, 0.0), False, amount)

    def _compute_weight(self) -> Value:
        return where(self.is_free, self.gain * self._exponential, 0.0)

    def _compute_unclipped(self) -> Value:
        return self.unless_unregularized(self.lower) + self._exponential

    @cached_property
    def _exponential(self) -> Value:
        return exp(minimum(self.z, math.log(MAX_WEIGHT)))


class BinaryMinimizer(PrimalMinimizer):
    """A sigmoid between the bounds."""

    @cached_property
    def width(self) -> Value:
        return self.unless_unregularized(self.upper) - self.unless_unregularized(self.lower)

    @cached_property
    def x(self) -> Value:
        p, q, _ = self._fractions
        smooth = self.unless_unregularized(self.lower) * q + self.unless_unregularized(self.upper) * p
        return smooth if self.is_unregularized is False else self.unless_unregularized(smooth, self._clipped)

    def scale_by_bound_derivative(self, is_upper: bool, amount: Value) -> Value:
        return self._merge_bound_derivatives(amount * self._bound_derivatives[is_upper], is_upper, amount)

    def _scale_gain(self, gain: Value) -> Value:
        return gain * self.width

    def _compute_weight(self) -> Value:
        return self._fractions[2] * minimum(self.gain * self.width, MAX_WEIGHT)

    @cached_property
    def _fractions(self) -> tuple[Value, Value, Value]:
        """Of the box, below and above `x`; and their product."""
        # A fixed variable's box can grow, and only an infinite score says from which end.
        return self._compute_sigmoid(self.z + _SATURATED * self._compute_sign(where(self.is_free, 0.0, self.reduced)))

    def _compute_sign(self, value: Value) -> Value:
        return where(value > 0.0, 1.0, where(value < 0.0, -1.0, value))

    def _compute_sigmoid(self, z: Value) -> tuple[Value, Value, Value]:
        return BINARY.compute_primal(z, 0.0, 1.0)

    @cached_property
    def _bound_derivatives(self) -> tuple[Value, Value]:
        return BINARY.compute_bound_derivatives(self.z, *self._fractions)


MINIMIZERS = {BINARY: BinaryMinimizer, SHANNON: ShannonMinimizer, EUCLIDEAN: PrimalMinimizer}
ANSWER_ARRAYS = "reduced", "weight", "theta", "values", "lower", "upper", "diagonal", "coupling"


def load_answer(engine: Engine, will_factor: bool = False) -> None:
    """Reads `ANSWER_ARRAYS`. The matrix stays unscaled, so only float64 vectors may meet it."""
    for _ in engine.constants():
        engine.load_matrix()
        if will_factor:
            for row in engine.rows():
                row.one = engine.double(1.0)
            engine.scale_matrix("one", None)
        for array_name in ("lower", "upper", "diagonal")[: 2 + engine.traits.has_metric]:
            engine.load_columns(array_name, array_name, double=True)
        for column in engine.columns() if engine.traits.has_metric else ():
            column.softness = where(column.diagonal > 0.0, 1.0 / column.diagonal, 1.0)
    engine.state.theta = engine.load_sample("theta")
    engine.load_columns("reduced", "reduced")
    engine.load_columns("weight", "weight")


def build_minimizer(engine: Engine, column: Column) -> PrimalMinimizer:
    gain = engine.state.theta * column.softness if engine.traits.has_metric else engine.state.theta
    reduced, box = engine.double(column.reduced), (column.lower, column.upper)
    is_linear = (
        column.is_unregularized | (column.diagonal == 0.0) if engine.traits.has_metric else column.is_unregularized
    )
    return MINIMIZERS[engine.traits.regularizer](reduced, gain, box, column.weight > 0.0, is_linear)
