"""Describes to the CPU driver a stage whose problems are whole samples, and not blocks."""

from typing import Any

from glinsat._codegen.cpu.driver import GroupRecord
from glinsat._runtime.cpu.records import Record

_THREADED_WORK, _LONG_WORK = 30_000, 200_000_000  # in matrix entries, over the batch


def describe_whole_sample_stage(plan: Record, group_size: int, group_work: int) -> dict[str, Any]:
    """A thread claims `group_size` samples at once, which cost `group_work` matrix entries."""
    return dict(
        column_count=0,
        block_groups=Record(GroupRecord(plan, 0, 1, group_work, 0)),
        block_group_count=1,
        lane_count=group_size,
        min_count_for_lanes=0,
        splits_evenly=True,
        min_threaded_work=_THREADED_WORK,
        min_long_work=_LONG_WORK,
    )
