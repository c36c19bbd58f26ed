"""The working set of one sample.

Its Gram matrix is kept as a lower triangle `J` with `J'J` its inverse. Unlike a Cholesky factor, that needs no
substitution, whose steps wait on each other.
"""

from collections.abc import Callable, Iterator
from typing import Any

from glinsat._solver import constants
from glinsat._solver.active_set.protocol import LANES, Vector, square
from glinsat._solver.primitives import Value, maximum, minimum, sqrt, where

# For each member: its multiplier, its next change, the sign it must have, the row's length, and its limit.
_MEMBER_VECTORS = "multiplier", "direction", "sign", "length", "limit"
VECTORS = *_MEMBER_VECTORS, "members", "exchange", "products", "carry", "shift", "value", "excess", "limited"
_COUNTS = (
    "size",
    "rounds",
    "tried",  # rows in this round
    "quota",  # the most that it may try
    "blocking",  # the member whose multiplier reached 0
    "row",  # the most violated one
)
_NUMBERS = "max_violation", "term_scale"  # that row's violation; the size of the terms in `u`, which sets its rounding
_INDEX_MASK = (1 << 26) - 1  # more rows would not fit in memory
_FIXED = 2.0**1023  # the violation of a fixed row; with an index in its last bits, an infinite one would be NaN


class WorkingSet:
    """`own` has the sample's vectors `low`, `high`, `base` and `u`."""

    def __init__(self, tile: Any, own: Any) -> None:
        engine, self.own, self.span, self.factor, self.at = tile.engine, own, tile.searched, tile.factor, tile.scratch
        self.engine, self.shape, self.reduction, self._is_shared = engine, tile.shape, tile.reduction, tile.is_shared
        self.when, self.repeat_while = engine.when, engine.repeat_while
        self.members = engine.view_integers(self.at.members.address)
        self.rank = self.reduction.rank[0]
        self.dimension, self.free_rows = self.shape.variable_count - self.rank, self.reduction.rows + self.rank
        self.checked_count = self.span.length * LANES
        initial = dict.fromkeys(_COUNTS, engine.to_integer(0)) | dict.fromkeys(_NUMBERS, engine.double(0.0))
        initial["has_failed"] = engine.to_integer(0) > 0
        self.state = state = engine.bind_scalars({name: engine.variable(value) for name, value in initial.items()})
        squares = engine.reduce(self.shape.variable_count, lambda j: square(own.start[j]) + square(own.u[j]))
        state.term_scale = self.start_size = sqrt(squares)
        for i in self.span:
            self._set_value(i, own.base[i], is_start=True)
        for j in engine.range(0, self.dimension, LANES):
            self.at.shift[j] = 0.0

    def _set_value(self, i: Value, value: Value, is_start: bool = False, margin: Any = 0.0) -> None:
        """A violation's last bits hold its row's index, so that one maximum finds both."""
        low, high, self.at.value[i] = self.own.low[i], self.own.high[i], value
        excess = maximum(value - high, low - value) * self.reduction.scale[i] + margin
        excess = where(is_start and low == high, _FIXED, minimum(where(excess > 0.0, excess, 0.0), _FIXED))
        self.at.excess[i] = excess.from_bits((excess.as_bits() & ~_INDEX_MASK) | self.engine.list_lane_indices(i))

    def _rank_others(self, value: Callable[[Value], Value], margin: Any = 0.0) -> None:
        for i in self.span:
            self._set_value(i, value(i), margin=margin)
        for member in self.engine.range(0, self.state.size):
            self.at.excess.at[self.members[member]] = 0.0

    def _is_violated(self) -> Value:
        """Finds the most violated row, and returns whether it is so by more than rounding."""
        engine, state = self.engine, self.state
        key = engine.reduce(self.span, self.at.excess.__getitem__, maximum).as_bits()
        state.max_violation, state.row = state.max_violation.from_bits(key & ~_INDEX_MASK), key & _INDEX_MASK
        return (state.max_violation > constants.DOUBLE.pivot_fraction * state.term_scale) & ~state.has_failed

    def count_violated(self) -> Value:
        """With its row's index in it, an excess of 0 is subnormal."""
        excess, one = self.at.excess, self.engine.double(1.0)
        return self.engine.reduce(self.span, lambda i: where(excess[i] <= constants.DOUBLE.tiny, 0.0, one))

    def rounds_while_violated(self) -> Iterator[None]:
        state = self.state
        for _ in self.repeat_while(self._is_violated):
            yield
            state.rounds += 1
            state.has_failed |= state.rounds > self.engine.get_setting("max_iter")

    def iterate_most_violated(self, needs_more: Callable[[], Value]) -> Iterator[tuple[Value, Value]]:
        """Rows, and whether each is fixed by `low = high`. Those come first."""
        should_continue = self.engine.variable(~self.state.has_failed)
        for _ in self.repeat_while(lambda: should_continue[0]):
            self.at.excess.at[self.state.row] = 0.0
            yield self.state.row, self.state.max_violation == _FIXED
            should_continue[0] = needs_more()
            with self.when(should_continue[0]):
                should_continue[0] = self._is_violated()

    def iterate_tight(self) -> Iterator[Value]:
        """The other rows that are at a limit, up to rounding. At a vertex, none could be added."""
        with self.when((self.state.size < self.dimension) & (self.shape.is_backward == 0)):
            self._rank_others(self.at.value.__getitem__, 2 * constants.DOUBLE.pivot_fraction * self.state.term_scale)
            for _ in self.repeat_while(self._is_violated):
                self.at.excess.at[self.state.row] = 0.0
                yield self.state.row

    def _get_factor_row(self, member: Any) -> Vector:
        return self.factor + member * self.shape.row_stride

    def _for_members(self, term: Callable[[Value], Value]) -> None:
        """Fills `products`. It stores whole lanes, since a load of lanes would have to wait for narrower stores."""
        engine = self.engine
        for first in engine.range(0, self.state.size, LANES):
            lanes = engine.variable(engine.double(0.0, LANES))
            for member in engine.range(first, minimum(first + LANES, self.state.size)):
                lanes[0] = where(self.engine.list_lane_indices(first) == member, term(member), lanes[0])
            self.at.products[first] = lanes[0]

    def _solve(self, out: Vector) -> Value:
        """`out = J'J products`. Returns `|J products|^2`. The first lanes, often the only ones, stay in registers."""
        engine, size, products = self.engine, self.state.size, self.at.products
        total, head = engine.variable(engine.double(0.0)), engine.variable(engine.double(0.0, LANES))
        for j in engine.range(LANES, size + 1, LANES):
            out[j] = 0.0
        for member in engine.range(0, size):
            row_values = self._get_factor_row(member)
            terms = engine.variable(row_values[0] * products[0])
            for j in engine.range(LANES, member + 1, LANES):
                terms[0] += row_values[j] * products[j]
            part = engine.reduce_lanes(terms[0])
            total[0], head[0] = total[0] + part * part, head[0] + part * row_values[0]
            for j in engine.range(LANES, member + 1, LANES):
                out[j] += part * row_values[j]
        out[0] = head[0]
        return total[0]

    def _compute_scaled_norm(self, vector: Vector, count: Value) -> Value:
        """The squared length of a vector of multipliers, if every row had length 1."""
        lengths = self.at.length
        return self.engine.reduce(
            count, lambda j: where(self.engine.list_lane_indices(j) < count, square(vector[j] * lengths[j]), 0.0)
        )

    def try_adding(self, row: Value, multiplier: Any = 0.0) -> Value:
        """Adds a row, unless it depends on the members. Then `exchange` is how theirs change with its multiplier."""
        engine, shape, at, size, reduction = self.engine, self.shape, self.at, self.state.size, self.reduction
        self.members[size], length = row, reduction.length.at[row]
        with self.when(~self._is_shared):
            reduction.transpose(row)
        square = engine.variable(length)

        def stored(member: Value) -> Value:
            return reduction.gram.at[row * shape.equal + self.members[member]]

        def computed(member: Value) -> Value:
            own, other = (self.free_rows + i * shape.row_stride for i in (row, self.members[member]))
            return engine.reduce(self.dimension, lambda j: own[j] * other[j])

        for product, is_chosen in ((stored, shape.has_gram > 0), (computed, shape.has_gram == 0)):
            with self.when(is_chosen):
                self._for_members(product)
                square[0] = product(size)
        pivot = square[0] - self._solve(at.exchange)
        low, high = self.own.low.at[row], self.own.high.at[row]
        sign = where(at.value.at[row] - high > low - at.value.at[row], engine.double(-1.0), 1.0)
        rounding_error = constants.DOUBLE.pivot_fraction * (
            length * length + self._compute_scaled_norm(at.exchange, size)
        )
        is_independent = (pivot > rounding_error) & (size < self.dimension)
        with self.when(is_independent):
            for j in engine.range(0, size + 1, LANES):
                self._get_factor_row(size)[j] = where(
                    self.engine.list_lane_indices(j) == size, 1.0, -at.exchange[j]
                ) * (1.0 / sqrt(pivot))
            at.multiplier.at[size], at.sign.at[size] = sign * multiplier, where(low == high, 0.0, sign)
            at.length.at[size], at.limit.at[size], self.state.size = length, where(sign > 0.0, low, high), size + 1
        with self.when(~is_independent):
            for j in engine.range(0, size, LANES):
                at.exchange[j] *= -sign
        return is_independent

    def compute_direction(self) -> None:
        """Sets `direction` to the change in the multipliers that would put every member at its limit."""
        self._for_members(lambda member: self.at.limit.at[member] - self.at.value.at[self.members[member]])
        self._solve(self.at.direction)

    def step_to_first_zero(self, along: str, limit: float) -> Value:
        """Moves the multipliers along a vector until one reaches 0, or by `limit` times it. Returns how far."""
        engine, at, size, change = self.engine, self.at, self.state.size, getattr(self.at, along)
        min_value = engine.variable(engine.double(limit, LANES))
        member, step = engine.variable(engine.to_integer(0, LANES)), engine.variable(engine.double(limit))
        for j in engine.range(0, size, LANES):
            ratio = maximum(-at.multiplier[j] / change[j], 0.0)
            blocks = (self.engine.list_lane_indices(j) < size) & (at.sign[j] * change[j] < 0.0) & (ratio < min_value[0])
            min_value[0], member[0] = (
                where(blocks, ratio, min_value[0]),
                where(blocks, self.engine.list_lane_indices(j), member[0]),
            )
        with self.when((min_value[0] < limit).any()):  # as a branch, the usual whole step need not wait for the ratios
            step[0] = engine.reduce_lanes(min_value[0], minimum)
            self.state.blocking = engine.reduce_lanes(where(min_value[0] == step[0], member[0], 0), maximum)
        for j in engine.range(0, size, LANES):
            at.multiplier[j] += step[0] * change[j]
            change[j] *= 1.0 - step[0]
        return step[0]

    def drop_blocking(self) -> None:
        """Rotates the member's column of `J` into `carry`, which then tells how `direction` changes without it."""
        engine, at, dropped, size = self.engine, self.at, self.state.blocking, self.state.size - 1
        pivot, missing = (
            engine.variable(self._get_factor_row(dropped).at[dropped]),
            at.multiplier.at[dropped] + at.direction.at[dropped],
        )

        def without(vector: Vector, j: Value, count: Value) -> Value:
            return where(
                self.engine.list_lane_indices(j) < dropped,
                vector[j],
                where(self.engine.list_lane_indices(j) < count, vector[j + 1], 0.0),
            )

        for j in engine.range(0, size, LANES):
            at.carry[j] = without(self._get_factor_row(dropped), j, dropped)
            for name in (*_MEMBER_VECTORS, "members"):
                getattr(at, name)[j] = without(getattr(at, name), j, size)
        for member in engine.range(dropped + 1, size + 1):
            old, entry = pivot[0], self._get_factor_row(member).at[dropped]
            pivot[0] = sqrt(old * old + entry * entry)
            cosine, sine = old / pivot[0], entry / pivot[0]
            for j in engine.range(0, member, LANES):
                row_values, carry = without(self._get_factor_row(member), j, member), at.carry[j]
                self._get_factor_row(member - 1)[j], at.carry[j] = (
                    cosine * row_values - sine * carry,
                    cosine * carry + sine * row_values,
                )
        for j in engine.range(0, size, LANES):
            at.direction[j] -= at.carry[j] * (missing / pivot[0])
        self.state.size = size

    def combine_members(self, out: Vector, rows: Vector, length: Value) -> None:
        """The members' rows, times their multipliers."""
        at, matrix = self.at, (rows, self.shape.row_stride, self.state.size)
        self.engine.combine_rows(out, at.multiplier, *matrix, length, rows=at.members)

    def move_point(self) -> None:
        """Finds how far the multipliers shift `u`, and by how much each row is then violated."""
        at, stride, span = self.at, self.shape.stride, self.span
        self.combine_members(at.shift, self.free_rows, self.dimension)
        columns = self.reduction.columns + self.rank * stride
        self.engine.combine_rows(at.value, at.shift, columns, stride, self.dimension, span.length, span=span)
        self._rank_others(lambda i: at.value[i] + self.own.base[i])
        self.state.term_scale = self.start_size + sqrt(self._compute_scaled_norm(at.multiplier, self.state.size))

    def amplification(self) -> Value:
        """As for `Reduction`."""
        total = self.engine.variable(self.engine.double(0.0))
        for member in self.engine.range(0, self.state.size):
            total[0] += self._compute_scaled_norm(self._get_factor_row(member), member + 1)
        return sqrt(total[0])
