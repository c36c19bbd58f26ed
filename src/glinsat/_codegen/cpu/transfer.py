"""Kernel code that moves data between arrays, which hold a row for each sample, and vectors of lanes."""

import functools
from typing import Any, NamedTuple

from glinsat._codegen.cpu.records import read_record
from glinsat._codegen.cpu.target import get_register_bytes
from glinsat._codegen.descriptors import ArrayDescriptor
from glinsat._codegen.tracer import DOUBLE, INDEX, INTEGER, SINGLE, Array, Code, Traced, lanes_of, size_of
from glinsat._solver.primitives import minimum, where

_CACHED_RUN = 64  # elements of a vector that stay in the first-level cache while every lane visits them


class IndexMap(NamedTuple):
    """Element `k` of a vector lies at `descriptor[sample, indices[block, k]]`, for `k < count`."""

    lanes: Any  # the address of each lane's sample and block
    indices: Any
    stride: Any  # between the blocks' indices
    count: Any
    run_start: Any = 0  # the address of the starts of runs, in which indices are consecutive
    run_count: Any = 0


def transfer(code: Code, descriptor: Traced, vector: Array, index_map: IndexMap, storing: bool) -> None:
    """`descriptor` is the address of an array's. Loading an absent array, or storing to one, moves nothing."""
    name = f"{'store' if storing else 'load'}_{vector.width}_{size_of(vector.element)}"
    body = functools.partial(_transfer, vector.kind, storing)
    code.subroutine(name, body, descriptor, vector.address, *index_map)


def _transfer(kind: Any, storing: bool, code: Code, address: Traced, memory: Traced, *arguments: Traced) -> None:
    descriptor = read_record(code, ArrayDescriptor, address)
    index_map = IndexMap(*arguments)
    vector = code.array(memory, kind)
    lanes, elements = code.array(index_map.lanes, INTEGER), code.array(memory, vector.element)
    is_shared = descriptor.size == descriptor.length

    def locate_sample(lane: Any, element: Any) -> tuple[Array, Array]:
        start = where(is_shared, 0, lanes[2 * lane]) * descriptor.length * size_of(element)
        own = index_map.indices + 4 * lanes[2 * lane + 1] * index_map.stride
        return code.array(descriptor.address + start, element), code.array(own, INDEX, read_only=True)

    def return_now() -> None:
        code.builder.ret_void()

    with code.when(descriptor.address == 0):
        return_now()
    if size_of(kind) == 64:  # other sizes are rare, and would only add to the time to compile
        with code.when((descriptor.item_size == size_of(vector.element)) & (index_map.run_count > 0) & ~is_shared):
            samples = [locate_sample(lane, vector.element) for lane in range(vector.width)]
            _move_tiles(code, vector, index_map, samples, storing)
            return_now()
    for element in (SINGLE, DOUBLE):
        with code.when(descriptor.item_size == size_of(element)):
            if vector.width > 1 and not storing:
                with code.when(is_shared & (lanes[1] == lanes[2 * vector.width - 1])):
                    sample_data, own = locate_sample(0, element)
                    for k in code.range(0, index_map.count):
                        vector[k] = sample_data[own[k]]
                    return_now()
            for first in code.range(0, index_map.count, _CACHED_RUN):
                for lane in code.range(0, vector.width):
                    sample_data, own = locate_sample(lane, element)
                    for k in code.range(first, minimum(first + _CACHED_RUN, index_map.count)):
                        if storing:
                            sample_data[own[k]] = elements[k * vector.width + lane]
                        else:
                            elements[k * vector.width + lane] = sample_data[own[k]]


def _move_tiles(
    code: Code, vector: Array, index_map: IndexMap, samples: list[tuple[Array, Array]], storing: bool
) -> None:
    """Transposes square tiles in registers. A load may overrun the vector by a tile, and vectors are padded for it."""
    side = get_register_bytes() // size_of(vector.element)
    starts = code.array(index_map.run_start, INDEX, read_only=True)
    registers, parts = vector.lanes_at(0, side), vector.width // side
    for run in code.range(0, index_map.run_count):
        start, end = starts[run], minimum(starts[run + 1], index_map.count)
        bases = [
            code.array(sample_data.address + size_of(sample_data.element) * (own[start] - start), sample_data.kind)
            for sample_data, own in samples
        ]
        for first in code.range(start, end, side):
            is_inside = Traced(code, lanes_of(INTEGER, side)(list(range(side)))) < end - first
            for part in range(parts):
                segments = [base.lanes_at(first, side) for base in bases[part * side :][:side]]
                elements = [(first + k) * parts + part for k in range(side)]
                if storing:
                    tile = _transpose_tile([registers[index] for index in elements])
                    _store_tile(segments, tile, is_inside, end - first >= side)
                else:
                    tile = _transpose_tile([segment.load_masked(is_inside) for segment in segments])
                    for index, values in zip(elements, tile):
                        registers[index] = values


def _store_tile(segments: list[Array], tile: list[Traced], is_inside: Traced, is_whole: Traced) -> None:
    """A whole tile takes no mask, since a masked store is many times as slow on some processors."""
    with is_whole.code.builder.if_else(is_whole.raw) as (whole, partial):
        with whole:
            for segment, values in zip(segments, tile):
                segment[0] = values
        with partial:
            for segment, values in zip(segments, tile):
                segment.store_masked(values, is_inside)


def _transpose_tile(rows: list[Traced]) -> list[Traced]:
    """Swaps the off-diagonal halves of ever larger blocks."""
    code, side, tile = rows[0].code, len(rows), [row.raw for row in rows]
    for half in (1 << power for power in range(side.bit_length() - 1)):
        low = [k + (side - half) * bool(k & half) for k in range(side)]
        orders = [lanes_of(INDEX, side)([k + shift for k in low]) for shift in (0, half)]
        for k in (k for k in range(side) if not k & half):
            tile[k], tile[k + half] = [code.builder.shuffle_vector(tile[k], tile[k + half], order) for order in orders]
    return [Traced(code, row) for row in tile]
