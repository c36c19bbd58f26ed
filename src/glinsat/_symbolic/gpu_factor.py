"""Partitions a factor for a thread block: a sparse *head*, eliminated level by level, and a dense *tail*.

The top of an elimination tree is a chain that holds most of the work, so dense products suit it. A column of the matrix
or of the head that fills most of the tail's rows is stored densely too, in a *panel*.
"""

from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from glinsat._symbolic.blocks import BlockGroup
from glinsat._symbolic.parallel_ordering import reorder_for_depth
from glinsat._symbolic.schedules import WARP_SIZE
from glinsat._symbolic.symbolic import Factor

TILE = 4  # the side of a dense product's tile, whose sums stay in registers
MAX_BLOCK_THREADS = 512  # with 128 registers each, they fill a multiprocessor
_COLUMNS_PER_THREAD, _OPERATIONS_PER_THREAD = 10, 2000  # with fewer, threads would mostly wait at barriers
_MAX_FACTOR_THREADS = 128  # more would leave too few problems on a multiprocessor to hide the factor's latency

# Approximate clock cycles of one thread, for a factorisation and a solve.
_LEVEL_CYCLES = 900.0
_TAIL_COLUMN_CYCLES = 200.0
_SPARSE_TERM_CYCLES, _DENSE_TERM_CYCLES = 28.0, 7.0


def round_up(count: Any, multiple: int) -> Any:
    return -(-count // multiple) * multiple


def get_column_origin(column: Any, tail_size: Any) -> Any:
    """Element `(i, column)` of the tail is at this offset plus `i`. A column starts at the top of its diagonal tile."""
    first = column & -TILE
    return column * (tail_size - first) + ((first * (first + TILE - 2)) >> 1)


class PartitionedFactor:
    """Nodes are renumbered by their level in the elimination tree, which changes no fill-in.

    The factor's memory holds a solve's vector, the inverse pivots and the original diagonal, each of `padded_count`
    elements; then the head's sparse entries, the head's panel, and the tail.
    """

    def __init__(self, block_group: BlockGroup, factor: Factor) -> None:
        self.thread_count = thread_count = _choose_thread_count(block_group)
        row_counts, levels = np.diff(factor.start), _compute_levels(factor)
        lengths = np.diff(block_group.column_start)
        lengths[factor.uneliminated] = 0
        self.level_count, self.cycles = _choose_level_count(levels, row_counts, lengths, thread_count)

        by_level = np.argsort(levels, kind="stable")
        rank = np.argsort(by_level)
        self.nodes, self.levels = factor.order[by_level], levels[by_level].clip(max=self.level_count)
        self.rank_of_node = np.argsort(self.nodes)
        self.head_size = int(np.count_nonzero(levels < self.level_count))
        self.tail_size = round_up(len(levels) - self.head_size, TILE)
        self.padded_count = self.head_size + self.tail_size

        columns, rows = np.repeat(rank, row_counts), rank[factor.row]
        order = np.lexsort((rows, columns))[: np.count_nonzero(columns < self.head_size)]
        self.columns, self.rows = columns[order], rows[order]  # of the head's entries
        is_in_tail = self.rows >= self.head_size
        self.panel_nodes = self._select_dense(np.bincount(self.columns[is_in_tail], minlength=self.head_size))
        self.is_in_panel = is_in_tail & np.isin(self.columns, self.panel_nodes)
        has_head_rows = block_group.entry_column[self.rank_of_node[block_group.entry_row] < self.head_size]
        self.dense_columns = self._select_dense(np.where(np.isin(np.arange(len(lengths)), has_head_rows), 0, lengths))
        sparse_lengths = np.r_[np.delete(lengths, self.dense_columns), np.bincount(self.columns[~self.is_in_panel])]
        self.term_count = float(_count_pairs(sparse_lengths).sum())  # approximately, of the sparse sums

        self.panel_start = round_up(3 * self.padded_count + int(np.count_nonzero(~self.is_in_panel)), TILE)
        self.tail_start = self.panel_start + len(self.panel_nodes) * self.tail_size
        self.element_count = self.tail_start + self.tail_size * (self.tail_size + TILE) // 2
        in_panel = np.searchsorted(self.panel_nodes, self.columns) * self.tail_size + self.rows - self.head_size
        sparse = 3 * self.padded_count + np.cumsum(~self.is_in_panel) - 1
        self.entry_elements = np.where(self.is_in_panel, self.panel_start + in_panel, sparse)

    def find_elements(self, first_ranks: np.ndarray, second_ranks: np.ndarray) -> np.ndarray:
        """Where each pair of nodes meets."""
        row, column = np.maximum(first_ranks, second_ranks), np.minimum(first_ranks, second_ranks)
        elements = self.tail_start + get_column_origin(column - self.head_size, self.tail_size) + row - self.head_size
        is_head, size = column < self.head_size, self.padded_count
        is_below = is_head & (row > column)
        entries = np.searchsorted(self.columns * size + self.rows, column[is_below] * size + row[is_below])
        elements[is_head] = size + column[is_head]
        elements[is_below] = self.entry_elements[entries]
        return elements

    def _select_dense(self, lengths: np.ndarray) -> np.ndarray:
        return np.flatnonzero(_count_dense_cycles(self.tail_size) < _SPARSE_TERM_CYCLES * _count_pairs(lengths))


_partitions: WeakKeyDictionary[BlockGroup, PartitionedFactor] = WeakKeyDictionary()


def get_partition(block_group: BlockGroup) -> PartitionedFactor:
    """In the block group's own order or, if that is faster, in one with fewer levels."""
    if block_group not in _partitions:
        assert block_group.factor is not None
        best = PartitionedFactor(block_group, block_group.factor)
        is_latency_bound = _LEVEL_CYCLES * best.level_count + _TAIL_COLUMN_CYCLES * best.tail_size > best.cycles / 2
        if is_latency_bound and (shallow := reorder_for_depth(block_group.factor)):
            best = min(best, PartitionedFactor(block_group, shallow), key=lambda partition: partition.cycles)
        _partitions[block_group] = best
    return _partitions[block_group]


def _choose_thread_count(block_group: BlockGroup) -> int:
    for_factor = min(block_group.operations / _OPERATIONS_PER_THREAD, _MAX_FACTOR_THREADS)
    needed = max(block_group.shape[1] / _COLUMNS_PER_THREAD, for_factor, WARP_SIZE)
    return min(1 << int(np.ceil(np.log2(needed))), MAX_BLOCK_THREADS)


def _count_pairs(length: Any) -> Any:
    return length * (length + 1.0) / 2


def _count_dense_cycles(tail_size: int) -> float:
    return _DENSE_TERM_CYCLES * (tail_size + TILE) ** 2 / 2


def _choose_level_count(
    levels: np.ndarray, row_counts: np.ndarray, lengths: np.ndarray, thread_count: int
) -> tuple[int, float]:
    """The number of levels in the head that takes the fewest cycles, and those cycles."""
    candidates, tail_sizes = {}, np.bincount(levels)[::-1].cumsum()[::-1]
    for level in np.flatnonzero(tail_sizes <= 2 * row_counts.max(initial=0) + thread_count).tolist():
        size = round_up(int(tail_sizes[level]), TILE)
        counts, dense = np.r_[row_counts[levels < level], lengths], _count_dense_cycles(size)
        sparse = _SPARSE_TERM_CYCLES * _count_pairs(counts)
        products = np.where(counts <= size, np.minimum(sparse, dense), sparse).sum() + dense * size / 3
        candidates[level] = _LEVEL_CYCLES * level + _TAIL_COLUMN_CYCLES * size + products / thread_count
    return min(candidates.items(), key=lambda item: item[1], default=(0, 0.0))


def _compute_levels(factor: Factor) -> np.ndarray:
    """Each node's height in the elimination tree."""
    levels = [0] * len(factor.order)
    children = np.flatnonzero(np.diff(factor.start))
    for child, parent in zip(children.tolist(), factor.row[factor.start[children]].tolist()):
        levels[parent] = max(levels[parent], levels[child] + 1)
    return np.array(levels, np.int64)
