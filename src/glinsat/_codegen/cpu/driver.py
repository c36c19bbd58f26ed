"""Traces the driver: a C function that runs a program's stages on one call, and so takes each sample to its status.

For each stage it selects the problems, packs them into groups of lanes, and runs the stage's kernel. It reads the
program as data, so one driver serves all sets. It allocates and compiles nothing: where it needs the caller for that,
it returns a `Request`, and the next call resumes.
"""

import enum
from collections.abc import Iterator
from typing import Any, NamedTuple

from llvmlite import ir

from glinsat._codegen.cpu.records import GROUP_BYTES, PROBLEM_BYTES, Job, read_record
from glinsat._codegen.cpu.target import CACHE_LINE
from glinsat._codegen.descriptors import ArrayDescriptor, is_among
from glinsat._codegen.tracer import INDEX, INTEGER, SINGLE, VOID, Array, Code, Traced
from glinsat._solver.primitives import Value, maximum, minimum, where
from glinsat._solver.tasks import BACKEND, REPORT_WIDTH, STATUS, Settings, merge_statuses

MAX_KERNEL_ARRAYS = 24
DESCRIPTOR_SLOTS = len(ArrayDescriptor._fields)
_MAX_GROUP_COUNT_PERCENT = 130  # with one block in each group, of that with mixed groups


class Request(enum.IntEnum):
    NONE = 0  # the call is finished
    PREPARE = 1  # the stage lacks its kernel, a temporary array or scratch memory
    LAUNCH = 2  # the caller must run the job's kernel, on threads that the driver cannot start or must not wait for


class Lanes(enum.IntEnum):
    """The variants of a stage's kernel."""

    SINGLE = 0
    ALL = 1
    SHARED = 2  # all, with one lane for the set's constants


class Call(NamedTuple):
    """The header of the driver's argument. A `Job` follows, and from `FIRST_DESCRIPTOR` the program's arrays."""

    request: Any
    stage_index: Any  # of the next stage
    stages: Any  # the address of the address of each `StageRecord`; 0 stands for `MERGE`
    stage_count: Any
    first_temporary: Any  # the index among the arrays; the two before it are the report and the sample's report
    batch: Any
    is_set_shared: Any
    max_threads: Any
    parallel: Any  # 0, or the address of OpenMP's `GOMP_parallel`
    defers_launches: Any  # whether each is a request
    scratch: Any
    scratch_size: Any
    lanes: Any  # these four describe a request
    needed_bytes: Any
    thread_count: Any
    is_long: Any


class StageRecord(NamedTuple):
    """Then come the address of each variant's kernel or 0, and the scratch bytes that a thread needs for each."""

    statuses: Any
    is_for_failures: Any
    is_initial: Any
    selector: Any  # an index among the program's arrays
    array_indices: Any  # the address of those of the kernel's arrays
    array_count: Any
    settings: Any  # their address
    backend_index: Any
    column_count: Any
    block_groups: Any  # the address of the `GroupRecord`s, costliest first
    block_group_count: Any
    lane_count: Any
    min_count_for_lanes: Any  # fewer problems of the first block group would not repay the memory of all lanes
    splits_evenly: Any  # whether a group's time follows its size, so that each thread should get one
    min_threaded_work: Any
    min_long_work: Any  # from which Ctrl-C must be able to reach a launch


class GroupRecord(NamedTuple):
    plan: Any
    first_block: Any
    block_count: Any
    work: Any  # of one group of lanes
    max_single_lane_percent: Any  # of one problem: how many take as long one at a time as a group of lanes


FIRST_DESCRIPTOR = len(Call._fields) + len(Job._fields) + DESCRIPTOR_SLOTS * MAX_KERNEL_ARRAYS + len(Settings._fields)


def prefers_single_lane(stage: Any, costliest: Any, count: Value, first_count: Value, thread_count: Value) -> Value:
    """If the busiest thread then finishes sooner, or memory demands it. `first_count` is of the first block group."""
    percent = minimum(costliest.max_single_lane_percent, 75 * stage.lane_count)
    is_sooner = 100 * _divide_up(count, thread_count) <= percent * _divide_up(count, stage.lane_count * thread_count)
    return is_sooner | (first_count < stage.min_count_for_lanes)


def trace_driver() -> ir.Module:
    code = Code(ir.Module(), "kernel", 1)
    _Driver(code).run_stages()
    return code.module


def _divide_up(count: Value, size: Value) -> Value:
    return (count + (size - 1)) // size


class _Driver:
    def __init__(self, code: Code) -> None:
        self.code, self.address = code, code.parameters[0]
        self.call, self.job_address = read_record(code, Call, self.address), self.address + 8 * len(Call._fields)

    def run_stages(self) -> None:
        code, call = self.code, self.call
        for index in code.range(call.stage_index, call.stage_count):
            self._write(Call, self.address, stage_index=index)
            with code.when((address := code.array(call.stages, INTEGER)[index]) == 0):
                self._merge_reports()
            with code.when(address > 0):
                stage, job = read_record(code, StageRecord, address), read_record(code, Job, self.job_address)
                with code.when((stage.is_for_failures == 0) | (job.unsolved_count > 0)):
                    self._run_stage(stage, code.array(address, INTEGER).offset_by(len(StageRecord._fields)), index)
        with code.when(read_record(code, Job, self.job_address).unsolved_count > 0):
            self._count_failures(read_record(code, StageRecord, code.array(call.stages, INTEGER)[0]).selector)
        self._return(Request.NONE)

    def _count_failures(self, report_index: Traced) -> None:
        """Those that remain after the later stages."""
        code, report = self.code, self._read_descriptor(report_index)
        count = code.variable(code.convert(0, INTEGER))
        for offset in code.range(STATUS, report.size, REPORT_WIDTH):
            count[0] = where(code.array(report.address, SINGLE)[offset] > 0.0, count[0] + 1, count[0])
        self._write(Job, self.job_address, unsolved_count=count[0])

    def _run_stage(self, stage: StageRecord, variants: Array, index: Traced) -> None:
        code, call = self.code, self.call
        count, lanes = self._choose_lanes(stage)
        with code.when(count > 0):
            kernel, scratch_size = variants[lanes], variants[lanes + len(Lanes)]
            list_bytes = (count * (GROUP_BYTES + PROBLEM_BYTES) + CACHE_LINE) & -CACHE_LINE
            self._prepare_if((kernel == 0) | self._copy_arguments(stage), lanes, list_bytes)
            self._prepare_if(list_bytes > call.scratch_size, lanes, list_bytes)
            problems = call.scratch + count * GROUP_BYTES
            group_size = where(lanes == Lanes.SINGLE, 1, stage.lane_count)
            even_size = minimum(group_size, _divide_up(count, call.max_threads))
            group_size = where(stage.splits_evenly > 0, even_size, group_size)
            group_count, work = self._list_groups(stage, problems, group_size, lanes == Lanes.SHARED)
            thread_count = where(work > stage.min_threaded_work, minimum(call.max_threads, group_count), 1)
            needed_bytes = list_bytes + thread_count * scratch_size
            self._prepare_if(needed_bytes > call.scratch_size, lanes, needed_bytes)
            self._write(
                Job,
                self.job_address,
                **dict(next_group=0, next_thread=0, groups=call.scratch, group_count=group_count, problems=problems),
                **dict(
                    column_count=stage.column_count,
                    backend_index=stage.backend_index,
                    is_first=where(stage.statuses > 0, 0, count),
                ),
                **dict(scratch=call.scratch + list_bytes, scratch_size=scratch_size),
            )
            is_long = where(work > stage.min_long_work, work, 0)
            with code.when((is_long > 0) | (call.defers_launches > 0) | ((thread_count > 1) & (call.parallel == 0))):
                self._return(
                    Request.LAUNCH, stage_index=index + 1, lanes=lanes, thread_count=thread_count, is_long=is_long
                )
            with code.when(thread_count == 1):
                code.call_address(kernel, VOID, self.job_address)
            with code.when(thread_count > 1):
                threads, flags = code.convert(thread_count, INDEX), code.convert(0, INDEX)
                code.call_address(call.parallel, VOID, kernel, self.job_address, threads, flags)

    def _choose_lanes(self, stage: StageRecord) -> tuple[Traced, Traced]:
        """The number of selected problems, and the variant for them."""
        code, call = self.code, self.call
        total, first_count, block_count, mixed_count = (code.variable(code.convert(0, INTEGER)) for _ in range(4))
        costliest = code.variable(stage.block_groups)
        for address, group in self._iterate_block_groups(stage):
            count = code.variable(where(stage.statuses > 0, 0, group.block_count * call.batch))
            for block in code.range(0, where(stage.statuses > 0, group.block_count, 0)):
                for _ in self._iterate_selected(stage, group.first_block + block):
                    count[0] += 1
            costliest[0] = where(total[0] == 0, address, costliest[0])
            first_count[0] = where(address == stage.block_groups, count[0], first_count[0])
            total[0], block_count[0] = total[0] + count[0], block_count[0] + group.block_count
            mixed_count[0] += _divide_up(count[0], stage.lane_count)
        unmixed_count = block_count[0] * _divide_up(call.batch, stage.lane_count)
        can_share = (stage.is_initial > 0) & (call.is_set_shared > 0)
        is_shared = can_share & (100 * unmixed_count <= _MAX_GROUP_COUNT_PERCENT * mixed_count[0])
        costliest_group = read_record(code, GroupRecord, costliest[0])
        is_single = prefers_single_lane(stage, costliest_group, total[0], first_count[0], call.max_threads)
        lanes = where(is_shared, code.convert(int(Lanes.SHARED), INTEGER), int(Lanes.ALL))
        return total[0], where(is_single, int(Lanes.SINGLE), lanes)

    def _list_groups(self, stage: StageRecord, address: Traced, size: Traced, is_by_block: Traced) -> tuple[Any, Any]:
        """Writes the job's lists. Returns the number of groups, and their work."""
        code = self.code
        groups, problems = code.array(self.call.scratch, INTEGER), code.array(address, INTEGER)
        group_count, problem_count, work, filled = (code.variable(code.convert(0, INTEGER)) for _ in range(4))
        for _, group in self._iterate_block_groups(stage):
            for block in code.range(0, group.block_count):
                filled[0] = where(is_by_block | (block == 0), size, filled[0])
                for sample in self._iterate_selected(stage, group.first_block + block):
                    with code.when(filled[0] == size):
                        groups[3 * group_count[0]], groups[3 * group_count[0] + 1] = group.plan, problem_count[0]
                        group_count[0], work[0], filled[0] = group_count[0] + 1, work[0] + group.work, 0
                    problems[2 * problem_count[0]], problems[2 * problem_count[0] + 1] = sample, block
                    problem_count[0], filled[0] = problem_count[0] + 1, filled[0] + 1
                    groups[3 * group_count[0] - 1] = filled[0]
        return group_count[0], work[0]

    def _iterate_block_groups(self, stage: StageRecord) -> Iterator[tuple[Traced, GroupRecord]]:
        for index in self.code.range(0, stage.block_group_count):
            address = stage.block_groups + 8 * len(GroupRecord._fields) * index
            yield address, read_record(self.code, GroupRecord, address)

    def _iterate_selected(self, stage: StageRecord, block: Traced) -> Iterator[Traced]:
        """A selector that is not allocated yet selects no sample."""
        code, selector = self.code, self._read_descriptor(stage.selector)
        offset = where(selector.length > REPORT_WIDTH, REPORT_WIDTH * block, 0) + STATUS
        statuses = code.array(selector.address, SINGLE).offset_by(offset)
        for sample in code.range(0, where((stage.statuses == 0) | (selector.item_size > 0), self.call.batch, 0)):
            is_selected = code.variable(stage.statuses == 0)
            with code.when(stage.statuses > 0):
                is_selected[0] = is_among(statuses[sample * selector.length], stage.statuses)
            with code.when(is_selected[0]):
                yield sample

    def _copy_arguments(self, stage: StageRecord) -> Traced:
        """Gives the job its descriptors and settings. Returns whether a temporary array is missing."""
        code = self.code
        slots = code.array(self.job_address, INTEGER).offset_by(len(Job._fields))
        is_missing = code.variable(stage.array_count < 0)
        for position in code.range(0, stage.array_count):
            descriptor = self._read_descriptor(index := code.array(stage.array_indices, INDEX)[position])
            is_missing[0] |= (index >= self.call.first_temporary) & (descriptor.item_size == 0)
            for field, value in enumerate(descriptor):
                slots[DESCRIPTOR_SLOTS * position + field] = value
        for field in range(len(Settings._fields)):
            slots[DESCRIPTOR_SLOTS * stage.array_count + field] = code.array(stage.settings, INTEGER)[field]
        return is_missing[0]

    def _merge_reports(self) -> None:
        code, first = self.code, self.call.first_temporary
        blocks, samples = self._read_descriptor(first - 2), self._read_descriptor(first - 1)
        for sample in code.range(0, self.call.batch):
            reports = code.array(blocks.address, SINGLE).offset_by(sample * blocks.length)
            merged = [code.variable(reports[field]) for field in range(REPORT_WIDTH)]
            for offset in code.range(REPORT_WIDTH, blocks.length, REPORT_WIDTH):
                for field, value in enumerate(merged):
                    combine = {STATUS: merge_statuses, BACKEND: minimum}.get(field, maximum)
                    value[0] = combine(value[0], reports[offset + field])
            for field, value in enumerate(merged):
                code.array(samples.address, SINGLE)[REPORT_WIDTH * sample + field] = value[0]

    def _read_descriptor(self, index: Traced) -> ArrayDescriptor:
        address = self.address + 8 * (FIRST_DESCRIPTOR + DESCRIPTOR_SLOTS * index)
        return read_record(self.code, ArrayDescriptor, address)

    def _write(self, record: Any, address: Traced, **fields: Any) -> None:
        for name, value in fields.items():
            self.code.array(address, INTEGER)[record._fields.index(name)] = value

    def _prepare_if(self, condition: Traced, lanes: Traced, needed_bytes: Traced) -> None:
        with self.code.when(condition):
            self._return(Request.PREPARE, lanes=lanes, needed_bytes=needed_bytes)

    def _return(self, request: Request, **fields: Any) -> None:
        self._write(Call, self.address, request=int(request), **fields)
        self.code.builder.ret_void()
