"""Kernel code with which a thread block assembles the system, factors it, and solves with it.

`gpu_factor.PartitionedFactor` has the layout. With `P` the inverse pivots, the system is `U P U'`: the columns of `U`
are not divided by their pivots, so that all the elements of one level of the elimination tree can be found at once.
"""

from collections.abc import Callable, Iterator
from typing import Any

from glinsat._codegen.gpu.memory import Vector
from glinsat._codegen.gpu.sums import PlanReader, combine_lanes, iterate_by_warps, iterate_in_parallel, run_phase
from glinsat._codegen.gpu.target import GpuCode, load_adjacent, store_adjacent
from glinsat._codegen.tracer import INDEX, INTEGER, Array, Traced
from glinsat._solver.primitives import maximum, minimum, where
from glinsat._solver.protocol import Traits
from glinsat._solver.steps import inverse_pivot
from glinsat._symbolic.gpu_factor import TILE, get_column_origin
from glinsat._symbolic.gpu_plan import OPERAND_BITS, Phase
from glinsat._symbolic.schedules import WARP_SIZE


class BlockFactor:
    def __init__(self, code: GpuCode, plan: PlanReader, traits: Traits, elements: Array) -> None:
        self._code, self._plan, self._traits, self._elements = code, plan, traits, elements
        self._head_size, self._tail_size = plan.head_size, plan.tail_size
        self._padded_count = self._head_size + self._tail_size
        self._pivots, self._diagonal = (elements.offset_by(k * self._padded_count) for k in (1, 2))
        self._tail = elements.offset_by(plan.tail_start)

    def assemble(self, matrix: Array, weights: Vector, dual_regularization: Vector) -> None:
        code, plan, elements = self._code, self._plan, self._elements
        for index in iterate_in_parallel(code, 0, plan.element_count // TILE):
            store_adjacent(elements, TILE * index, [0.0] * TILE)
        code.synchronize_threads()
        for index in iterate_in_parallel(code, 0, plan.scatter_count) if self._traits.has_uneliminated else ():
            element, position = load_adjacent(plan.scatter, 2 * index, 2)
            is_coupling = index >= plan.scatter_count - plan.coupling_count
            elements[element] = where(is_coupling, -matrix[position], matrix[position])
        for target, total in self._run_phase(int(Phase.ASSEMBLY), matrix, weights):
            elements[target] = total
        dense_columns = plan.dense_columns
        self._add_panel(
            matrix.offset_by(plan.dense_start), plan.dense_column_count, lambda k: weights[dense_columns[k]]
        )

        for rank in iterate_in_parallel(code, 0, plan.node_count):
            node, element = plan.nodes[rank], plan.diagonal_elements[rank]
            with code.when(node < plan.row_count):
                elements[element] += dual_regularization[node]
            if self._traits.has_uneliminated:
                with code.when(node >= plan.row_count):
                    weight = weights[plan.node_column[node - plan.row_count]]
                    elements[element] = -1.0 / (weight + self._traits.precision.tiny)
            self._diagonal[rank] = elements[element]
        code.synchronize_threads()

    def factorize(self, drop_dependent_rows: bool) -> None:
        code, plan, elements = self._code, self._plan, self._elements

        def invert(pivot: Traced, diagonal: Traced) -> Traced:
            inverse = inverse_pivot(pivot, diagonal, self._traits.precision, drop_dependent_rows)
            return inverse.intrinsic("copysign", diagonal) if self._traits.has_uneliminated else inverse

        for phase in code.range(int(Phase.FACTOR), plan.level_count + (int(Phase.FACTOR) + 1)):
            for target, total in self._run_phase(phase, elements, elements):
                value = code.variable(elements[target] - total)
                with code.when(target < 2 * self._padded_count):
                    value[0] = invert(value[0], elements[target + self._padded_count])
                elements[target] = value[0]
        panel_nodes = plan.panel_nodes
        self._add_panel(
            elements.offset_by(plan.panel_start), plan.panel_node_count, lambda k: -self._pivots[panel_nodes[k]]
        )
        for first in code.range(0, self._tail_size, TILE):
            self._eliminate_tile_column(first, invert)

    def substitute(self, vector: Vector) -> None:
        code, plan, elements = self._code, self._plan, self._elements
        for rank in iterate_in_parallel(code, 0, self._padded_count):
            is_node = rank < plan.node_count
            elements[rank] = where(is_node, vector[plan.nodes[where(is_node, rank, 0)]], 0.0)
        code.synchronize_threads()

        def substitute_head(first_phase: Traced) -> None:
            for phase in code.range(first_phase, first_phase + plan.level_count):
                for target, total in self._run_phase(phase, elements, elements):
                    elements[target] -= total

        substitute_head(plan.level_count + (int(Phase.FACTOR) + 2))  # the leaves need nothing
        for first in code.range(0, self._tail_size, WARP_SIZE):
            self._substitute_tail(first, is_forward=True)
        for first in code.range((self._tail_size - 1) & -WARP_SIZE, -1, -WARP_SIZE):
            self._substitute_tail(first, is_forward=False)
        substitute_head(2 * plan.level_count + (int(Phase.FACTOR) + 2))
        for rank in iterate_in_parallel(code, 0, plan.node_count):
            vector[plan.nodes[rank]] = elements[rank] * self._pivots[rank]
        code.synchronize_threads()

    def _run_phase(self, phase: Any, factors: Array, weights: Any) -> Iterator[tuple[Traced, Traced]]:
        """Sums terms of the form `factors[a] * factors[b] * weights[c]`."""
        code = self._code
        terms = code.view_bytes(self._plan.packed_terms.pointer, INTEGER, read_only=True)

        def read_terms(position: Traced) -> list[Traced]:
            packed = terms[position]
            a, b, c = (code.convert(packed >> k * OPERAND_BITS, INDEX) & (2**OPERAND_BITS - 1) for k in range(3))
            return [factors[a] * (factors[b] * weights[c])]

        for target, (total,) in run_phase(code, self._plan, phase, [("sum", self._elements.element)], read_terms):
            yield target, total

    # The tail.

    def _view_column(self, column: Any) -> Array:
        return self._tail.offset_by(get_column_origin(column, self._tail_size))

    def _count_tiles(self, size: Traced) -> Traced:
        return ((size // TILE) * (size // TILE + 1)) >> 1

    def _add_outer_product(self, tile: list[Array], column: Array, weight: Traced, corner: list[Traced]) -> None:
        left, right = (load_adjacent(column, first, TILE) for first in corner)
        for k, scaled in enumerate(weight * value for value in right):
            for i, value in enumerate(left):
                tile[TILE * k + i][0] += value * scaled

    def _create_tile(self) -> list[Array]:
        return [self._code.variable(self._code.convert(0.0, self._elements.element)) for _ in range(TILE * TILE)]

    def _add_tile(self, tile: list[Array], corner: list[Traced]) -> None:
        first, row_count = self._view_column(corner[1]), self._tail_size - corner[1]
        for k in range(TILE):
            old = load_adjacent(first, corner[0] + k * row_count, TILE)
            store_adjacent(first, corner[0] + k * row_count, [old[i] + tile[TILE * k + i][0] for i in range(TILE)])

    def _add_panel(self, panel: Array, column_count: Traced, read_weight: Callable[[Traced], Traced]) -> None:
        """Adds the weighted outer products of dense columns. Where tiles are few, several threads share each."""
        code, group_log = self._code, self._plan.tile_group_log
        with code.when(column_count > 0):
            group_size, tiles = code.convert(1, INDEX) << group_log, self._plan.tiles
            for index, is_own in iterate_by_warps(code, 0, self._count_tiles(self._tail_size) << group_log):
                corner, tile = load_adjacent(tiles, 2 * (index >> group_log), 2), self._create_tile()
                member = index & (group_size - 1)
                for k in code.range(member, column_count, group_size):
                    self._add_outer_product(tile, panel.offset_by(k * self._tail_size), read_weight(k), corner)
                combine_lanes(code, tile, ["sum"] * len(tile), group_size, group_size)
                with code.when(is_own & (member == 0)):
                    self._add_tile(tile, corner)
            code.synchronize_threads()

    def _eliminate_tile_column(self, first: Traced, invert: Callable[[Traced, Traced], Traced]) -> None:
        """Every thread factors the diagonal tile for itself, which takes no longer than waiting for one that does."""
        code, rank, row_count = self._code, self._head_size + first, self._tail_size - first
        columns = [self._view_column(first).offset_by(k * row_count) for k in range(TILE)]
        block, pivots = [load_adjacent(column, first, TILE) for column in columns], []
        for k in range(TILE):
            pivots.append(invert(block[k][k], self._diagonal[rank + k]))
            for later in range(k + 1, TILE):
                for i in range(later, TILE):
                    block[later][i] -= block[k][i] * (block[k][later] * pivots[k])
        for row in iterate_in_parallel(code, first + TILE, self._tail_size):
            values = [column[row] for column in columns]
            for k in range(1, TILE):
                for earlier in range(k):
                    values[k] -= values[earlier] * (block[earlier][k] * pivots[earlier])
                columns[k][row] = values[k]
        code.synchronize_threads()
        with code.when(code.thread == code.thread_count - 1):
            for k in range(TILE):
                store_adjacent(columns[k], first, block[k])
                self._pivots[rank + k] = pivots[k]
        tiles = self._plan.tiles
        for index in iterate_in_parallel(code, 0, self._count_tiles(row_count - TILE)):
            corner, tile = load_adjacent(tiles, 2 * index, 2), self._create_tile()
            for column, pivot in zip(columns, pivots):
                self._add_outer_product(tile, column, -pivot, corner)
            self._add_tile(tile, corner)
        code.synchronize_threads()

    def _substitute_tail(self, first: Traced, is_forward: bool) -> None:
        """One warp solves for up to 32 unknowns from `first` on. Then all threads remove those from the others."""
        code, end = self._code, minimum(first + WARP_SIZE, self._tail_size)
        unknowns, pivots = self._elements.offset_by(self._head_size), self._pivots.offset_by(self._head_size)

        def read_coefficients(own: Traced, other: Traced) -> list[Traced]:
            """Those that link an unknown to a tile of others. They are arbitrary on the wrong side of the diagonal."""
            if not is_forward:
                return load_adjacent(self._view_column(own), maximum(other, own & -TILE), TILE)
            column = self._view_column(other).offset_by(maximum(own, other))
            return [column[k * (self._tail_size - other)] for k in range(TILE)]

        with code.when(code.thread < WARP_SIZE):
            own = minimum(first + code.thread, end - 1)
            value, pivot = code.variable(unknowns[own]), pivots[own]
            for other in code.range(first, end, TILE) if is_forward else code.range(end - TILE, first - 1, -TILE):
                for k, coefficient in list(enumerate(read_coefficients(own, other)))[:: 1 if is_forward else -1]:
                    (solved,) = code.shuffle([value[0] * pivot], other + k - first)
                    is_later = own > other + k if is_forward else own < other + k
                    value[0] = where(is_later, value[0] - coefficient * solved, value[0])
            with code.when(first + code.thread < end):
                unknowns[own] = value[0]
        code.synchronize_threads()
        start, stop = (end, self._tail_size) if is_forward else (code.convert(0, INDEX), first)
        with code.when(start < stop):
            for own in iterate_in_parallel(code, start, stop):
                value = code.variable(unknowns[own])
                for other in code.range(first, end, TILE):
                    for k, coefficient in enumerate(read_coefficients(own, other)):
                        value[0] -= coefficient * (unknowns[other + k] * pivots[other + k])
                unknowns[own] = value[0]
            code.synchronize_threads()
