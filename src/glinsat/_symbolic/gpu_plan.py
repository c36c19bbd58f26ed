"""The index lists with which a thread block solves the blocks of a block group. A kernel reads them as data."""

import enum
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from glinsat._symbolic.blocks import BlockGroup
from glinsat._symbolic.gpu_factor import TILE, PartitionedFactor, get_partition, round_up
from glinsat._symbolic.schedules import WARP_SIZE, Sums, build_schedule, concatenate_ranges, concatenate_sums

ABSENT = -1
OPERAND_BITS = 21  # a term of the factor packs three indices into 64 bits
MAX_OPERATIONS = 4e7  # of a block's factor
_MAX_TERMS = 5e6  # of its sparse sums, each of which takes about 150 bytes while the plan is built


class Phase(enum.IntEnum):
    """The sums of a plan. Those up to `COUPLING` have terms of two operands, and the later ones of three."""

    ROWS = 0
    SLACK_ROWS = 1  # only the slacks' entries
    COLUMNS = 2
    SLACK_COLUMNS = 3
    COUPLING = 4
    ASSEMBLY = 5
    FACTOR = 6  # then `level_count + 1` phases to factor, as many to substitute forwards, and `level_count` backwards


class Plan(NamedTuple):
    """Counts, and then int32 lists. In device memory each list is its offset, and `phase_starts` follows the record."""

    row_count: Any
    column_count: Any
    entry_count: Any
    coupling_count: Any
    unregularized_start: Any
    unregularized_end: Any
    scored: Any
    node_count: Any
    level_count: Any
    head_size: Any
    tail_size: Any
    panel_start: Any
    tail_start: Any
    element_count: Any  # of the factor's memory
    panel_node_count: Any
    dense_column_count: Any
    dense_start: Any  # the position of the dense columns' panel
    position_count: Any  # of the copy of the matrix, which is in the order in which the sums read it
    scatter_count: Any
    tile_group_log: Any  # the logarithm of the number of threads that share a tile of a panel's product
    rows: Any  # (block, row), as in `BlockGroup`
    columns: Any
    entries: Any  # (block, entry): the matrix's entries, and then the couplings
    entry_row: Any  # for a coupling, its first column
    entry_column: Any
    position_entry: Any
    position_source: Any  # the index of the vector element that multiplies it
    tasks: Any  # see `Schedule`
    packed_terms: Any
    scatter: Any  # the element and position of each entry of an uneliminated column, and of each coupling
    nodes: Any  # in elimination order
    diagonal_elements: Any
    column_node: Any  # `ABSENT` for an eliminated column
    node_column: Any
    panel_nodes: Any
    dense_columns: Any
    tiles: Any  # the row and column of each tile of the tail, from the last up, so a trailing triangle is a prefix
    phase_starts: Any


FIRST_LIST, RECORD_LENGTH = Plan._fields.index("rows"), round_up(len(Plan._fields), 4)


def fits_plan(block_group: BlockGroup) -> bool:
    """Whether one thread block can solve it in good time, and the operands of its terms fit their bits."""
    max_position = (
        6 * len(block_group.entry_row) + 4 * block_group.coupled.shape[1] + block_group.shape[1]
    )  # with room for padding
    if block_group.factor is None or block_group.operations > MAX_OPERATIONS or max_position >> OPERAND_BITS:
        return False
    factor = get_partition(block_group)
    return factor.term_count <= _MAX_TERMS and not factor.element_count >> OPERAND_BITS


def build_plan(block_group: BlockGroup) -> Plan:
    thread_count = (factor := get_partition(block_group)).thread_count
    (row_count, column_count), rows, columns = block_group.shape, block_group.entry_row, block_group.entry_column
    entry_count, coupled, rank = len(rows), block_group.coupled, factor.rank_of_node
    products, term_entries, sources = _list_products(block_group)
    schedule = build_schedule(products, Phase.ASSEMBLY, thread_count)

    dense_start = round_up(schedule.position_count, TILE)
    position_entry, position_source = np.full((2, dense_start + len(factor.dense_columns) * factor.tail_size), ABSENT)
    position_entry[schedule.positions], position_source[schedule.positions] = term_entries, sources
    entry_position = np.empty(entry_count + coupled.shape[1], np.int64)
    entry_position[term_entries] = schedule.positions
    dense = np.flatnonzero(np.isin(columns, factor.dense_columns))
    offsets = np.searchsorted(factor.dense_columns, columns[dense]) * factor.tail_size - factor.head_size
    position_entry[dense_start + offsets + rank[rows[dense]]] = dense

    column_node = np.full(column_count, ABSENT)
    column_node[block_group.uneliminated] = row_count + np.arange(len(block_group.uneliminated))
    uneliminated = np.flatnonzero(column_node[columns] != ABSENT)
    ends = (
        np.r_[rows[uneliminated], column_node[coupled[0]]],
        np.r_[column_node[columns[uneliminated]], column_node[coupled[1]]],
    )
    scattered = np.r_[entry_position[uneliminated], entry_position[entry_count:]]

    sparse = np.setdiff1d(np.arange(entry_count), np.r_[dense, uneliminated], assume_unique=True)
    a, b = _list_pairs(sparse, block_group.column_start[columns[sparse]])
    targets, owners = np.unique(factor.find_elements(rank[rows[a]], rank[rows[b]]), return_inverse=True)
    parts = [(Sums(targets, np.zeros_like(targets), owners), _pack(entry_position[a], entry_position[b], columns[a]))]
    parts += _list_eliminations(factor)
    triples = build_schedule(concatenate_sums([sums for sums, _ in parts]), 3 * factor.level_count + 3, thread_count)
    packed_terms = np.zeros(triples.position_count, np.int64)
    packed_terms[triples.positions] = np.concatenate([terms for _, terms in parts])

    tile_columns, tile_rows = np.tril_indices(factor.tail_size // TILE)
    threads_per_tile = np.clip(thread_count // max(len(tile_rows), 1), 1, WARP_SIZE)
    ranks = np.arange(len(rank))
    return Plan(
        *(row_count, column_count, entry_count, coupled.shape[1], *block_group.kinds, len(rank)),
        *(factor.level_count, factor.head_size, factor.tail_size),
        *(factor.panel_start, factor.tail_start, factor.element_count),
        *(len(factor.panel_nodes), len(factor.dense_columns), dense_start, len(position_entry), len(scattered)),
        tile_group_log=int(np.log2(threads_per_tile)),
        rows=block_group.rows,
        columns=block_group.columns,
        entries=np.c_[block_group.entries, block_group.couplings],
        entry_row=np.r_[rows, coupled[0]],
        entry_column=np.r_[columns, coupled[1]],
        position_entry=position_entry,
        position_source=position_source[:dense_start],
        tasks=np.r_[schedule.tasks, triples.tasks],
        packed_terms=packed_terms.view(np.int32),
        scatter=np.c_[factor.find_elements(rank[ends[0]], rank[ends[1]]), scattered],
        nodes=factor.nodes,
        diagonal_elements=factor.find_elements(ranks, ranks),
        column_node=column_node,
        node_column=block_group.uneliminated,
        panel_nodes=factor.panel_nodes,
        dense_columns=factor.dense_columns,
        tiles=factor.tail_size - TILE * (1 + np.c_[tile_rows, tile_columns]),
        phase_starts=np.r_[schedule.phase_starts[:-1], len(schedule.tasks) + triples.phase_starts],
    )


def pack_plans(block_groups: Sequence[BlockGroup], plans: Sequence[Plan]) -> np.ndarray:
    """One int32 array. It starts with a record for each block: its plan's offset, and its index in its block group
    and in the report. Offsets within a plan are from that plan's start.
    """
    offset, records, parts = 4 * sum(block_group.block_count for block_group in block_groups), [], []
    for block_group, plan in zip(block_groups, plans):
        lists = [np.ravel(values) for values in (plan.phase_starts, *plan[FIRST_LIST:-1])]
        starts = RECORD_LENGTH + np.cumsum([0, *(round_up(len(values), 4) for values in lists)])
        packed = np.zeros(starts[-1], np.int32)
        packed[: len(plan)] = *plan[:FIRST_LIST], *starts[1:-1], starts[0]
        for start, values in zip(starts, lists):
            packed[start : start + len(values)] = values
        block = np.arange(block_group.block_count)
        records.append(np.c_[np.full_like(block, offset), block, block_group.first_block + block, np.zeros_like(block)])
        parts.append(packed)
        offset += len(packed)
    return np.concatenate([np.concatenate(records).ravel(), *parts], dtype=np.int32)


def _list_products(block_group: BlockGroup) -> tuple[Sums, np.ndarray, np.ndarray]:
    """The sums of the products with the matrix and the coupling; and each term's entry, and its source element."""
    (row_count, column_count), rows, columns = block_group.shape, block_group.entry_row, block_group.entry_column
    scored, entries, pairs = block_group.kinds.scored, np.arange(len(rows)), np.arange(block_group.coupled.shape[1])
    slacks = entries[columns >= scored]
    slack_rows, slack_owners = np.unique(rows[slacks], return_inverse=True)
    phases = [
        (np.arange(row_count), rows, entries, columns),
        (slack_rows, slack_owners, slacks, columns[slacks]),
        (np.arange(column_count), columns, entries, rows),
        (np.arange(scored, column_count), columns[slacks] - scored, slacks, rows[slacks]),
        (
            np.arange(column_count),
            block_group.coupled.ravel(),
            len(rows) + np.tile(pairs, 2),
            block_group.coupled[::-1].ravel(),
        ),
    ]
    sums = [Sums(targets, np.full(len(targets), phase), owners) for phase, (targets, owners, _, _) in enumerate(phases)]
    term_entries, sources = (np.concatenate([phase[part] for phase in phases]) for part in (2, 3))
    return concatenate_sums(sums), term_entries, sources


def _list_eliminations(factor: PartitionedFactor) -> list[tuple[Sums, np.ndarray]]:
    """The sums that factor the head, and that substitute through it. Each term is two elements and an inverse pivot."""
    rows, columns, elements, size = factor.rows, factor.columns, factor.entry_elements, factor.padded_count
    levels, level_count, head = factor.levels, factor.level_count, np.arange(factor.head_size)
    # A panel column's rows in the tail come last, and their products with each other are left to the dense code.
    second = np.flatnonzero(~factor.is_in_panel)
    lengths = np.searchsorted(columns, columns[second], "right") - second
    a, b = concatenate_ranges(second, lengths), np.repeat(second, lengths)
    updated = np.r_[factor.find_elements(rows[a], rows[b]), size + head]  # a pivot with no update is still inverted
    targets, first, owners = np.unique(updated, return_index=True, return_inverse=True)
    factoring = Sums(targets, 1 + levels[np.r_[rows[b], head][first]], owners[: len(a)])

    targets, owners = np.unique(rows, return_inverse=True)
    forward = Sums(targets, level_count + 2 + levels[targets], owners)
    backward = Sums(head, 3 * level_count + 2 - levels[head], columns)
    return [
        (factoring, _pack(elements[a], elements[b], size + columns[a])),
        (forward, _pack(elements, columns, size + columns)),
        (backward, _pack(elements, rows, size + rows)),
    ]


def _list_pairs(entries: np.ndarray, column_starts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each entry with itself, and with those before it in its column."""
    lengths = entries - column_starts + 1
    return np.repeat(entries, lengths), concatenate_ranges(column_starts, lengths)


def _pack(first: np.ndarray, second: np.ndarray, third: np.ndarray) -> np.ndarray:
    return first.astype(np.int64) | second.astype(np.int64) << OPERAND_BITS | third.astype(np.int64) << 2 * OPERAND_BITS
