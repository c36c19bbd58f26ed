"""Describes some block groups to the CPU driver, and compiles their kernels."""

import functools
import sys
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from glinsat._codegen.cpu.driver import GroupRecord, Lanes, prefers_single_lane
from glinsat._codegen.cpu.engine import Variant, trace
from glinsat._codegen.cpu.records import GROUP_BYTES, PROBLEM_BYTES, Job
from glinsat._codegen.cpu.target import CACHE_LINE
from glinsat._runtime.cpu.records import Pointer, Record, RecordArray
from glinsat._runtime.host import Kernel, load_kernel
from glinsat._solver.constants import SINGLE
from glinsat._solver.stages import Stage
from glinsat._solver.tasks import Task
from glinsat._symbolic.blocks import BlockGroup
from glinsat._symbolic.cpu_plan import IndexLists, Plan, build_plans

_LARGE_SCRATCH_BYTES = 32 << 20  # from here on, empty lanes cost more than they save
_MAX_SCRATCH_BYTES = 1 << 30  # for each thread; beyond it, problems run one at a time
_THREADED_WORK, _LONG_WORK = 2e4, 2e7  # in vector operations for each iteration
_MIN_SINGLE_LANE_WORK = 1e4  # one lane is twice as fast as sixteen, which below this does not repay another kernel
_BYTES_PER_ELEMENT = dict(row_count=200, column_count=200, entry_count=16, slot_count=16, panel_size=32)  # at most
_MAX_LANE_COUNT = CACHE_LINE // 4


class Engine:
    """Runs methods on some block groups of a structure that has `column_count` columns."""

    is_native = True  # its stages can be part of a `CpuProgram`

    def __init__(self, block_groups: Sequence[BlockGroup], column_count: int) -> None:
        block_groups = sorted(block_groups, key=_estimate_work, reverse=True)  # so that threads finish together
        plans = RecordArray(
            [_locate_lists(own) if isinstance(own, IndexLists) else own for own in build_plans(block_groups)]
        )
        self._groups, self._column_count = _describe_groups(block_groups, plans), column_count
        self._block_count = sum(block_group.block_count for block_group in block_groups)
        self._max_plan = plans.slots.max(0)  # only its counts mean anything
        counts = Plan(*self._max_plan.tolist())
        self._lane_bytes = sum(getattr(counts, name) * size for name, size in _BYTES_PER_ELEMENT.items())

    def describe_stage(self, task: Task) -> dict[str, Any]:
        """The fields of a `StageRecord` that depend on the engine."""
        return dict(
            column_count=self._column_count,
            block_groups=self._groups,
            block_group_count=len(self._groups.slots),
            lane_count=_get_lane_count(task),
            min_count_for_lanes=self._get_min_count_for_lanes(_get_lane_count(task)),
            splits_evenly=False,
            min_threaded_work=int(_THREADED_WORK / task.effort),
            min_long_work=int(_LONG_WORK / task.effort),
        )

    def load_kernel(self, task: Task, lanes: Lanes) -> tuple[Kernel, int]:
        """And the scratch bytes that each thread needs. A kernel that is given none returns that."""
        kernel = _load_variant(_get_variant(task, lanes))
        job = Job._make([0] * len(Job._fields))
        query = Record(job._replace(groups=Record([self._max_plan, 0, 1]), group_count=1, problems=Record([0, 0])))
        kernel.run(query.address)
        return kernel, int(Job(*query.slots).unsolved_count)

    def trace_portable(self, task: Task, is_x86: bool) -> Any:
        """The module of the kernel with one lane, for another processor."""
        return trace(_get_variant(task, Lanes.SINGLE), is_x86)

    def compile(self, stage: Stage) -> None:
        """Every kernel that it may need."""
        for lanes in list(Lanes)[: 2 + stage.is_initial]:
            _load_variant(_get_variant(stage.task, lanes))

    def scratch_bytes(self, batch: int, thread_count: int) -> float:
        """An upper bound on what a call allocates besides its results."""
        min_count, first = self._get_min_count_for_lanes(_MAX_LANE_COUNT), GroupRecord(*self._groups.slots[0].tolist())
        stage = SimpleNamespace(lane_count=_MAX_LANE_COUNT, min_count_for_lanes=min_count)
        count = batch * self._block_count
        is_single = prefers_single_lane(stage, first, count, batch * first.block_count, thread_count)
        lane_count = 1 if is_single else _MAX_LANE_COUNT
        return thread_count * lane_count * self._lane_bytes + count * (GROUP_BYTES + PROBLEM_BYTES)

    def _get_min_count_for_lanes(self, lane_count: int) -> int:
        size = lane_count * self._lane_bytes
        return sys.maxsize if size > _MAX_SCRATCH_BYTES else lane_count // 4 + 1 if size > _LARGE_SCRATCH_BYTES else 0


def _estimate_work(block_group: BlockGroup) -> int:
    return int(block_group.operations) + 4 * len(block_group.entry_row) + 50 * block_group.shape[1]


def _locate_lists(lists: IndexLists) -> Pointer:
    return Pointer(lists.values, lists.starts * lists.values.itemsize)


def _describe_groups(block_groups: Sequence[BlockGroup], plans: RecordArray) -> RecordArray:
    """A `GroupRecord` for each."""
    counts = [
        (block_group.first_block, block_group.block_count, _estimate_work(block_group)) for block_group in block_groups
    ]
    (first_block, block_count, work), operations = (
        np.array(counts).T,
        np.array([own.operations for own in block_groups]),
    )
    # The dense parts of a factor run as SIMD on one lane too. The more of them, the more that gains.
    single_lane_problems = np.maximum((operations / np.maximum(work - operations, 1)) ** 0.5, 2)
    percent = (100 * single_lane_problems).astype(np.int64) * (work > _MIN_SINGLE_LANE_WORK)
    plan = Pointer(plans, np.arange(len(block_groups)) * plans.slots.strides[0])
    return RecordArray(GroupRecord(plan, first_block, block_count, work, percent))


def _get_lane_count(task: Task) -> int:
    return _MAX_LANE_COUNT if task.traits.precision is SINGLE else _MAX_LANE_COUNT // 2


def _get_variant(task: Task, lanes: Lanes) -> Variant:
    width = 1 if lanes == Lanes.SINGLE else _get_lane_count(task)
    return Variant(task.method, task.array_names, task.traits, width, lanes == Lanes.SHARED)


@functools.cache
def _load_variant(variant: Variant) -> Kernel:
    traits, description = variant.traits, variant.traits.describe(variant.method)
    return load_kernel(f"{description} {traits[2:]} {variant[3:]}", description, lambda: trace(variant))
