"""Joins the fields of two sets. The columns are the scored variables, then each side's auxiliary ones in turn."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from glinsat._arrays import Array, get_namespace
from glinsat._entries import Entries, join, split_index, stack
from glinsat._problem.fields import (
    BOUNDS,
    MATRICES,
    PRICES,
    SIDES,
    as_array,
    as_entries,
    broadcast_last_axis,
    move_to_one_device,
)
from glinsat._problem.sources import Derived, Rows, map_leaves, recipe


class Operand(NamedTuple):
    """One side of `&`. `row_counts` has the number of rows of each right-hand side."""

    sources: dict[str, Any]
    tied: dict[str, Any]
    row_counts: dict[str, int]
    auxiliary: int


def join_sources(left: Operand, right: Operand, count: int | None) -> dict[str, Any]:
    first, second = _widen_matrices(left, count, 0, right.auxiliary), _widen_matrices(right, count, left.auxiliary, 0)
    both = first | second
    for matrix, side, price in zip(MATRICES, SIDES, PRICES):
        if matrix in first and matrix in second:
            row_counts = left.row_counts[side], right.row_counts[side]
            both[matrix] = Derived(_stack_matrices, (matrix, first[matrix], second[matrix]))
            for name in (side, price):
                if name in both:
                    both[name] = Derived(
                        _stack_rows, (row_counts, first.get(name, math.inf), second.get(name, math.inf))
                    )
    return both | {name: _join_bound(name, left, right, first[name], second[name], count) for name in BOUNDS}


def join_ties(left: Operand, right: Operand, count: int | None) -> dict[str, Any]:
    """The bounds that follow a right-hand side, with the right operand's rows counted from below the left one's."""

    def shift_rows(leaf: Any) -> Any:
        if not isinstance(leaf, Rows):
            return leaf
        above = left.row_counts.get(leaf.side, 0)
        return Rows(leaf.side, leaf.start + above, leaf.stop + above)

    first, second = left.sources | left.tied, right.sources | right.tied
    return {
        name: _join_bound(name, left, right, first[name], map_leaves(second[name], shift_rows), count)
        for name in left.tied | right.tied
    }


def _widen_matrices(operand: Operand, count: int | None, before: int, after: int) -> dict[str, Any]:
    return {
        name: Derived(_widen, (name, count, before, after, source)) if name in MATRICES and before + after else source
        for name, source in operand.sources.items()
    }


def _join_bound(name: str, left: Operand, right: Operand, first: Any, second: Any, count: int | None) -> Derived:
    if left.auxiliary or right.auxiliary:
        return Derived(_take_tighter_and_own, (name, count, (left.auxiliary, right.auxiliary), first, second))
    return Derived(_take_tighter, (name, first, second))


@recipe("widen")
def _widen(name: str, count: int, before: int, after: int, matrix: Any) -> Entries:
    """Puts empty columns before and after the matrix's auxiliary ones."""
    block = as_entries(name, matrix)
    row, column = split_index(block.pattern)
    index = get_namespace(row).stack([row, column + before * (column >= count)])
    return Entries(block.values, index, block.row_count, block.column_count + before + after)


@recipe("stack_matrices")
def _stack_matrices(name: str, *matrices: Any) -> Entries:
    return stack(*move_to_one_device([as_entries(name, matrix) for matrix in matrices]))


@recipe("stack_rows")
def _stack_rows(row_counts: Sequence[int], *sides: Any) -> Array:
    return join(list(map(broadcast_last_axis, move_to_one_device([as_array("b", side) for side in sides]), row_counts)))


@recipe("tighter")
def _take_tighter(name: str, *bounds: Any) -> Array:
    first, second = move_to_one_device([as_array(name, bound) for bound in bounds])
    xp = get_namespace(first, second)
    return xp.maximum(first, second) if name == "lower" else xp.minimum(first, second)


@recipe("tighter_and_own")
def _take_tighter_and_own(name: str, count: int, auxiliaries: Sequence[int], *bounds: Any) -> Array:
    full = move_to_one_device(
        [broadcast_last_axis(as_array(name, bound), count + own) for bound, own in zip(bounds, auxiliaries)]
    )
    return join([_take_tighter(name, *(bound[..., :count] for bound in full)), *(bound[..., count:] for bound in full)])
