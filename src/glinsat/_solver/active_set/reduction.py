"""Removes the metric and the equalities from a problem, by a change of variables `x = T u`.

`T'MT` is the identity, and the equalities involve only the first `rank` entries of `u`. The rows are stacked as
`[identity; inequalities; equalities; the metric off its diagonal]`, each part padded to whole lanes, and stored by
columns. So the change is made by operations on long columns, and leaves `T` in the identity's position.
"""

from typing import Any

from glinsat._solver import constants
from glinsat._solver.active_set.protocol import LANES, Vector, VectorEngine, square
from glinsat._solver.primitives import Value, reciprocal, sqrt, where


class Reduction:
    """That of one matrix and metric, at `address`. `shape` is a `Shape`."""

    def __init__(self, engine: VectorEngine, shape: Any, address: Value) -> None:
        self.engine, self.shape, self.header = engine, shape, engine.view_vector(address)
        self.length, self.scale, self.diagonal, self.stacked = (self.header + k * shape.stride for k in range(1, 5))
        self.columns = self.stacked + shape.variable_count * shape.stride
        self.inverse = self.columns + shape.variable_count * shape.stride  # of the equalities' triangular factor
        self.rows = self.inverse + shape.variable_count * (shape.end - shape.equal)  # `columns`, transposed
        self.gram = self.rows + shape.equal * shape.row_stride  # of the rows, past `rank`
        self.rank = engine.view_integers(address)

    def build(self, factors: Vector, sums: Vector, rows: Any, with_metric: Any) -> None:
        """From `stacked` and `diagonal`, for the listed rows only. The vectors are scratch."""
        engine, shape = self.engine, self.shape
        self._remove_metric(factors, sums, with_metric)
        self.rank[0], self.header.at[1] = 0, 0.0
        for row in engine.range(shape.equal, shape.equal + shape.equality_count):
            self._remove_equality(row, factors, sums, rows)

    @property
    def amplification(self) -> Value:
        """At least how far `u` moves for each unit by which the equalities, scaled to length 1, are violated."""
        return sqrt(self.header.at[1])

    def _gather(self, out: Vector, row: Value, start: Any, stop: Any) -> Value:
        """Copies part of a row, and returns its squared length."""
        total = self.engine.variable(self.engine.double(0.0))
        for j in self.engine.range(start, stop):
            out.at[j] = value = self.columns.at[j * self.shape.stride + row]
            total[0] += value * value
        return total[0]

    def _remove_metric(self, factors: Vector, sums: Vector, rows: Any) -> None:
        """Cholesky's method on the metric's rows, with the same operations on all the others."""
        engine, shape, length = self.engine, self.shape, self.length
        for i in rows:
            length[i] = sums[i] = 0.0
        for j in engine.range(0, shape.variable_count):
            earlier, column = where(shape.coupling_count > 0, j, 0), self.columns + j * shape.stride
            unit = 1.0 / sqrt(self.diagonal.at[j] - self._gather(factors, shape.end + j, 0, earlier))
            with engine.when(earlier > 0):
                engine.combine_rows(sums, factors, self.columns, shape.stride, j, rows.length, span=rows)
            self.stacked.at[j * shape.stride + j] = 1.0
            for i in rows:
                column[i] = entry = (self.stacked[j * shape.stride + i] - sums[i]) * unit
                length[i] += entry * entry
        for i in rows:
            length[i] = sqrt(length[i])
            self.scale[i] = reciprocal(length[i])

    def _remove_equality(self, row: Value, factors: Vector, sums: Vector, rows: Any) -> None:
        """One Householder reflection, unless the earlier equalities imply this one."""
        engine, shape, rank, width = self.engine, self.shape, self.rank[0], self.shape.end - self.shape.equal
        norm = sqrt(self._gather(factors, row, rank, shape.variable_count))
        with engine.when(norm > constants.DOUBLE.pivot_fraction * self.length.at[row]):
            pivot, rest = where(factors.at[rank] > 0.0, -norm, norm), self.columns + rank * shape.stride
            factors.at[rank] -= pivot
            engine.combine_rows(
                sums, factors + rank, rest, shape.stride, shape.variable_count - rank, rows.length, span=rows
            )
            for j in engine.range(rank, shape.variable_count):
                factor, column = factors.at[j] / (pivot * factors.at[rank]), self.columns + j * shape.stride
                for i in rows:
                    column[i] += factor * sums[i]
            self._gather(factors, row, 0, rank)
            row_values, lengths = self.inverse + rank * width, self.length + shape.equal
            engine.combine_rows(row_values, factors, self.inverse, width, rank, width)
            row_values.at[row - shape.equal] = -1.0
            for i in engine.range(0, width, LANES):
                row_values[i] *= -1.0 / pivot
            self.header.at[1] += engine.reduce(width, lambda i: square(row_values[i] * lengths[i]))
            self.rank[0] = rank + 1

    def transpose(self, row: Value) -> None:
        row_values = self.rows + row * self.shape.row_stride
        self._gather(row_values, row, 0, self.shape.variable_count)
        row_values[self.shape.variable_count] = 0.0

    def complete(self) -> None:
        """What repays its cost only when many samples use it."""
        engine, shape, rank = self.engine, self.shape, self.rank[0]
        for row in engine.range(0, shape.equal):
            self.transpose(row)
            with engine.when(shape.has_gram > 0):
                factors, rest = self.rows + (row * shape.row_stride + rank), self.columns + rank * shape.stride
                out = self.gram + row * shape.equal
                engine.combine_rows(out, factors, rest, shape.stride, shape.variable_count - rank, shape.equal)
