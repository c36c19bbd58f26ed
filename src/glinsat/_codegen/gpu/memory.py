"""Where a kernel's vectors are. Their lengths are known only at launch, so that one kernel serves every size.

A *region* holds vectors of one length, interleaved in segments of 32 elements. A warp then reads adjacent addresses,
and each vector is at a compile-time offset from the others.
"""

import enum
from typing import Any

from glinsat._codegen.gpu.target import GpuCode
from glinsat._codegen.tracer import FLAG, INDEX, Array, Traced, size_of
from glinsat._symbolic.schedules import WARP_SIZE


class Region(enum.IntEnum):
    """A kernel spills the first `spill_count` from shared memory to global scratch memory. Constants are global."""

    COLD_COLUMNS = 0  # vectors that an iteration does not use until it tests for termination
    COLD_ROWS = 1
    HOT_COLUMNS = 2
    HOT_ROWS = 3
    FACTOR = 4
    REDUCTIONS = 5  # an element for each warp; never spilled
    CONSTANT_COLUMNS = 6
    CONSTANT_ROWS = 7
    CONSTANT_SCALARS = 8
    UNSCALED_MATRIX = 9
    DOUBLE_MATRIX = 10
    SINGLE_MATRIX = 11


FIRST_CONSTANT = Region.CONSTANT_COLUMNS


class Memory:
    def __init__(self, code: GpuCode) -> None:
        self.code, self.is_hot = code, False
        self.pointers: dict[Region, Any] = {}
        self.element_bytes = dict.fromkeys(Region, 0)  # summed over a region's vectors
        self._vectors: list[Vector] = []

    def allocate_vector(self, element: Any, region: Region, hot_region: Region | None = None) -> "Vector":
        """It moves to `hot_region` if it is ever accessed while `is_hot` is set."""
        self._vectors.append(vector := Vector(self, element, region, region if hot_region is None else hot_region))
        return vector

    def view_region(self, region: Region, element: Any) -> Array:
        """For a region that is one plain array."""
        self.element_bytes[region] = size_of(element)
        return self.code.view_bytes(self.pointers[region], element)

    def assign_offsets(self) -> None:
        """Fills in the constants that the traced accesses refer to."""
        for vector in self._vectors:
            vector.offset.constant = WARP_SIZE * self.element_bytes[vector.region] // size_of(vector.element)
            self.element_bytes[vector.region] += size_of(vector.element)
        for vector in self._vectors:
            vector.stride.constant = WARP_SIZE * self.element_bytes[vector.region] // size_of(vector.element)


class Vector:
    def __init__(self, memory: Memory, element: Any, cold_region: Region, hot_region: Region) -> None:
        self._memory, self.element, self._regions = memory, element, (cold_region, hot_region)
        self._is_hot, self.offset, self.stride = FLAG(0), INDEX(0), INDEX(0)

    @property
    def region(self) -> Region:
        return self._regions[self._is_hot.constant]

    def __getitem__(self, index: Traced) -> Traced:
        return self._locate(index)[Traced(self._memory.code, self.offset)]

    def __setitem__(self, index: Traced, value: Any) -> None:
        self._locate(index)[Traced(self._memory.code, self.offset)] = value

    def _locate(self, index: Traced) -> Array:
        memory, code = self._memory, self._memory.code
        self._is_hot.constant |= memory.is_hot
        cold, hot = (memory.pointers[region] for region in self._regions)
        array = code.view_bytes(cold if cold is hot else code.builder.select(self._is_hot, hot, cold), self.element)
        return array.offset_by((index >> 5) * Traced(code, self.stride) + (index & (WARP_SIZE - 1)))
