"""The engine for a method whose lanes run along one sample's vectors. See `_solver/active_set/protocol.py`."""

import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from llvmlite import ir

from glinsat._codegen.cpu import vectors
from glinsat._codegen.cpu.lanes import reduce_lanes
from glinsat._codegen.cpu.records import (
    Job,
    claim_groups,
    increment_field,
    locate_descriptor,
    read_record,
    read_setting,
)
from glinsat._codegen.cpu.vectors import Span, Vector, copy_vector
from glinsat._codegen.descriptors import ArrayDescriptor
from glinsat._codegen.elements import Elements
from glinsat._codegen.tracer import DOUBLE, FLAG, INDEX, INTEGER, SINGLE, Array, Code, Traced, lanes_of
from glinsat._solver import constants
from glinsat._solver.active_set.protocol import LANES
from glinsat._solver.constants import Precision
from glinsat._solver.primitives import where
from glinsat._solver.protocol import Method
from glinsat._solver.tasks import BACKEND, ITERATIONS, REPORT_WIDTH, STATUS, VIOLATION
from glinsat._status import Status

_PREFETCH_BYTES = 4096  # per-sample matrices come from main memory, and the processor does not prefetch across pages


def trace_vector_method(method: Method, array_names: Sequence[str], shape_type: Any, precision: Precision) -> ir.Module:
    """`shape_type` is the record that the method's plan is."""
    method(engine := VectorEngine(array_names, shape_type, precision))
    engine.builder.ret_void()
    return engine.module


class VectorEngine(Code):
    """It adds vectors and the call's arrays to the tracer's loops, branches and variables."""

    combine_rows, multiply_rows = vectors.combine_rows, vectors.multiply_rows
    list_lane_indices, reduce_lanes = staticmethod(vectors.list_lane_indices), staticmethod(reduce_lanes)
    view_span = Span

    def __init__(self, array_names: Sequence[str], shape_type: Any, precision: Precision) -> None:
        super().__init__(ir.Module(), "kernel", 1)
        self._array_names, self.precision = array_names, precision
        self._element, self.lane_count = (SINGLE, 2 * LANES) if precision is constants.SINGLE else (DOUBLE, LANES)
        self._job = read_record(self, Job, self.parameters[0])
        self.shape = read_record(self, shape_type, self.view_integers(self._job.groups)[0])

    def claim_scratch(self) -> Traced:
        """The address of this thread's memory."""
        return self._job.scratch + self._job.scratch_size * increment_field(self, "next_thread")

    def iterate_groups(self) -> Iterator[tuple[Traced, Callable[[Any], Traced]]]:
        """For each group that this thread claims: its size, and the index in the batch of each of its samples."""
        for _, problems, size in claim_groups(self, self._job):
            yield size, lambda offset: problems[2 * offset]  # noqa: B023

    def get_setting(self, name: str) -> Traced:
        return read_setting(self, self._array_names, name)

    def open_array(self, sample: Any, name: str) -> "SampleArray":
        return SampleArray(self, sample, locate_descriptor(self, self._array_names, name))

    def report(self, sample: Traced, status: Status, iterations: Any, violation: Any) -> None:
        """For every block of the sample."""
        report = self.open_array(sample, "report")
        fields = {STATUS: float(status), ITERATIONS: iterations, VIOLATION: violation, BACKEND: self._job.backend_index}
        for offset in self.range(0, report.length, REPORT_WIDTH):
            for field, value in fields.items():
                self.array(report.address, SINGLE)[offset + field] = value
        if status != Status.SOLVED:
            increment_field(self, "unsolved_count")

    def working(self, value: Any, width: int = 1) -> Traced:
        return self.convert(value, FLAG if isinstance(value, bool) else self._element, width)

    def view_working(self, address: Traced) -> Vector:
        return Vector(address, self._element, self.lane_count)

    def mask_lanes(self, count: Traced) -> Traced:
        """Selects the first `count` lanes of a working vector."""
        return Traced(self, lanes_of(INDEX, self.lane_count)(list(range(self.lane_count)))) < self.convert(count, INDEX)

    def single(self, value: Any) -> Traced:
        return self.convert(value, SINGLE)

    def double(self, value: Any, width: int = 1) -> Traced:
        return self.convert(value, DOUBLE, width)

    def to_integer(self, value: Any, width: int = 1) -> Traced:
        return self.convert(value, INTEGER, width)

    def view_vector(self, address: Traced) -> Vector:
        return Vector(address)

    def view_integers(self, address: Traced) -> Array:
        return self.array(address, INTEGER)

    def bind_scalars(self, variables: dict[str, Array]) -> Elements:
        """As attributes. Writing any other name raises."""

        def refuse(_: Any) -> None:
            raise AttributeError(f"the declared scalars are {', '.join(variables)}")

        return Elements(variables, 0, refuse)

    def reduce(self, span: Any, term: Any, combine: Any = operator.add) -> Traced:
        """The sum of `term(i)` over a `Span` or a length, or another combination that starts from 0."""
        total = self.variable(self.double(0.0, LANES))
        for i in span if isinstance(span, Span) else self.range(0, span, LANES):
            total[0] = combine(total[0], term(i))
        return reduce_lanes(total[0], combine)


class SampleArray:
    """One sample's part of an array. An absent or short array leaves a vector as it was."""

    def __init__(self, code: Code, sample: Any, descriptor: Traced) -> None:
        array = read_record(code, ArrayDescriptor, descriptor)
        self.is_shared = array.size == array.length
        self._code, self.length, self.item_size = code, array.length, array.item_size
        self.address = array.address + where(array.size > array.length, sample * array.length * array.item_size, 0)

    def read(self, vector: Vector, start: Any, count: Any) -> None:
        with self._code.when((self.length > start) & (count > 0)):
            copy_vector(
                self._code, vector, vector.item_size, self.address + start * self.item_size, self.item_size, count
            )

    def write(self, vector: Vector, start: Any, count: Any) -> None:
        with self._code.when((self.length > start) & (count > 0)):
            copy_vector(
                self._code, self.address + start * self.item_size, self.item_size, vector, vector.item_size, count
            )

    def iterate_entries(self, pairs: Traced, first: Any, end: Traced) -> Iterator[tuple[Traced, Traced]]:
        """For each pair of an index and a position: the float64 value at that index, and the position."""
        code, listed = self._code, self._code.array(pairs, INDEX)
        for pair in code.range(2 * first, 2 * end, 2):
            Vector(self.address + _PREFETCH_BYTES).prefetch(listed[pair])
            yield code.array(self.address, DOUBLE)[listed[pair]], listed[pair + 1]
