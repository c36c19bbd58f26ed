"""The column that a method sees while it is traced into a CPU kernel."""

import functools
from collections.abc import Iterator
from typing import Any

from glinsat._codegen.combiners import COMBINE, IDENTITY, product
from glinsat._codegen.cpu.extended import variable
from glinsat._codegen.elements import Elements
from glinsat._codegen.tracer import INTEGER, SINGLE, Traced
from glinsat._solver.protocol import Combine, Term

_UNROLLED_LENGTHS = 2, 3, 1  # such columns get straight-line code, since a loop would cost more than their work


class Column(Elements):
    """Its updates to rows are deferred until `finish`, so that one loop over its entries does it all."""

    def __init__(self, engine: Any, j: Traced) -> None:
        super().__init__(engine.column_vectors, j, functools.partial(engine.allocate_like, engine.plan.column_count))
        plan, traits = engine.plan, engine.traits
        self.__dict__.update(
            _engine=engine,
            _updates=[],
            _weights=[],
            is_slack=j >= plan.scored,
            is_unregularized=traits.has_unregularized
            and (j >= plan.unregularized_start) & (j < plan.unregularized_end),
            is_uneliminated=traits.has_uneliminated and plan.column_node[j] < plan.node_count,
        )

    def dot(self, rows: str) -> Any:
        return self.gather_reduce(rows, "sum", product)

    def add_to(self, rows: str, amount: Any) -> None:
        self.scatter_reduce(rows, "sum", product, amount)

    def gather_reduce(self, rows: str, combine: Combine, term: Term) -> Any:
        engine, vector = self._engine, self._engine.row_vectors[rows]
        entries = self._select_entries(vector)
        total = variable(engine.code, engine.constant_like(vector, IDENTITY[combine]))
        for entry_indices in self._branch_on_length():
            for e in entry_indices:
                total[0] = COMBINE[combine](total[0], term(entries[e], vector[engine.plan.entry_row[e]]))
        return total[0]

    def scatter_reduce(self, rows: str, combine: Combine, term: Term, amount: Any) -> None:
        vector = self._engine.row_vectors[rows]
        entries, amount = self._select_entries(vector), self._engine.cast_like(vector, amount)

        def update(e: Traced, i: Traced) -> None:
            vector[i] = COMBINE[combine](vector[i], term(entries[e], amount))

        self._updates.append(update)

    def coupled(self, columns: str) -> Any:
        engine, plan, vector = self._engine, self._engine.plan, self._vectors[columns]
        total = variable(engine.code, engine.constant_like(vector, 0.0))
        for offset in engine.code.range(plan.neighbour_start[self.index], plan.neighbour_start[self.index + 1]):
            total[0] += engine.coupling[plan.neighbour_coupling[offset]] * vector[plan.neighbour_column[offset]]
        return total[0]

    def assemble(self, weight: Any) -> None:
        self._weights.append(self._engine.system(weight))

    def get_uneliminated(self, rows: str) -> Any:
        return self._engine.row_vectors[rows][self._engine.plan.column_node[self.index]]

    def set_uneliminated(self, rows: str, value: Any) -> None:
        self._engine.row_vectors[rows][self._engine.plan.column_node[self.index]] = value

    def finish(self) -> None:
        plan = self._engine.plan
        for entry_indices in self._branch_on_length() if self._updates or self._weights else ():
            for e in entry_indices:
                for update in self._updates:
                    update(e, plan.entry_row[e])
            for weight in self._weights:
                self._assemble(weight, entry_indices)

    def _assemble(self, weight: Any, entry_indices: Any) -> None:
        code, plan, factor, entries = self._engine.code, self._engine.plan, self._engine.sparse, self._engine.entries
        j, cursor = self.index, code.variable(plan.assembly_start[self.index])
        if isinstance(entry_indices, list) and not self._engine.traits.has_uneliminated:  # it is short, so not dense
            for b, e in enumerate(entry_indices):
                for other in entry_indices[b:]:
                    factor.values[plan.assembly_targets[cursor[0]]] += (weight * entries[e]) * entries[other]
                    cursor[0] += 1
            return
        with code.builder.if_else((cursor[0] == plan.assembly_start[j + 1]).raw) as (later, now):
            with later:
                factor.weight[j] = weight
            with now:
                first, end = plan.column_start[j], plan.column_start[j + 1]
                factor.add_outer(entries, first, end, end, weight, plan.assembly_targets, cursor)

    def _select_entries(self, vector: Any) -> Any:
        return self._engine.entries if getattr(vector, "element", None) == SINGLE else self._engine.exact_entries

    def _branch_on_length(self) -> Iterator[Any]:
        """Branches on the column's length, and yields the indices of its entries in each branch."""
        code, start = self._engine.code, self._engine.plan.column_start
        first, end = start[self.index], start[self.index + 1]
        general, after = code.function.append_basic_block(), code.function.append_basic_block()
        switch = code.builder.switch((end - first).raw, general)
        for length in _UNROLLED_LENGTHS if self._engine.should_unroll else ():
            switch.add_case(INTEGER(length), block := code.function.append_basic_block())
            code.builder.position_at_end(block)
            yield [first + offset for offset in range(length)]
            code.builder.branch(after)
        code.builder.position_at_end(general)
        yield code.range(first, end)
        code.builder.branch(after)
        code.builder.position_at_end(after)
