"""Evaluates a term for the samples whose weights underflow, or are too far apart for a factor.

It takes the basis `B` of the columns with the largest weights, and the tableau `T = B^-1 A`. A column then has entries
only beside larger weights, so `K = D_B^-1 T D T'` is well conditioned whatever they are (Vavasis and Ye). Each row of
the tableau equates two sums of distances to bounds, and Newton's method equates their logarithms.
"""

import math
from typing import NamedTuple

import numpy as np

from glinsat._basis import (
    Basis,
    Columns,
    allocate_basis,
    as_signed,
    get_row,
    list_rows,
    pivot,
    reset_basis,
    transform_column,
)
from glinsat._sampling.terms import BINARY, GAUSSIAN, SUM_ERROR, Problem, Term
from glinsat._symbolic.compiled import compiled, inlined

_MAX_ITERATIONS = 200
_NEGLIGIBLE = -40.0  # the logarithm of a ratio below float64's rounding
_MAX_EXPONENT = 600.0  # keeps a gradient that overflows from making NaN of the others


class Tableau(NamedTuple):
    """The first four have an element for each column, and the next four for each position in the basis."""

    log_weight: np.ndarray  # -inf for a fixed column
    log_distance: np.ndarray  # from the nearer bound
    sign: np.ndarray  # of that distance in `x`
    step: np.ndarray
    basic_log_weight: np.ndarray  # -inf where the rank leaves a position empty
    rhs: np.ndarray  # what the distances must sum to
    dense: np.ndarray
    solution: np.ndarray
    log_sums: np.ndarray  # (2, position): of the positive and the negative terms
    sums: np.ndarray
    basis: Basis
    matrix: np.ndarray
    length: np.ndarray  # the count of each column's nonzeros, which come first in its row of `position` and `entry`
    position: np.ndarray
    entry: np.ndarray


@compiled
def evaluate_in_basis(
    columns: Columns, kind: int, problem: Problem, tol: float, term: Term, start: int, stop: int
) -> None:
    """Starts from `term.reduced`, which becomes infinite for a column that the rows force to a bound."""
    n, m = term.reduced.shape[1], term.dual_step.shape[1]
    by_column, by_row, sides, matrix = np.empty((4, n)), np.empty((4, m)), np.empty((2, 2, m)), np.empty((m, m))
    tableau = Tableau(
        by_column[0], by_column[1], by_column[2], by_column[3], by_row[0], by_row[1], by_row[2], by_row[3], sides[0],
        sides[1], allocate_basis(m), matrix, np.empty(n, np.int64), np.empty((n, m), np.uint32), np.empty((n, m)),
    )  # fmt: skip
    for sample in range(start, stop):
        term.is_accurate[sample] = False
        for _ in range(_MAX_ITERATIONS):
            _measure_columns(kind, problem, term.reduced[sample], sample, tableau)
            log_det = _build_tableau(columns, problem, sample, np.argsort(-tableau.log_weight), tableau)
            if kind == GAUSSIAN or term.is_accurate[sample]:
                _store_term(columns, kind, problem, term, sample, log_det, tableau)
                break
            if _sum_sides(columns, problem, term.reduced[sample], sample, tableau):
                term.is_accurate[sample] = _take_step(problem, tol, term, sample, tableau)


@inlined
def _measure_columns(kind: int, problem: Problem, reduced: np.ndarray, sample: int, tableau: Tableau) -> None:
    widths, gains = get_row(problem.width, sample), get_row(problem.gain, sample)
    for column, width in enumerate(widths):
        z = gains[column] * reduced[column] if width > 0.0 else -math.inf
        exponent = -abs(z) if kind == BINARY else z if kind != GAUSSIAN or width == 0.0 else 0.0
        log_factor = -math.log1p(math.exp(exponent)) if kind == BINARY and exponent > _NEGLIGIBLE else 0.0
        tableau.sign[column] = -1.0 if kind == BINARY and z > 0.0 else 1.0
        tableau.log_distance[column] = math.log(width) + exponent + log_factor
        tableau.log_weight[column] = tableau.log_distance[column] + math.log(gains[column]) + log_factor


@inlined
def _build_tableau(columns: Columns, problem: Problem, sample: int, order: np.ndarray, tableau: Tableau) -> float:
    """Returns `log det(B B')`. A later pivot leaves the earlier columns as they are."""
    values, dense, log_det = get_row(problem.values, sample), tableau.basis.column, 0.0
    reset_basis(tableau.basis)
    for row, is_used in enumerate(get_row(problem.is_row_used, sample)):
        tableau.basis.inverse[row, row], tableau.basic_log_weight[row] = is_used, -math.inf
    for column in order:
        support, count, best, largest = tableau.position[column], 0, 0, 0.0
        if tableau.log_weight[column] > -math.inf:
            count = transform_column(tableau.basis, columns, values, column)
        for index, position in enumerate(tableau.basis.support[:count]):
            support[index], tableau.entry[column, index] = position, dense[position]
            if tableau.basic_log_weight[position] == -math.inf and abs(dense[position]) > largest:
                best, largest = as_signed(position), abs(dense[position])
        if largest > 0.0:
            pivot(tableau.basis, best, count)
            tableau.basic_log_weight[best], log_det = tableau.log_weight[column], log_det + 2.0 * math.log(largest)
            support[0], tableau.entry[column, 0], count = best, 1.0, 1
        tableau.length[column] = count
    return log_det


@inlined
def _sum_sides(columns: Columns, problem: Problem, reduced: np.ndarray, sample: int, tableau: Tableau) -> bool:
    """Returns False if a row has terms of one sign that sum to 0, after fixing those columns at their bounds."""
    values, residual, error = get_row(problem.values, sample), tableau.dense, tableau.solution
    lower, upper = get_row(problem.lower, sample), get_row(problem.upper, sample)
    for row in range(len(residual)):
        residual[row] = get_row(problem.rhs, sample)[row]
        error[row] = get_row(problem.rhs_error, sample)[row]
    for column, sign in enumerate(tableau.sign):
        for index in range(columns.start[column], columns.start[column + 1]):
            part = values[columns.entry[index]] * (upper[column] if sign < 0.0 else lower[column])
            residual[columns.row[index]] -= part
            error[columns.row[index]] += SUM_ERROR * abs(part)
    log_sums, sums = tableau.log_sums, tableau.sums
    log_sums[:], sums[:] = -math.inf, 0.0
    for position in range(len(residual)):
        total, bound = 0.0, 0.0
        for row in tableau.basis.rows[: list_rows(tableau.basis, position)]:
            total += tableau.basis.inverse[row, position] * residual[row]
            bound += abs(tableau.basis.inverse[row, position]) * error[row]
        if abs(total) > bound:
            _add_term(log_sums, sums, position, -total, 0.0)
    for column, count in enumerate(tableau.length):
        for index in range(count):
            coefficient = tableau.entry[column, index] * tableau.sign[column]
            _add_term(log_sums, sums, tableau.position[column, index], coefficient, tableau.log_distance[column])
    is_interior = True
    for column, count in enumerate(tableau.length):
        for position in tableau.position[column, :count]:
            if sums[0, position] == 0.0 or sums[1, position] == 0.0:
                reduced[column], is_interior = -tableau.sign[column] * math.inf, False
    for side in range(2):
        for position in range(len(residual)):
            log_sums[side, position] += math.log(sums[side, position])
    return is_interior


@inlined
def _add_term(log_sums: np.ndarray, sums: np.ndarray, position: int, coefficient: float, exponent: float) -> None:
    """Each side's total is `sums * exp(log_sums)`."""
    side = 1 if coefficient < 0.0 else 0
    excess = exponent - log_sums[side, position]
    if excess > 0.0:
        sums[side, position] = sums[side, position] * math.exp(-excess) + abs(coefficient)
        log_sums[side, position] = exponent
    elif excess > 2.0 * _NEGLIGIBLE:
        sums[side, position] += abs(coefficient) * math.exp(excess)


@inlined
def _invert_matrix(tableau: Tableau) -> None:
    """Of `T D T'`, with each term of a row divided by the total of its side. Gauss-Jordan, in place."""
    matrix, positions, entries = tableau.matrix, tableau.position, tableau.entry
    matrix[:] = 0.0
    for column, count in enumerate(tableau.length):
        for index in range(count):
            position, entry = positions[column, index], entries[column, index]
            side = 1 if entry * tableau.sign[column] < 0.0 else 0
            exponent = tableau.log_weight[column] - tableau.log_sums[side, position]
            if exponent > 2.0 * _NEGLIGIBLE:
                factor = entry * math.exp(exponent)
                for other in range(count):
                    matrix[position, positions[column, other]] += factor * entries[column, other]
    for position, own in enumerate(matrix):
        tableau.dense[position] = divisor = own[position] if own[position] != 0.0 else 1.0
        own[position] = 1.0
        for index in range(len(own)):
            own[index] /= divisor
        for row, other in enumerate(matrix):
            factor = other[position]
            if row != position and factor != 0.0:
                other[position] = 0.0
                for index in range(len(own)):
                    other[index] -= factor * own[index]


@inlined
def _multiply(matrix: np.ndarray, vector: np.ndarray, result: np.ndarray) -> None:
    for row in range(len(matrix)):
        total = 0.0
        for index in range(len(vector)):
            total += matrix[row, index] * vector[index]
        result[row] = total


@inlined
def _dot_column(tableau: Tableau, column: int, vector: np.ndarray) -> float:
    total = 0.0
    for index in range(tableau.length[column]):
        total += tableau.entry[column, index] * vector[tableau.position[column, index]]
    return total


@inlined
def _take_step(problem: Problem, tol: float, term: Term, sample: int, tableau: Tableau) -> bool:
    """Returns whether it was within `tol`. No column goes much over halfway to the middle of its box."""
    gains, reduced = get_row(problem.gain, sample), term.reduced[sample]
    _invert_matrix(tableau)
    scale = 0.0
    for position, log_weight in enumerate(tableau.basic_log_weight):
        is_used = log_weight > -math.inf
        tableau.rhs[position] = tableau.log_sums[1, position] - tableau.log_sums[0, position] if is_used else 0.0
        scale = max(scale, abs(log_weight) if is_used else 0.0)
    _multiply(tableau.matrix, tableau.rhs, tableau.solution)
    length, is_converged = 1.0, True
    for column, gain in enumerate(gains):
        tableau.step[column] = _dot_column(tableau, column, tableau.solution)
        change, z = gain * tableau.step[column], gain * reduced[column]
        is_converged &= abs(change) <= tol + SUM_ERROR * scale * len(tableau.rhs)
        if change * tableau.sign[column] > 0.0:
            length = min(length, (2.0 + 0.5 * abs(z)) / abs(change))
    for column in range(len(gains)):
        reduced[column] += length * tableau.step[column]
    _multiply(tableau.basis.inverse, tableau.solution, tableau.dense)
    for row, change in enumerate(tableau.dense):
        term.dual_step[sample, row] += length * change
    return is_converged


@inlined
def _store_term(
    columns: Columns, kind: int, problem: Problem, term: Term, sample: int, total: float, tableau: Tableau
) -> None:
    gains, reduced = get_row(problem.gain, sample), term.reduced[sample]
    widths, grad_scores = get_row(problem.width, sample), term.grad_scores[sample]
    for position, log_weight in enumerate(tableau.basic_log_weight):
        tableau.log_sums[0, position] = tableau.log_sums[1, position] = log_weight
    _invert_matrix(tableau)
    for position, log_weight in enumerate(tableau.basic_log_weight):
        total += math.log(tableau.dense[position]) + (log_weight if log_weight > -math.inf else 0.0)
    projected, pushed, duals = tableau.dense, tableau.rhs, tableau.solution
    pushed[:] = duals[:] = 0.0
    for is_second_pass in (False, True):  # the first sums `T h`, or the Gaussian's duals, and the second applies them
        for column, count in enumerate(tableau.length):
            projected[:] = 0.0  # `K^-1 D_B^-1 T D` in this column
            for index in range(count):
                position = tableau.position[column, index]
                exponent = tableau.log_weight[column] - tableau.basic_log_weight[position]
                if exponent > 4.0 * _NEGLIGIBLE:
                    factor = tableau.entry[column, index] * math.exp(exponent)
                    for row in range(len(projected)):
                        projected[row] += factor * tableau.matrix[row, position]
            if is_second_pass:
                for row in range(len(projected)):
                    grad_scores[column] -= projected[row] * pushed[row]
                reduced[column] += _dot_column(tableau, column, duals)
                if kind == GAUSSIAN and widths[column] > 0.0:
                    z = gains[column] * reduced[column]
                    total, grad_scores[column] = total + z * z, 2.0 * gains[column] * z
                    term.grad_log_weight[sample, column] += z * z
                continue
            term.grad_log_weight[sample, column] = grad = _dot_column(tableau, column, projected) - 1.0
            is_free, grad_scores[column] = tableau.log_weight[column] > -math.inf, 0.0
            if is_free:
                total -= tableau.log_weight[column]
                distance = math.exp(tableau.log_distance[column]) / widths[column]
                slope = tableau.sign[column] * (1.0 - 2.0 * distance) if kind == BINARY else 1.0 * (kind != GAUSSIAN)
                grad_scores[column] = grad * gains[column] * slope
            for index in range(count):
                pushed[tableau.position[column, index]] += tableau.entry[column, index] * grad_scores[column]
            for row in range(len(projected) if kind == GAUSSIAN and is_free else 0):
                duals[row] -= projected[row] * reduced[column]
            for index in range(columns.start[column], columns.start[column + 1]):
                _multiply(tableau.basis.inverse[columns.row[index] :][:1], projected, tableau.step)
                term.projection[sample, columns.entry[index]] = tableau.step[0]
    term.value[sample], term.is_accurate[sample] = total, True
    if kind == GAUSSIAN:
        _multiply(tableau.basis.inverse, duals, term.dual_step[sample])
    for position, log_weight in enumerate(tableau.basic_log_weight):
        pushed[position] *= math.exp(min(-log_weight, _MAX_EXPONENT))
    _multiply(tableau.matrix, pushed, duals)
    _multiply(tableau.basis.inverse, duals, term.grad_rhs[sample])
