"""The engine in which one thread solves each problem. The pattern is compiled in, so the state stays in registers."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from llvmlite import ir

from glinsat._codegen.combiners import COMBINE, IDENTITY, product
from glinsat._codegen.elements import Elements, SerialReduction
from glinsat._codegen.gpu.engine import ConstantsMode, GpuEngine, Variant
from glinsat._codegen.gpu.memory import Region
from glinsat._codegen.gpu.target import GpuCode, load_adjacent, store_adjacent
from glinsat._codegen.tracer import DOUBLE, FLAG, INDEX, INTEGER, VOID, Traced, size_of
from glinsat._solver.primitives import where
from glinsat._solver.protocol import Combine, Term
from glinsat._solver.steps import inverse_pivot
from glinsat._symbolic.blocks import BlockGroup, ColumnKinds

_VECTOR_BYTES = 16  # of the widest load


class Pattern(NamedTuple):
    """A block group with no uneliminated columns, as a value that can identify a kernel."""

    kinds: ColumnKinds
    column_rows: tuple[tuple[int, ...], ...]
    order: tuple[int, ...]  # of the rows' elimination
    is_contiguous: bool  # the block is all the columns of the standard form

    @staticmethod
    def from_block_group(block_group: BlockGroup, column_count: int) -> "Pattern":
        assert block_group.factor is not None
        starts, rows = block_group.column_start.tolist(), block_group.entry_row.tolist()
        column_rows = tuple(tuple(rows[start:end]) for start, end in itertools.pairwise(starts))
        return Pattern(
            block_group.kinds,
            column_rows,
            tuple(block_group.factor.order.tolist()),
            block_group.shape[1] == column_count,
        )


class _Scalars:
    """A vector as one variable, or one constant, for each element."""

    def __init__(self, element: Any, allocate: Callable[[Any], Any]) -> None:
        self.element, self._allocate = element, allocate
        self._scalars: dict[Any, Any] = {}

    def __getitem__(self, index: Any) -> Traced:
        return self._scalars[index][0]

    def __setitem__(self, index: Any, value: Any) -> None:
        if index not in self._scalars:
            self._scalars[index] = self._allocate(self.element)
        self._scalars[index][0] = value


class _ConstantScalar:
    def __init__(self, vector: Any, index: Traced) -> None:
        self._vector, self._index = vector, index

    def __getitem__(self, _: int) -> Traced:
        return self._vector[self._index]

    def __setitem__(self, _: int, value: Any) -> None:
        self._vector[self._index] = value


class _Column(Elements):
    """See `protocol.Column`."""

    def __init__(self, engine: "SingleThreadEngine", index: int) -> None:
        super().__init__(engine.column_vectors, index, engine.allocate_vector)
        kinds = engine.pattern.kinds
        self.__dict__.update(
            _engine=engine,
            _rows=engine.pattern.column_rows[index],
            is_slack=engine.working(index >= kinds.scored),
            is_unregularized=engine.traits.has_unregularized
            and engine.working(kinds.unregularized_start <= index < kinds.unregularized_end),
            is_uneliminated=engine.traits.has_uneliminated and engine.working(False),
        )

    def dot(self, rows: str) -> Traced:
        return self.gather_reduce(rows, "sum", product)

    def add_to(self, rows: str, amount: Any) -> None:
        self.scatter_reduce(rows, "sum", product, amount)

    def gather_reduce(self, rows: str, combine: Combine, term: Term) -> Traced:
        vector = self._engine.row_vectors[rows]
        terms = [term(self._read_entry(vector, row), vector[row]) for row in self._rows]
        identity = self._engine.code.convert(IDENTITY[combine], vector.element)
        return functools.reduce(COMBINE[combine], terms if terms and combine == "sum" else [identity, *terms])

    def scatter_reduce(self, rows: str, combine: Combine, term: Term, amount: Any) -> None:
        vector = self._engine.row_vectors[rows]
        amount = self._engine.code.convert(amount, vector.element)
        for row in self._rows:
            vector[row] = COMBINE[combine](vector[row], term(self._read_entry(vector, row), amount))

    def coupled(self, columns: str) -> Traced:
        return self._engine.code.convert(0.0, self._vectors[columns].element)

    def assemble(self, weight: Any) -> None:
        self._engine.weights[self.index] = weight

    def get_uneliminated(self, rows: str) -> Traced:
        return self._engine.code.convert(0.0, self._engine.row_vectors[rows].element)

    def set_uneliminated(self, rows: str, value: Any) -> None:
        pass

    def _read_entry(self, like: _Scalars, row: int) -> Traced:
        return self._engine.matrices[like.element][row, self.index]


class SingleThreadEngine(GpuEngine):
    """It serves first stages only. Its list has each block's index in the report, rows, columns and entries."""

    def __init__(self, code: GpuCode, variant: Variant) -> None:
        super().__init__(code, variant)
        self.pattern: Pattern = variant.pattern
        self.is_leader, self._row_count = code.convert(True, FLAG), len(self.pattern.order)
        self.weights, self._factor = self.allocate_vector(0.0), self.allocate_vector(0.0)
        self._entries = [(row, column) for column, rows in enumerate(self.pattern.column_rows) for row in rows]

    def iterate_problems(self) -> Iterator[None]:
        code, job, start = self.code, self.job, self.code.block * self.code.thread_count + self.code.thread
        self.memory.pointers[Region.CONSTANT_SCALARS] = code.get_global_pointer(job.constants)
        record_length = 1 + self._row_count + len(self.pattern.column_rows) + len(self._entries)
        for problem in code.range(start, self.problem_count, code.block_count * code.thread_count):
            block = problem // self.batch
            self.sample = code.convert(problem - block * self.batch, INTEGER)
            self._record = code.array(job.lists, INDEX, read_only=True).offset_by(block * record_length)
            self._owner = where(job.constants_mode == int(ConstantsMode.PRIVATE), start, block)
            self.report_block = self._record[0]
            yield

    def allocate_vector(self, value: Any) -> _Scalars:
        def allocate_variable(element: Any) -> Any:
            return self.code.variable(self.code.convert(0.0, element))

        allocate = self.allocate_constant_scalar if self.is_computing_constants else allocate_variable
        return _Scalars(self.to_traced(value).element, allocate)

    def allocate_constant_scalar(self, element: Any) -> _ConstantScalar:
        return _ConstantScalar(self.memory.allocate_vector(element, Region.CONSTANT_SCALARS), self._owner)

    def get_row_index(self, row: Any) -> Traced:
        return self._record[1 + row.index]

    def get_column_index(self, column: Any) -> Traced:
        if self.pattern.is_contiguous:
            return self.code.convert(column.index, INDEX)
        return self._record[1 + self._row_count + column.index]

    def rows(self) -> Iterator[Elements]:
        """With no rows, a pass runs on a dummy, since later passes refer to the vectors that it makes."""
        with self.code.when(self.code.convert(self._row_count > 0, FLAG)):
            for index in range(max(self._row_count, 1)):
                yield Elements(self.row_vectors, index, self.allocate_vector)

    def columns(self, slacks_only: bool = False) -> Iterator[_Column]:
        first, count = self.pattern.kinds.scored if slacks_only else 0, len(self.pattern.column_rows)
        self.synchronize()
        return (_Column(self, index) for index in range(first, count))

    def iterate_entries(self) -> Iterator[tuple[Traced, Elements, Elements]]:
        """Each entry's index in the whole standard form, its row and its column."""
        for offset, (row, column) in enumerate(self._entries, 1 + self._row_count + len(self.pattern.column_rows)):
            yield self._record[offset], Elements(self.row_vectors, row, self.allocate_vector), _Column(self, column)

    def synchronize(self) -> None:
        """A compiler barrier. Loading a constant again costs less than the register that would keep it."""
        self.code.builder.asm(ir.FunctionType(VOID, []), "", "~{memory}", [], side_effect=True)

    def reduction(self, combine: Combine) -> SerialReduction:
        return SerialReduction(self.code.variable(self.working(IDENTITY[combine])), combine)

    # A warp's accesses are a sample apart, so each costs a memory transaction, whatever its width.

    def _iterate_transfers(self, array_name: str, element: Any) -> Iterator[Any]:
        """Yields the sample's array in a branch where vector accesses cover it, and None in the other."""
        array, size = self.arrays[array_name], len(self.pattern.column_rows) * size_of(element)
        if not self.pattern.is_contiguous or size % _VECTOR_BYTES:
            yield None
            return
        is_whole = (array.item_size == size_of(element)) & (array.length == len(self.pattern.column_rows))
        with self.code.builder.if_else((is_whole & ((array.address & (_VECTOR_BYTES - 1)) == 0)).raw) as (whole, other):
            with whole:
                yield self.view_sample(array_name, element)
            with other:
                yield None

    def load_columns(self, array_name: str, vector: str, double: bool = False) -> None:
        element = DOUBLE if double else self.element
        count = _VECTOR_BYTES // size_of(element)
        for array in self._iterate_transfers(array_name, element):
            if array is None:
                super().load_columns(array_name, vector, double)
            for first in range(0, len(self.pattern.column_rows), count) if array else ():
                for index, value in enumerate(load_adjacent(array, first, count), first):
                    setattr(_Column(self, index), vector, value)

    def store_columns(self, array_name: str, vector: str) -> None:
        scalars = self.column_vectors[vector]
        count = _VECTOR_BYTES // size_of(scalars.element)
        for array in self._iterate_transfers(array_name, scalars.element):
            if array is None:
                super().store_columns(array_name, vector)
            for first in range(0, len(self.pattern.column_rows), count) if array else ():
                store_adjacent(array, first, [scalars[first + k] for k in range(count)])

    # The matrix and its factor.

    def load_matrix(self) -> None:
        self.matrices = {
            element: _Scalars(element, self.allocate_constant_scalar) for element in (DOUBLE, self.element)
        }
        for index, row, column in self.iterate_entries():
            self.matrices[DOUBLE][row.index, column.index] = self.read_element("values", index, DOUBLE)

    def scale_matrix(self, rows: str, columns: str | None) -> None:
        for row, column in self._entries:
            column_scale = 1.0 if columns is None else self.column_vectors[columns][column]
            value = self.matrices[DOUBLE][row, column] * column_scale * self.row_vectors[rows][row]
            for matrix in self.matrices.values():
                matrix[row, column] = value

    def begin_assembly(self) -> None:
        """`factor` assembles the whole system."""

    def factor(self, dual_regularization: str, drop_dependent_rows: bool = False) -> None:
        order, matrix = self.pattern.order, self.matrices[self.element]
        system = {(row, row): self.row_vectors[dual_regularization][row] for row in order}

        def add_outer_product(column: dict[int, Traced], weight: Traced) -> None:
            rows = sorted(column, key=order.index)
            for position, first in enumerate(rows):
                scaled = weight * column[first]
                for second in rows[position:]:
                    term = scaled * column[second]
                    system[second, first] = system[second, first] + term if (second, first) in system else term

        for index, rows in enumerate(self.pattern.column_rows):
            add_outer_product({row: matrix[row, index] for row in rows}, self.weights[index])
        diagonal, self._below = dict(system), {}
        for pivot in order:
            inverse = inverse_pivot(
                system[pivot, pivot], diagonal[pivot, pivot], self.traits.precision, drop_dependent_rows
            )
            column = {row: value for (row, own), value in system.items() if own == pivot != row}
            self._factor[pivot, pivot], self._below[pivot] = inverse, list(column)
            for row, value in column.items():
                self._factor[row, pivot] = value
            add_outer_product(column, -inverse)

    def solve(self, rows: str) -> None:
        vector, factor = self.row_vectors[rows], self._factor
        for pivot in self.pattern.order:
            scaled = vector[pivot] * factor[pivot, pivot]
            for row in self._below[pivot]:
                vector[row] -= factor[row, pivot] * scaled
        for pivot in reversed(self.pattern.order):
            for row in self._below[pivot]:
                vector[pivot] -= factor[row, pivot] * vector[row]
            vector[pivot] *= factor[pivot, pivot]
