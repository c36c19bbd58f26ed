"""A random vertex with a given expectation: a martingale along circuits, which a basis supplies.

Each variable that is between its bounds moves, with the basic ones that keep the rows, until one of them reaches a
bound. The direction is random, with probabilities that keep the mean. The variable is then basic or at a bound.
"""

import math
from typing import NamedTuple

import numpy as np

from glinsat._basis import (
    CANCELLATION,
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
from glinsat._symbolic.compiled import compiled, inlined

SAMPLED, OUTSIDE, UNBOUNDED = range(3)


class Polytope(NamedTuple):
    """A standard form. Each array is contiguous, with one row for each point or one for all."""

    values: np.ndarray
    rhs: np.ndarray
    lower: np.ndarray
    upper: np.ndarray


class Draws(NamedTuple):
    points: np.ndarray
    seeds: np.ndarray  # (point, draw)
    vertices: np.ndarray  # (point, draw, variable)
    status: np.ndarray  # of each point


class Walk(NamedTuple):
    start: np.ndarray  # the given point, with its slacks
    x: np.ndarray
    order: np.ndarray
    basic: np.ndarray  # the column at each position, or -1
    residual: np.ndarray
    row_scale: np.ndarray
    basis: Basis
    random_state: np.ndarray


@compiled
def sample_vertices(columns: Columns, polytope: Polytope, draws: Draws, tol: float, start: int, stop: int) -> None:
    """Makes that range of the draws."""
    n, m, (points, seeds, vertices, status) = polytope.lower.shape[1], polytope.rhs.shape[1], draws
    by_column, by_row, state = np.empty((2, n)), np.empty((2, m)), np.empty(1, np.uint64)
    order, basic = np.empty(n, np.uint32), np.empty(m, np.int64)
    walk = Walk(by_column[0], by_column[1], order, basic, by_row[0], by_row[1], allocate_basis(m), state)
    for draw in range(start, stop):
        point, index = divmod(draw, seeds.shape[1])
        values, rhs = get_row(polytope.values, point), get_row(polytope.rhs, point)
        own = Polytope(values, rhs, get_row(polytope.lower, point), get_row(polytope.upper, point))
        if (draw == start or index == 0) and not _load_point(columns, own, points[point], tol, walk):
            status[point] = OUTSIDE
        walk.random_state[0] = seeds[point, index]
        if status[point] == SAMPLED and not _walk_to_vertex(columns, own, walk):
            status[point] = UNBOUNDED
        if status[point] == SAMPLED:
            _solve_basic_variables(columns, own, walk)
            for column in range(points.shape[1]):
                vertices[point, index, column] = walk.x[column]


@inlined
def _load_point(columns: Columns, polytope: Polytope, point: np.ndarray, tol: float, walk: Walk) -> bool:
    """Returns whether it meets the bounds and the rows to `tol`, relative to its largest entry and to their terms."""
    values, rhs, lower, upper = polytope
    scale, is_inside = 0.0, True
    for value in point:
        scale = max(scale, abs(value))
    for column in range(len(walk.x)):
        walk.x[column] = min(max(point[column], lower[column]), upper[column]) if column < len(point) else 0.0
        if column < len(point):
            is_inside &= abs(walk.x[column] - point[column]) <= tol * scale and lower[column] <= upper[column]
    _compute_residual(columns, polytope, walk)
    for column in range(len(point)):
        width = upper[column] - lower[column]
        for index in range(columns.start[column], columns.start[column + 1]):
            row = columns.row[index]
            if rhs[row] == 0.0:  # its terms may all vanish
                size = max(scale, tol * width if width < math.inf else 0.0)
                walk.row_scale[row] += abs(values[columns.entry[index]]) * size
    for column in range(len(walk.x)):
        walk.start[column] = walk.x[column]
        if column >= len(point):  # a slack, with one entry
            row, value = columns.row[columns.start[column]], values[columns.entry[columns.start[column]]]
            walk.start[column] = max(walk.residual[row], 0.0) / value
            walk.residual[row] = min(walk.residual[row], 0.0)
    for row in range(len(rhs)):
        is_inside &= abs(walk.residual[row]) <= tol * walk.row_scale[row] and rhs[row] > -math.inf
    return is_inside


@inlined
def _compute_residual(columns: Columns, polytope: Polytope, walk: Walk) -> None:
    """An absent row's is 0."""
    for row, rhs in enumerate(polytope.rhs):
        walk.residual[row], walk.row_scale[row] = rhs, abs(rhs)
    for column, x in enumerate(walk.x):
        for index in range(columns.start[column], columns.start[column + 1] if x else np.uint32(0)):
            row, value = columns.row[index], polytope.values[columns.entry[index]]
            walk.residual[row] -= value * x
            walk.row_scale[row] += abs(value * x)
    for row, rhs in enumerate(polytope.rhs):
        if rhs == math.inf:
            walk.residual[row] = walk.row_scale[row] = 0.0


@inlined
def _draw_uniform(state: np.ndarray) -> float:
    """SplitMix64."""
    state[0] += np.uint64(0x9E3779B97F4A7C15)
    bits = (state[0] ^ (state[0] >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return as_signed((bits ^ (bits >> np.uint64(31))) >> np.uint64(11)) * 2.0**-53


@inlined
def _walk_to_vertex(columns: Columns, polytope: Polytope, walk: Walk) -> bool:
    """Returns False if a circuit is unbounded."""
    values, rhs, lower, upper = polytope
    x, basic, support, transformed = walk.x, walk.basic, walk.basis.support, walk.basis.column
    reset_basis(walk.basis)
    for row in range(len(rhs)):
        basic[row], walk.basis.inverse[row, row] = -1, rhs[row] < math.inf
    for column in range(len(x)):
        other = np.uint64(_draw_uniform(walk.random_state) * (column + 1))
        x[column], walk.order[column] = walk.start[column], walk.order[other]
        walk.order[other] = column
    for column in walk.order:
        if not lower[column] < x[column] < upper[column]:
            continue
        count = transform_column(walk.basis, columns, values, column)
        forward, backward, largest = upper[column] - x[column], x[column] - lower[column], 0.0
        leaving_forward = leaving_backward = empty = -1
        for index in range(count):
            position = support[index]
            other, rate = np.uint64(basic[position]), transformed[position]
            if basic[position] < 0:
                empty, largest = (as_signed(position), abs(rate)) if abs(rate) > largest else (empty, largest)
                continue
            down, up = (x[other] - lower[other]) / abs(rate), (upper[other] - x[other]) / abs(rate)
            own_forward, own_backward = (down, up) if rate > 0.0 else (up, down)
            if own_forward < forward:
                forward, leaving_forward = max(own_forward, 0.0), as_signed(position)
            if own_backward < backward:
                backward, leaving_backward = max(own_backward, 0.0), as_signed(position)
        leaving = empty
        if empty < 0:  # the column depends on the basis
            if forward + backward == math.inf:
                return False
            is_forward = _draw_uniform(walk.random_state) * (forward + backward) < backward
            step, leaving = (forward, leaving_forward) if is_forward else (-backward, leaving_backward)
            for index in range(count):
                x[np.uint64(basic[support[index]])] -= step * transformed[support[index]]
            x[column] += step
            bounded, is_up = as_signed(column), is_forward
            if leaving >= 0:
                bounded, is_up = basic[leaving], is_forward == (transformed[leaving] < 0.0)
            x[bounded] = upper[bounded] if is_up else lower[bounded]
        if leaving >= 0:
            pivot(walk.basis, leaving, count)
            basic[leaving] = column
    return True


@inlined
def _solve_basic_variables(columns: Columns, polytope: Polytope, walk: Walk) -> None:
    """From the rows, which removes the given point's residual. Within rounding of an integer, one becomes it."""
    for column in walk.basic:
        if column >= 0:
            walk.x[column] = 0.0
    _compute_residual(columns, polytope, walk)
    for position, column in enumerate(walk.basic):
        if column >= 0:
            value, error = 0.0, 0.0
            for row in walk.basis.rows[: list_rows(walk.basis, position)]:
                value += walk.basis.inverse[row, position] * walk.residual[row]
                error += abs(walk.basis.inverse[row, position]) * walk.row_scale[row]
            value = np.rint(value) if abs(np.rint(value) - value) <= CANCELLATION * error else value
            walk.x[column] = min(max(value, polytope.lower[column]), polytope.upper[column]) + 0.0
