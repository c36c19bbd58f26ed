"""Turns the analysis of block groups into the index lists that the CPU kernels read.

Each list is built for all groups at once, and has a segment for each. Its values are local to the group.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from glinsat._symbolic.blocks import BlockGroup, ColumnKinds
from glinsat._symbolic.compiled import compiled
from glinsat._symbolic.segments import Segments, invert_permutation, join_arrays
from glinsat._symbolic.symbolic import Factor

MAX_PANEL_DEPTH = 50  # columns in a dense product: their weighted strip must stay in the first-level cache
STRIP_WIDTH = 5  # a square tile of sums with this side, and its operands, fill 32 registers
MAX_TILE_ROWS = 32  # rows
_MIN_PANEL_ROWS, _MIN_PANEL_DEPTH = 12, 3  # of a panel: below them, tiles waste more than they save
_MIN_MEAN_RUN_LENGTH = 4  # columns on average, below which moving them a tile at a time wastes more than it saves
_SLOT_TABLE_SIZE = 256  # nodes, whose array of slots fits the second-level cache

Indices = Any  # an `IndexLists` in Python, and the address of one group's list in the record


class IndexLists(NamedTuple):
    """One list for each block group, concatenated."""

    values: np.ndarray  # uint32
    starts: np.ndarray


class Plan(NamedTuple):
    """A block group, and its index lists. A *target* is the slot of the factor that a product is added to."""

    row_count: int
    column_count: int
    entry_count: int
    coupling_count: int
    node_count: int
    slot_count: int  # with an extra one, for the padding of tiles
    panel_size: int
    scored: int
    unregularized_start: int
    unregularized_end: int
    first_block: int
    run_count: int
    dense_count: int  # columns that are assembled by tiles
    dense_row_count: int  # that those are in
    padded_dense_row_count: int  # the same, in whole strips
    uneliminated_entry_count: int
    rows: Indices  # as in `BlockGroup`
    columns: Indices
    entries: Indices
    couplings: Indices
    column_start: Indices
    entry_row: Indices
    run_start: Indices  # of each run of columns that are contiguous in the call's arrays too
    column_node: Indices  # `node_count` for a column that is eliminated
    neighbour_start: Indices  # for each column, the columns coupled to it
    neighbour_column: Indices
    neighbour_coupling: Indices
    coupled: Indices  # both columns of each pair
    coupling_slots: Indices
    uneliminated_columns: Indices
    uneliminated_entries: Indices  # each entry of an uneliminated column, and its slot
    assembly_start: Indices  # a dense or uneliminated column has no targets
    assembly_targets: Indices
    dense_columns: Indices
    dense_rank: Indices  # of each node, among those that dense columns are in, counted from the last
    dense_targets: Indices
    order: Indices
    factor_start: Indices  # in slots
    factor_node: Indices  # the row of each slot
    factor_is_run: Indices  # whether a long column's rows are contiguous, both as nodes and in `order`
    factor_scalar_count: Indices  # how many entries of a column update one at a time; a panel does the rest
    factor_panel: Indices  # for each column: the depth of the panel to add after it or 0, and the range of its rows
    factor_cursor: Indices  # where each column's targets start
    factor_targets: Indices


def build_plans(block_groups: Sequence[BlockGroup]) -> Plan:
    """Each count is an array with one value for each block group.

    A block group with no factor gets no targets: it serves only for products.
    """
    matrices = _Matrices(block_groups)
    factors = _Factors(
        [block_group.factor or _build_diagonal_factor(block_group.shape[0]) for block_group in block_groups]
    )
    fields = _list_members(block_groups, matrices.columns) | _list_factor_steps(factors)
    fields |= _list_assembly_steps(matrices, factors) | _list_kept_columns(matrices, factors)
    names = Plan._fields[Plan._fields.index("rows") :]
    counts = np.array([fields[name][0] for name in names])
    for name, starts in zip(names, counts.cumsum(1) - counts):
        fields[name] = IndexLists(np.ascontiguousarray(fields[name][1], np.uint32).ravel(), starts)
    return Plan(**fields)


def count_triangle_elements(side: Any) -> Any:
    return side * (side + 1) // 2


class _Matrices:
    """The patterns of all groups, concatenated."""

    def __init__(self, block_groups: Sequence[BlockGroup]) -> None:
        self.row_counts, column_counts = np.array([block_group.shape for block_group in block_groups]).T
        self.columns = Segments(column_counts)
        self.entries, self.entry_row = join_arrays([block_group.entry_row for block_group in block_groups])
        self.pairs, self.coupled = join_arrays([block_group.coupled for block_group in block_groups])
        self.column_start = np.concatenate([block_group.column_start for block_group in block_groups])
        self.column_entries = Segments(self.columns.diff(self.column_start))
        self.has_factor = np.array([block_group.factor is not None for block_group in block_groups])


class _Factors:
    """The factors of all groups, concatenated."""

    def __init__(self, factors: Sequence[Factor]) -> None:
        self.uneliminated_columns, self.uneliminated = join_arrays([factor.uneliminated for factor in factors])
        self.nodes, self.order = join_arrays([factor.order for factor in factors])
        self.elements, self.row = join_arrays([factor.row for factor in factors], np.uint32)
        self.start = np.concatenate([factor.start for factor in factors])
        self.column_cells = Segments(self.nodes.diff(self.start))
        orders = self.nodes.split(self.order.astype(np.uint32))
        self.slot_node = np.concatenate(
            [part for own, order in zip(factors, orders) for part in (order, order[own.row])]
        )
        self._rank = self.nodes.local_index[invert_permutation(self.order + self.nodes.repeat(self.nodes.starts))]

    def find_ranks(self, items: Segments, node: np.ndarray) -> np.ndarray:
        """`items` says which group each node is in."""
        return self._rank[node + items.repeat(self.nodes.starts)]

    def list_targets(
        self, columns: Segments, start: np.ndarray, rank: np.ndarray, sides: np.ndarray
    ) -> tuple[Any, Any]:
        """Each group's count of targets, and the targets. Column k has the ranks `rank[start[k] : start[k + 1]]`."""
        counts = columns.sum(count_triangle_elements(sides))
        targets = np.empty(counts.sum(), np.uint32)
        factor = self.nodes.bounds, self.column_cells.bounds, self.row
        array_name = np.empty((_SLOT_TABLE_SIZE,) * 2, np.uint32)
        _list_targets(
            np.flatnonzero(counts),
            columns.bounds,
            start,
            np.asarray(rank, np.uint32),
            sides,
            *factor,
            array_name,
            targets,
        )
        return counts, targets

    def find_slots(self, pairs: Segments, first_node: np.ndarray, second_node: np.ndarray) -> np.ndarray:
        """Where each pair of nodes meets: the middle one of the three targets of a column with both."""
        rank = np.column_stack([self.find_ranks(pairs, first_node), self.find_ranks(pairs, second_node)]).ravel()
        return self.list_targets(pairs, np.arange(0, len(rank) + 1, 2), rank, np.full(len(first_node), 2))[1][1::3]


def _build_diagonal_factor(row_count: int) -> Factor:
    empty = np.zeros(0, np.int64)
    return Factor(empty, np.arange(row_count), np.zeros(row_count + 1, np.int64), empty)


def _round_up_to_strips(count: Any) -> Any:
    return -(-count // STRIP_WIDTH) * STRIP_WIDTH


# Each of the following returns some fields of `Plan`. An index list is a pair: each group's length, and all values.


def _list_members(block_groups: Sequence[BlockGroup], columns: Segments) -> dict[str, Any]:
    """Where the blocks lie in the call's arrays."""
    fields: dict[str, Any] = dict(
        zip(ColumnKinds._fields, np.array([block_group.kinds for block_group in block_groups]).T)
    )
    for name in ("rows", "columns", "entries", "couplings"):
        arrays = [getattr(block_group, name) for block_group in block_groups]
        fields[name] = [array.size for array in arrays], np.concatenate(arrays, None)
    members, bounds = Segments(fields["columns"][0]), Segments(columns.counts + 1)
    breaks = 1 + np.flatnonzero(np.diff(fields["columns"][1]) != 1)
    group = members.ends.searchsorted(breaks, "right")
    is_run_start = np.zeros(bounds.bounds[-1], bool)
    is_run_start[bounds.starts[group] + (breaks - members.starts[group]) % columns.counts[group]] = True
    is_run_start[bounds.starts] = is_run_start[bounds.starts + fields["scored"]] = is_run_start[bounds.ends - 1] = True
    run_counts = bounds.sum(is_run_start) - 1
    return fields | dict(
        first_block=np.array([block_group.first_block for block_group in block_groups]),
        run_count=run_counts * (columns.counts >= _MIN_MEAN_RUN_LENGTH * run_counts),
        run_start=(run_counts + 1, bounds.local_index[is_run_start]),
    )


def _list_assembly_steps(matrices: _Matrices, factors: _Factors) -> dict[str, Any]:
    """The products of the eliminated columns."""
    columns, entries, nodes = matrices.columns, matrices.entries, factors.nodes
    lengths = matrices.column_entries.counts * columns.repeat(matrices.has_factor)
    lengths[factors.uneliminated + factors.uneliminated_columns.repeat(columns.starts)] = 0
    is_dense = lengths >= columns.repeat(np.maximum(_MIN_PANEL_ROWS, matrices.row_counts / 3))
    is_dense &= columns.repeat(columns.sum(is_dense) >= _MIN_PANEL_DEPTH)
    dense_counts, sides = columns.sum(is_dense), np.where(is_dense, 0, lengths)
    entry_rank = factors.find_ranks(entries, matrices.entry_row)
    is_dense_rank = np.zeros(nodes.bounds[-1], bool)
    is_dense_rank[(entry_rank + entries.repeat(nodes.starts))[matrices.column_entries.repeat(is_dense)]] = True
    dense_rows, preceding = Segments(nodes.sum(is_dense_rank)), is_dense_rank.cumsum()
    padded_counts, one_each = _round_up_to_strips(dense_rows.counts), Segments(np.ones_like(dense_counts))
    global_rank = factors.find_ranks(nodes, nodes.local_index) + nodes.repeat(nodes.starts)
    return dict(
        row_count=matrices.row_counts,
        column_count=columns.counts,
        entry_count=entries.counts,
        panel_size=(padded_counts + MAX_TILE_ROWS) * dense_counts.clip(1, MAX_PANEL_DEPTH),
        dense_count=dense_counts,
        dense_row_count=dense_rows.counts,
        padded_dense_row_count=padded_counts,
        column_start=(columns.counts + 1, matrices.column_start),
        entry_row=(entries.counts, matrices.entry_row),
        assembly_start=(columns.counts + 1, columns.accumulate(count_triangle_elements(sides))),
        assembly_targets=factors.list_targets(columns, matrices.column_entries.bounds, entry_rank, sides),
        dense_columns=(dense_counts, columns.local_index[is_dense]),
        dense_rank=(nodes.counts, nodes.repeat(dense_rows.ends) - preceding[global_rank]),
        dense_targets=factors.list_targets(
            one_each, dense_rows.bounds, nodes.local_index[is_dense_rank], padded_counts
        ),
    )


def _list_kept_columns(matrices: _Matrices, factors: _Factors) -> dict[str, Any]:
    """Their entries and their couplings."""
    columns, pairs, uneliminated_columns = matrices.columns, matrices.pairs, factors.uneliminated_columns
    uneliminated = factors.uneliminated + uneliminated_columns.repeat(columns.starts)
    column_node = columns.repeat(factors.nodes.counts)
    column_node[uneliminated] = uneliminated_columns.repeat(matrices.row_counts) + uneliminated_columns.local_index
    by_column, entry = matrices.column_entries.select(uneliminated)
    uneliminated_entries = Segments(uneliminated_columns.sum(by_column.counts))
    entry_slot = factors.find_slots(
        uneliminated_entries, matrices.entry_row[entry], by_column.repeat(column_node[uneliminated])
    )
    local_entry = entry - uneliminated_entries.repeat(matrices.entries.starts)
    coupled = matrices.coupled + pairs.repeat(columns.starts)
    factored_pairs, order = Segments(pairs.counts * matrices.has_factor), np.argsort(coupled, None, kind="stable")
    coupled_nodes = column_node[coupled[:, pairs.repeat(matrices.has_factor)]]
    neighbour_counts = np.bincount(coupled.ravel(), minlength=columns.bounds[-1])
    return dict(
        coupling_count=pairs.counts,
        uneliminated_entry_count=uneliminated_entries.counts,
        column_node=(columns.counts, column_node),
        neighbour_start=(columns.counts + 1, columns.accumulate(neighbour_counts)),
        neighbour_column=(2 * pairs.counts, matrices.coupled[::-1].ravel()[order]),
        neighbour_coupling=(2 * pairs.counts, np.tile(pairs.local_index, 2)[order]),
        coupled=(2 * pairs.counts, matrices.coupled.T),
        coupling_slots=(factored_pairs.counts, factors.find_slots(factored_pairs, *coupled_nodes)),
        uneliminated_columns=(uneliminated_columns.counts, factors.uneliminated),
        uneliminated_entries=(2 * uneliminated_entries.counts, np.column_stack([local_entry, entry_slot])),
    )


def _list_factor_steps(factors: _Factors) -> dict[str, Any]:
    nodes, below = factors.nodes, factors.column_cells
    sides, scalar_counts, panel = _schedule_supernodes(below.counts, _find_supernodes(factors))
    triangles = Segments(count_triangle_elements(sides))
    triangle_ends = triangles.ends - nodes.repeat(triangles.bounds[nodes.starts])
    return dict(
        node_count=nodes.counts,
        slot_count=nodes.counts + factors.elements.counts + 1,
        order=(nodes.counts, factors.order),
        factor_start=(nodes.counts + 1, factors.start + nodes.counts.repeat(nodes.counts + 1)),
        factor_node=(nodes.counts + factors.elements.counts, factors.slot_node),
        factor_is_run=(nodes.counts, _find_contiguous_columns(factors)),
        factor_scalar_count=(nodes.counts, scalar_counts),
        factor_panel=(3 * nodes.counts, panel),
        factor_cursor=(nodes.counts, triangle_ends - count_triangle_elements(below.counts)),
        factor_targets=factors.list_targets(nodes, below.bounds, factors.row, sides),
    )


def _find_contiguous_columns(factors: _Factors) -> np.ndarray:
    """The targets of such a column's updates are then contiguous too."""
    below, breaks = factors.column_cells, Segments(np.diff(factors.order) != 1).bounds
    is_run = below.counts >= _MIN_PANEL_ROWS
    offset = factors.nodes.repeat(factors.nodes.starts)[is_run]
    first, last = offset + factors.row[below.starts[is_run]], offset + factors.row[below.ends[is_run] - 1]
    is_run[is_run.copy()] = (last - first + 1 == below.counts[is_run]) & (breaks[first] == breaks[last])
    return is_run


def _find_supernodes(factors: _Factors) -> Segments:
    """A supernode is a run of long columns that end with the same rows. Any other column is a segment of its own."""
    below, row = factors.column_cells, factors.row
    is_long, is_continued = below.counts >= _MIN_PANEL_ROWS, np.zeros(len(below.counts), bool)
    column = np.flatnonzero(is_long[:-1] & is_long[1:])
    # A column's other rows are among its parent's, so their counts decide. Only siblings need a comparison.
    is_child = row[below.starts[column]] == factors.nodes.local_index[column] + 1
    is_continued[column] = below.counts[column] - is_child == below.counts[column + 1]
    siblings = column[is_continued[column] & ~is_child]
    compared, cell = below.select(siblings)
    is_continued[siblings] = compared.sum(row[cell] != row[cell + compared.repeat(compared.counts)]) == 0
    return Segments(np.diff(np.flatnonzero(~is_continued), prepend=-1))


def _schedule_supernodes(below: np.ndarray, supernodes: Segments) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The side of each column's triangle of targets, `Plan.factor_scalar_count` and `Plan.factor_panel`.

    A deep supernode's columns share the first one's triangle, and are split into panels. A strip is added just before
    its first pivot. Within a strip, columns update each other one at a time. In a panel whose columns are all as long
    as the supernode, no strip holds a pivot, so the top strip is padded instead.
    """
    sides, scalar_counts, steps = below.copy(), below.copy(), np.zeros((len(below), 3), np.int64)
    deep, column = supernodes.select(np.flatnonzero(supernodes.counts >= _MIN_PANEL_DEPTH))
    length, depth = below[column], deep.local_index % MAX_PANEL_DEPTH + 1
    first = column - deep.local_index
    last = np.minimum(column - depth + MAX_PANEL_DEPTH, first + deep.repeat(deep.counts) - 1)  # of the panel
    sides[column] = _round_up_to_strips(length) * (column == first)
    scalar_counts[column] = scalar_count = length % STRIP_WIDTH * (below[last] < below[first])
    is_last = column == last
    has_step = is_last | ((scalar_count == 0) & (below[column + 1] < length))
    step = depth, np.where(is_last, 0, length - STRIP_WIDTH), _round_up_to_strips(length - scalar_count)
    steps[column[has_step]] = np.column_stack(step)[has_step]
    return sides, scalar_counts, steps


@compiled
def _list_targets(
    groups: np.ndarray,
    column_bounds: np.ndarray,
    start: np.ndarray,
    rank: np.ndarray,
    sides: np.ndarray,
    node_bounds: np.ndarray,
    factor_start: np.ndarray,
    factor_row: np.ndarray,
    array_name: np.ndarray,
    targets: np.ndarray,
) -> None:
    """The slot for each product of two entries of a column, by columns. A longer side is padded at the top.

    Most products are among a factor's last nodes. The scratch `array_name` holds their slots, and others need a search.
    Unsigned indices spare Numba's check for negative ones.
    """
    count = 0
    for group in groups:
        first_node, node_count = node_bounds[group], node_bounds[group + 1] - node_bounds[group]
        slot_offset, last = node_count - factor_start[first_node], node_count - 1
        padding_slot, table_size = slot_offset + factor_start[first_node + node_count], min(node_count, len(array_name))
        for i in range(table_size):
            for j in range(i):
                array_name[i, j] = padding_slot
            for cell in range(factor_start[first_node + last - i], factor_start[first_node + node_count - i]):
                array_name[i, last - factor_row[cell]] = slot_offset + cell
        for k in range(column_bounds[group], column_bounds[group + 1]):
            first, end = start[k], start[k + 1]
            for b in range(end - sides[k], first):
                for _ in range(b, end):
                    targets[count] = padding_slot
                    count += 1
            for b in range(max(end - sides[k], first), end):
                targets[count] = own = rank[b]
                count += 1
                for a in range(b + 1, end):
                    other = rank[np.uint64(a)]
                    column, row = (own, other) if own < other else (other, own)
                    if last - column < table_size:
                        slot = array_name[np.uint64(last - column), np.uint64(last - row)]
                    else:
                        low, high = factor_start[first_node + column], factor_start[first_node + column + 1]
                        while high - low > 1:
                            middle = (low + high) >> 1
                            low, high = (middle, high) if factor_row[middle] <= row else (low, middle)
                        slot = slot_offset + low if low < high and factor_row[low] == row else padding_slot
                    targets[np.uint64(count)] = slot
                    count += 1
