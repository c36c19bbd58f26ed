"""Passes over one sample's matrix, for `matrix_scaling` and `softmax`. The lanes run along its rows."""

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from glinsat._solver import constants
from glinsat._solver.faults import is_nan
from glinsat._solver.primitives import INFINITY, Value, log, maximum, minimum, sqrt, where
from glinsat._status import Status

SCALING_ARRAYS = "scores", "theta", "rhs", "lower", "upper", "x", "dual", "reduced", "weight", "report"
SCALING_DERIVATIVE_ARRAYS = "weight", "direction", "target", "rhs", "multiplier", "step", "report"
_TARGET_FRACTION = 1 / 16  # of `tol`: a relative residual this small lets the two bounds certify the answer
_SPREAD_PER_LOG_SIZE = 0.8  # the standard deviation of `theta * scores` up to which it is faster than Newton's method
_SAMPLED_ENTRIES = 128  # they give that spread to within a tenth
_ROWS_AT_ONCE = 4  # so that their sums hide each other's latency
_ALLOWED_ERROR = constants.GUARANTEED_ERROR / 2  # times `tol` and the largest entry, as the bounds are linearised


class Vectors(NamedTuple):
    row_rhs: Any
    row_factor: Any  # the scale of each row; in a derivative, its multiplier
    row_term: Any  # its largest score; in a derivative, the inverse of the sum of its weights
    column_rhs: Any
    column_factor: Any
    column_term: Any  # the logarithm of its scale; in a derivative, the sum of its weights
    next_factor: Any  # for the next iteration
    sums: Any  # over the rows, of each one's factor times its entries


class Grid(NamedTuple):
    row_count: Any
    column_count: Any
    column_sum_count: Any  # 0 for a softmax of each row
    first_row: Any  # the index among the constraints of the first row's sum
    first_column: Any
    stride: Any  # between the padded rows
    vector_stride: Any
    max_iterations: Any  # that would take less time than Newton's method


class Sweep:
    """The memory of one thread, and the passes that the solves and the derivatives share."""

    def __init__(self, engine: Any) -> None:
        self.engine, self.grid, self.lane_count = engine, (grid := engine.shape), engine.lane_count
        self.tol, self.epsilon = engine.working(engine.get_setting("tol")), engine.precision.epsilon
        memory = engine.view_working(engine.claim_scratch())
        self.vectors = Vectors(*(memory + index * grid.vector_stride for index in range(len(Vectors._fields))))
        self._matrix = memory + len(Vectors._fields) * grid.vector_stride
        self.iteration_count, self.violation, self.one_norm, self.max_weight, self.doeblin = (
            engine.variable(engine.working(INFINITY)) for _ in range(5)
        )
        self._size, self.has_column_sums = grid.row_count * grid.column_count, grid.column_sum_count > 0
        self.is_solved = engine.variable(engine.working(False))

    def iterate_samples(self) -> Iterator[tuple[Value, Value]]:
        """Each one's index, and whether it is this thread's first. It reports on each afterwards."""
        engine, is_first = self.engine, self.engine.variable(self.engine.working(True))
        for size, get_sample in engine.iterate_groups():
            for offset in engine.range(0, size):
                self.is_solved[0] = False
                yield (sample := get_sample(offset)), is_first[0]
                is_first[0] = False
                with engine.when(self.is_solved[0]):
                    engine.report(sample, Status.SOLVED, self.iteration_count[0], self.violation[0])
                with engine.when(~self.is_solved[0]):  # it has used none of the next stage's iterations
                    engine.report(sample, Status.STALLED, 0.0, 0.0)

    def iterate_problems(self) -> Iterator[dict[str, Any]]:
        """The arrays of each sample whose bounds follow from its sums. A column with no sum has an infinite one."""
        engine, has_implied_bounds = self.engine, self.engine.variable(self.engine.working(False))
        for sample, is_first in self.iterate_samples():
            arrays = {name: engine.open_array(sample, name) for name in SCALING_ARRAYS}
            self.read_margins(arrays["rhs"], where(self.has_column_sums, engine.working(1.0), INFINITY))
            is_shared = arrays["rhs"].is_shared & arrays["lower"].is_shared & arrays["upper"].is_shared
            with engine.when(is_first | ~is_shared):
                has_implied_bounds[0] = self._has_implied_bounds(arrays["lower"], arrays["upper"])
            with engine.when(has_implied_bounds[0]):
                yield arrays

    def iterate_derivatives(self) -> Iterator[dict[str, Any]]:
        for sample, _ in self.iterate_samples():
            yield {name: self.engine.open_array(sample, name) for name in SCALING_DERIVATIVE_ARRAYS}

    def _has_implied_bounds(self, lower: Any, upper: Any) -> Value:
        """Whether each lower bound is 0, and no upper bound is below both of its sums."""
        engine, own, count = self.engine, self.vectors, self.grid.column_count
        fault = self.create_lanes(0.0)
        for i, _ in self.iterate_rows():
            lower.read(own.sums, i * count, count)
            upper.read(own.next_factor, i * count, count)
            for j in self.iterate_lanes():
                is_implied = (own.sums[j] == 0.0) & (
                    own.next_factor[j] >= minimum(own.column_rhs[j], own.row_rhs.at[i])
                )
                fault[0] = where(self.is_inside(j) & ~is_implied, 1.0, fault[0])
        return engine.reduce_lanes(fault[0], maximum) == 0.0

    def view_matrices(self, arrays: dict[str, Any], *names: str) -> list[Any]:
        return [self.engine.view_working(arrays[name].address) for name in names]

    def read_theta(self, array: Any) -> Value:
        array.read(self.vectors.sums, 0, 1)
        return self.vectors.sums.at[0]

    def iterate_rows(self) -> Iterator[tuple[Value, Any]]:
        for i in self.engine.range(0, self.grid.row_count):
            yield i, self._matrix + i * self.grid.stride

    def iterate_lanes(self) -> Iterator[Value]:
        return self.engine.range(0, self.grid.column_count, self.lane_count)

    def iterate_weights(self, column_sums: Any) -> Iterator[tuple[Value, Any, Any]]:
        """As `iterate_rows`, with a function that must see each weight."""
        engine, largest, self.doeblin[0] = self.engine, self.create_lanes(0.0), 0.0
        for j in self.iterate_lanes():
            self.vectors.sums[j] = 1.0 / column_sums[j]
        for i, row in self.iterate_rows():
            smallest = self.create_lanes(INFINITY)

            def count_weight(j: Value, weight: Value, smallest: Any = smallest) -> None:
                smallest[0] = minimum(smallest[0], where(self.is_inside(j), weight * self.vectors.sums[j], INFINITY))
                largest[0] = maximum(largest[0], weight)

            yield i, row, count_weight
            self.doeblin[0] += engine.reduce_lanes(smallest[0], minimum)
        self.max_weight[0] = engine.reduce_lanes(largest[0], maximum)

    def is_inside(self, j: Value, count: Value = None) -> Value:
        return self.engine.mask_lanes((self.grid.column_count if count is None else count) - j)

    def create_lanes(self, value: float) -> Any:
        return self.engine.variable(self.engine.working(value, self.lane_count))

    def load(self, row: Any, j: Value, padding: float) -> Value:
        return where(self.is_inside(j), row.view_lanes(j).load_masked(self.is_inside(j)), padding)

    def store(self, matrix: Any, i: Value, j: Value, value: Value) -> None:
        """Rows must come in order. All but the last may overrun, since a masked store is slow on some processors."""
        index = i * self.grid.column_count + j
        with self.engine.when(is_whole := index + self.lane_count <= self._size):
            matrix[index] = value
        with self.engine.when(~is_whole):
            matrix.view_lanes(index).store_masked(value, self.is_inside(j))

    def reduce(self, term: Callable[[Value], Value], combine: Any = operator.add, start: float = 0.0) -> Value:
        total = self.create_lanes(start)
        for j in self.iterate_lanes():
            total[0] = combine(total[0], term(j))
        return self.engine.reduce_lanes(total[0], combine)

    def find_margin_max(self, by_row: Any, by_column: Any) -> Value:
        """The largest magnitude in both vectors. NaN counts as infinite."""
        largest = self.create_lanes(0.0)
        for vector, count in ((by_row, self.grid.row_count), (by_column, self.grid.column_count)):
            for k in self.engine.range(0, count, self.lane_count):
                largest[0] = maximum(largest[0], where(self.is_inside(k, count), _get_magnitude(vector[k]), 0.0))
        return self.engine.reduce_lanes(largest[0], maximum)

    def read_margins(self, array: Any, padding: Value) -> None:
        own, grid = self.vectors, self.grid
        for k in self.engine.range(0, grid.vector_stride, self.lane_count):
            own.row_rhs[k] = own.column_rhs[k] = padding
        array.read(own.row_rhs, grid.first_row, grid.row_count)
        array.read(own.column_rhs, grid.first_column, grid.column_sum_count)

    def write_margins(self, array: Any, by_row: Any, by_column: Any) -> None:
        array.write(by_row, self.grid.first_row, self.grid.row_count)
        array.write(by_column, self.grid.first_column, self.grid.column_sum_count)

    def iterate(self, get_row_factor: Any, update_columns: Any, scale: Value, prefetched: Sequence[Any]) -> Value:
        """Returns the largest residual over its column's weight. `update_columns` gives both of those.

        The iterations run in the cache, so they also load the `prefetched` matrices, at a rate that memory can follow.
        """
        cursor = self.engine.variable(self.engine.to_integer(0))

        def prefetch() -> None:
            for matrix in prefetched:
                matrix.prefetch(cursor[0])
            cursor[0] = minimum(cursor[0] + self.lane_count // 2, self._size)

        engine, own, count = self.engine, self.vectors, self.iteration_count
        target = scale * maximum(_TARGET_FRACTION * self.tol, constants.FEW_ROUNDINGS * self.epsilon)
        limit = minimum(engine.working(self.grid.max_iterations), engine.working(engine.get_setting("max_iter")))
        residual, is_running, count[0] = engine.variable(engine.working(INFINITY)), engine.variable(limit > 0.0), 0.0
        for _ in engine.repeat_while(lambda: is_running[0]):
            for j in self.iterate_lanes():
                own.column_factor[j], own.sums[j] = own.next_factor[j], 0.0
            for first in engine.range(0, self.grid.row_count, _ROWS_AT_ONCE):
                self._update_rows(first, get_row_factor, prefetch)
            largest, total = self.create_lanes(0.0), self.create_lanes(0.0)
            for j in self.iterate_lanes():
                change, weight = update_columns(j)
                largest[0], total[0] = maximum(largest[0], _get_magnitude(change)), total[0] + abs(change) * weight
            previous, residual[0] = residual[0], engine.reduce_lanes(largest[0], maximum)
            self.one_norm[0], count[0] = engine.reduce_lanes(total[0]), count[0] + 1.0
            predicted = log(residual[0] / target) + (limit - count[0]) * log(residual[0] / previous)
            is_running[0] = (residual[0] > target) & (residual[0] < previous) & (count[0] < limit)
            is_running[0] &= (predicted < 0.0) | (previous == INFINITY) | (residual[0] < self.tol * scale)
        return residual[0]

    def _update_rows(self, first: Value, get_row_factor: Any, prefetch: Callable[[], None]) -> None:
        """Past the last row, it repeats that row with a factor of 0."""
        own, last = self.vectors, self.grid.row_count - 1
        indices = [minimum(first + offset, last) for offset in range(_ROWS_AT_ONCE)]
        rows, factors = [self._matrix + i * self.grid.stride for i in indices], []
        products = [self.create_lanes(0.0) for _ in rows]
        for j in self.iterate_lanes():
            prefetch()
            for row, product in zip(rows, products):
                product[0] += row[j] * own.column_factor[j]
        for offset, (i, product) in enumerate(zip(indices, products)):
            own.row_factor.at[i] = factor = get_row_factor(i, self.engine.reduce_lanes(product[0]))
            factors.append(where(first + offset <= last, factor, 0.0))
        for j in self.iterate_lanes():
            own.sums[j] += functools.reduce(operator.add, (factor * row[j] for factor, row in zip(factors, rows)))

    def is_mild(self, read_exponent: Callable[[Value, Value], Value]) -> Value:
        """Whether the first few rows' finite exponents spread so little that this method is likely to be the faster."""
        engine, (count, variance) = self.engine, (self.engine.variable(self.engine.working(0.0)) for _ in range(2))
        for i in engine.range(
            0, minimum(self.grid.row_count, engine.to_integer(_SAMPLED_ENTRIES) // self.grid.stride + 1)
        ):
            moments = [self.create_lanes(0.0) for _ in range(3)]
            for j in self.iterate_lanes():
                exponent = read_exponent(i * self.grid.column_count, j)
                for moment, term in zip(moments, (1.0, exponent, exponent * exponent)):
                    moment[0] += where(abs(exponent) < INFINITY, engine.working(term), 0.0)
            own_count, total, squares = (engine.reduce_lanes(moment[0]) for moment in moments)
            count[0], variance[0] = count[0] + own_count, variance[0] + (squares - total * total / own_count)
        limit = _SPREAD_PER_LOG_SIZE * log(engine.working(minimum(self.grid.row_count, self.grid.column_count)))
        return variance[0] <= count[0] * limit * limit

    def is_accurate(self, residual: Value, rounding: Value, max_entry: Value) -> Value:
        """`rounding` is that of the factors, relative to the weights as `residual` is."""
        relative = 2.0 * (residual + rounding) / self.doeblin[0]
        error = minimum(0.5 * self.one_norm[0], self.max_weight[0] * relative)
        long_sum = sqrt(self.engine.working(self.grid.row_count + self.grid.column_count)) * self.epsilon * max_entry
        return error + 2.0 * rounding * self.max_weight[0] + long_sum <= _ALLOWED_ERROR * self.tol * max_entry


def _get_magnitude(value: Value) -> Value:
    return where(is_nan(value), INFINITY, abs(value))
