"""Between the standard form's arrays and a sample's vectors, for a solve and for a derivative."""

from typing import Any

from glinsat._solver import constants
from glinsat._solver.active_set.protocol import LANES, Vector, VectorEngine
from glinsat._solver.primitives import INFINITY, NAN, Value, maximum, minimum, where
from glinsat._solver.results import masked_reduced_score


def _fill(engine: VectorEngine, vector: Vector, count: Value, value: float) -> None:
    for i in engine.range(0, count, LANES):
        vector[i] = value


def is_single(sample: Any, name: str) -> Value:
    return sample.open_array(name).item_size == 4


def needs_slacks(sample: Any) -> Value:
    """Whether a derivative's step includes theirs."""
    return sample.open_array("x").length > sample.shape.variable_count


def load_metric(tile: Any) -> None:
    """A derivative that is given no metric takes it from the weights, with any value where a bound is active."""
    engine, shape, reduction, weight = tile.engine, tile.shape, tile.reduction, tile.scratch.value
    _fill(engine, reduction.diagonal, shape.variable_count, 1.0)
    tile.open_array("diagonal").read(reduction.diagonal, 0, shape.variable_count)
    for value, position in tile.open_array("coupling").iterate_entries(shape.couplings, 0, shape.coupling_count):
        reduction.stacked.at[position] = value
    with engine.when(tile.shape.is_backward > 0):
        weight[shape.variable_count] = 0.0
        tile.open_array("weight").read(weight, 0, shape.variable_count)
        max_weight = engine.reduce(shape.variable_count, lambda j: weight[j], maximum)
        for j in engine.range(0, shape.variable_count, LANES):
            reduction.diagonal[j] = 1.0 / where(weight[j] > 0.0, weight[j], where(max_weight > 0.0, max_weight, 1.0))
            for i in engine.range(0, where(shape.coupling_count > 0, shape.variable_count, 0)):
                coupled = reduction.stacked + (i * shape.stride + shape.end)
                coupled[j] = where(minimum(weight[j], weight.at[i]) > 0.0, coupled[j], 0.0)


def load_matrix(tile: Any) -> None:
    starts, values = tile.engine.view_integers(tile.shape.entry_starts), tile.open_array("values")
    for i in tile.checked:
        for value, position in values.iterate_entries(tile.shape.entries, starts[i // LANES], starts[i // LANES + 1]):
            tile.reduction.stacked.at[position] = value


def load(sample: Any) -> Value:
    """Sets `gradient`, the limits and `theta`. Returns whether the method can serve the sample."""
    engine, shape, own, rhs = sample.engine, sample.shape, sample.own, sample.open_array("rhs")
    sample.open_array("scores").read(own.gradient, 0, shape.variable_count)
    rhs.read(own.upper + shape.unequal, 0, shape.inequality_count)
    with engine.when(sample.shape.is_backward == 0):
        sample.open_array("theta").read(own.numbers, 0, 1)
        sample.open_array("lower").read(own.lower, 0, shape.variable_count)
        sample.open_array("upper").read(own.upper, 0, shape.variable_count)
        for limit in (own.lower, own.upper):
            rhs.read(limit + shape.equal, shape.inequality_count, shape.equality_count)
    with engine.when(sample.shape.is_backward > 0):
        _load_derivative(sample)
    for j in engine.range(0, shape.variable_count, LANES):
        is_fixed = own.lower[j] == own.upper[j]
        own.target[j] = where(is_fixed, masked_reduced_score(own.gradient[j]), NAN)
        own.gradient[j] = where(is_fixed, 0.0, sample.numbers.theta * own.gradient[j])
    return sample.numbers.theta > 0.0


def _load_derivative(sample: Any) -> None:
    """Fixes the variables with active bounds. `theta` is 0 unless the weights are those of a projection in this metric.

    It leaves the slacks' weights in `base`.
    """
    engine, shape, own, reduction = sample.engine, sample.shape, sample.own, sample.tile.reduction
    count, slacks, weight = shape.variable_count, shape.inequality_count, own.high
    own.base[shape.equal - LANES] = INFINITY
    _fill(engine, weight, count, 0.0)
    _fill(engine, own.y + shape.unequal, where(sample.open_array("dual").length > 0, slacks, 0), 0.0)
    sample.open_array("weight").read(own.base + shape.unequal, count, slacks)
    sample.open_array("weight").read(weight, 0, count)
    sample.open_array("target").read(own.target + shape.equal, slacks, shape.equality_count)
    theta = engine.reduce(count, lambda j: weight[j] * reduction.diagonal[j], maximum)
    epsilon = where(is_single(sample, "weight"), engine.double(constants.SINGLE.epsilon), constants.DOUBLE.epsilon)
    rounding, is_projection = constants.FEW_ROUNDINGS * epsilon, engine.variable(count >= 0)
    for j in engine.range(0, count, LANES):
        is_active = (weight[j] == 0.0) & (engine.list_lane_indices(j) < count)
        own.lower[j], own.upper[j] = where(is_active, 0.0, own.lower[j]), where(is_active, 0.0, own.upper[j])
        fits = (weight[j] == 0.0) | (abs(weight[j] * reduction.diagonal[j] - theta) <= rounding * theta)
        is_projection[0] &= ~(~fits).any()
    for i in engine.range(shape.equal, shape.end, LANES):
        own.lower[i] = own.upper[i] = own.target[i]
    with engine.when(sample.tile.is_shared & (theta > 0.0)):
        for value, position in sample.open_array("coupling").iterate_entries(shape.couplings, 0, shape.coupling_count):
            known = reduction.stacked.at[position]
            is_projection[0] &= abs(value * theta - known) <= rounding * abs(known)
    sample.numbers.theta = where(is_projection[0], where(theta > 0.0, theta, 1.0), 0.0)


def fix_inequalities(sample: Any) -> Value:
    """For a derivative: fixes the rows that bind. Returns whether all others are free, as in a projection."""
    engine, shape, own, rows = sample.engine, sample.shape, sample.own, sample.tile.inequalities
    slacks, weight, primal_rhs, is_projection = (
        shape.inequality_count,
        own.base,
        own.low,
        engine.variable(shape.variable_count >= 0),
    )
    for i in rows:
        own.target[i] = primal_rhs[i] = own.side[i] = 0.0
    sample.open_array("scores").read(primal_rhs + shape.unequal, shape.variable_count, slacks)
    sample.open_array("target").read(own.target + shape.unequal, 0, slacks)
    sample.open_array("values").read(
        own.max_term + shape.unequal, shape.entry_count, where(needs_slacks(sample), slacks, 0)
    )
    for i in rows:
        is_active, is_absent = weight[i] == 0.0, own.upper[i] == INFINITY
        own.lower[i], own.upper[i] = (where(is_active & ~is_absent, own.target[i], side * INFINITY) for side in (-1, 1))
        has_rhs = ~is_active & ~is_absent & ~(primal_rhs[i] == 0.0)  # that sets a multiplier, which refinement takes in
        own.y[i] = where(has_rhs, -sample.numbers.theta * primal_rhs[i] / own.max_term[i], 0.0)
        is_projection[0] &= ~(~(is_active | is_absent | (weight[i] == INFINITY))).any()
    return is_projection[0]


def store(sample: Any) -> None:
    engine, shape, own, diagonal = sample.engine, sample.shape, sample.own, sample.tile.reduction.diagonal
    count, slacks, theta = shape.variable_count, shape.inequality_count, sample.numbers.theta
    is_backward = sample.shape.is_backward > 0
    coefficients, reduced, weight = own.max_term, own.low, own.high
    with engine.when(~is_backward | needs_slacks(sample)):
        sample.open_array("values").read(coefficients + shape.unequal, shape.entry_count, slacks)
    with engine.when(~is_backward | (sample.open_array("dual").length > 0)):
        for i in engine.range(shape.unequal, shape.end, LANES):
            own.base[i] = own.y[i] * (where(is_backward, engine.double(-1.0), 1.0) / theta)
        sample.open_array("dual").write(own.base + shape.unequal, 0, slacks)
        sample.open_array("dual").write(own.base + shape.equal, slacks, shape.equality_count)
    sample.open_array("x").write(own.x, 0, count)
    with engine.when(needs_slacks(sample)):
        for i in engine.range(shape.unequal, shape.equal, LANES):
            reduced[i] = where(own.lower[i] == own.upper[i], 0.0, (own.target[i] - own.activity[i]) / coefficients[i])
        sample.open_array("x").write(reduced + shape.unequal, count, slacks)
    with engine.when(~is_backward):
        for j in engine.range(0, count, LANES):
            reduced[j] = where(
                own.target[j] == own.target[j], own.target[j], (diagonal[j] * own.x[j] - own.y[j]) / theta
            )
            weight[j] = where(own.lower[j] == own.upper[j], 0.0, theta / diagonal[j])
        for i in engine.range(shape.unequal, shape.equal, LANES):
            is_inactive = (own.side[i] == 0.0) & (own.upper[i] < INFINITY)
            reduced_score = minimum(own.base[i] * coefficients[i], -constants.SMALLEST_SINGLE)
            reduced[i] = where(is_inactive, maximum(own.high[i], 0.0) / coefficients[i], reduced_score)
            weight[i] = where(is_inactive, engine.double(INFINITY), 0.0)
        for name, vector in (("reduced", reduced), ("weight", weight)):
            sample.open_array(name).write(vector, 0, count)
            sample.open_array(name).write(vector + shape.unequal, count, slacks)
