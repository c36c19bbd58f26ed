"""The terms of `solve` in the derivative rule."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from glinsat._arrays import Array, get_namespace
from glinsat._derivatives.rule import Block, Linearization, Term
from glinsat._derivatives.system import Operators, System
from glinsat._options import decode_options
from glinsat._planner.gradients import Saved, compute_coupling
from glinsat._planner.structures import get_cache, get_unregularized_range, mark_constant
from glinsat._solver.primal import MINIMIZERS, BinaryMinimizer
from glinsat._solver.regularizers import BINARY, REGULARIZERS
from glinsat._solver.tasks import STATUS

SCORES, THETA, VALUES, RHS, LOWER, UPPER, METRIC = 0, 1, 2, 3, 4, 5, 12  # the indices of the differentiable arguments
_X, _DUAL = 0, 1  # of the results; the reduced scores follow


def build_saved_system(arrays: Sequence[Any], settings: Any) -> System:
    """With the solver's own weights, which have no derivative. Its step for `grad_x` is the gradient by the scores."""
    theta, values, rhs, lower, upper, pattern, metric, metric_pattern, _, _, weight, _ = arrays
    coupling = compute_coupling(metric, metric_pattern, theta)
    return System._make((weight, values, rhs, pattern, *settings, coupling, metric_pattern, lower, upper))


def _compute_exact_weights(saved: Any) -> Array:
    """In float64, since rounding the diagonal of a singular metric can make it indefinite."""
    xp, count = get_namespace(saved.weight), saved.metric.shape[-1] - saved.metric_pattern.shape[1]
    with xp.ignore_float_errors():
        gain = saved.theta / xp.pad_end(saved.metric[..., :count], saved.weight.shape[-1] - count)
    return xp.where(saved.weight > 0, gain, xp.astype(saved.weight, xp.float64))


class _BinaryArrayMinimizer(BinaryMinimizer):
    """The frameworks have these as single operations, which they differentiate far faster."""

    def _compute_sign(self, value: Array) -> Array:
        xp = get_namespace(value)
        return xp.sign(xp.stop_gradient(value))

    def _compute_sigmoid(self, z: Array) -> tuple[Array, Array, Array]:
        xp = get_namespace(z)
        return (p := xp.sigmoid(z)), (q := xp.sigmoid(-z)), p * q


_MINIMIZERS = MINIMIZERS | {BINARY: _BinaryArrayMinimizer}


class SolveLinearization(Linearization):
    """Every part is a differentiable function of the saved arrays, and is finite for a failed sample."""

    @staticmethod
    def save(arguments: Sequence[Any], results: Sequence[Array]) -> tuple[Sequence[Any], Any]:
        arrays = *arguments[THETA : UPPER + 1], arguments[8], *arguments[METRIC : METRIC + 2], *results[1:]
        return arrays, (arguments[SCORES].shape[-1], arguments[9], arguments[11])

    @staticmethod
    def try_shortcut(operators: Operators, arrays: Any, settings: Any, indices: list[int], cotangents: Any) -> Any:
        grad_x, grad_dual, grad_reduced = cotangents[:3]
        if grad_dual is not None or grad_reduced is not None or indices[-1] > UPPER:
            return None
        if (saved := Saved(*arrays)).metric_pattern is not None and saved.weight.dtype.itemsize < 8:
            arrays = saved._replace(weight=_compute_exact_weights(saved))
        if indices == [SCORES]:
            return [build_saved_system(arrays, settings).solve(operators, grad_x)[1]]
        needed = [index in indices for index in range(THETA, UPPER + 1)]
        gradients = operators.fused_gradients(Saved(*arrays), grad_x, needed, *settings)
        return gradients and [gradients[index] for index in indices]

    def __init__(self, operators: Operators, arrays: Sequence[Any], settings: Any) -> None:
        self.saved = saved = Saved(*arrays)
        scored, options, linear = settings
        xp, column_count = get_namespace(saved.reduced), saved.lower.shape[-1]
        regularizer = REGULARIZERS[decode_options(options).regularizer]
        self._is_solved: Array | None = saved.report[..., STATUS, None] == 0
        if xp.is_known(self._is_solved):
            self._is_solved = None  # shared data then stays shared
        unregularized_start, unregularized_end = get_unregularized_range(linear, scored, column_count, regularizer.name)
        self._diagonal_length, self._theta = unregularized_start, self.mask_failed(saved.theta, 1.0)
        gain, coupling, is_linear = self._theta, None, False
        if saved.metric is not None:
            metric = self.mask_failed(saved.metric, 1.0)
            diagonal = xp.pad_end(metric[..., :unregularized_start], column_count - unregularized_start, 1.0)
            if not get_namespace(diagonal).is_known(diagonal > 0):
                diagonal = xp.where(is_linear := diagonal == 0, 1.0, diagonal)
            gain = self._theta / diagonal
            coupling = None if saved.metric_pattern is None else metric[..., unregularized_start:] / self._theta
        columns = xp.arange(column_count, device=xp.get_device(saved.reduced))
        is_unregularized = (
            (columns >= unregularized_start) & (columns < unregularized_end) | is_linear
            if unregularized_end > unregularized_start
            else is_linear
        )
        bounds = (self.mask_failed(saved.lower), self.mask_failed(saved.upper))
        reduced = xp.astype(saved.reduced, xp.float64)
        self._primal = _MINIMIZERS[regularizer](reduced, gain, bounds, saved.weight > 0, is_unregularized)
        # The solver's own weight of 0 tells which precision the system needs; see `Result`.
        weight = xp.where(self._primal.weight == 0, xp.stop_gradient(saved.weight), self._primal.weight)
        self.system = System(
            self.mask_failed(weight),
            self._make_finite(saved.values),
            *(saved.rhs, saved.pattern, scored, options, linear, coupling, saved.metric_pattern),
            *(get_namespace(bound).stop_gradient(bound) for bound in (saved.lower, saved.upper)),
        )
        self.like = saved.reduced
        self.result_dtypes = saved.reduced.dtype, saved.dual.dtype, saved.reduced.dtype

    def _make_finite(self, values: Array) -> Array:
        xp = get_namespace(values)
        if get_cache(values) is not None and (self._is_solved is None or xp.is_known(xp.isfinite(values))):
            return values
        values = xp.zero_nonfinite(values)
        if xp.can_read(values):  # the solves then share what is cached for a constant matrix
            mark_constant(values, is_fleeting=True)
        return values

    @property
    def x(self) -> Array:
        return self._primal.x

    @property
    def multiplier(self) -> Array:
        return -self.saved.dual

    def mask_failed(self, array: Array, fill: float = 0.0) -> Array:
        return array if self._is_solved is None else get_namespace(self._is_solved).where(self._is_solved, array, fill)

    def get_argument_terms(self, index: int) -> list[Term]:
        saved = self.saved
        if index == SCORES:
            return [self.build_column_term(self.system.scored)]
        if index == THETA:
            return self._build_theta_terms()
        if index == VALUES:
            return self.build_matrix_terms()
        if index == RHS:
            return [self.build_diagonal_term(Block.TARGET, saved.rhs)]
        if index in (LOWER, UPPER):
            scale = partial(self._primal.scale_by_bound_derivative, index == UPPER)
            return [self.build_diagonal_term(Block.DISPLACEMENT, saved.upper if index == UPPER else saved.lower, scale)]
        return self._build_metric_terms() if index == METRIC else []

    def get_result_terms(self, index: int) -> list[Term]:
        if index == _X:
            return [self.build_column_term(self.system.scored)]
        if index == _DUAL:
            return [self.build_diagonal_term(Block.TARGET, self.saved.dual, lambda array: -array)]
        primal, reduced = self._primal, self.saved.reduced
        terms = [self.build_diagonal_term(Block.DISPLACEMENT, reduced, primal.unless_unregularized)]
        if primal.is_unregularized is not False:  # with no regulariser, that result is `x`
            terms.append(self.build_diagonal_term(Block.DIRECTION, reduced, partial(primal.unless_unregularized, 0.0)))
        return terms

    def _build_theta_terms(self) -> list[Term]:
        """`X` depends on `theta` times `s`, and `C` is the metric's off-diagonal part over `theta`."""
        factors = {Block.EQUIVALENT_SCORE: self._primal.compute_theta_factor(self._theta)}
        if self.system.coupling is not None:
            factors[Block.DIRECTION] = self.system.apply_coupling(self.x) / self._theta
        return [self.build_diagonal_term(block, self.saved.theta, factor.__mul__) for block, factor in factors.items()]

    def _build_metric_terms(self) -> list[Term]:
        """The metric lists its diagonal, and then its strictly lower triangle."""
        xp, metric, length, factor = self.xp, self.saved.metric, self._diagonal_length, -self.x / self._theta
        columns, shape = self.build_column_term(length), (*metric.shape[:-1], length)
        diagonal = Term(
            Block.EQUIVALENT_SCORE,
            lambda array: columns.apply(array) * factor,
            lambda step: xp.sum_to_size(columns.transpose(step * factor), shape),
        )
        if self.system.coupling is None:
            return [diagonal]
        zeros = xp.zeros_like(metric[..., :length]), xp.zeros_like(metric[..., length:])
        coupling = self.build_coupling_term(zeros[1], factor)
        return [
            Term(
                diagonal.block,
                lambda array: diagonal.apply(array[..., :length]),
                lambda step: xp.concat([diagonal.transpose(step), zeros[1]], axis=-1),
            ),
            Term(
                coupling.block,
                lambda array: coupling.apply(array[..., length:]),
                lambda step: xp.concat([zeros[0], coupling.transpose(step)], axis=-1),
            ),
        ]
