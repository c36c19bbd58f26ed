"""The passes over one sample: `M x = gradient + K'y, lower <= K x <= upper`, for the rows `K` of a `Reduction`."""

import contextlib
from collections.abc import Iterator
from typing import Any

from glinsat._solver import constants
from glinsat._solver.active_set import arrays, working_set
from glinsat._solver.active_set.protocol import LANES, square
from glinsat._solver.primitives import INFINITY, Value, clip, maximum, minimum, sqrt, where
from glinsat._status import Status

_OPEN, _SOLVED, _ABANDONED = 1.0, 0.0, -1.0
_NUMBERS = (  # all are float64
    "theta",
    "progress",  # one of the three above
    "rounds",  # of the search, over all solves
    "rounding_error",  # of `u`
    "min_step_norm",  # the least size of `u` that errors are compared with
    "amplification",  # see `Reduction`
    "min_multiplier",  # 0 unless the point is a vertex
    "violation",
)
VECTORS = (
    *(
        "x",
        "rounded",
        "activity",
        "rounded_activity",
        "max_term",
    ),  # `K x` and its largest terms, in the order of `combine_rows`
    *("gradient", "lower", "upper", "width", "target", "y", "side", "numbers"),  # `y` must have `side`'s sign
    *("residual", "low", "high"),  # what is left of `gradient`, `lower` and `upper` for the next step
    *("start", "u", "base"),  # that step without rows, and with them; and the rows' values where a search starts
)


class Sample:
    def __init__(self, tile: Any, own: Any, index: Value) -> None:
        self.tile, self.own, self.index = tile, own, index
        self.engine, self.shape = tile.engine, tile.shape
        self.numbers = tile.engine.bind_scalars({name: (own.numbers + k).at for k, name in enumerate(_NUMBERS)})

    def open_array(self, name: str) -> Any:
        return self.engine.open_array(self.index, name)

    @property
    def is_open(self) -> Value:
        return self.numbers.progress > _SOLVED

    @property
    def is_solved(self) -> Value:
        return self.numbers.progress == _SOLVED

    def load(self) -> None:
        """All but the inequalities, which wait until it is known which of them matter."""
        engine, shape, own, numbers = self.engine, self.shape, self.own, self.numbers
        last, own.upper[shape.equal - LANES] = shape.equal + shape.equality_count, INFINITY
        for start, stop in ((0, shape.unequal), (shape.equal, shape.end)):
            for i in engine.range(start, stop, LANES):
                own.y[i], own.side[i], own.lower[i], own.upper[i], own.target[i] = 0.0, 0.0, -INFINITY, INFINITY, 0.0
        for j in engine.range(0, shape.variable_count, LANES):
            own.x[j] = own.activity[shape.end + j] = own.gradient[j] = 0.0
        own.start[shape.variable_count] = own.lower[last] = own.upper[last] = 0.0
        numbers.progress = where(arrays.load(self), engine.double(_OPEN), _ABANDONED)
        numbers.rounds = numbers.min_step_norm = 0.0
        for j in engine.range(0, shape.variable_count, LANES):
            own.residual[j], own.width[j] = own.gradient[j], own.upper[j] - own.lower[j]

    def load_inequalities(self) -> None:
        own = self.own
        with self.engine.when(self.shape.is_backward == 0):
            for i in self.tile.inequalities:
                own.y[i], own.side[i], own.lower[i] = 0.0, 0.0, -INFINITY
        with self.engine.when(self.shape.is_backward > 0):
            self.numbers.progress = where(arrays.fix_inequalities(self), self.numbers.progress, _ABANDONED)
        for i in self.tile.limited:
            own.low[i], own.high[i] = own.lower[i], own.upper[i]

    @contextlib.contextmanager
    def working_set(self) -> Iterator[Any]:
        """Afterwards its rows are fixed at their limits, and `start` is what the equalities must balance."""
        engine, own, numbers, reduction = self.engine, self.own, self.numbers, self.tile.reduction
        yield (rows := working_set.WorkingSet(self.tile, own))
        at, state = rows.at, rows.state
        numbers.min_multiplier = where(state.size == rows.dimension, engine.double(INFINITY), 0.0)
        for member in engine.range(0, state.size):
            i, sign = rows.members[member], at.sign.at[member]
            own.lower.at[i] = own.upper.at[i] = where(sign > 0.0, own.lower.at[i], own.upper.at[i])
            own.side.at[i] = side = own.side.at[i] + sign
            y = own.y.at[i] + at.multiplier.at[member]
            own.y.at[i] = where(side * y < 0.0, 0.0, y)
            strength = where(side == 0.0, INFINITY, side * y * at.length.at[member])
            numbers.min_multiplier = minimum(numbers.min_multiplier, strength)
        rows.combine_members(at.carry, reduction.rows, rows.rank)
        for j in engine.range(0, rows.rank, LANES):
            own.start[j] = own.u[j] - own.start[j] - at.carry[j]
        for j in engine.range(0, rows.dimension, LANES):
            own.u[rows.rank + j] += at.shift[j]
        own.start[self.shape.variable_count] = 0.0
        numbers.amplification = (1.0 + reduction.amplification) * (1.0 + rows.amplification())
        numbers.rounding_error = constants.DOUBLE.pivot_fraction * numbers.amplification * state.term_scale
        size = rows.start_size + sqrt(engine.reduce(rows.dimension, lambda j: square(at.shift[j])))
        numbers.min_step_norm = where(self.shape.is_backward > 0, maximum(numbers.min_step_norm, size), 0.0)
        numbers.rounds, numbers.progress = (
            numbers.rounds + state.rounds,
            where(state.has_failed, _ABANDONED, numbers.progress),
        )

    def move(self) -> None:
        """What is only rounding becomes 0, since a row whose terms all vanish can hold in no other way."""
        engine, shape, own = self.engine, self.shape, self.own
        rounds = arrays.is_single(self, "x") & (self.shape.is_backward == 0)
        for j in engine.range(0, shape.variable_count, LANES):
            x = own.x[j] + own.base[j]
            x = where(abs(x) <= self.numbers.rounding_error * self.tile.reduction.length[j], 0.0, x)
            own.x[j] = x = clip(x, own.lower[j], own.upper[j])
            own.rounded[j] = where(rounds, engine.single(x), x)
        for i in engine.range(shape.equal, shape.end, LANES):
            own.y[i] += own.base[i]

    def is_accurate(self) -> Value:
        """Whether the rows hold, and a bound on the error in `x` is within `tol`. Sets the next step's residuals."""
        engine, shape, own, numbers, tol = (
            self.engine,
            self.shape,
            self.own,
            self.numbers,
            self.engine.get_setting("tol"),
        )
        length, scale = self.tile.reduction.length, self.tile.reduction.scale

        def get_dual_error(j: Value) -> Value:
            """A score that is lost beside larger ones leaves it unknown which of its rows bind."""
            own.activity[j], curved = own.x[j], self.tile.reduction.diagonal[j] * own.x[j] + own.activity[shape.end + j]
            terms = abs(own.gradient[j]) + abs(own.y[j]) + abs(own.residual[j]) + abs(curved)
            own.residual[j] = residual = own.gradient[j] + own.y[j] + own.residual[j] - curved
            is_lost = (abs(residual) > tol * terms) & (abs(own.gradient[j]) > 0.0) & (self.shape.is_backward == 0)
            is_usable = (own.lower[j] <= own.upper[j]) & (abs(own.rounded[j]) < INFINITY)
            return where(is_usable & ~is_lost, abs(residual) * length[j], INFINITY)

        def get_primal_error(i: Value) -> Value:
            """A row that binds counts as violated by its rounding at least, even if its residual happens to be 0."""
            own.low[i], own.high[i] = low, high = own.lower[i] - own.activity[i], own.upper[i] - own.activity[i]
            rounding = where((low == high) & (i >= shape.unequal), constants.DOUBLE.epsilon * own.max_term[i], 0.0)
            return square(maximum(maximum(-high, low), rounding) * scale[i])

        def get_relative_violation(i: Value) -> Value:
            """Of the rounded `x`, as a fraction of the row's terms. A row that binds must have no slack either."""
            value, inverse_scale = own.rounded_activity[i], 1.0 / (own.max_term[i] + abs(own.upper[i]))
            above, below = (value - own.upper[i]) * inverse_scale, (own.lower[i] - value) * inverse_scale
            violation[0] = maximum(violation[0], maximum(above, where(own.side[i] < 0.0, 0.0, below)))
            return maximum(above, below)

        def is_uncertain(j: Value) -> Value:
            """1 if the error may be too large. The scores' residual cannot move what sure multipliers hold."""
            is_active = (numbers.min_multiplier > multiplier_error) | (
                own.side[j] * own.y[j] * length[j] > multiplier_error
            )
            error = (where(is_active, 0.0, columns) + numbers.amplification * rows) * length[j]
            allowed = tol * minimum(own.width[j], maximum(size, numbers.min_step_norm * length[j]))
            return where((error <= allowed) | (own.width[j] == 0.0), 0.0, engine.double(1.0))

        columns, rows = (
            engine.reduce(shape.variable_count, get_dual_error),
            sqrt(engine.reduce(self.tile.limited, get_primal_error)),
        )
        violation = engine.variable(engine.double(0.0, LANES))
        rows_hold = engine.reduce(self.tile.checked, get_relative_violation, maximum) <= tol
        numbers.violation = engine.reduce_lanes(violation[0], maximum)
        size = engine.reduce(shape.variable_count, lambda j: abs(own.x[j]), maximum)
        multiplier_error = numbers.amplification * (
            columns + numbers.amplification * rows
        )  # bounds the multipliers' error
        is_balanced = (self.shape.is_backward == 0) | (
            columns <= tol * numbers.min_step_norm
        )  # a derivative's multipliers
        return (
            rows_hold
            & is_balanced
            & (multiplier_error < INFINITY)
            & (engine.reduce(shape.variable_count, is_uncertain) == 0.0)
        )

    def store_if(self, is_solved: Value) -> None:
        with self.engine.when(is_solved):
            self.numbers.progress = _SOLVED
            arrays.store(self)
            self.engine.report(self.index, Status.SOLVED, self.numbers.rounds, self.numbers.violation)
