"""The dual simplex method in exact arithmetic, for integer data with a totally unimodular matrix.

Every entry of the tableau is then 0, 1 or -1, so nothing but the reduced scores is rounded. The method gives up on any
other entry. It proves its answer optimal with bounds on the rounding of the duals, which are 0 where sums are exact.
"""

import math
from typing import NamedTuple

import numpy as np

from glinsat._basis import (
    Basis,
    Columns,
    allocate_basis,
    as_signed,
    estimate_row_count,
    get_row,
    list_nonzeros,
    list_rows,
    pivot,
    reset_basis,
    transform_column,
)
from glinsat._symbolic.compiled import compiled, inlined

_INFINITY = 2.0**31  # stands for an infinite bound, so that every sum is exact; an answer that reaches it is discarded
_NEAR_INTEGER = 2.0**-40  # relative; a limit this far below an integer may be meant as that integer
_ITERATIONS_PER_ROW = 20  # several times the usual count, so only cycling reaches it


class Batch(NamedTuple):
    """Maximise `scores . x` with `A x = rhs`. The last columns are an identity, for the rows' own slacks."""

    scores: np.ndarray  # without those columns, like `lower`, `upper` and `is_integer`
    values: np.ndarray
    rhs: np.ndarray
    lower: np.ndarray
    upper: np.ndarray
    is_integer: np.ndarray
    inequality_count: int


class State(NamedTuple):
    lower: np.ndarray
    upper: np.ndarray
    x: np.ndarray  # of the nonbasic columns
    reduced: np.ndarray
    side: np.ndarray  # 1 at the lower bound, -1 at the upper one, and 0 for a basic or fixed column
    tableau_row: np.ndarray  # all 0 between iterations
    ratios: np.ndarray
    touched: np.ndarray
    candidates: np.ndarray
    rhs: np.ndarray
    basic_x: np.ndarray
    basic_lower: np.ndarray
    basic_upper: np.ndarray
    basic: np.ndarray
    basis: Basis


@compiled
def solve_unimodular(
    columns: Columns, rows: Columns, batch: Batch, x: np.ndarray, is_proved: np.ndarray, start: int, stop: int
) -> None:
    """Writes the point of each further sample that it proves optimal. `rows` is the pattern of the transpose."""
    n, m = len(columns.start) - 1, len(rows.start) - 1
    by_column, by_row, indices = np.zeros((7, n)), np.empty((4, m)), np.empty((3, len(rows.row) + 1), np.uint32)
    state = State(
        by_column[0], by_column[1], by_column[2], by_column[3], by_column[4], by_column[5], by_column[6], indices[0],
        indices[1], by_row[0], by_row[1], by_row[2], by_row[3], indices[2, :m], allocate_basis(m),
    )  # fmt: skip
    for sample in range(start, stop):
        values, scores = get_row(batch.values, sample), batch.scores[sample]
        is_usable = not is_proved[sample] and _load_sample(columns, rows, batch, sample, state)
        if is_usable and _iterate(columns, rows, values, state, batch.inequality_count):
            is_proved[sample] = _is_feasible(columns, values, state) and _is_optimal(columns, values, scores, state)
            for column in range(x.shape[1]):
                x[sample, column] = state.x[column] + 0.0


@inlined
def _round_down(limit: float, is_integer: bool) -> float:
    """An integer limit that admits the same points, or NaN if there is none for certain."""
    whole = np.floor(limit)
    if whole == limit or (is_integer and whole == np.floor(limit + _NEAR_INTEGER * abs(limit))):
        return min(whole, _INFINITY)
    return math.nan


@inlined
def _load_sample(columns: Columns, rows: Columns, batch: Batch, sample: int, state: State) -> bool:
    """Starts with each variable at its best bound. Returns False for data that the method cannot take."""
    values, is_integer, count = get_row(batch.values, sample), batch.is_integer, batch.scores.shape[1]
    given_lower, given_upper, is_usable = get_row(batch.lower, sample), get_row(batch.upper, sample), True
    reset_basis(state.basis)
    for row, rhs in enumerate(get_row(batch.rhs, sample)):
        can_round, is_inequality = rhs != np.floor(rhs), row < batch.inequality_count
        for index in range(rows.start[row], rows.start[row + 1] if can_round else np.uint32(0)):
            can_round &= is_inequality and (rows.row[index] >= count or is_integer[rows.row[index]])
        state.rhs[row] = state.basic_x[row] = 0.0 if rhs == math.inf else _round_down(rhs, can_round)
        is_usable &= abs(state.rhs[row]) < _INFINITY
        slack = state.basic[row] = count + row
        state.basic_lower[row] = state.lower[slack] = -_INFINITY if rhs == math.inf else 0.0
        state.basic_upper[row] = state.upper[slack] = _INFINITY if is_inequality else 0.0
        state.x[slack] = state.side[slack] = state.reduced[slack] = 0.0
    for value in values:
        is_usable &= value == 0.0 or abs(value) == 1.0
    for column, score in enumerate(batch.scores[sample]):
        lower = -_round_down(-given_lower[column], is_integer[column])
        upper = _round_down(given_upper[column], is_integer[column])
        is_usable &= lower <= upper and (score == score or lower == upper)
        if math.isinf(score):
            is_usable &= given_upper[column] == upper if score > 0.0 else given_lower[column] == lower
            lower = upper = upper if score > 0.0 else lower
        is_high = score > 0.0 or (score == 0.0 and lower == -_INFINITY)
        state.lower[column], state.upper[column], state.x[column] = lower, upper, upper if is_high else lower
        state.side[column] = 0.0 if lower == upper else -1.0 if is_high else 1.0
        state.reduced[column] = score if lower < upper else 0.0
        for index in range(columns.start[column], columns.start[column + 1]):
            state.basic_x[columns.row[index]] -= values[columns.entry[index]] * state.x[column]
    return is_usable


@inlined
def _flip_column(columns: Columns, values: np.ndarray, state: State, column: int) -> None:
    """Moves it to its other bound."""
    basis, change = state.basis, state.side[column] * (state.upper[column] - state.lower[column])
    state.x[column] += change
    state.side[column] *= -1.0
    for index in range(columns.start[column], columns.start[column + 1]):
        row, amount = columns.row[index], change * values[columns.entry[index]]
        for position in basis.support[: list_nonzeros(basis.inverse[row], basis.row_bits[row], basis.support)]:
            state.basic_x[position] -= amount * basis.inverse[row, position]


@inlined
def _choose_leaving(state: State, cursor: int) -> tuple[int, float]:
    """The position and its violation, by the steepest edge. It starts at `cursor`, and takes any that has one row."""
    leaving, violation, best = 0, 0.0, 0.0
    for offset in range(len(state.basic)):
        position = np.uint64(cursor + offset - len(state.basic) * (cursor + offset >= len(state.basic)))
        value = state.basic_x[position]
        own = max(value - state.basic_upper[position], state.basic_lower[position] - value)
        if own > 0.0:
            squared_norm = estimate_row_count(state.basis, position)
            if own * own > best * squared_norm:
                leaving, violation, best = as_signed(position), own, own * own / squared_norm
            if squared_norm == 1:
                break
    return leaving, violation


@inlined
def _iterate(columns: Columns, rows: Columns, values: np.ndarray, state: State, leaving: int) -> bool:
    """Returns whether it reached a feasible basis. The equalities, which start at `leaving`, go first."""
    for _ in range(_ITERATIONS_PER_ROW * (len(state.basic) + 1)):
        leaving, violation = _choose_leaving(state, leaving)
        if violation == 0.0:
            return True
        sign = 1.0 if state.basic_x[leaving] > state.basic_upper[leaving] else -1.0
        touched_count = _compute_tableau_row(rows, values, state, leaving, sign)
        entering = _choose_entering(columns, values, state, touched_count, violation)
        step = state.reduced[entering] * state.side[entering]
        for index in range(touched_count):
            column = state.touched[index]
            state.reduced[column] -= step * state.tableau_row[column]
            state.tableau_row[column] = 0.0
        if entering < 0 or not _exchange(columns, values, state, leaving, entering, sign):
            break
    return False


@inlined
def _compute_tableau_row(rows: Columns, values: np.ndarray, state: State, position: int, sign: float) -> int:
    """Times `sign`. It lists in `touched` each column that has an entry, perhaps twice, and returns their count."""
    count = np.uint64(0)
    for row in state.basis.rows[: list_rows(state.basis, position)]:
        factor = sign * state.basis.inverse[row, position]
        for index in range(rows.start[row], rows.start[row + 1]):
            column = state.touched[count] = rows.row[index]
            count += np.uint64(state.tableau_row[column] == 0.0)
            state.tableau_row[column] += factor * values[rows.entry[index]]
    return as_signed(count)


@inlined
def _choose_entering(columns: Columns, values: np.ndarray, state: State, touched_count: int, violation: float) -> int:
    """The long-step ratio test: columns move to their other bound while that leaves a violation. -1 if all do."""
    count, ratios, candidates = np.uint64(0), state.ratios, state.candidates
    for index in range(touched_count):
        column = state.touched[index]
        candidates[count], ratios[count] = column, abs(state.reduced[column])
        count += np.uint64(state.tableau_row[column] * state.side[column] > 0.0 and count + 1 < len(ratios))
    for is_heap, size in enumerate(range(as_signed(count), 0, -1)):
        if is_heap == 1:
            for root in range(size // 2 - 1, 0, -1):
                _sift_down(ratios, candidates, root, size)
        best = 0
        if is_heap:
            _sift_down(ratios, candidates, 0, size)
        else:  # the first is usually the last, and a scan is quicker than a heap
            min_ratio = ratios[0]
            for index in range(size):
                best, min_ratio = (index, ratios[index]) if ratios[index] < min_ratio else (best, min_ratio)
        column = candidates[best]
        candidates[best], ratios[best] = candidates[size - 1], ratios[size - 1]
        if state.tableau_row[column] * state.side[column] > 0.0:  # it may have been listed twice
            violation -= state.upper[column] - state.lower[column]
            if violation <= 0.0:
                return as_signed(column)
            _flip_column(columns, values, state, column)
    return -1


@inlined
def _sift_down(keys: np.ndarray, items: np.ndarray, root: int, size: int) -> None:
    key, item = keys[root], items[root]
    while 2 * root + 1 < size:
        child = np.uint64(2 * root + 1)
        child += np.uint64(2 * root + 2 < size and keys[child + np.uint64(1)] < keys[child])
        if key <= keys[child]:
            break
        keys[np.uint64(root)], items[np.uint64(root)], root = keys[child], items[child], as_signed(child)
    keys[root], items[root] = key, item


@inlined
def _exchange(columns: Columns, values: np.ndarray, state: State, position: int, entering: int, sign: float) -> bool:
    """The leaving column goes to the bound that it violated. Returns False if the tableau is not unimodular."""
    basis, leaving, is_unimodular = state.basis, state.basic[position], True
    count, bound = (
        transform_column(basis, columns, values, entering),
        (state.upper if sign > 0.0 else state.lower)[leaving],
    )
    change = (state.basic_x[position] - bound) * basis.column[position]
    for other in basis.support[:count]:
        is_unimodular &= abs(basis.column[other]) == 1.0
        state.basic_x[other] -= change * basis.column[other]
    if not (is_unimodular and basis.column[position]):
        return False
    pivot(basis, position, count)
    state.basic_x[position], state.x[leaving] = state.x[entering] + change, bound
    state.side[entering], state.side[leaving] = 0.0, -sign if state.lower[leaving] < state.upper[leaving] else 0.0
    state.basic[position] = entering
    state.basic_lower[position], state.basic_upper[position] = state.lower[entering], state.upper[entering]
    return True


@inlined
def _is_feasible(columns: Columns, values: np.ndarray, state: State) -> bool:
    """Completes `x`, and checks it afresh."""
    is_feasible = True
    for position, column in enumerate(state.basic):
        state.x[column] = state.basic_x[position]
    for column, x in enumerate(state.x):
        is_feasible &= state.lower[column] <= x <= state.upper[column] and abs(x) < _INFINITY
        for index in range(columns.start[column], columns.start[column + 1] if x else np.uint32(0)):
            state.rhs[columns.row[index]] -= values[columns.entry[index]] * x
    for residual in state.rhs:
        is_feasible &= residual == 0.0
    return is_feasible


@inlined
def _add_exactly(total: float, error: float, term: float) -> tuple[float, float]:
    """The sum, and `error` plus that sum's own rounding (Knuth's TwoSum)."""
    result = total + term
    part = result - total
    return result, error + abs((total - (result - part)) + (term - part))


@inlined
def _is_optimal(columns: Columns, values: np.ndarray, scores: np.ndarray, state: State) -> bool:
    """Whether, for the basis's exact duals, each nonbasic column's reduced score points to its bound."""
    basis, duals, errors, is_optimal = state.basis, state.basic_lower, state.basic_upper, True
    for row in range(len(duals)):
        dual = error = 0.0
        for position in basis.support[: list_nonzeros(basis.inverse[row], basis.row_bits[row], basis.support)]:
            factor, column = basis.inverse[row, position], state.basic[position]
            dual, error = _add_exactly(dual, error, factor * scores[column] if column < len(scores) else 0.0)
            is_optimal &= abs(factor) == 1.0
        duals[row], errors[row] = dual, error
    for column, side in enumerate(state.side):
        if side != 0.0:
            reduced, error = np.float64(scores[column]) if column < len(scores) else 0.0, 0.0
            for index in range(columns.start[column], columns.start[column + 1]):
                row, value = columns.row[index], values[columns.entry[index]]
                reduced, error = _add_exactly(reduced, error + abs(value) * errors[row], -value * duals[row])
            is_optimal &= side * reduced + 2.0 * error <= 0.0  # twice, for the rounding of `error` itself
    return is_optimal
