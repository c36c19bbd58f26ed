"""Stores that sum over the samples of a group, for the gradients by data that the batch shares.

Such an array has `count_partial_sums(batch)` rows of zeros. Each group writes its own, so threads need no lock and
the sum is deterministic. The caller adds up the rows. An array with a row for each sample is stored as usual.
"""

from collections.abc import Callable, Iterator
from typing import Any

from glinsat._codegen.cpu.records import read_record
from glinsat._codegen.cpu.transfer import transfer
from glinsat._codegen.descriptors import ArrayDescriptor
from glinsat._codegen.elements import Elements
from glinsat._codegen.tracer import DOUBLE, INTEGER, Traced, lanes_of
from glinsat._solver.declarations import declare_state
from glinsat._solver.gradients import gradients
from glinsat._solver.primitives import where
from glinsat._solver.state import Answer, Gradients

_MIN_LANE_COUNT = 8  # of a kernel that has several


def count_partial_sums(batch: int) -> int:
    return batch if batch <= _MIN_LANE_COUNT else batch // _MIN_LANE_COUNT + 2


@declare_state(Answer, Gradients)
def summed_gradients(engine: Any) -> None:
    gradients(engine, _PartialSums(engine))


class _PartialSums:
    """See `gradients.Outputs`."""

    def __init__(self, engine: Any) -> None:
        self._engine, self._code, self._plan = engine, engine.code, engine.plan

    def _read_descriptor(self, array_name: str) -> ArrayDescriptor:
        return read_record(self._code, ArrayDescriptor, self._engine.locate_descriptor(array_name))

    def has(self, array_name: str) -> Any:
        return self._read_descriptor(array_name).address > 0

    def sum_columns(self, vector: str) -> Traced:
        total = self._code.variable(self._code.convert(0.0, DOUBLE, self._engine.width))
        for column in self._engine.columns():
            total[0] += getattr(column, vector)
        return total[0]

    def store_columns(self, array_name: str, vector: str) -> None:
        self._store(array_name, self._engine.column_vectors[vector], self._plan.columns, self._plan.column_count)

    def store_rows(self, array_name: str, vector: str) -> None:
        self._store(array_name, self._engine.row_vectors[vector], self._plan.rows, self._plan.row_count)

    def store_entries(self, array_name: str, value: Callable[[Any, Any], Traced]) -> None:
        engine, code, plan = self._engine, self._code, self._plan

        def values() -> Iterator[tuple[Traced, Traced]]:
            for j in code.range(0, plan.column_count):
                for e in code.range(plan.column_start[j], plan.column_start[j + 1]):
                    row = Elements(engine.row_vectors, plan.entry_row[e], code.variable)
                    yield e, value(row, Elements(engine.column_vectors, j, code.variable))

        self._store(
            array_name, engine.allocate_vector(plan.entry_count, DOUBLE), plan.entries, plan.entry_count, values
        )

    def _store(self, array_name: str, vector: Any, indices: Any, count: Traced, values: Any = None) -> None:
        """`values()` gives each element's index and value, where the vector does not hold them yet."""
        engine = self._engine
        code = self._code
        descriptor = self._read_descriptor(array_name)
        report = self._read_descriptor("report")
        with code.when(self.has(array_name) & (count > 0)):
            is_summed = descriptor.size // descriptor.length < report.size // report.length
            with code.when(~is_summed):
                for k, value in values() if values else ():
                    vector[k] = value
                transfer(
                    code,
                    engine.locate_descriptor(array_name),
                    vector,
                    engine.create_index_map(indices, count),
                    storing=True,
                )
            with code.when(is_summed):
                for sum_index, block, is_inside in self._iterate_runs():
                    partial_sum = code.array(descriptor.address + 8 * sum_index * descriptor.length, DOUBLE)
                    for k, value in values() if values else ((k, vector[k]) for k in code.range(0, count)):
                        index = indices[block * count + k]
                        if engine.width == 1:  # every sample is a group, so they share a partial sum
                            code.builder.atomic_rmw("fadd", partial_sum.get_pointer(index), value.raw, "monotonic")
                        else:
                            partial_sum[index] = _sum_lanes(where(is_inside, value, 0.0))

    def _iterate_runs(self) -> Iterator[tuple[Any, Traced, Any]]:
        """For each run of lanes with one block: the index of its partial sum, that block, and the lane mask."""
        code, lanes, width = self._code, self._engine.lanes, self._engine.width
        if width == 1:
            yield 0, lanes[1], True
            return
        index, first = Traced(code, lanes_of(INTEGER, width)(list(range(width)))), code.variable(lanes[0] * 0)
        for _ in code.repeat_while(lambda: first[0] < width):
            start, end = first[0], code.variable(first[0] + 1)
            sample, block = lanes[2 * start], lanes[2 * start + 1]
            for lane in code.range(start + 1, width):
                is_own = lanes[2 * lane + 1] == block
                first[0] = where(is_own, lane, first[0])
                end[0] = where(is_own & (lanes[2 * lane] > lanes[2 * lane - 2]), lane + 1, end[0])  # padding repeats
            first[0] += 1
            yield (sample + (width - 1)) // width, block, (index >= start) & (index < end[0])


def _sum_lanes(value: Traced) -> Traced:
    total = value.code.call(f"llvm.vector.reduce.fadd.v{value.width}f64", DOUBLE, DOUBLE(-0.0), value.raw)
    total.fastmath.add("reassoc")  # a tree of sums, and not a chain
    return Traced(value.code, total)
