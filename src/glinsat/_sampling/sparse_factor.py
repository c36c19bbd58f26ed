"""`A D A'` for several samples at once, one in each SIMD lane: its sparse factor, solves, and its selected inverse.

The *nodes* are the columns of `A` and then its rows, in the order of elimination. So forming the matrix is the first
part of the factorisation of `[[-1 / D, A'], [A, 0]]`. An array of *slots* has each node's diagonal, then the entries
below it, node by node, which are not divided by their pivot.
"""

import functools
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp

from glinsat._basis import as_signed
from glinsat._sampling.lanes import lanewise
from glinsat._status import SizeLimitError
from glinsat._symbolic import symbolic
from glinsat._symbolic.compiled import inlined


class Plan(NamedTuple):
    start: np.ndarray  # of each node's slots below its diagonal
    node: np.ndarray  # the later node of each slot
    entry: np.ndarray  # for the slots of `A`, the index in `values`
    row: np.ndarray  # for the nodes after the columns, the row of `A`


def plan_factor(pattern: np.ndarray, is_row_used: np.ndarray, column_count: int) -> Plan:
    """The layer's analysis of these rows and of the first columns, all of which are eliminated."""
    return _plan_factor(pattern.tobytes(), is_row_used.tobytes(), column_count)


@functools.lru_cache(maxsize=16)
def _plan_factor(pattern: bytes, is_row_used: bytes, column_count: int) -> Plan:
    (row, column), rows = np.frombuffer(pattern, np.int64).reshape(2, -1), np.flatnonzero(bytearray(is_row_used))
    entry = np.flatnonzero(column < column_count)
    matrix = sp.csc_array((entry + 1.0, (row[entry], column[entry])), (len(is_row_used), column_count))[rows]
    factor, operations = symbolic.analyse_normal_equations(matrix)
    if factor is None:
        raise SizeLimitError(
            f"A density on these {len(rows)} rows needs at least {operations:.1e} operations for each sample, and the "
            f"limit is {symbolic.MAX_OPERATIONS:.1e}. Use fewer or sparser rows."
        )
    matrix = matrix[factor.order].sorted_indices()
    node_count = column_count + len(rows)
    start = node_count + np.r_[matrix.indptr[:-1], matrix.nnz + factor.start]
    node = np.r_[np.arange(node_count), column_count + matrix.indices, column_count + factor.row]
    return Plan(*(index.astype(np.uint32) for index in (start, node, matrix.data - 1, rows[factor.order])))


@lanewise
def set_product(out: Any, i: Any, left: Any, j: Any, right: Any, k: Any) -> None:
    out[i] = left[j] * right[k]


@lanewise
def add_product(out: Any, i: Any, left: Any, j: Any, right: Any, k: Any) -> None:
    out[i] += left[j] * right[k]


@lanewise
def fill_lanes(out: Any, i: Any, value: Any) -> None:
    out[i] = value


@lanewise
def _copy_lanes(out: Any, i: Any, source: Any, j: Any) -> None:
    out[i] = source[j]


@inlined
def _find_slot(plan: Plan, first_slot: int, node: int, later_node: int) -> int:
    """Where the two nodes meet, which is at `first_slot` or after it."""
    low, high = np.uint64(first_slot), np.uint64(plan.start[node + 1])
    while plan.node[low] != later_node:
        middle = (low + high) >> np.uint64(1)
        low, high = (middle, high) if plan.node[middle] <= later_node else (low, middle)
    return as_signed(low)


@inlined
def eliminate_node(plan: Plan, slots: np.ndarray, weights: np.ndarray, node: int, scratch: np.ndarray) -> None:
    """`weights[node]` is minus the reciprocal of its pivot: `D` for a column, and 0 for a row that is left out."""
    end = plan.start[node + 1]
    for first in range(plan.start[node], end):
        own = plan.node[first]
        set_product(scratch, 0, slots, first, weights, node)
        add_product(slots, own, scratch, 0, slots, first)
        slot = plan.start[own] - 1
        for second in range(first + 1, end):
            slot = _find_slot(plan, slot + 1, own, plan.node[np.uint64(second)])
            add_product(slots, slot, scratch, 0, slots, second)


@inlined
def solve_system(plan: Plan, slots: np.ndarray, weights: np.ndarray, vector: np.ndarray, scratch: np.ndarray) -> None:
    """Replaces `(h, r)` by `(A'v, v)`, where `A D A' v = -(A h + r)`."""
    node_count = len(vector)
    column_count = node_count - len(plan.row)
    for node in range(node_count):
        if node >= column_count:
            set_product(vector, node, vector, node, weights, node)
        for slot in range(plan.start[node], plan.start[node + 1]):
            add_product(vector, plan.node[slot], slots, slot, vector, node)
    for node in range(node_count - 1, -1, -1):
        fill_lanes(scratch, 0, 0)
        for slot in range(plan.start[node], plan.start[node + 1]):
            add_product(scratch, 0, slots, slot, vector, plan.node[slot])
        if node >= column_count:
            add_product(vector, node, scratch, 0, weights, node)
        else:
            _copy_lanes(vector, node, scratch, 0)


@inlined
def invert_selected(plan: Plan, slots: np.ndarray, weights: np.ndarray, inverse: np.ndarray) -> None:
    """Takahashi's recurrence for the inverse at the slots. A column's own slot gets its leverage instead."""
    column_count = len(weights) - len(plan.row)
    for node in range(len(weights) - 1, -1, -1):
        end = plan.start[node + 1]
        fill_lanes(inverse, node, -1 if node >= column_count else 0)
        for first in range(plan.start[node], end):
            fill_lanes(inverse, first, 0)
        for first in range(plan.start[node], end):
            own = plan.node[first]
            add_product(inverse, first, inverse, own, slots, first)
            slot = plan.start[own] - 1
            for second in range(first + 1, end):
                slot = _find_slot(plan, slot + 1, own, plan.node[np.uint64(second)])
                add_product(inverse, first, inverse, slot, slots, second)
                add_product(inverse, second, inverse, slot, slots, first)
            set_product(inverse, first, inverse, first, weights, node)
            add_product(inverse, node, inverse, first, slots, first)
        if node >= column_count:
            set_product(inverse, node, inverse, node, weights, node)
