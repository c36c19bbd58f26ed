"""Kernel code for the dense parts of a factor: the sum of the outer products of a *panel* of columns.

The columns of a panel end with the same rows, so rows are counted from the last one up. The sum is a triangle. It is
made in *strips* of `STRIP_WIDTH` columns, and each strip in *tiles* whose sums stay in registers. With one lane, a
register holds adjacent rows instead. Each sum has the same order either way.
"""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

from glinsat._codegen.cpu.extended import variable
from glinsat._codegen.cpu.target import get_register_bytes
from glinsat._codegen.tracer import Array, Code, Traced, size_of
from glinsat._solver.primitives import maximum
from glinsat._symbolic.cpu_plan import MAX_PANEL_DEPTH, MAX_TILE_ROWS, STRIP_WIDTH, count_triangle_elements


class Panel(NamedTuple):
    """A tile may read up to `MAX_TILE_ROWS` elements above a column's first row. Their products are discarded."""

    source: Any
    depth: Traced  # its count of columns
    end: Callable[[Traced], Traced]  # of each column, in `source`
    weight: Callable[[Traced], Any]
    targets: Array  # the triangle's slots, by columns
    targets_end: Traced


def count_register_rows(array: Any) -> int:
    return 64 // size_of(array.kind) if isinstance(array, Array) else 1


def read_elements(array: Any, first: Any, count: int) -> Any:
    """`count` contiguous elements, as one value."""
    return array[first] if count == 1 else array.lanes_at(first, count)[0]


def write_elements(array: Any, first: Any, count: int, value: Any) -> None:
    (array if count == 1 else array.lanes_at(first, count))[first if count == 1 else 0] = value


def add_elements(array: Any, first: Any, count: int, value: Any) -> None:
    write_elements(array, first, count, read_elements(array, first, count) + value)


class PanelProducts:
    def __init__(self, code: Code, values: Any, zero: Any, allocate: Callable[[Any], Any]) -> None:
        self.code, self.values, self.zero = code, values, zero
        self.weighted, self.spilled = allocate(MAX_PANEL_DEPTH * STRIP_WIDTH), allocate(MAX_TILE_ROWS * STRIP_WIDTH)
        self.step, has_32_registers = count_register_rows(values), get_register_bytes() == 64
        registers = (STRIP_WIDTH if self.step == 1 else 2) if has_32_registers and isinstance(values, Array) else 1
        self.tile_rows = registers * self.step  # of a tile

    def add_panel(self, panel: Panel, low: Any, high: Any) -> None:
        """Adds the strips for the rows from `low` to `high`, which are multiples of `STRIP_WIDTH`."""
        code = self.code
        for strip in code.range(low, high, STRIP_WIDTH):
            for column in code.range(0, panel.depth):
                last, weight = panel.end(column) - 1 - strip, panel.weight(column)
                for b in range(STRIP_WIDTH):
                    self.weighted[column * STRIP_WIDTH + b] = weight * panel.source[last - b]
            for bottom in code.range(0, strip + STRIP_WIDTH, self.tile_rows):
                self._add_tile(
                    panel, strip, bottom + self.tile_rows, self._multiply_tile(panel, bottom + self.tile_rows)
                )

    def _multiply_tile(self, panel: Panel, top: Traced) -> dict[tuple[int, int], Any]:
        """The sums for the rows below `top`, by their row in the tile and their column in the strip."""
        code, offsets = self.code, range(0, self.tile_rows, self.step)
        zero = self.zero if self.step == 1 else code.convert(0.0, self.values.element, self.step)
        sums = {position: variable(code, zero) for position in itertools.product(offsets, range(STRIP_WIDTH))}
        for column in code.range(0, panel.depth):
            first = panel.end(column) - top
            weighted = [self.weighted[column * STRIP_WIDTH + b] for b in range(STRIP_WIDTH)]
            for a in offsets:
                unweighted = read_elements(panel.source, first + a, self.step)
                for b in range(STRIP_WIDTH):
                    sums[a, b][0] += weighted[b] * unweighted
        return {position: total[0] for position, total in sums.items()}

    def _add_tile(self, panel: Panel, strip: Traced, top: Traced, sums: dict[tuple[int, int], Any]) -> None:
        code, targets = self.code, panel.targets

        def get_first_target(b: Any) -> Traced:
            return panel.targets_end - count_triangle_elements(strip + b) - top

        is_whole = code.variable(top <= strip + int(self.step == 1))
        with code.when(is_whole[0]):
            # The slots must be contiguous.
            for first in map(get_first_target, range(STRIP_WIDTH)) if self.step > 1 else ():
                is_whole[0] &= targets[first + self.tile_rows - 1] - targets[first] == self.tile_rows - 1
        with code.builder.if_else(is_whole[0].raw) as (whole, partial):
            with whole:
                for (a, b), total in sums.items():
                    add_elements(self.values, targets[get_first_target(b) + a], self.step, total)
            with partial:
                for (a, b), total in sums.items():
                    write_elements(self.spilled, b * self.tile_rows + a, self.step, total)
                for column in code.range(0, STRIP_WIDTH):
                    first = get_first_target(column)
                    for row in code.range(maximum(top - 1 - strip - column, 0), self.tile_rows):
                        self.values[targets[first + row]] += self.spilled[column * self.tile_rows + row]
