"""Kernel code that assembles the system, factors it as `L diag L'`, and solves with it."""

from collections.abc import Callable, Iterator
from typing import Any

from glinsat._codegen.cpu.extended import variable
from glinsat._codegen.cpu.lanes import reduce_lanes
from glinsat._codegen.cpu.panels import Panel, PanelProducts, add_elements, count_register_rows, read_elements
from glinsat._codegen.tracer import Array, Code, Traced
from glinsat._solver.primitives import minimum, where
from glinsat._solver.protocol import Traits
from glinsat._solver.steps import inverse_pivot
from glinsat._symbolic.cpu_plan import MAX_PANEL_DEPTH, MAX_TILE_ROWS, Plan, count_triangle_elements


class SparseFactor:
    """The factor's memory, and the code that works on it. `allocate(count)` gives a vector in its precision."""

    def __init__(self, code: Code, plan: Plan, traits: Traits, zero: Any, allocate: Callable[[Any], Any]) -> None:
        self.code, self.plan, self.traits, self.zero = code, plan, traits, zero
        self.panel = allocate(plan.panel_size)  # it comes first, as a tile may read a little before `values`
        self.values, self.diagonal = allocate(plan.slot_count), allocate(plan.node_count)
        self.weight = allocate(plan.column_count)  # only for the columns that `factorise` assembles
        self.products = PanelProducts(code, self.values, zero, allocate)

    def clear(self) -> None:
        for slot in self.code.range(0, self.plan.slot_count):
            self.values[slot] = 0.0

    def add_outer(
        self, source: Any, first: Any, outer_end: Any, end: Any, weight: Any, targets: Any, cursor: Any
    ) -> None:
        """Adds `weight * source[a] * source[b]` for `first <= b < outer_end` and `b <= a < end`."""
        for b in self.code.range(first, outer_end):
            scaled = weight * source[b]
            for a in self.code.range(b, end):
                self.values[targets[cursor[0]]] += scaled * source[a]
                cursor[0] += 1

    def factorise(self, entries: Any, coupling: Any, dual_regularization: Any, drop_dependent_rows: bool) -> None:
        """In place, once every column is assembled. The diagonal ends up inverted."""
        code, plan, values = self.code, self.plan, self.values
        self._assemble_dense_columns(entries)
        if self.traits.has_uneliminated:
            self._assemble_uneliminated(entries, coupling)
        for k in code.range(0, plan.node_count):
            node = plan.order[k]
            with code.when(node < plan.row_count):
                values[k] += dual_regularization[node]
            if self.traits.has_uneliminated:
                with code.when(node >= plan.row_count):
                    weight = self.weight[plan.uneliminated_columns[node - plan.row_count]]
                    values[k] = -1.0 / (weight + self.traits.precision.tiny)
            self.diagonal[k] = values[k]
        for k in code.range(0, plan.node_count):
            uneliminated_part = self._compute_uneliminated_part(k) if drop_dependent_rows else 0.0
            inverse = inverse_pivot(
                values[k], self.diagonal[k], self.traits.precision, drop_dependent_rows, uneliminated_part
            )
            if self.traits.has_uneliminated:
                inverse = where(plan.order[k] < plan.row_count, inverse, -inverse)
            values[k] = inverse
            first, end = plan.factor_start[k], plan.factor_start[k + 1]
            cursor = code.variable(plan.factor_cursor[k] - first)  # of the targets, less the slot
            for b in code.range(first, first + plan.factor_scalar_count[k]):
                scaled, targets = -inverse * values[b], plan.factor_targets
                for count, slots in self._split_slots(b, end, plan.factor_is_run[k] > 0):
                    for a in slots:
                        add_elements(values, targets[cursor[0] + a], count, scaled * read_elements(values, a, count))
                cursor[0] += end - b - 1
            with code.when(plan.factor_panel[3 * k] > 0):
                self._add_finished_columns(k)

    def _compute_uneliminated_part(self, k: Any) -> Any:
        """What the uneliminated columns would add to pivot `k`. Without it, an independent row's pivot can be 0."""
        code, plan = self.code, self.plan
        total = variable(code, self.zero)
        for slot in code.range(plan.factor_start[k], plan.factor_start[k + 1]):
            with code.when(plan.factor_node[slot] >= plan.row_count):
                weight = self.weight[plan.uneliminated_columns[plan.factor_node[slot] - plan.row_count]]
                total[0] += weight * self.values[slot] * self.values[slot]
        return total[0]

    def _add_finished_columns(self, last: Any) -> None:
        plan, start = self.plan, self.plan.factor_start
        depth, low, high = (plan.factor_panel[3 * last + part] for part in range(3))
        first, end = last + 1 - depth, plan.factor_cursor[last] + count_triangle_elements(start[last + 1] - start[last])
        columns = lambda k: start[first + k + 1], lambda k: -self.values[first + k]
        self.products.add_panel(Panel(self.values, depth, *columns, plan.factor_targets, end), low, high)

    def substitute(self, nodes: Any) -> None:
        code, plan, values, start = self.code, self.plan, self.values, self.plan.factor_start
        for k in code.range(0, plan.node_count):
            scaled = nodes[plan.order[k]] * values[k]
            for count, slots in self._split_slots(start[k], start[k + 1], plan.factor_is_run[k] > 0):
                for slot in slots:
                    add_elements(nodes, plan.factor_node[slot], count, -scaled * read_elements(values, slot, count))
        for k in code.range(plan.node_count - 1, -1, -1):
            total = variable(code, nodes[plan.order[k]])
            # The nearest row was solved last, so it is needed last.
            for count, slots in self._split_slots(start[k], start[k + 1], plan.factor_is_run[k] > 0, is_reversed=True):
                sums = total if count == 1 else code.variable(code.convert(0.0, values.element, count))
                for slot in slots:
                    sums[0] -= read_elements(values, slot, count) * read_elements(nodes, plan.factor_node[slot], count)
                if count > 1:
                    total[0] += reduce_lanes(sums[0])
            nodes[plan.order[k]] = total[0] * values[k]

    def _split_slots(
        self, first: Traced, end: Traced, is_run: Traced, is_reversed: bool = False
    ) -> Iterator[tuple[int, Any]]:
        """Loops over slots, and how many each step takes. With one lane, a run fills whole registers from its end."""
        code, count, rest = self.code, count_register_rows(self.values), self.code.variable(end)
        if count > 1:
            with code.when(is_run):
                yield count, code.range(end - count, first, -count)
                rest[0] = end - (end - first - 1) // count * count
        yield 1, code.range(rest[0] - 1, first - 1, -1) if is_reversed else code.range(first, rest[0])

    def _assemble_uneliminated(self, entries: Any, coupling: Any) -> None:
        plan = self.plan
        for index in self.code.range(0, plan.uneliminated_entry_count):
            self.values[plan.uneliminated_entries[2 * index + 1]] += entries[plan.uneliminated_entries[2 * index]]
        if coupling is not None:
            for pair in self.code.range(0, plan.coupling_count):
                self.values[plan.coupling_slots[pair]] -= coupling[pair]

    def _assemble_dense_columns(self, entries: Any) -> None:
        """Entries that all lanes share take one lane in the panel too."""
        code, plan, stride = self.code, self.plan, self.plan.padded_dense_row_count + MAX_TILE_ROWS
        source = code.array(self.panel.address, entries.kind) if isinstance(self.panel, Array) else self.panel
        for first in code.range(0, plan.dense_count, MAX_PANEL_DEPTH):
            depth = minimum(plan.dense_count - first, MAX_PANEL_DEPTH)
            for column in code.range(0, depth):
                j, end = plan.dense_columns[first + column], (column + 1) * stride
                start, stop = plan.column_start[j], plan.column_start[j + 1]
                with code.when(stop - start < plan.dense_row_count):
                    for index in code.range(end - plan.padded_dense_row_count, end):
                        source[index] = 0.0
                for e in code.range(start, stop):
                    source[end - 1 - plan.dense_rank[plan.entry_row[e]]] = entries[e]
            columns = lambda k: (k + 1) * stride, lambda k: self.weight[plan.dense_columns[first + k]]  # noqa: B023
            panel = Panel(
                source, depth, *columns, plan.dense_targets, count_triangle_elements(plan.padded_dense_row_count)
            )
            self.products.add_panel(panel, 0, plan.padded_dense_row_count)
