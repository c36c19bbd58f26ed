"""Splits a sparsity pattern into independent blocks, and groups the blocks that look alike."""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp
from scipy.sparse.csgraph import connected_components

from glinsat._symbolic import symbolic
from glinsat._symbolic.segments import Segments, invert_permutation, join_arrays


class ColumnKinds(NamedTuple):
    """Where each kind of column ends: those with a regulariser, those without, and those with a score."""

    unregularized_start: int
    unregularized_end: int
    scored: int  # the rest are slacks


class Pattern(NamedTuple):
    """Where the entries of a standard form lie."""

    entries: np.ndarray  # (2, count): the row and column of each
    coupled: np.ndarray  # (2, count): the pairs of columns that a metric couples
    shape: tuple[int, int]
    kinds: ColumnKinds


@dataclass(frozen=True, eq=False)
class BlockGroup:
    """Blocks with one pattern, stored by columns. Within a block, rows and columns keep their order."""

    first_block: int  # blocks are numbered block group by block group
    kinds: ColumnKinds
    column_start: np.ndarray
    entry_row: np.ndarray
    coupled: np.ndarray
    rows: np.ndarray  # (block, row): where each lies in the whole matrix
    columns: np.ndarray  # (block, column)
    entries: np.ndarray  # (block, entry)
    couplings: np.ndarray  # (block, pair)
    factor: symbolic.Factor | None  # None where it would be too large
    operations: float  # multiply-adds to form and factor one block; with no factor, a lower bound
    shape: tuple[int, int]
    longest_row: int
    has_diagonal_gram: bool  # whether no eliminated column links two rows
    has_unregularized_links: bool  # whether a column with no regulariser is in several rows

    @property
    def block_count(self) -> int:
        return len(self.rows)

    @property
    def iteration_operations(self) -> float:
        """The multiply-adds of one iteration on one block: its factor and its passes."""
        return self.operations + symbolic.PASS_OPERATIONS * len(self.entry_row)

    @property
    def is_dense(self) -> bool:
        """Whether the scored columns are at least half full."""
        return bool(2 * self.column_start[self.kinds.scored] >= self.shape[0] * self.kinds.scored)

    @functools.cached_property
    def entry_column(self) -> np.ndarray:
        return np.repeat(np.arange(self.shape[1]), np.diff(self.column_start))

    @property
    def uneliminated(self) -> np.ndarray:
        return np.unique(self.coupled) if self.factor is None else self.factor.uneliminated


def find_block_groups(pattern: Pattern) -> list[BlockGroup]:
    blocks, kinds, orders = _find_blocks(pattern)
    groups, members = _group_equal_blocks(blocks, kinds)
    representatives = members[groups.starts]
    distinct, _ = blocks.select(representatives)
    indices = []
    for segments, order in zip(blocks[:4], orders):
        selected, items = segments.select(members)
        parts = Segments(groups.sum(selected.counts)).split(order[items])
        indices.append([part.reshape(count, -1) for part, count in zip(parts, groups.counts.tolist())])
    return _build_families(
        distinct, groups.starts.tolist(), kinds[representatives], indices, symbolic.analyse(distinct)
    )


def build_single_block(pattern: Pattern) -> BlockGroup:
    """The whole matrix, with no factor, for matrix-free work."""
    (row, column), (row_count, width), coupled = pattern.entries, pattern.shape, pattern.coupled
    order = np.argsort(column * row_count + row)
    block = symbolic.describe_block(row_count, np.bincount(column, minlength=width), row[order], coupled)
    indices = [[own[None]] for own in (np.arange(row_count), np.arange(width), order, np.arange(coupled.shape[1]))]
    return _build_families(block, [0], np.array([pattern.kinds]), indices, [(None, 0)])[0]


def add_factor(block_group: BlockGroup) -> BlockGroup:
    """Analyses the result of `build_single_block` after all. Any other block group has been analysed."""
    if block_group.factor or block_group.operations:
        return block_group
    block = symbolic.describe_block(
        block_group.shape[0], np.diff(block_group.column_start), block_group.entry_row, block_group.coupled
    )
    indices = [[block_group.rows], [block_group.columns], [block_group.entries], [block_group.couplings]]
    return _build_families(block, [0], np.array([block_group.kinds]), indices, symbolic.analyse(block))[0]


def _build_families(
    blocks: symbolic.Blocks,
    first_blocks: list[int],
    kinds: np.ndarray,
    indices: list[list[np.ndarray]],
    analyses: Sequence[symbolic.Analysis],
) -> list[BlockGroup]:
    """One for each of `blocks`. `indices` has their `rows`, `columns`, `entries` and `couplings`."""
    rows, columns = blocks.rows, blocks.columns
    row_lengths = np.bincount(blocks.compute_global_rows(), minlength=rows.bounds[-1])
    is_link = blocks.lengths > 1
    link_counts = Segments(is_link).bounds
    unregularized_start, unregularized_end = columns.starts + kinds[:, :2].T
    has_unregularized_links = link_counts[unregularized_end] > link_counts[unregularized_start]
    uneliminated_columns, uneliminated = join_arrays(
        [factor.uneliminated if factor else np.zeros(0, int) for factor, _ in analyses]
    )
    is_link[uneliminated + uneliminated_columns.repeat(columns.starts)] = is_link[blocks.compute_global_pairs()] = False
    block_groups = zip(
        first_blocks,
        map(ColumnKinds._make, kinds.tolist()),
        Segments(columns.counts + 1).split(columns.accumulate(blocks.lengths)),
        blocks.entries.split(blocks.entry_row),
        [pairs.T for pairs in blocks.pairs.split(blocks.coupled.T)],
        *indices,
        *zip(*analyses),
        zip(rows.counts.tolist(), columns.counts.tolist()),
        rows.reduce(np.maximum, row_lengths).tolist(),
        (columns.sum(is_link) == 0).tolist(),
        has_unregularized_links.tolist(),
    )
    return list(itertools.starmap(BlockGroup, block_groups))


def _find_blocks(pattern: Pattern) -> tuple[symbolic.Blocks, np.ndarray, list[np.ndarray]]:
    """The connected blocks, their `ColumnKinds`, and the indices of their rows, columns, entries and pairs."""
    (row, column), (row_count, column_count), coupled = pattern.entries, pattern.shape, pattern.coupled
    ends = np.concatenate([row, row_count + coupled[0]]), row_count + np.concatenate([column, coupled[1]])
    links = sp.coo_array((np.ones(len(ends[0])), ends), shape=(row_count + column_count,) * 2)
    count, label = connected_components(links, directed=False)
    row_label, column_label = label[:row_count], label[row_count:]
    labels = row_label, column_label, row_label[row], column_label[coupled[0]]
    rows, columns, entries, pairs = (Segments(np.bincount(own, minlength=count)) for own in labels)
    row_order, column_order = (np.argsort(own, kind="stable") for own in labels[:2])
    row_rank, column_rank = invert_permutation(row_order), invert_permutation(column_order)
    entry_order = np.argsort(column_rank[column] * row_count + row, kind="stable")
    pair_order = np.argsort(column_rank[coupled[0]] * column_count + coupled[1], kind="stable")
    arrays = (
        np.bincount(column, minlength=column_count)[column_order],
        rows.local_index[row_rank][row[entry_order]],
        columns.local_index[column_rank[coupled[:, pair_order]]],
    )
    kinds = np.stack([np.bincount(column_label[:end], minlength=count) for end in pattern.kinds], 1)
    orders = [row_order, column_order, entry_order, pair_order]
    return symbolic.Blocks(rows, columns, entries, pairs, *arrays), kinds, orders


def _group_equal_blocks(blocks: symbolic.Blocks, kinds: np.ndarray) -> tuple[Segments, np.ndarray]:
    """The groups, in the order of their first blocks, and the indices of their blocks."""
    parts = (
        (np.full(len(kinds), kinds.shape[1] + 1), np.column_stack([kinds, blocks.rows.counts])),
        (blocks.columns.counts, blocks.lengths),
        (blocks.entries.counts, blocks.entry_row),
        (2 * blocks.pairs.counts, blocks.coupled.T),
    )
    keys = zip(*(Segments(counts * array.itemsize).split(array.tobytes()) for counts, array in parts))
    group_of_key: dict[tuple[bytes, ...], int] = {}
    group = np.array([group_of_key.setdefault(key, len(group_of_key)) for key in keys], np.int64)
    return Segments(np.bincount(group)), np.argsort(group, kind="stable")
