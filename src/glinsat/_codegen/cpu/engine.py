"""Traces a method into a C function of one pointer, which any number of threads may run on the same call.

Each thread claims groups of problems, one for each lane, until none is left.
"""

import functools
import platform
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from llvmlite import ir

from glinsat._codegen.combiners import IDENTITY
from glinsat._codegen.cpu.column import Column
from glinsat._codegen.cpu.extended import Extended, ExtendedArray, variable
from glinsat._codegen.cpu.factor import SparseFactor
from glinsat._codegen.cpu.records import (
    Job,
    claim_groups,
    increment_field,
    is_not_cancelled,
    locate_descriptor,
    read_record,
    read_setting,
)
from glinsat._codegen.cpu.target import CACHE_LINE
from glinsat._codegen.cpu.transfer import IndexMap, transfer
from glinsat._codegen.descriptors import ArrayDescriptor
from glinsat._codegen.elements import Elements, SerialReduction
from glinsat._codegen.tracer import DOUBLE, FLAG, INDEX, INTEGER, SINGLE, VOID, Array, Code, Traced, lanes_of, size_of
from glinsat._solver import constants
from glinsat._solver.declarations import create_variables
from glinsat._solver.primitives import maximum, minimum, where
from glinsat._solver.protocol import Combine, Method, Traits
from glinsat._solver.tasks import BACKEND, ITERATIONS, REPORT_WIDTH, SET_ARRAYS, STATUS, VIOLATION
from glinsat._symbolic.cpu_plan import Plan

_FLUSH_SUBNORMALS = 0x9FC0  # x86's default mode, but with subnormals, which are slow there, taken as zero


class Variant(NamedTuple):
    """All that a kernel is compiled for."""

    method: Method
    array_names: tuple[str, ...]
    traits: Traits
    width: int
    shares_constants: bool  # each group is one block, and all samples share the set's data: so that takes one lane


def trace(variant: Variant, is_x86: bool = platform.machine().lower() in ("x86_64", "amd64")) -> ir.Module:
    code = Code(ir.Module(), "kernel", 1)
    mode = is_x86 and _swap_float_mode(code, INDEX(_FLUSH_SUBNORMALS))
    engine = _Engine(code, variant)
    for _ in engine.iterate_groups():
        variant.method(engine)
    if is_x86:
        _swap_float_mode(code, mode)
    code.builder.ret_void()
    return code.module


def _swap_float_mode(code: Code, mode: Any) -> Any:
    old, new = (code.variable(Traced(code, mode)).pointer for _ in range(2))
    for name, variable_pointer in (("stmxcsr", old), ("ldmxcsr", new)):
        code.call(f"llvm.x86.sse.{name}", ir.VoidType(), variable_pointer)
    return code.builder.load(old)


class _Engine:
    """See `protocol.Engine`."""

    def __init__(self, code: Code, variant: Variant) -> None:
        self.code, self.variant, self.traits, self.width = code, variant, variant.traits, variant.width
        self.address, self.job = code.parameters[0], read_record(code, Job, code.parameters[0])
        self.element = SINGLE if self.traits.precision is constants.SINGLE else DOUBLE
        self.is_extended = self.traits.precision is constants.EXTENDED
        self.should_unroll = not self.is_extended
        scalars, self.row_vectors, self.column_vectors = create_variables(variant.method)
        self.state = Elements(scalars, 0, lambda value: variable(code, self._broadcast(value)))
        self.coupling: Any = None

    def iterate_groups(self) -> Iterator[None]:
        code, job = self.code, self.job
        scratch = job.scratch + job.scratch_size * increment_field(self.code, "next_thread")
        self.lanes = code.array(code.variable(code.convert(0, INTEGER, 2 * self.width)).address, INTEGER)
        self._prepared_block = code.variable(code.convert(-1, INTEGER))
        for plan, problems, size in claim_groups(code, job):
            self.plan = read_record(code, Plan, plan)
            for lane in code.range(0, self.width):  # unused lanes repeat the last problem
                for part in (0, 1):
                    self.lanes[2 * lane + part] = problems[2 * minimum(lane, size - 1) + part]
            # Vectors are laid out here, as the method first writes each. A call with no scratch asks for their size.
            self._layout, self._next_free = ir.IRBuilder(code.builder.block), scratch
            code.builder.position_at_end(body := code.function.append_basic_block())
            yield
            with code.writing_to(self._layout):
                with code.when(job.scratch == 0):
                    code.array(self.address, INTEGER)[Job._fields.index("unsolved_count")] = self._next_free
                code.builder.cbranch((job.scratch == 0).raw, done := code.function.append_basic_block(), body)
            code.builder.branch(done)
            code.builder.position_at_end(done)

    def locate_descriptor(self, name: str) -> Traced:
        return locate_descriptor(self.code, self.variant.array_names, name)

    # Precision and memory.

    def _convert(self, value: Any, element: Any) -> Traced:
        return self.code.convert(value.narrowed() if isinstance(value, Extended) else value, element)

    def working(self, value: Any) -> Traced:
        return self._convert(value, FLAG if isinstance(value, bool) else self.element)

    def single(self, value: Any) -> Traced:
        return self._convert(value, SINGLE)

    def double(self, value: Any) -> Traced:
        return self._convert(value, DOUBLE)

    def wide(self, value: Any) -> Any:
        return Extended.of(self.code, value) if self.is_extended else self.double(value)

    def system(self, value: Any) -> Any:
        return self.wide(value) if self.is_extended else self.working(value)

    def _broadcast(self, value: Any) -> Any:
        if isinstance(value, Extended):
            return Extended.of(self.code, value, self.width)
        value = value if isinstance(value, Traced) else self.working(value)
        return self.code.convert(value, value.element, self.width)

    def cast_like(self, vector: Any, value: Any) -> Any:
        return self.wide(value) if isinstance(vector, ExtendedArray) else self._convert(value, vector.element)

    def constant_like(self, vector: Any, number: float) -> Any:
        return self._broadcast(self.cast_like(vector, number))

    def allocate_like(self, count: Traced, value: Any) -> Any:
        if isinstance(value, Extended):
            return ExtendedArray(self.allocate_vector(count, DOUBLE), self.allocate_vector(count, DOUBLE))
        return self.allocate_vector(count, getattr(value, "element", self.element))

    def allocate_vector(self, count: Traced, element: Any) -> Array:
        kind = lanes_of(element, self.width)
        with self.code.writing_to(self._layout):
            vector = self.code.array(self._next_free, kind)
            # Padded by a tile, to an odd count of cache lines, so that vectors fall in different cache sets.
            self._next_free += (((count + self.width) * size_of(kind) // CACHE_LINE + 1) | 1) * CACHE_LINE
        return vector

    # Passes and branches.

    def columns(self, slacks_only: bool = False) -> Iterator[Column]:
        for j in self.code.range(self.plan.scored if slacks_only else 0, self.plan.column_count):
            yield (column := Column(self, j))
            column.finish()

    def rows(self) -> Iterator[Elements]:
        for i in self.code.range(0, self.plan.row_count):
            yield Elements(self.row_vectors, i, functools.partial(self.allocate_like, self.plan.node_count))

    def reduction(self, combine: Combine) -> SerialReduction:
        return SerialReduction(self.code.variable(self._broadcast(IDENTITY[combine])), combine)

    def while_any(self, flag: str) -> Iterator[None]:
        return self.code.repeat_while(lambda: getattr(self.state, flag).any() & is_not_cancelled(self.code))

    def if_any(self, mask: Traced) -> Iterator[None]:
        with self.code.when(mask.any()):
            yield

    def once_all(self, mask: Traced) -> Iterator[None]:
        with self.code.when(~(~mask).any()):
            yield

    def constants(self) -> Iterator[None]:
        is_shared = self.lanes[1] == self.lanes[2 * self.width - 1]
        for name in set(SET_ARRAYS) & set(self.variant.array_names):
            descriptor = read_record(self.code, ArrayDescriptor, self.locate_descriptor(name))
            is_shared &= descriptor.size == descriptor.length
        block = where(is_shared, self.plan.first_block + self.lanes[1], -1)
        outer_settings = (self.width, self.should_unroll)
        with self.code.when((block < 0) | ~(block == self._prepared_block[0])):
            self._prepared_block[0] = block
            self.width, self.should_unroll = (1, False) if self.variant.shares_constants else outer_settings
            yield
            self.width, self.should_unroll = outer_settings

    # Arrays.

    def setting(self, name: str) -> Traced:
        return self.working(read_setting(self.code, self.variant.array_names, name))

    def _load(self, array_name: str, vector: Array, indices: IndexMap, length: Traced) -> Array:
        loaded = where(
            read_record(self.code, ArrayDescriptor, self.locate_descriptor(array_name)).address == 0, 0, indices.count
        )
        transfer(self.code, self.locate_descriptor(array_name), vector, indices._replace(count=loaded), storing=False)
        for padding in self.code.range(loaded, length):
            vector[padding] = 0.0
        return vector

    def create_index_map(self, indices: Array, count: Traced) -> IndexMap:
        return IndexMap(self.lanes.address, indices.address, count, count)

    def _map_columns(self, array_name: str) -> IndexMap:
        plan, length = self.plan, read_record(self.code, ArrayDescriptor, self.locate_descriptor(array_name)).length
        count = where(length == self.job.column_count, plan.column_count, plan.scored)
        index_map = self.create_index_map(plan.columns, plan.column_count)
        return index_map._replace(count=count, run_start=plan.run_start.address, run_count=plan.run_count)

    def load_sample(self, array_name: str) -> Traced:
        indices = IndexMap(self.lanes.address, self.plan.column_start.address, 0, 1)  # the first column starts at 0
        result = self.code.variable(self._broadcast(self.double(0.0)))
        transfer(self.code, self.locate_descriptor(array_name), result, indices, storing=False)
        return result[0]

    def load_columns(self, array_name: str, vector: str, double: bool = False) -> None:
        if vector not in self.column_vectors:
            self.column_vectors[vector] = self.allocate_vector(
                self.plan.column_count, DOUBLE if double else self.element
            )
        self._load(array_name, self.column_vectors[vector], self._map_columns(array_name), self.plan.column_count)

    def load_rows(self, array_name: str, vector: str) -> None:
        plan = self.plan
        if vector not in self.row_vectors:
            self.row_vectors[vector] = self.allocate_vector(plan.node_count, DOUBLE)
        self._load(
            array_name, self.row_vectors[vector], self.create_index_map(plan.rows, plan.row_count), plan.row_count
        )

    def load_matrix(self) -> None:
        plan, count, pairs = self.plan, self.plan.entry_count, self.plan.coupling_count
        self.exact_entries = self._load(
            "values", self.allocate_vector(count, DOUBLE), self.create_index_map(plan.entries, count), count
        )
        self.entries = self.exact_entries if self.element == DOUBLE else self.allocate_vector(count, self.element)
        if self.traits.has_metric:
            self.coupling = self.allocate_vector(pairs, self.element)
            self._load("coupling", self.coupling, self.create_index_map(plan.couplings, pairs), pairs)

    def scale_matrix(self, rows: str, columns: str | None) -> None:
        code, plan, row_scale = self.code, self.plan, self.row_vectors[rows]
        for j in code.range(0, plan.column_count):
            column_scale = 1.0 if columns is None else self.column_vectors[columns][j]
            for e in code.range(plan.column_start[j], plan.column_start[j + 1]):
                value = self.exact_entries[e] * column_scale * row_scale[plan.entry_row[e]]
                self.exact_entries[e] = self.entries[e] = value
        if self.traits.has_metric and columns is not None:
            for pair in code.range(0, plan.coupling_count):
                for side in (0, 1):
                    self.coupling[pair] *= self.column_vectors[columns][plan.coupled[2 * pair + side]]

    def store_columns(self, array_name: str, vector: str) -> None:
        transfer(
            self.code,
            self.locate_descriptor(array_name),
            self.column_vectors[vector],
            self._map_columns(array_name),
            storing=True,
        )

    def store_rows(self, array_name: str, vector: str) -> None:
        indices = self.create_index_map(self.plan.rows, self.plan.row_count)
        transfer(self.code, self.locate_descriptor(array_name), self.row_vectors[vector], indices, storing=True)

    def find_sample_max(self, array_name: str, term: Callable[[Traced], Traced]) -> Traced:
        code, array = self.code, read_record(self.code, ArrayDescriptor, self.locate_descriptor(array_name))
        maxima = code.variable(self._broadcast(self.double(0.0)))
        for lane in code.range(0, self.width):
            start, own = where(array.size > array.length, self.lanes[2 * lane] * array.length, 0), maxima.view(DOUBLE)
            for element in (SINGLE, DOUBLE):
                for index in code.range(start, where(array.item_size == size_of(element), start + array.length, 0)):
                    own[lane] = maximum(own[lane], term(self.double(code.array(array.address, element)[index])))
        return maxima[0]

    def _iterate_reports(self, array_name: str) -> Iterator[tuple[Traced, Array]]:
        """Each lane, and its problem's report."""
        code, report = self.code, read_record(self.code, ArrayDescriptor, self.locate_descriptor(array_name))
        for lane in code.range(0, self.width):
            block = self.plan.first_block + self.lanes[2 * lane + 1]
            offset = self.lanes[2 * lane] * report.length + REPORT_WIDTH * block
            yield lane, code.array(report.address, SINGLE).offset_by(offset)

    def load_report(self, array_name: str, field: int) -> Traced:
        values = self.code.variable(self._broadcast(self.single(0.0)))
        for lane, report in self._iterate_reports(array_name):
            values.view(SINGLE)[lane] = report[field]
        return self.working(values[0])

    def earlier_iterations(self) -> Traced:
        return where(self.job.is_first > 0, 0.0, self.load_report("report", ITERATIONS))

    def report(self, status: Traced, iterations: Traced, violation: Traced) -> None:
        fields = {STATUS: status, ITERATIONS: iterations, VIOLATION: violation, BACKEND: self.job.backend_index}
        stored = {field: self.code.variable(self._broadcast(self.single(value))) for field, value in fields.items()}
        for lane, report in self._iterate_reports("report"):
            for field, values in stored.items():
                report[field] = values.view(SINGLE)[lane]
        with self.code.when((status > 0.0).any()):
            increment_field(self.code, "unsolved_count")

    def log(self, **measures: Any) -> None:
        code, first = self.code, self.code.array(self.job.problems, INTEGER)
        with code.when((self.job.log > 0) & (self.lanes[0] == first[0]) & (self.lanes[1] == first[1])):
            text = bytearray(" ".join(measures).encode() + b"\0")
            names = code.variable(Traced(code, ir.ArrayType(ir.IntType(8), len(text))(text)))
            values = code.array(code.variable(code.convert(0.0, DOUBLE, len(measures) + 1)).address, DOUBLE)
            for index, value in enumerate(measures.values()):
                values[index] = code.array(code.variable(self.double(value)).address, DOUBLE)[0]
            code.call_address(self.job.log, VOID, names.address, values.address)

    # Linear algebra.

    @functools.cached_property
    def sparse(self) -> SparseFactor:
        with self.code.writing_to(self._layout):
            zero = self._broadcast(self.system(0.0))
        return SparseFactor(self.code, self.plan, self.traits, zero, lambda count: self.allocate_like(count, zero))

    def begin_assembly(self) -> None:
        self.sparse.clear()

    def factor(self, dual_regularization: str, drop_dependent_rows: bool = False) -> None:
        self.sparse.factorise(self.entries, self.coupling, self.row_vectors[dual_regularization], drop_dependent_rows)

    def solve(self, rows: str) -> None:
        self.sparse.substitute(self.row_vectors[rows])
