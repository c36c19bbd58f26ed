"""The engine in which a thread block solves each problem. It reads the sparsity pattern as data.

A pass gives each thread some columns or rows. The products with the matrix that its body asks for run as phases of
their own: those that it reads before it, and those that it adds to the rows after it.
"""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

from llvmlite import ir

from glinsat._codegen.combiners import COMBINE, IDENTITY, product
from glinsat._codegen.elements import Elements
from glinsat._codegen.gpu.engine import ConstantsMode, GpuEngine, Variant
from glinsat._codegen.gpu.factor import BlockFactor
from glinsat._codegen.gpu.matrix import MatrixCopy
from glinsat._codegen.gpu.memory import FIRST_CONSTANT, Region, Vector
from glinsat._codegen.gpu.sums import PlanReader, combine_lanes, iterate_in_parallel, run_phase
from glinsat._codegen.gpu.target import GpuCode, load_adjacent
from glinsat._codegen.tracer import DOUBLE, INDEX, INTEGER, Array, Traced, size_of
from glinsat._solver.primitives import maximum, where
from glinsat._solver.protocol import Combine, Term
from glinsat._symbolic.gpu_plan import ABSENT, Phase
from glinsat._symbolic.schedules import WARP_SIZE


class _Product(NamedTuple):
    source: Vector
    result: Vector
    combine: Combine
    term: Term


class _Reduction:
    def __init__(self, engine: "ThreadBlockEngine", combine: Combine) -> None:
        self._pending, self.combine = engine.pending_reductions, combine
        self.total, self.partial = (engine.code.variable(engine.working(IDENTITY[combine])) for _ in range(2))

    @property
    def value(self) -> Traced:
        return self.total[0]

    def add(self, value: Any) -> None:
        self.partial[0] = COMBINE[self.combine](self.partial[0], value)
        self._pending[self] = None


class _Column(Elements):
    """See `protocol.Column`."""

    def __init__(self, engine: "ThreadBlockEngine", index: Traced) -> None:
        super().__init__(engine.column_vectors, index, engine.allocate_column_vector)
        plan, traits = engine.plan, engine.traits
        node = traits.has_uneliminated and plan.column_node[index]
        self.__dict__.update(
            _engine=engine,
            _node=node,
            products={Phase.COLUMNS: [], Phase.COUPLING: [], Phase.ROWS: []},
            is_slack=index >= plan.scored,
            is_unregularized=traits.has_unregularized
            and (index >= plan.unregularized_start) & (index < plan.unregularized_end),
            is_uneliminated=traits.has_uneliminated and node > ABSENT,
        )

    def dot(self, rows: str) -> Traced:
        return self.gather_reduce(rows, "sum", product)

    def add_to(self, rows: str, amount: Any) -> None:
        self.scatter_reduce(rows, "sum", product, amount)

    def gather_reduce(self, rows: str, combine: Combine, term: Term) -> Traced:
        return self._gather(Phase.COLUMNS, self._engine.row_vectors[rows], combine, term)

    def coupled(self, columns: str) -> Traced:
        return self._gather(Phase.COUPLING, self._vectors[columns], "sum", product)

    def scatter_reduce(self, rows: str, combine: Combine, term: Term, amount: Any) -> None:
        result = self._engine.row_vectors[rows]
        staged = self._get_buffer(result.element)
        staged[self.index] = amount
        self.products[Phase.ROWS].append(_Product(staged, result, combine, term))

    def assemble(self, weight: Any) -> None:
        self._engine.weights[self.index] = weight

    def get_uneliminated(self, rows: str) -> Traced:
        return self._engine.row_vectors[rows][maximum(self._node, 0)]

    def set_uneliminated(self, rows: str, value: Any) -> None:
        with self._engine.code.when(self.is_uneliminated):
            self._engine.row_vectors[rows][self._node] = value

    def _gather(self, phase: Phase, source: Vector, combine: Combine, term: Term) -> Traced:
        for known in self.products[phase]:
            if (known.source, known.combine, known.term) == (source, combine, term):
                return known.result[self.index]
        self.products[phase].append(_Product(source, result := self._get_buffer(source.element), combine, term))
        return result[self.index]

    def _get_buffer(self, element: Any) -> Vector:
        """A column vector that no other product of this pass uses."""
        engine = self._engine
        used = [vector for products in self.products.values() for own in products for vector in own[:2]]
        pool = engine.buffers.setdefault((str(element), engine.memory.is_hot, engine.is_computing_constants), [])
        if all(vector in used for vector in pool):
            pool.append(engine.allocate_column_vector(engine.code.convert(0.0, element)))
        return next(vector for vector in pool if vector not in used)


class ThreadBlockEngine(GpuEngine):
    def __init__(self, code: GpuCode, variant: Variant) -> None:
        super().__init__(code, variant)
        self.is_leader, self.warp_count = code.thread == 0, code.thread_count >> 5
        self.buffers: dict[Any, list[Vector]] = {}
        self.pending_reductions: dict[_Reduction, None] = {}
        self._reduction_count = 0
        scratch = self.job.scratch + self.job.scratch_stride * code.block
        for region in list(Region)[:FIRST_CONSTANT]:
            offset = self.region_offsets[region]
            self.memory.pointers[region] = (
                code.get_global_pointer(scratch + offset)
                if region < variant.spill_count
                else code.builder.gep(code.shared_memory, [code.convert(offset, INDEX).raw], inbounds=True)
            )

    def iterate_problems(self) -> Iterator[None]:
        code, job = self.code, self.job
        lists = code.array(job.lists, INDEX)

        def locate(problem: Traced) -> tuple[Traced, Traced, list[Traced]]:
            block = problem // self.batch
            return problem - block * self.batch, block, load_adjacent(lists, 4 * block, 4)

        def is_pending(problem: Traced) -> Traced:
            sample, _, (_, _, report_block, _) = locate(problem)
            return (job.statuses == 0) | self.is_selected(sample, report_block)

        # In a later stage, most thread blocks have nothing to do. They find that out with all their threads at once.
        pending = self.reduction("max")
        with code.when(job.statuses > 0):
            start, step = code.block + code.thread * code.block_count, code.thread_count * code.block_count
            for problem in code.range(start, self.problem_count, step):
                pending.add(where(is_pending(problem), self.working(1.0), 0.0))
            self.finish_pass()
        end = where((job.statuses == 0) | (pending.value > 0.0), self.problem_count, 0)
        for problem in code.range(code.block, end, code.block_count):
            with code.when(is_pending(problem)):
                sample, block, (plan_offset, self.group_block, self.report_block, _) = locate(problem)
                self.sample, self.plan = code.convert(sample, INTEGER), PlanReader(lists.offset_by(plan_offset))
                self.row_count, self.column_count = self.plan.row_count, self.plan.column_count
                owner = where(job.constants_mode == int(ConstantsMode.PRIVATE), code.block, block)
                self._matrix = MatrixCopy(self, job.constants + job.constants_stride * owner, block)
                self.locate_constants(self._matrix.own_address)
                self._preamble = code.split_block()
                yield

    # Memory.

    def locate_constants(self, address: Traced) -> None:
        for region in list(Region)[FIRST_CONSTANT:]:
            self.memory.pointers[region] = self.code.get_global_pointer(address + self.region_offsets[region])

    def allocate_column_vector(self, value: Any) -> Vector:
        regions = (
            [Region.CONSTANT_COLUMNS] if self.is_computing_constants else [Region.COLD_COLUMNS, Region.HOT_COLUMNS]
        )
        return self.memory.allocate_vector(self.to_traced(value).element, *regions)

    def _allocate_row_vector(self, value: Any) -> Vector:
        regions = [Region.CONSTANT_ROWS] if self.is_computing_constants else [Region.COLD_ROWS, Region.HOT_ROWS]
        return self.memory.allocate_vector(self.to_traced(value).element, *regions)

    def allocate_constant_scalar(self, element: Any) -> Any:
        """It is loaded at each use."""
        memory, region = self.memory, Region.CONSTANT_SCALARS
        memory.element_bytes[region] += (size := size_of(DOUBLE))
        with self.code.writing_to(self._preamble):
            pointer = self.code.builder.gep(memory.pointers[region], [INDEX(memory.element_bytes[region] - size)])
            return self.code.view_bytes(pointer, element)

    def get_column_index(self, column: Any) -> Traced:
        return self.plan.columns[self.group_block * self.column_count + column.index]

    def get_row_index(self, row: Any) -> Traced:
        return self.plan.rows[self.group_block * self.row_count + row.index]

    def view_entry_indices(self) -> Array:
        return self.plan.entries.offset_by(self.group_block * (self.plan.entry_count + self.plan.coupling_count))

    # Passes.

    def rows(self) -> Iterator[Elements]:
        for index in iterate_in_parallel(self.code, 0, self.row_count):
            yield Elements(self.row_vectors, index, self._allocate_row_vector)
        self.finish_pass()

    def columns(self, slacks_only: bool = False) -> Iterator[_Column]:
        code, before = self.code, ir.IRBuilder(self.code.builder.block)
        code.builder.position_at_end(body := code.function.append_basic_block())
        for index in iterate_in_parallel(code, self.plan.scored if slacks_only else 0, self.column_count):
            yield (column := _Column(self, index))
        self.finish_pass()
        self._run_products(Phase.SLACK_ROWS if slacks_only else Phase.ROWS, column.products[Phase.ROWS])
        with code.writing_to(before):
            self._run_products(Phase.SLACK_COLUMNS if slacks_only else Phase.COLUMNS, column.products[Phase.COLUMNS])
            self._run_products(Phase.COUPLING, column.products[Phase.COUPLING])
            code.builder.branch(body)

    def iterate_entries(self) -> Iterator[tuple[Traced, Elements, Elements]]:
        """Each entry's index in the whole standard form, its row and its column."""
        plan, entries = self.plan, self.view_entry_indices()
        for entry in iterate_in_parallel(self.code, 0, plan.entry_count):
            row = Elements(self.row_vectors, plan.entry_row[entry], self._allocate_row_vector)
            yield entries[entry], row, _Column(self, plan.entry_column[entry])
        self.finish_pass()

    def synchronize(self) -> None:
        self.code.synchronize_threads()

    def reduction(self, combine: Combine) -> _Reduction:
        return _Reduction(self, combine)

    def while_any(self, flag: str) -> Iterator[None]:
        """In a loop of one pass, a warp could otherwise overwrite a partial reduction that another is reading."""
        for _ in super().while_any(flag):
            yield
            self.code.synchronize_threads()

    def finish_pass(self) -> None:
        """All the reductions of a pass share its barrier. Each has memory of its own, so none needs a second one."""
        code, reductions, first = self.code, list(self.pending_reductions), self._reduction_count
        self.pending_reductions.clear()
        if not reductions:
            code.synchronize_threads()
            return
        self._reduction_count += len(reductions)
        by_warp = self.memory.view_region(Region.REDUCTIONS, self.element)
        self.memory.element_bytes[Region.REDUCTIONS] *= self._reduction_count
        slots = [by_warp.offset_by((first + index) * self.warp_count) for index in range(len(reductions))]
        partials = [reduction.partial for reduction in reductions]
        combine_lanes(code, partials, [reduction.combine for reduction in reductions], WARP_SIZE, WARP_SIZE)
        with code.when(code.lane == 0):
            for slot, partial in zip(slots, partials):
                slot[code.thread >> 5] = partial[0]
        code.synchronize_threads()
        for warp in code.range(0, self.warp_count):
            for slot, reduction in zip(slots, reductions):
                reduction.total[0] = COMBINE[reduction.combine](reduction.total[0], slot[warp])
        for reduction in reductions:
            reduction.partial[0] = IDENTITY[reduction.combine]

    def _run_products(self, phase: Phase, products: list[_Product]) -> None:
        if not products:
            return
        sources, matrices = self.plan.position_source, [self._matrix.view(own.result.element) for own in products]

        def read_terms(position: Traced) -> list[Traced]:
            index = sources[position]
            return [own.term(matrix[position], own.source[index]) for own, matrix in zip(products, matrices)]

        kinds = [(own.combine, own.result.element) for own in products]
        for target, totals in run_phase(self.code, self.plan, int(phase), kinds, read_terms):
            for own, total in zip(products, totals):
                own.result[target] = COMBINE[own.combine](own.result[target], total) if phase < Phase.COLUMNS else total

    # The linear system.

    def load_matrix(self) -> None:
        self._matrix.load()

    def scale_matrix(self, rows: str, columns: str | None) -> None:
        self._matrix.scale(self.row_vectors[rows], None if columns is None else self.column_vectors[columns])

    @functools.cached_property
    def weights(self) -> Vector:
        return self.allocate_column_vector(0.0)

    def _view_factor(self) -> BlockFactor:
        return BlockFactor(self.code, self.plan, self.traits, self.memory.view_region(Region.FACTOR, self.element))

    def begin_assembly(self) -> None:
        """`factor` assembles the whole system."""

    def factor(self, dual_regularization: str, drop_dependent_rows: bool = False) -> None:
        factor = self._view_factor()
        factor.assemble(self._matrix.view(self.element), self.weights, self.row_vectors[dual_regularization])
        factor.factorize(drop_dependent_rows)

    def solve(self, rows: str) -> None:
        self._view_factor().substitute(self.row_vectors[rows])
