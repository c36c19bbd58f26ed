"""Chooses the columns to keep beside the rows, orders the system, and predicts its factor.

The system's *nodes* are the rows, then the uneliminated columns. Work that would be too large is never started.
Many small blocks are analysed as one block-diagonal matrix, since a SciPy call costs more than a small block's work.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp
from scipy.sparse.csgraph import breadth_first_order
from scipy.sparse.linalg import spilu

from glinsat._symbolic.compiled import compiled
from glinsat._symbolic.segments import Segments, invert_permutation

MAX_OPERATIONS = 1.2e9  # multiply-adds to form and factor one block
_COUPLED_LIMIT_FACTOR = 4  # on that limit, for a block whose metric rules out conjugate gradients
_MAX_GRAPH_ENTRIES = 1e8
_SCREENED_NODES = 4096  # a graph up to this size is quick to order, however it fills in
PASS_OPERATIONS = 25  # what an iteration spends on each entry besides the factor, in multiply-adds
_UNELIMINATED_PENALTY = 2.5  # uneliminated columns need float64, which halves the lanes


class Factor(NamedTuple):
    """The factor's strictly lower triangle, by columns. Its k-th row and column are node `order[k]`.

    A *slot* numbers its cells: first the diagonal, then the entries below it.
    """

    uneliminated: np.ndarray
    order: np.ndarray
    start: np.ndarray
    row: np.ndarray


Analysis = tuple[Factor | None, float]  # None if it is too large; and its multiply-adds, or a lower bound


class Blocks(NamedTuple):
    """The patterns of several blocks, concatenated. Each has its own segment, and its own row and column indices."""

    rows: Segments
    columns: Segments
    entries: Segments
    pairs: Segments
    lengths: np.ndarray  # of each column
    entry_row: np.ndarray  # by columns
    coupled: np.ndarray  # (2, count): the pairs of columns that a metric couples

    def select(self, indices: np.ndarray) -> tuple["Blocks", np.ndarray]:
        """The blocks at the ascending `indices`, and the indices of their columns."""
        if len(indices) == len(self.rows.counts):
            return self, np.arange(len(self.lengths))
        (columns, column), (entries, entry), (pairs, pair) = (segments.select(indices) for segments in self[1:4])
        arrays = self.lengths[column], self.entry_row[entry], self.coupled[:, pair]
        return Blocks(Segments(self.rows.counts[indices]), columns, entries, pairs, *arrays), column

    def compute_global_rows(self) -> np.ndarray:
        """`entry_row` in the block-diagonal matrix."""
        return self.entry_row + self.entries.repeat(self.rows.starts)

    def compute_global_pairs(self) -> np.ndarray:
        """`coupled` in the block-diagonal matrix."""
        return self.coupled + self.pairs.repeat(self.columns.starts)


def describe_block(row_count: int, lengths: np.ndarray, entry_row: np.ndarray, coupled: np.ndarray) -> Blocks:
    counts = row_count, len(lengths), len(entry_row), coupled.shape[1]
    rows, columns, entries, pairs = (Segments([count]) for count in counts)
    return Blocks(rows, columns, entries, pairs, lengths, entry_row, coupled)


def get_max_operations(coupling_count: Any) -> Any:
    return MAX_OPERATIONS * np.where(coupling_count, _COUPLED_LIMIT_FACTOR, 1)


def analyse(blocks: Blocks) -> list[Analysis]:
    """The cheapest factor of each connected block. Coupled columns are never eliminated."""
    choices, kept_counts, estimates = _list_choices(blocks)
    every_block, columns = np.arange(block_count := estimates.shape[1]), blocks.columns
    penalties = np.where(kept_counts, _UNELIMINATED_PENALTY, 1.0)
    passes = PASS_OPERATIONS * blocks.entries.counts
    factors: list[Factor | None] = [None] * block_count
    best_costs, operations = np.full((2, block_count), np.inf)
    ranking = np.argsort((estimates + passes) * penalties, 0, kind="stable")
    for choice in ranking[: np.isfinite(estimates).sum(0).max()]:
        estimate, penalty = estimates[choice, every_block], penalties[choice, every_block]
        is_tried = (estimate <= get_max_operations(blocks.pairs.counts)) & ((estimate + passes) * penalty < best_costs)
        np.minimum(operations, estimate, out=operations, where=~is_tried & np.isinf(best_costs))
        if not is_tried.any():
            continue
        uneliminated = choices[columns.repeat(choice), np.arange(len(blocks.lengths))]
        node_counts = blocks.rows.counts + kept_counts[choice, every_block]
        for indices in _split_into_chunks(np.flatnonzero(is_tried), node_counts):
            chunk, chunk_columns = blocks.select(indices)
            for block, (factor, found) in zip(indices.tolist(), _factor_with(chunk, uneliminated[chunk_columns])):
                if factor is None:
                    operations[block] = operations[block] if factors[block] else min(operations[block], found)
                elif (cost := (found + passes[block]) * penalty[block]) < best_costs[block]:
                    factors[block], best_costs[block], operations[block] = factor, cost, found
    return list(zip(factors, operations.tolist()))


def analyse_normal_equations(matrix: sp.csc_array) -> Analysis:
    """Like `analyse` on one block, but it keeps no column."""
    block = describe_block(matrix.shape[0], np.diff(matrix.indptr), matrix.indices, np.empty((2, 0), int))
    return _factor_with(block, np.zeros(matrix.shape[1], bool))[0]


def _list_choices(blocks: Blocks) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Masks of the columns to keep; and for each mask and block, their count and the estimated operations.

    The estimate of a useless choice is infinite.
    """
    lengths, columns, entry_row = blocks.lengths, blocks.columns, blocks.compute_global_rows()
    required = np.zeros(len(lengths), bool)
    required[blocks.compute_global_pairs()] = True
    mean_lengths = columns.repeat(blocks.entries.counts / np.maximum(columns.counts, 1))
    choices = np.array([required | (lengths >= np.maximum(least, 2)) for least in (np.inf, 16 * mean_lengths, 16, 2)])
    kept_counts = np.array([columns.sum(uneliminated) for uneliminated in choices])
    estimates = np.full(kept_counts.shape, np.inf)
    for index, uneliminated in enumerate(choices):
        if (is_distinct := (kept_counts[index] != kept_counts[:index]).all(0)).any():
            # Keeping a column pays only if its rows can go before it, so this counts them as going first.
            uneliminated_entries = np.bincount(
                entry_row[(uneliminated & ~required).repeat(lengths)], minlength=blocks.rows.bounds[-1]
            )
            eliminated = lengths * ~uneliminated
            estimate = _count_pairs(columns, eliminated) + columns.reduce(np.maximum, eliminated) ** 3.0 / 6
            estimates[index, is_distinct] = (estimate + _count_pairs(blocks.rows, uneliminated_entries))[is_distinct]
    # Columns that are shorter than their rows would go first anyway, and ordering the larger graph is slow.
    return choices, kept_counts, np.where(estimates <= estimates[0], estimates, np.inf)


def _split_into_chunks(indices: np.ndarray, node_counts: np.ndarray) -> Iterator[np.ndarray]:
    """A chunk has at most `_SCREENED_NODES` nodes, or one block."""
    bounds, first = Segments(node_counts[indices]).bounds, 0
    while first < len(indices):
        end = max(int(bounds.searchsorted(bounds[first] + _SCREENED_NODES, "right")) - 1, first + 1)
        yield indices[first:end]
        first = end


def _count_pairs(segments: Segments, counts: np.ndarray) -> np.ndarray:
    return segments.sum(counts * (counts + 1.0)) / 2


def _factor_with(chunk: Blocks, uneliminated: np.ndarray) -> list[Analysis]:
    """Only a chunk of one block can be large enough to be given up before it is ordered."""
    assembly, row_count = _count_pairs(chunk.columns, chunk.lengths * ~uneliminated), int(chunk.rows.bounds[-1])
    max_operations = get_max_operations(chunk.pairs.counts)
    if min(2 * assembly.sum(), row_count**2) > _MAX_GRAPH_ENTRIES:
        return [(None, max(assembly.item(), max_operations.item()))]
    uneliminated_columns, limits = Segments(chunk.columns.sum(uneliminated)), max_operations - assembly
    nodes = Segments(chunk.rows.counts + uneliminated_columns.counts)
    graph = _build_graph(chunk, uneliminated, nodes)
    # Ordering a graph that fills in takes minutes, so growing parts of it go first: they fill in no more than it does.
    size = _SCREENED_NODES
    if graph.shape[0] > size:
        nearest, limit = breadth_first_order(graph, 0, return_predecessors=False), limits.item()
        while size < graph.shape[0] / 1.5:
            part = graph[nearest[:size]][:, nearest[:size]]
            if (found := _count_fill(part, Segments(part.shape[:1]), limits)[-1].item()) > limit:
                return [(None, assembly.item() + found)]
            size = int(size * np.clip((limit / (found + 1)) ** (1 / 3), 1.5, 16))  # at worst, work is cubic
    order, arguments, counts, operations = _count_fill(graph, nodes, limits)
    fits = operations <= limits
    below = Segments(counts * nodes.repeat(fits))
    row = np.empty(below.bounds[-1], np.int64)
    _walk_row_subtrees(*arguments, np.where(fits, np.inf, -1), below.starts.copy(), row)
    factors = map(
        Factor,
        uneliminated_columns.split(chunk.columns.local_index[uneliminated]),
        nodes.split(order - nodes.repeat(nodes.starts)),
        Segments(nodes.counts + 1).split(nodes.accumulate(below.counts)),
        Segments(nodes.sum(below.counts)).split(row),
    )
    totals = (assembly + operations).tolist()
    return [(factor if is_fit else None, total) for factor, is_fit, total in zip(factors, fits.tolist(), totals)]


def _build_graph(chunk: Blocks, uneliminated: np.ndarray, nodes: Segments) -> sp.csr_array:
    """The symmetric pattern of the system, block by block, with a full diagonal."""
    node_count, lengths = nodes.bounds[-1], chunk.lengths
    entry_node, is_kept_entry = chunk.entry_row + chunk.entries.repeat(nodes.starts), uneliminated.repeat(lengths)
    # The eliminated columns, and then an identity matrix.
    start = Segments(np.concatenate([lengths[~uneliminated], np.ones(node_count, int)])).bounds.astype(np.int32)
    node = np.concatenate([entry_node[~is_kept_entry], np.arange(node_count)], dtype=np.int32)
    transposed = sp.csr_array((np.ones(len(node), np.float32), node, start), (len(start) - 1, node_count))
    graph = transposed.T.tocsr() @ transposed
    if uneliminated.any():
        column_node = uneliminated.cumsum() - 1 + chunk.columns.repeat(chunk.rows.ends)
        ends = entry_node[is_kept_entry], column_node[uneliminated].repeat(lengths[uneliminated])
        links = np.concatenate([ends, column_node[chunk.compute_global_pairs()]], 1, dtype=np.int32)
        links = np.concatenate([links, links[::-1]], 1)
        graph += sp.csr_array((np.ones(links.shape[1], np.float32), tuple(links)), graph.shape)
    return graph


def _count_fill(
    graph: sp.csr_array, nodes: Segments, limits: np.ndarray
) -> tuple[np.ndarray, tuple[np.ndarray, ...], np.ndarray, np.ndarray]:
    """An order, the first arguments of `_walk_row_subtrees`, the factor's column lengths, and the multiply-adds."""
    order = _order_by_minimum_degree(graph, nodes)
    rank = invert_permutation(order).astype(np.uint32)  # Numba checks a signed index for being negative
    arguments = graph.indptr.astype(np.int64), rank.take(graph.indices), order, nodes.bounds
    counts = np.zeros(len(order), np.int64)
    _walk_row_subtrees(*arguments, limits, counts, np.empty(0, np.int64))
    return order, arguments, counts, _count_pairs(nodes, counts)


def _order_by_minimum_degree(graph: sp.csr_array, nodes: Segments) -> np.ndarray:
    """SuperLU's ordering, which SciPy offers only with a factorisation: this one drops every entry."""
    degrees = np.diff(graph.indptr)
    is_crowded = degrees > nodes.repeat(np.maximum(64, 10 * np.sqrt(nodes.counts)))  # slow to order, and last anyway
    is_ordered = ~is_crowded & nodes.repeat(nodes.sum(~is_crowded) > 2)
    node_count = graph.shape[0]
    priority = np.arange(node_count) + node_count * is_crowded
    if count := np.count_nonzero(is_ordered):
        # The upper triangle has the same ordering, and is quicker to factor.
        index = np.where(is_ordered, is_ordered.cumsum() - 1, -1).astype(np.int32)
        row, column = index.take(graph.indices), index.repeat(degrees)
        upper = np.flatnonzero((row >= 0) & (row <= column))
        row, column = row[upper], column[upper]
        start = Segments(np.bincount(column)).bounds.astype(np.int32)
        part = sp.csc_array((np.where(row == column, np.float32(1), np.float32(1e-12)), row, start), (count, count))
        options = dict(permc_spec="MMD_AT_PLUS_A", diag_pivot_thresh=0, options=dict(SymmetricMode=True))
        priority[is_ordered] = spilu(part, drop_tol=1, fill_factor=1, relax=1, panel_size=1, **options).perm_c
    return np.argsort(nodes.segment_index * (2 * node_count) + priority)


@compiled
def _walk_row_subtrees(
    start: np.ndarray,
    neighbour_rank: np.ndarray,
    order: np.ndarray,
    block_bounds: np.ndarray,
    limits: np.ndarray,
    cursor: np.ndarray,
    row: np.ndarray,
) -> None:
    """Advances `cursor[k]` for each entry in column k of the factor, and writes its row if `row` has room.

    It stops in each block once the operations exceed that block's limit.
    """
    parent, seen = np.empty(len(cursor), np.uint32), np.empty(len(cursor), np.uint32)
    for block in range(len(limits)):
        first, operations = block_bounds[block], 0.0
        for i in range(first, block_bounds[block + 1]):
            if operations > limits[block]:
                break
            parent[i], seen[i] = i, i
            for entry in range(start[order[i]], start[order[i] + 1]):
                k = neighbour_rank[np.uint64(entry)]
                while k < i and seen[k] != i:
                    seen[k] = i
                    if len(row):
                        row[np.uint64(cursor[k])] = i - first
                    cursor[k] += 1
                    operations += cursor[k]
                    parent[k] = i if parent[k] == k else parent[k]
                    k = parent[k]
