"""Launches the GPU kernels. It knows a framework's memory and streams only through a `Host`."""

import ctypes
import functools
import struct
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np

from glinsat._codegen.descriptors import ArrayDescriptor, describe_arrays
from glinsat._codegen.gpu.engine import ConstantsMode, Job
from glinsat._codegen.gpu.memory import Region
from glinsat._runtime.gpu.groups import Resources, SingleThreadGroup, ThreadBlockGroup
from glinsat._runtime.gpu.kernels import Device
from glinsat._runtime.gpu.outcome import Outcome
from glinsat._solver.stages import Stage
from glinsat._solver.tasks import SET_ARRAYS, Settings, Task
from glinsat._status import SizeLimitError
from glinsat._symbolic.blocks import BlockGroup
from glinsat._symbolic.gpu_factor import get_partition

MAX_SCRATCH_BYTES = 1 << 30  # one thread block that needs more still runs
MAX_PROBLEMS = 1 << 30  # their indices have 32 bits
MIN_SINGLE_THREAD_PROBLEMS = 2048  # fewer would not repay a kernel of their own, and would leave the card idle
_MAX_SINGLE_THREAD_SIZE = 64  # rows, columns and entries, whose state fills a thread's registers
_MAX_SINGLE_THREAD_GROUPS = 4  # each is compiled
_WAVES = 4  # of resident thread blocks in a launch: enough to balance the load, and few enough to reuse cached scratch
_MATRIX_ARRAYS = "values", "coupling"
_FLAG, _SCRATCH, _CONSTANTS, _SELECTOR = map(Job._fields.index, ("failure_flag", "scratch", "constants", "selector"))


class Host(Protocol):
    """A buffer has `data_ptr()`. It may be dropped as soon as the work that uses it is in the current stream."""

    def allocate(self, size: int) -> Any: ...

    def upload(self, array: np.ndarray) -> Any: ...

    def get_stream(self) -> int: ...

    def is_capturing(self) -> bool: ...

    def get_cache(self, arrays: Sequence[Any]) -> dict[Any, Any]:
        """A dictionary that lives as long as these arrays if they are constant, and otherwise a new one."""


class Engine:
    """A launch returns an `Outcome`."""

    is_native = False

    def __init__(self, block_groups: Sequence[BlockGroup], column_count: int, device: Device, host: Host) -> None:
        self._device, self._host = device, host
        self._block_groups = sorted(
            block_groups, key=lambda block_group: -block_group.iteration_operations
        )  # so that blocks end together
        tiny = sorted(filter(_suits_one_thread, block_groups), key=lambda block_group: -block_group.block_count)
        self._tiny = {
            block_group: self._upload(SingleThreadGroup(block_group, column_count))
            for block_group in tiny[:_MAX_SINGLE_THREAD_GROUPS]
        }
        by_threads: dict[Any, list[BlockGroup]] = {}
        for block_group in self._block_groups:
            by_threads.setdefault(
                (get_partition(block_group).thread_count, block_group if block_group in self._tiny else None), []
            ).append(block_group)
        self._groups = [(self._upload(ThreadBlockGroup(own, count)), tiny) for (count, tiny), own in by_threads.items()]
        self._resources: dict[Any, Resources] = {}

    def scratch_bytes(self, batch: int, thread_count: int) -> float:
        if (count := batch * sum(block_group.block_count for block_group in self._block_groups)) > MAX_PROBLEMS:
            raise SizeLimitError(
                f'engine="cuda" takes up to {MAX_PROBLEMS} independent blocks in a call, and this batch has {count}. '
                "Use a smaller batch"
            )
        return MAX_SCRATCH_BYTES

    def compile(self, stage: Stage) -> None:
        """Every kernel that it may need."""
        for group in [group for group, _ in self._groups] + list(self._tiny.values()) * (not stage.statuses):
            self._get_resources(group, stage.task)

    def bind(self, stage: Stage, arrays: Any, batch: int, changing: Sequence[int]) -> Callable[[Any], Any]:
        """The last of the arrays is the stage's selector. `changing` has indices among them."""
        first_array, launches, array_count = len(Job._fields) + len(Region), [], len(stage.task.array_names)
        for group, tiny in self._groups:
            if tiny and not stage.statuses and batch * tiny.block_count >= MIN_SINGLE_THREAD_PROBLEMS:
                group = self._tiny[tiny]
            launches.append(self._prepare_launch(group, stage, arrays, batch))
        given = [index for index in changing if index < array_count and arrays[index] is not None]
        slots = [(index, first_array + len(ArrayDescriptor._fields) * index) for index in given]
        return functools.partial(self._launch_all, launches, [*slots, (-1, _SELECTOR)])

    def _launch_all(self, launches: list["_Launch"], slots: Any, arrays: Any) -> Any:
        stream = self._host.get_stream()
        outcome = not self._host.is_capturing() and Outcome(self._device, stream)
        for launch in launches:
            launch.start(self._host, stream, 0 if outcome is False else outcome.flag_address, slots, arrays)
        return outcome

    def _prepare_launch(self, group: Any, stage: Stage, arrays: Any, batch: int) -> "_Launch":
        task, settings, is_first = stage.task, stage.settings, not stage.statuses
        named = dict(zip(task.array_names, arrays))
        resources, descriptors = self._get_resources(group, task), describe_arrays(arrays[: len(task.array_names)])

        def create_launch(mode: ConstantsMode, count: int, constants: Any = None, reference: Any = None) -> _Launch:
            addresses = (0 if buffer is None else buffer.data_ptr() for buffer in (constants, reference, group.lists))
            constants_address, reference_address, lists = addresses
            job = Job(
                *(
                    0,
                    0,
                    resources.scratch_stride,
                    constants_address,
                    resources.constants_stride,
                    mode,
                    reference_address,
                ),
                *(
                    lists,
                    count,
                    count * group.block_count,
                    task.backend_index,
                    stage.statuses,
                    *describe_arrays(arrays[-1:])[:2],
                ),
            )
            return _Launch(resources, job, descriptors, settings, (constants, reference, group))

        def get_constants(names: Sequence[str]) -> Any:
            """Those of the first sample, or None unless all samples share these arrays."""
            own = [array for name in names if (array := named.get(name)) is not None]
            size = -(-group.block_count // resources.problems_per_block) * resources.constants_stride
            if size > MAX_SCRATCH_BYTES or any(array.numel() > array.shape[-1] for array in own):
                return None
            cache, key = self._host.get_cache(own), (resources.kernel, group, settings.has_centre)
            if (constants := cache.get(key)) is None:
                constants, stream = self._host.allocate(size), self._host.get_stream()
                create_launch(ConstantsMode.SETUP, 1, constants).start(self._host, stream, 0, (), arrays)
                if not self._host.is_capturing():  # a graph would fill them only when it is replayed
                    cache[key] = constants
            return constants

        if is_first and (constants := get_constants(SET_ARRAYS)) is not None:
            return create_launch(ConstantsMode.SHARED, batch, constants)
        has_reference = is_first and resources.problems_per_block == 1
        return create_launch(
            ConstantsMode.PRIVATE, batch, None, get_constants(_MATRIX_ARRAYS) if has_reference else None
        )

    def _get_resources(self, group: Any, task: Task) -> Resources:
        if (key := (group, task.method, task.traits)) not in self._resources:
            self._resources[key] = group.find_resources(self._device, task)
        return self._resources[key]

    def _upload(self, group: Any) -> Any:
        group.lists = self._host.upload(group.lists)
        return group


class _Launch:
    def __init__(self, resources: Resources, job: Job, arrays: list[int], settings: Settings, buffers: Any) -> None:
        self._resources, self._buffers = resources, buffers  # which the record points to
        self._is_private = job.constants_mode == ConstantsMode.PRIVATE
        block_bytes = resources.scratch_stride + self._is_private * resources.constants_stride
        limit = min(
            max(MAX_SCRATCH_BYTES // max(block_bytes, 1), 1),
            resources.resident_blocks * (1 if job.statuses else _WAVES),
        )
        self._block_count = min(-(-job.problem_count // resources.problems_per_block), limit)
        self._scratch_bytes = self._block_count * block_bytes
        integers = *job, *resources.region_offsets, *arrays
        self._record = struct.pack(f"{len(integers)}q{len(settings)}d", *integers, *settings)
        self._copy_record = (ctypes.c_int64 * (len(self._record) // 8)).from_buffer_copy

    def start(self, host: Host, stream: int, flag_address: int, slots: Any, arrays: Any) -> None:
        record, resources = self._copy_record(self._record), self._resources
        record[_FLAG] = flag_address
        if self._scratch_bytes:
            scratch = host.allocate(self._scratch_bytes)
            record[_SCRATCH] = scratch.data_ptr()
            if self._is_private:
                record[_CONSTANTS] = record[_SCRATCH] + self._block_count * resources.scratch_stride
        for index, slot in slots:
            record[slot] = arrays[index].data_ptr()
        resources.kernel.launch(self._block_count, resources.thread_count, resources.shared_bytes, record, stream)


def _suits_one_thread(block_group: BlockGroup) -> bool:
    size = sum(block_group.shape) + len(block_group.entry_row)
    return not len(block_group.uneliminated) and block_group.shape[1] > 0 and size <= _MAX_SINGLE_THREAD_SIZE
