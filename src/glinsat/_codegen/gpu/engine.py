"""The part of `protocol.Engine` that does not depend on how many threads solve a problem."""

import enum
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from glinsat._codegen.descriptors import ArrayDescriptor, is_among
from glinsat._codegen.elements import Elements
from glinsat._codegen.gpu.memory import Memory, Region
from glinsat._codegen.gpu.target import GpuCode
from glinsat._codegen.tracer import DOUBLE, FLAG, INDEX, SINGLE, Array, Traced, size_of
from glinsat._solver import constants
from glinsat._solver.declarations import create_variables
from glinsat._solver.primitives import maximum, where
from glinsat._solver.protocol import Method, Traits
from glinsat._solver.tasks import BACKEND, ITERATIONS, REPORT_WIDTH, STATUS, VIOLATION, Settings


class Variant(NamedTuple):
    """All that a kernel is compiled for."""

    method: Method
    array_names: tuple[str, ...]
    traits: Traits
    spill_count: int  # see `Region`
    pattern: Any = None  # a `single_thread.Pattern`, if one thread solves each problem


class ConstantsMode(enum.IntEnum):
    """Where the results of `Engine.constants` are."""

    PRIVATE = 0  # each problem computes its own, in scratch memory
    SETUP = 1  # the launch computes those of each block, and solves nothing
    SHARED = 2  # it reads those


class Job(NamedTuple):
    """A kernel's first parameters. Each region's offset follows, then the arrays, then the settings."""

    failure_flag: Any  # 0, or the address of a float32 that the kernel sets if it leaves a problem unsolved
    scratch: Any
    scratch_stride: Any  # between thread blocks
    constants: Any
    constants_stride: Any  # between the structure's blocks or, if private, between thread blocks
    constants_mode: Any
    reference: Any  # 0, or each block's constants for another sample with the same matrix
    lists: Any
    batch: Any
    problem_count: Any  # they are numbered block by block
    backend_index: Any
    statuses: Any  # see `Stage`
    selector: Any  # the address of a report
    selector_length: Any


def count_parameters(variant: Variant) -> int:
    return (
        len(Job._fields) + len(Region) + len(ArrayDescriptor._fields) * len(variant.array_names) + len(Settings._fields)
    )


class GpuEngine:
    """A subclass sets the sample, the report's block and the index maps of each problem that it yields."""

    sample: Traced
    report_block: Traced
    is_leader: Traced  # whether this thread writes the problem's scalars

    def __init__(self, code: GpuCode, variant: Variant) -> None:
        self.code, self.variant, self.traits, self.memory = code, variant, variant.traits, Memory(code)
        self.element = SINGLE if self.traits.precision is constants.SINGLE else DOUBLE
        parameters = iter(code.parameters)
        self.job = job = Job(*(next(parameters) for _ in Job._fields))
        self.region_offsets = {region: next(parameters) for region in Region}
        self.arrays = {
            name: ArrayDescriptor(*(next(parameters) for _ in ArrayDescriptor._fields)) for name in variant.array_names
        }
        self._settings = dict(zip(Settings._fields, parameters))
        self.batch, self.problem_count = (code.convert(count, INDEX) for count in (job.batch, job.problem_count))
        self._scalars, self.row_vectors, self.column_vectors = create_variables(variant.method)
        self.state = Elements(self._scalars, 0, lambda value: code.variable(self.to_traced(value)))
        self.is_computing_constants = False

    def trace(self) -> None:
        for _ in self.iterate_problems():
            self._next_problem = self.code.function.append_basic_block()
            self.variant.method(self)
            self.code.builder.branch(self._next_problem)
            self.code.builder.position_at_end(self._next_problem)
        self.code.finish()
        self.memory.assign_offsets()

    # What a subclass provides, besides the passes and the linear algebra.

    def iterate_problems(self) -> Iterator[None]:
        raise NotImplementedError

    def columns(self, slacks_only: bool = False) -> Iterable[Any]:
        raise NotImplementedError

    def rows(self) -> Iterable[Any]:
        raise NotImplementedError

    def get_column_index(self, column: Any) -> Traced:
        """In the whole standard form."""
        raise NotImplementedError

    def get_row_index(self, row: Any) -> Traced:
        raise NotImplementedError

    def allocate_constant_scalar(self, element: Any) -> Any:
        """Memory among the constants, at index 0 of the result."""
        raise NotImplementedError

    def synchronize(self) -> None:
        """A barrier among the problem's threads."""

    # Precision.

    def working(self, value: Any) -> Traced:
        return self.code.convert(value, FLAG if isinstance(value, bool) else self.element)

    def single(self, value: Any) -> Traced:
        return self.code.convert(value, SINGLE)

    def double(self, value: Any) -> Traced:
        return self.code.convert(value, DOUBLE)

    system, wide = working, double

    def to_traced(self, value: Any) -> Traced:
        return value if isinstance(value, Traced) else self.working(value)

    # Branches. Every thread of a problem holds the same state, so they all take the same ones.

    def while_any(self, flag: str) -> Iterator[None]:
        self.memory.is_hot = flag == "is_running"  # the main loop; another is seldom entered
        yield from self.code.repeat_while(lambda: getattr(self.state, flag))
        self.memory.is_hot = False

    def if_any(self, mask: Traced) -> Iterator[None]:
        with self.code.when(mask):
            yield

    def once_all(self, mask: Traced) -> Iterator[None]:
        was_hot, self.memory.is_hot = self.memory.is_hot, False
        yield from self.if_any(mask)
        self.memory.is_hot = was_hot

    def constants(self) -> Iterator[None]:
        code, mode, earlier = self.code, self.job.constants_mode, set(self._scalars)
        with code.when(mode < int(ConstantsMode.SHARED)):
            self.is_computing_constants = True
            yield
            self.is_computing_constants = False
            for name in [name for name in self._scalars if name not in earlier]:
                is_flag = (value := self._scalars[name][0]).element == FLAG
                stored = self.allocate_constant_scalar(self.element if is_flag else value.element)
                with code.when(self.is_leader):
                    stored[0] = where(value, self.working(1.0), 0.0) if is_flag else value
                self._scalars[name] = _StoredFlag(stored) if is_flag else stored
            self.synchronize()
        with code.when(mode == int(ConstantsMode.SETUP)):
            code.builder.branch(self._next_problem)

    # The call's arrays.

    def setting(self, name: str) -> Traced:
        return self.working(Traced(self.code, self.code.builder.bitcast(self._settings[name].raw, DOUBLE)))

    def view_sample(self, array_name: str, element: Any) -> Array:
        array = self.arrays[array_name]
        stride = where(array.size > array.length, array.length, 0)
        return self.code.array(array.address + self.sample * stride * size_of(element), element)

    def _iterate_item_types(self, array_name: str, index: Traced) -> Iterator[Array]:
        """A branch for each type that the array may have. None runs if it is absent, or too short."""
        array = self.arrays[array_name]
        is_inside, is_single = index < self.code.convert(array.length, INDEX), array.item_size == size_of(SINGLE)
        with self.code.when(is_inside), self.code.builder.if_else(is_single.raw) as branches:
            for branch, element in zip(branches, (SINGLE, DOUBLE)):
                with branch:
                    yield self.view_sample(array_name, element)

    def read_element(self, array_name: str, index: Traced, element: Any) -> Traced:
        result = self.code.variable(self.code.convert(0.0, element))
        for array in self._iterate_item_types(array_name, index):
            result[0] = array[index]
        return result[0]

    def write_element(self, array_name: str, index: Traced, value: Traced) -> None:
        for array in self._iterate_item_types(array_name, index):
            array[index] = value

    def load_sample(self, array_name: str) -> Traced:
        return self.read_element(array_name, self.code.convert(0, INDEX), DOUBLE)

    def load_columns(self, array_name: str, vector: str, double: bool = False) -> None:
        element = DOUBLE if double else self.element
        for column in self.columns():
            setattr(column, vector, self.read_element(array_name, self.get_column_index(column), element))

    def load_rows(self, array_name: str, vector: str) -> None:
        for row in self.rows():
            setattr(row, vector, self.read_element(array_name, self.get_row_index(row), DOUBLE))

    def store_columns(self, array_name: str, vector: str) -> None:
        for column in self.columns():
            self.write_element(array_name, self.get_column_index(column), getattr(column, vector))

    def store_rows(self, array_name: str, vector: str) -> None:
        for row in self.rows():
            self.write_element(array_name, self.get_row_index(row), getattr(row, vector))

    def find_sample_max(self, array_name: str, term: Callable[[Traced], Traced]) -> Traced:
        code = self.code
        result = code.variable(self.double(0.0))
        for index in code.range(0, code.convert(self.arrays[array_name].length, INDEX)):
            result[0] = maximum(result[0], term(self.read_element(array_name, index, DOUBLE)))
        return result[0]

    def is_selected(self, sample: Traced, block: Traced) -> Traced:
        code, job = self.code, self.job
        offset = where(job.selector_length > REPORT_WIDTH, block * REPORT_WIDTH, 0) + STATUS
        return is_among(code.array(job.selector, SINGLE)[job.selector_length * sample + offset], job.statuses)

    def _view_report(self, array_name: str) -> Array:
        report = self.arrays[array_name]
        return self.code.array(report.address, SINGLE).offset_by(
            report.length * self.sample + self.report_block * REPORT_WIDTH
        )

    def load_report(self, array_name: str, field: int) -> Traced:
        value = self.working(self._view_report(array_name)[field])
        self.synchronize()  # before the leader can overwrite it
        return value

    def earlier_iterations(self) -> Traced:
        count = self.code.variable(self.working(0.0))
        with self.code.when(self.job.statuses > 0):
            count[0] = self._view_report("report")[ITERATIONS]
        return count[0]

    def report(self, status: Traced, iterations: Any, violation: Any) -> None:
        code, job = self.code, self.job
        with code.when(self.is_leader):
            report = self._view_report("report")
            for field, value in zip(
                (STATUS, ITERATIONS, VIOLATION, BACKEND), (status, iterations, violation, job.backend_index)
            ):
                report[field] = value
            with code.when((status > 0.0) & (job.failure_flag > 0)):
                code.array(job.failure_flag, SINGLE)[0] = 1.0

    def log(self, **measures: Any) -> None:
        """A GPU kernel keeps no log."""


class _StoredFlag:
    def __init__(self, number: Any) -> None:
        self._number = number

    def __getitem__(self, index: int) -> Traced:
        return self._number[index] > 0.0
