"""The closed form of `"shannon"` on a matrix that has only row sums: a softmax of each row. Sums are in float64."""

from typing import Any

from glinsat._solver import constants
from glinsat._solver.faults import is_finite, is_nan, is_positive
from glinsat._solver.primitives import INFINITY, NAN, Value, exp, log, maximum, minimum, where
from glinsat._solver.sweep import Sweep


def softmax(engine: Any) -> None:
    """`x_ij = u_i exp(theta c_ij)`."""
    sweep = Sweep(engine)
    for arrays in sweep.iterate_problems():
        theta, sweep.iteration_count[0], sweep.violation[0] = sweep.read_theta(arrays["theta"]), 0.0, 0.0
        sweep.is_solved[0] = is_positive(theta) & (constants.FEW_ROUNDINGS * sweep.epsilon <= sweep.tol)
        for i, row in sweep.iterate_rows():
            _solve_row(sweep, arrays, theta, i, row)
        sweep.write_margins(arrays["dual"], sweep.vectors.row_term, sweep.vectors.column_term)


def softmax_derivative(engine: Any) -> None:
    """`step_ij = weight_ij (direction_ij - u_i)`."""
    sweep = Sweep(engine)
    for arrays in sweep.iterate_derivatives():
        sweep.read_margins(arrays["target"], 0.0)
        sweep.is_solved[0], sweep.iteration_count[0] = True, 0.0
        for i, _ in sweep.iterate_rows():
            _differentiate_row(sweep, arrays, i)
        sweep.write_margins(arrays["multiplier"], sweep.vectors.row_factor, sweep.vectors.column_factor)


def _solve_row(sweep: Sweep, arrays: dict[str, Any], theta: Value, i: Value, row: Any) -> None:
    engine, rhs, cap = sweep.engine, sweep.vectors.row_rhs.at[i], sweep.engine.precision.huge
    scores, x, reduced, weight = sweep.view_matrices(arrays, "scores", "x", "reduced", "weight")
    scores += i * sweep.grid.column_count
    shift = sweep.reduce(lambda j: sweep.load(scores, j, -INFINITY), maximum, -INFINITY)
    total = engine.variable(engine.double(0.0, sweep.lane_count))
    for j in sweep.iterate_lanes():
        z = theta * (sweep.load(scores, j, -INFINITY) - shift)
        row[j] = value = where(is_nan(z), NAN, exp(z))
        total[0] += value
    exact_factor, inverse_theta = rhs / engine.reduce_lanes(total[0]), 1.0 / theta
    factor, exponent = engine.working(exact_factor), engine.working(log(exact_factor))
    total[0] = 0.0
    for j in sweep.iterate_lanes():
        value = minimum(factor * row[j], rhs)  # which the upper bound may equal
        z = maximum(theta * (sweep.load(scores, j, 0.0) - shift) + exponent, -cap)
        for array, result in ((x, value), (reduced, z * inverse_theta), (weight, theta * value)):
            sweep.store(array, i, j, result)
        total[0] += value
    sweep.vectors.row_term.at[i] = exponent * inverse_theta - shift
    sweep.violation[0] = maximum(sweep.violation[0], abs(engine.reduce_lanes(total[0]) - rhs) / (factor + rhs))
    sweep.is_solved[0] &= (minimum(factor, theta * factor) > engine.precision.tiny) & (theta * rhs < cap)


def _differentiate_row(sweep: Sweep, arrays: dict[str, Any], i: Value) -> None:
    """It subtracts the heaviest entry's direction first. Otherwise that entry's tiny step would be lost in rounding."""
    engine = sweep.engine
    *inputs, steps = sweep.view_matrices(arrays, "weight", "direction", "step")
    weights, directions = (matrix + i * sweep.grid.column_count for matrix in inputs)
    max_weight, its_direction = sweep.create_lanes(0.0), sweep.create_lanes(0.0)
    for j in sweep.iterate_lanes():
        weight = sweep.load(weights, j, 0.0)
        its_direction[0] = where(weight > max_weight[0], sweep.load(directions, j, 0.0), its_direction[0])
        max_weight[0] = maximum(max_weight[0], weight)
    is_heaviest = max_weight[0] == engine.reduce_lanes(max_weight[0], maximum)
    shift = engine.reduce_lanes(where(is_heaviest, its_direction[0], -INFINITY), maximum)
    weight_sum, term_sum = (engine.variable(engine.double(0.0, sweep.lane_count)) for _ in range(2))
    for j in sweep.iterate_lanes():
        weight = sweep.load(weights, j, 0.0)
        weight_sum[0] += where(weight >= 0.0, weight, NAN)
        term_sum[0] += where(weight == 0.0, 0.0, weight * (sweep.load(directions, j, 0.0) - shift))
    term = engine.reduce_lanes(term_sum[0]) - sweep.vectors.row_rhs.at[i]
    mean = engine.working(term / engine.reduce_lanes(weight_sum[0]))
    for j in sweep.iterate_lanes():
        weight = sweep.load(weights, j, 0.0)
        sweep.store(steps, i, j, where(weight > 0.0, weight * (sweep.load(directions, j, 0.0) - shift - mean), 0.0))
    sweep.vectors.row_factor.at[i] = shift + mean
    sweep.is_solved[0] &= is_finite(mean)
