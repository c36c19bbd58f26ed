"""Sinkhorn's method and its derivative, for `"shannon"` on a matrix with given row and column sums.

Both are block coordinate ascent on the dual: an iteration is one pass over the matrix, with no factor. That wins while
the scores are mild. The rate shows within a few iterations, and a sample that would be slow goes to the next stage.

After an iteration the rows hold, and each column has a residual `r`. Two bounds on the error follow. The correction is
a flow with no cycle, so no entry moves by more than `|r|_1 / 2`. And the iteration contracts by at least Doeblin's
coefficient, `sum_i min_j w_ij / w_j` for weights `w` with column sums `w_j`, which bounds the relative error.
"""

import functools
from typing import Any

from glinsat._solver.faults import is_nan, is_positive
from glinsat._solver.primitives import INFINITY, NAN, Value, exp, log, maximum, minimum, where
from glinsat._solver.sweep import Sweep


def matrix_scaling(engine: Any) -> None:
    """`x_ij = u_i exp(theta c_ij) v_j`."""
    for arrays in (sweep := Sweep(engine)).iterate_problems():
        _solve(sweep, arrays)


def matrix_scaling_derivative(engine: Any) -> None:
    """`step_ij = weight_ij (direction_ij - u_i - v_j)`."""
    for arrays in (sweep := Sweep(engine)).iterate_derivatives():
        _solve_derivative(sweep, arrays)


def _solve(sweep: Sweep, arrays: dict[str, Any]) -> None:
    engine, own = sweep.engine, sweep.vectors
    theta = sweep.read_theta(arrays["theta"])
    scores, x, reduced, weight = sweep.view_matrices(arrays, "scores", "x", "reduced", "weight")
    prefetched = reduced, scores + arrays["scores"].length  # the latter is the next sample's

    def read_score(offset: Value, j: Value) -> Value:
        return sweep.load(scores + offset, j, -INFINITY)

    def update_columns(j: Value) -> tuple[Value, Value]:
        ratio = where(sweep.is_inside(j), own.column_rhs[j] / (own.column_factor[j] * own.sums[j]), 1.0)
        own.next_factor[j] = own.column_factor[j] * ratio
        return ratio - 1.0, own.column_rhs[j]

    with engine.when(is_positive(theta) & sweep.is_mild(lambda *at: theta * read_score(*at))):
        for i, row in sweep.iterate_rows():
            read_row = functools.partial(read_score, i * sweep.grid.column_count)
            own.row_term.at[i] = shift = sweep.reduce(read_row, maximum, -INFINITY)
            for j in sweep.iterate_lanes():
                z = theta * (read_row(j) - shift)
                row[j] = where(is_nan(z), NAN, exp(z))
                for result in (x, weight):
                    result.prefetch(i * sweep.grid.column_count + j)
        for j in sweep.iterate_lanes():
            own.next_factor[j] = 1.0
        residual = sweep.iterate(lambda i, product: own.row_rhs.at[i] / product, update_columns, 1.0, prefetched)
        with engine.when(residual <= sweep.tol):
            sweep.is_solved[0], sweep.violation[0] = _store_solution(sweep, arrays, theta, residual), residual


def _solve_derivative(sweep: Sweep, arrays: dict[str, Any]) -> None:
    engine, own, length = sweep.engine, sweep.vectors, sweep.grid.column_count
    weights, directions, steps = sweep.view_matrices(arrays, "weight", "direction", "step")
    prefetched = steps, weights + arrays["weight"].length, directions + arrays["direction"].length

    def read_exponent(offset: Value, j: Value) -> Value:
        return where((weight := sweep.load(weights + offset, j, 0.0)) > 0.0, log(weight), -INFINITY)

    def update_columns(j: Value) -> tuple[Value, Value]:
        own.next_factor[j] = where(sweep.is_inside(j), (own.column_rhs[j] - own.sums[j]) / own.column_term[j], 0.0)
        return own.next_factor[j] - own.column_factor[j], own.column_term[j]

    sweep.read_margins(arrays["rhs"], 0.0)
    has_all_rows = sweep.find_margin_max(own.row_rhs, own.column_rhs) < INFINITY
    with engine.when(has_all_rows & sweep.is_mild(read_exponent)):
        sweep.read_margins(arrays["target"], 0.0)
        for j in sweep.iterate_lanes():
            own.column_rhs[j], own.column_term[j], own.next_factor[j] = -own.column_rhs[j], 0.0, 0.0
        magnitude = sweep.create_lanes(0.0)
        for i, row in sweep.iterate_rows():
            row_weight, row_term = sweep.create_lanes(0.0), sweep.create_lanes(0.0)
            for j in sweep.iterate_lanes():
                weight = sweep.load(weights + i * length, j, 0.0)
                row[j] = weight = where(weight >= 0.0, weight, NAN)
                term = where(weight == 0.0, 0.0, weight * sweep.load(directions + i * length, j, 0.0))
                own.column_term[j], own.column_rhs[j] = own.column_term[j] + weight, own.column_rhs[j] + term
                row_weight[0], row_term[0], magnitude[0] = (
                    row_weight[0] + weight,
                    row_term[0] + term,
                    magnitude[0] + abs(term),
                )
            own.row_term.at[i] = 1.0 / engine.reduce_lanes(row_weight[0])
            own.row_rhs.at[i] = engine.reduce_lanes(row_term[0]) - own.row_rhs.at[i]
        scale = engine.reduce_lanes(magnitude[0]) / sweep.reduce(own.column_term.__getitem__)
        residual = sweep.iterate(
            lambda i, product: (own.row_rhs.at[i] - product) * own.row_term.at[i], update_columns, scale, prefetched
        )
        with engine.when(residual <= sweep.tol * scale):
            max_step = sweep.create_lanes(0.0)
            for i, row, count_weight in sweep.iterate_weights(own.column_term):
                for j in sweep.iterate_lanes():
                    force = sweep.load(directions + i * length, j, 0.0) - own.row_factor.at[i] - own.column_factor[j]
                    sweep.store(steps, i, j, step := where(row[j] > 0.0, row[j] * force, 0.0))
                    max_step[0] = maximum(max_step[0], abs(step))
                    count_weight(j, row[j])
            sweep.write_margins(arrays["multiplier"], own.row_factor, own.column_factor)
            rounding = sweep.epsilon * sweep.find_margin_max(own.row_factor, own.column_factor)
            sweep.is_solved[0] = sweep.is_accurate(residual, rounding, engine.reduce_lanes(max_step[0], maximum))


def _store_solution(sweep: Sweep, arrays: dict[str, Any], theta: Value, residual: Value) -> Value:
    """Returns whether it is accurate."""
    engine, own, cap = sweep.engine, sweep.vectors, sweep.engine.precision.huge
    scores, x, reduced, weight = sweep.view_matrices(arrays, "scores", "x", "reduced", "weight")
    for j in sweep.iterate_lanes():
        own.column_term[j] = log(own.column_factor[j])
    for i in engine.range(0, sweep.grid.row_count, sweep.lane_count):
        own.next_factor[i] = where(is_positive(own.row_factor[i]), log(own.row_factor[i]), INFINITY)
    inverse_theta, max_exponent = 1.0 / theta, sweep.find_margin_max(own.next_factor, own.column_term)
    for i, row, count_weight in sweep.iterate_weights(own.column_rhs):
        offset = i * sweep.grid.column_count
        for j in sweep.iterate_lanes():
            value = own.row_factor.at[i] * row[j] * own.column_factor[j]
            value = minimum(value, minimum(own.column_rhs[j], own.row_rhs.at[i]))  # which the upper bound may equal
            z = theta * (sweep.load(scores + offset, j, 0.0) - own.row_term.at[i])
            z = maximum(z + (own.next_factor.at[i] + own.column_term[j]), -cap)
            for array, result in ((x, value), (reduced, z * inverse_theta), (weight, theta * value)):
                sweep.store(array, i, j, result)
            count_weight(j, value)
    for i in engine.range(0, sweep.grid.row_count, sweep.lane_count):
        own.next_factor[i] = own.next_factor[i] * inverse_theta - own.row_term[i]
    for j in sweep.iterate_lanes():
        own.column_term[j] *= inverse_theta
    sweep.write_margins(arrays["dual"], own.next_factor, own.column_term)
    return sweep.is_accurate(residual, sweep.epsilon * max_exponent, sweep.max_weight[0])
