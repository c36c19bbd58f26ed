"""A tile: a few samples that share a matrix, so that one pass over it serves them all."""

from collections.abc import Callable, Iterable, Iterator
from types import SimpleNamespace
from typing import Any

from glinsat._solver.active_set import arrays, working_set
from glinsat._solver.active_set.protocol import LANES, Vector, VectorEngine
from glinsat._solver.active_set.reduction import Reduction
from glinsat._solver.active_set.sample import VECTORS, Sample
from glinsat._solver.primitives import INFINITY, Value, where
from glinsat._status import Status

THREAD_VECTORS, SAMPLE_VECTORS = len(working_set.VECTORS), len(VECTORS)


class Tile:
    def __init__(self, engine: VectorEngine) -> None:
        self.engine, self.shape = engine, (shape := engine.shape)
        shared = engine.open_array(0, "reduction").address
        self.is_shared, memory = shared > 0, engine.claim_scratch()
        self.scratch, self.pitch = self._view_vectors(memory, working_set.VECTORS), 8 * SAMPLE_VECTORS * shape.stride
        self.factor = engine.view_vector(memory) + THREAD_VECTORS * shape.stride
        self._samples = (self.factor + shape.max_member_count * shape.row_stride).address
        self.own = self._view_vectors(self._samples, VECTORS)  # the first sample's
        self.reduction = Reduction(engine, shape, where(self.is_shared, shared, self._samples + self.pitch))

    def _view_vectors(self, address: Value, names: Iterable[str]) -> Any:
        first, stride = self.engine.view_vector(address), self.shape.stride
        return SimpleNamespace(**{name: first + k * stride for k, name in enumerate(names)})

    def open_array(self, name: str) -> Any:
        """The first sample's part."""
        return self.engine.open_array(self.index, name)

    def iterate_groups(self) -> Iterator[None]:
        """Loads each tile that this thread takes, and reports on it afterwards."""
        engine, shape = self.engine, self.shape
        builds = ~self.is_shared | (shape.is_reducing > 0)
        for i in engine.range(0, where(builds, shape.variable_count * shape.stride, 0), LANES):
            self.reduction.stacked[i] = 0.0
        for size, self._get_sample_index in engine.iterate_groups():
            self.index, self.size = self._get_sample_index(0), where(shape.is_reducing > 0, 0, size)
            with engine.when(builds):
                arrays.load_metric(self)
            for sample in self._iterate_samples():
                sample.load()
            self._list_limited_rows()
            for sample in self._iterate_samples():
                sample.load_inequalities()
            with engine.when(builds):
                arrays.load_matrix(self)
                self.reduction.build(self.scratch.products, self.scratch.carry, *self._reduced)
            with engine.when(shape.is_reducing > 0):
                self.reduction.complete()
            yield
            for sample in self._iterate_samples():
                with engine.when(~sample.is_solved):  # it has used none of the next stage's iterations
                    engine.report(sample.index, Status.STALLED, 0.0, 0.0)

    def _list_limited_rows(self) -> None:
        """Passes skip the rows that have no limit in any sample. In a derivative, that is most of them.

        The list has the variables with bounds, the inequalities, the equalities and the metric's rows. The variables
        that have none go before it, since a reduction needs those too.
        """
        engine, shape, listed = self.engine, self.shape, self.engine.view_integers(self.scratch.limited.address)
        needs_all, identity = arrays.needs_slacks(self) | (shape.is_reducing > 0), shape.unequal // LANES
        free, end = engine.variable(identity * 0), engine.variable(identity)

        def in_any_sample(test: Callable[[Any], Value]) -> Value:
            is_found = engine.variable(needs_all)
            for sample in self._iterate_samples():
                is_found[0] |= test(sample.own).any()
            return is_found[0]

        for j in engine.range(0, shape.unequal, LANES):
            is_bounded = in_any_sample(lambda own: ~((own.lower[j] == -INFINITY) & (own.upper[j] == INFINITY)))  # noqa: B023
            listed[where(is_bounded, identity - 1 - (j // LANES - free[0]), free[0])] = j
            free[0] = where(is_bounded, free[0], free[0] + 1)
        for i in engine.range(shape.unequal, where(self.shape.is_backward > 0, shape.equal, 0), LANES):
            listed[end[0]] = i
            end[0] = where(in_any_sample(lambda own: ~(own.base[i] == INFINITY)), end[0] + 1, end[0])  # noqa: B023
        for i in engine.range(
            where(self.shape.is_backward > 0, shape.equal, shape.unequal), shape.stacked_count, LANES
        ):
            listed[end[0]], end[0] = i, end[0] + 1

        def up_to(first: Any, row: Value) -> Any:
            return engine.view_span(listed.address + 8 * first, end[0] - (shape.stacked_count - row) // LANES - first)

        self.searched, self.limited = up_to(free[0], shape.equal), up_to(free[0], shape.end)
        self.inequalities, self.checked, self._multiplied = (
            up_to(identity, row) for row in (shape.equal, shape.end, shape.stacked_count)
        )
        self._reduced = up_to(0, shape.end), up_to(0, shape.stacked_count)

    def _iterate_samples(self) -> Iterator[Sample]:
        for offset in self.engine.range(0, self.size):
            yield Sample(
                self, self._view_vectors(self._samples + offset * self.pitch, VECTORS), self._get_sample_index(offset)
            )

    def iterate_open_samples(self) -> Iterator[Sample]:
        for sample in self._iterate_samples():
            with self.engine.when(sample.is_open):
                yield sample

    def while_any_is_open(self, limit: int) -> Iterator[None]:
        for _ in self.engine.range(0, limit):
            is_any = self.engine.variable(self.size < 0)
            for _sample in self.iterate_open_samples():
                is_any[0] = self.size > 0
            with self.engine.when(is_any[0]):
                yield

    def _product(self, product: Any, out: Vector, vector: Vector, matrix: Vector, span: Any, **optional: Any) -> None:
        """With a matrix that is stored by columns, on its identity's part or on a span."""
        sizes = self.shape.stride, self.shape.variable_count, span.length if span else self.shape.variable_count
        optional |= dict(span=span) if span else {}
        product(out, vector, matrix, *sizes, tile=self.size, pitch=self.pitch, **optional)

    def _by_inverse(self, product: Any, out: Vector, vector: Vector) -> None:
        width, reduction = self.shape.end - self.shape.equal, self.reduction
        product(out, vector, reduction.inverse, width, reduction.rank[0], width, tile=self.size, pitch=self.pitch)

    def reduce_residuals(self) -> None:
        """Finds the step `u` that meets the equalities alone, and the rows' values `base` there."""
        own, columns = self.own, self.reduction.columns
        self._product(self.engine.multiply_rows, own.start, own.residual, columns, None)
        for sample in self.iterate_open_samples():
            for j in self.engine.range(0, self.shape.variable_count, LANES):
                sample.own.u[j] = sample.own.start[j]
        self._by_inverse(self.engine.multiply_rows, own.u, own.high + self.shape.equal)
        self._product(self.engine.combine_rows, own.base, own.u, columns, self.searched)

    def expand_steps(self) -> None:
        """Moves `x` and the equalities' multipliers, and takes the products that test them."""
        own, stacked = self.own, self.reduction.stacked
        self._product(self.engine.combine_rows, own.base, own.u, self.reduction.columns, None)
        self._by_inverse(self.engine.combine_rows, own.base + self.shape.equal, own.start)
        for sample in self.iterate_open_samples():
            sample.move()
        self._product(
            self.engine.combine_rows, own.activity, own.x, stacked, self._multiplied, next_at=8 * self.shape.stride
        )
        self._product(self.engine.multiply_rows, own.residual, own.y, stacked, self.checked)
