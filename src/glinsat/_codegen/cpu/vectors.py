"""Vectors, and dense float64 products, in traced code. Every vector and matrix row is padded to whole lanes.

A product serves a tile of samples, whose vectors lie `pitch` bytes apart, so that a large matrix is read once for them
all. Each sample's sums keep one order, so its result does not depend on the rest of the batch.
"""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from glinsat._codegen.cpu.lanes import reduce_lanes
from glinsat._codegen.cpu.target import get_register_bytes
from glinsat._codegen.tracer import DOUBLE, INDEX, INTEGER, SINGLE, VOID, Array, Code, Traced, lanes_of, size_of
from glinsat._solver.active_set.protocol import LANES
from glinsat._solver.primitives import maximum, minimum

_SUMS = 4  # that a product keeps going at once, to hide the latency of each


class Vector:
    """`vector[i]` is the lanes from `i` on, `vector.at[i]` is one number, and `vector + i` is the rest from `i` on."""

    def __init__(self, address: Traced, element: Any = DOUBLE, lane_count: int = LANES) -> None:
        self.address, self.at, self.item_size = address, address.code.array(address, element), size_of(element)
        self._lane_count = lane_count

    def __add__(self, count: Any) -> "Vector":
        return Vector(self.address + self.item_size * count, self.at.element, self._lane_count)

    def view_lanes(self, index: Any) -> Array:
        return self.at.lanes_at(index, self._lane_count)

    def prefetch(self, index: Any) -> None:
        """The memory need not exist."""
        self.address.code.call("llvm.prefetch.p0", VOID, (self + index).at.pointer, *map(INDEX, (0, 3, 1)))

    def __getitem__(self, index: Any) -> Any:
        return self.view_lanes(index)[0]

    def __setitem__(self, index: Any, value: Any) -> None:
        self.view_lanes(index)[0] = value


def list_lane_indices(first: Traced) -> Traced:
    """The index of each lane of `vector[first]`."""
    return Traced(first.code, lanes_of(INTEGER, LANES)(list(range(LANES)))) + first


@dataclass
class Span:
    """Whole lanes of a vector: those that start at each of the `length` listed indices."""

    address: Traced
    length: Traced

    def __iter__(self) -> Iterator[Any]:
        for k in self.address.code.range(0, self.length):
            yield self.address.code.array(self.address, INTEGER)[k]


def _subroutine(body: Callable[..., None]) -> Callable[..., None]:
    """Traces the body once for each set of optional arguments."""

    def call(code: Code, *arguments: Any, **optional: Any) -> None:
        def traced(inner: Code, *integers: Traced) -> None:
            body(inner, *integers[: len(arguments)], **dict(zip(optional, integers[len(arguments) :])))

        integers = (getattr(argument, "address", argument) for argument in (*arguments, *optional.values()))
        code.subroutine("_".join([body.__name__, *optional]), traced, *integers)

    return call


@_subroutine
def copy_vector(code: Code, out: Traced, out_size: Traced, source: Traced, source_size: Traced, count: Traced) -> None:
    """Touches exactly `count` numbers, of these sizes in bytes."""
    for sizes in itertools.product((8, 4), repeat=2):
        with code.when((out_size == sizes[0]) & (source_size == sizes[1])):
            to, of = (Vector(at, DOUBLE if size == 8 else SINGLE) for at, size in zip((out, source), sizes))
            for i in code.range(0, count & -LANES, LANES):
                to[i] = of[i]
            for i in code.range(count & -LANES, count):  # a masked store is slower on some processors
                to.at[i] = of.at[i]


def _get_index(index: Traced, listed: Any, step: int = 1) -> Traced:
    return index * step if listed is None else index.code.array(listed, INTEGER)[index]


@_subroutine
def combine_rows(
    code: Code,
    *arguments: Traced,
    rows: Any = None,
    span: Any = None,
    tile: Any = 1,
    pitch: Any = 0,
    next_at: Any = None,
) -> None:
    """`out[:length] = sum(factors[j] * matrix[j] for j < count)`. Optionally on listed `rows`, or on a `span`.

    `next_at` is the distance in bytes from one vector to the next. If it is given, the next factors give a second sum,
    which goes after `out`, and after that comes the largest of its terms.
    """
    out, factors, matrix, stride, count, length = arguments
    length = (length + LANES - 1) // LANES if span is None else length
    part_count = _SUMS if next_at is None or get_register_bytes() == 64 else 1  # so that the sums fit in registers
    for first in code.range(0, length, part_count):
        columns = [_get_index(minimum(first + part, length - 1), span, LANES) for part in range(part_count)]
        for sample in code.range(0, tile):
            zero, own = code.convert(0.0, DOUBLE, LANES), factors + sample * pitch
            sums = [[code.variable(zero) for _ in range(1 if next_at is None else 3)] for _ in columns]
            for j in code.range(0, count):
                row = Vector(matrix) + stride * _get_index(j, rows)
                for column, totals in zip(columns, sums):
                    totals[0][0] += row[column] * Vector(own).at[j]
                    if next_at is not None:
                        term = row[column] * Vector(own + next_at).at[j]
                        totals[1][0], totals[2][0] = totals[1][0] + term, maximum(totals[2][0], abs(term))
            for column, totals in zip(columns, sums):
                for position, total in enumerate(totals):
                    Vector(out + sample * pitch + (position and position * next_at))[column] = total[0]


@_subroutine
def multiply_rows(code: Code, *arguments: Traced, span: Any = None, tile: Any = 1, pitch: Any = 0) -> None:
    """`out[j] = matrix[j] . vector[:length]` for `j < count`. Optionally on a `span`."""
    out, vector, matrix, stride, count, length = arguments
    for first in code.range(0, count, _SUMS):
        indices = [minimum(first + part, count - 1) for part in range(_SUMS)]
        rows = [Vector(matrix) + stride * j for j in indices]
        for sample in code.range(0, tile):
            sums = [code.variable(code.convert(0.0, DOUBLE, LANES)) for _ in rows]
            for i in code.range(0, length, LANES) if span is None else Span(span, length):
                for row, total in zip(rows, sums):
                    total[0] += row[i] * Vector(vector + sample * pitch)[i]
            for j, total in zip(indices, sums):
                Vector(out + sample * pitch).at[j] = reduce_lanes(total[0])
