"""The block groups that one launch serves, and the resources that each kernel needs for them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from glinsat._codegen.gpu.engine import Variant
from glinsat._codegen.gpu.memory import FIRST_CONSTANT, Region
from glinsat._codegen.gpu.single_thread import Pattern
from glinsat._runtime.gpu.kernels import Device, Kernel
from glinsat._solver.constants import SINGLE
from glinsat._solver.tasks import Task
from glinsat._symbolic.blocks import BlockGroup
from glinsat._symbolic.gpu_factor import MAX_BLOCK_THREADS, round_up
from glinsat._symbolic.gpu_plan import FIRST_LIST, Plan, build_plan, pack_plans
from glinsat._symbolic.schedules import WARP_SIZE

_ALIGNMENT = 128  # bytes of a cache line
_SPILL_COUNTS = Region.COLD_COLUMNS + 1, Region.HOT_COLUMNS + 1, Region.FACTOR + 1
_SINGLE_THREAD_BLOCK = 64  # threads


class Resources(NamedTuple):
    """Strides are in bytes for one thread block."""

    kernel: Kernel
    thread_count: int
    problems_per_block: int
    resident_blocks: int  # how many the device runs at once
    shared_bytes: int
    scratch_stride: int
    constants_stride: int
    region_offsets: tuple[int, ...]


class ThreadBlockGroup:
    def __init__(self, block_groups: Sequence[BlockGroup], thread_count: int) -> None:
        plans = [build_plan(block_group) for block_group in block_groups]
        self.lists: Any = pack_plans(block_groups, plans)
        self.block_count = sum(block_group.block_count for block_group in block_groups)
        self._thread_count = thread_count
        self._max = Plan(*np.max([plan[:FIRST_LIST] for plan in plans], 0).tolist(), *plans[0][FIRST_LIST:])._replace(
            **dict.fromkeys(Plan._fields[FIRST_LIST:])
        )

    def find_resources(self, device: Device, task: Task) -> Resources:
        """It spills no more than it must. Where few thread blocks fit on a multiprocessor, each gets more threads."""
        item_size = 4 if task.traits.precision is SINGLE else 8
        hot_bytes = item_size * np.cumsum([self._max.element_count, 4 * self._max.column_count])  # lower bounds
        for spill_count in _SPILL_COUNTS[np.count_nonzero(hot_bytes > device.max_shared_bytes) :]:
            kernel = device.load_kernel(Variant(task.method, task.array_names, task.traits, spill_count))
            shared_bytes = self._place_regions(kernel, spill_count, MAX_BLOCK_THREADS)[0]
            if shared_bytes <= device.max_shared_bytes:
                break
        resident_count = min(device.max_shared_bytes // max(shared_bytes, 1), MAX_BLOCK_THREADS // self._thread_count)
        thread_count = MAX_BLOCK_THREADS // resident_count // WARP_SIZE * WARP_SIZE
        sizes = self._place_regions(kernel, spill_count, thread_count)
        return Resources(kernel, thread_count, 1, resident_count * device.multiprocessor_count, *sizes)

    def _place_regions(self, kernel: Kernel, spill_count: int, thread_count: int) -> tuple[int, int, int, Any]:
        """The sizes of shared, scratch and constant memory, and each region's offset in its own."""
        columns, rows = (round_up(max(count, 1), WARP_SIZE) for count in (self._max.column_count, self._max.node_count))
        lengths = columns, rows, columns, rows, self._max.element_count, thread_count // WARP_SIZE, columns, rows, 1
        sizes, offsets = [0, 0, 0], []
        for region, length in zip(Region, (*lengths, *[self._max.position_count] * 3), strict=True):
            space = 2 if region >= FIRST_CONSTANT else int(region < spill_count)
            offsets.append(sizes[space])
            sizes[space] += round_up(length * kernel.element_bytes[region], _ALIGNMENT)
        return sizes[0], sizes[1], sizes[2], tuple(offsets)


class SingleThreadGroup:
    def __init__(self, block_group: BlockGroup, column_count: int) -> None:
        self._pattern, self.block_count = Pattern.from_block_group(block_group, column_count), block_group.block_count
        blocks = block_group.first_block + np.arange(block_group.block_count)
        self.lists: Any = (
            np.c_[blocks, block_group.rows, block_group.columns, block_group.entries].astype(np.int32).ravel()
        )

    def find_resources(self, device: Device, task: Task) -> Resources:
        kernel = device.load_kernel(Variant(task.method, task.array_names, task.traits, 0, self._pattern))
        threads, size = _SINGLE_THREAD_BLOCK, kernel.element_bytes[Region.CONSTANT_SCALARS]
        resident_blocks = MAX_BLOCK_THREADS // threads * device.multiprocessor_count
        return Resources(kernel, threads, threads, resident_blocks, 0, 0, threads * size, (0,) * len(Region))
