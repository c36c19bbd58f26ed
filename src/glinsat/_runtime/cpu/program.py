"""Packs a list of stages for the CPU driver, calls the driver, and serves its requests."""

import ctypes
import functools
import struct
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from glinsat._codegen.cpu.driver import (
    DESCRIPTOR_SLOTS,
    FIRST_DESCRIPTOR,
    MAX_KERNEL_ARRAYS,
    Call,
    Lanes,
    Request,
    StageRecord,
    trace_driver,
)
from glinsat._codegen.cpu.records import Job
from glinsat._codegen.descriptors import ArrayDescriptor, describe_arrays
from glinsat._context import NUMPY, Context
from glinsat._runtime.cpu import threads
from glinsat._runtime.cpu.records import Record
from glinsat._runtime.cpu.scratch import get_scratch_memory
from glinsat._runtime.host import Kernel, load_kernel
from glinsat._solver.iteration_log import is_logging, write_line
from glinsat._solver.stages import MERGE, Stage
from glinsat._solver.tasks import SET_ARRAYS

# Indices among a call's slots.
CALL = Call._make(range(len(Call._fields)))
JOB = Job._make(range(len(CALL), len(CALL) + len(Job._fields)))
_REQUEST, _THREADS, _SCRATCH, _UNSOLVED = CALL.request, CALL.max_threads, CALL.scratch, JOB.unsolved_count
_FIRST_KERNEL, _LENGTH = len(StageRecord._fields), ArrayDescriptor._fields.index("length")
_LogFunction = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.POINTER(ctypes.c_double))


@functools.cache
def load_driver() -> Kernel:
    return load_kernel("driver", "driver", trace_driver)


def allocate_temporary(context: Context, name: str, shape: Sequence[int]) -> Any:
    """A report starts with no problem selected."""
    if name.endswith("report"):
        return context.allocate_zeros(shape, context.float32)
    return context.allocate(shape, context.float64)


class CpuProgram:
    """A call gives the arrays in `names`. `temporaries` has the lengths of others, and all the rest are absent."""

    def __init__(
        self, stages: Sequence[Stage], get_engine: Any, names: Sequence[str], temporaries: Mapping[str, int]
    ) -> None:
        self.stages, self.names, self.temporaries = stages, names, temporaries
        self.engines: list[Any] = [stage and get_engine(stage) for stage in stages]
        self._indices = {name: index for index, name in enumerate((*names, *temporaries), 1)}  # 0 is always absent
        self.records: list[Any] = [
            0 if stage is MERGE else self._pack(stage, engine) for stage, engine in zip(stages, self.engines)
        ]
        self._slots: dict[tuple[str, ...], list[tuple[int, int]]] = {}
        self.stage_list = Record(self.records)
        self._set_fields = [
            DESCRIPTOR_SLOTS * index + _LENGTH for index, name in enumerate(names) if name in SET_ARRAYS
        ]
        given, padding = DESCRIPTOR_SLOTS * len(names), 8 * DESCRIPTOR_SLOTS * len(temporaries)
        gaps = 8 * (_UNSOLVED - _THREADS), 8 * (FIRST_DESCRIPTOR + DESCRIPTOR_SLOTS - _UNSOLVED - 1)
        self._packer = struct.Struct(f"{_THREADS}q{gaps[0]}xq{gaps[1]}x{given}q{padding}x")
        self.call_type = ctypes.c_int64 * (self._packer.size // 8)

    def get_slot(self, name: str) -> int:
        """That of the array's address, in a call."""
        return FIRST_DESCRIPTOR + DESCRIPTOR_SLOTS * self._indices[name]

    def pack_call(self, arrays: Sequence[Any], batch: int) -> bytes:
        """It lacks only the threads and the scratch memory."""
        fields = describe_arrays(arrays)
        is_set_shared = all(fields[index] == fields[index + 1] for index in self._set_fields)
        header = Request.NONE, 0, self.stage_list.address, len(self.stages), len(self.names) + 1, batch, is_set_shared
        return self._packer.pack(*header, self.stages[0].is_for_failures, *fields)

    def bind(self, arrays: Sequence[Any], batch: int, changing: tuple[str, ...], context: Context) -> Any:
        """See `Program.bind`."""
        template, copy, drive = self.pack_call(arrays, batch), self.call_type.from_buffer_copy, load_driver().run
        slots = [(index, slot) for index, slot in self._list_slots(changing) if arrays[index] is not None]
        get_address, get_thread_count = context.get_address, context.get_thread_count

        def run(arrays: Sequence[Any]) -> bool:
            call = copy(template)
            for index, slot in slots:
                call[slot] = get_address(arrays[index])
            call[_THREADS] = thread_count = get_thread_count()
            if thread_count > 1:
                call[CALL.parallel] = threads.find_openmp_entry()
            if is_logging():
                call[CALL.defers_launches] = True
            owned: dict[str, Any] = {}
            owned["scratch"], call[_SCRATCH], call[_SCRATCH + 1] = get_scratch_memory(0)
            drive(address := ctypes.addressof(call))
            while call[_REQUEST]:
                self.serve_request(call, owned)
                drive(address)
            return not call[_UNSOLVED]

        return run

    def serve_request(self, call: Any, owned: dict[str, Any]) -> None:
        """It puts what it allocates in `owned`, which must live until the call is finished."""
        if call[_REQUEST] == Request.LAUNCH:
            self._launch(call)
            return
        index = call[CALL.stage_index]
        self.prepare_kernel(index, Lanes(call[CALL.lanes]))
        for name in self.stages[index].array_names:
            if name in self.temporaries and name not in owned:
                owned[name] = allocate_temporary(NUMPY, name, (call[CALL.batch], self.temporaries[name]))
                call[(slot := self.get_slot(name)) : slot + DESCRIPTOR_SLOTS] = describe_arrays([owned[name]])
        if call[CALL.needed_bytes] > call[CALL.scratch_size]:
            owned["scratch"], call[_SCRATCH], call[CALL.scratch_size] = get_scratch_memory(call[CALL.needed_bytes])

    def prepare_kernel(self, index: int, lanes: Lanes) -> None:
        variants = self.records[index].slots[_FIRST_KERNEL:]
        if not variants[lanes]:
            kernel, variants[len(Lanes) + lanes] = self.engines[index].load_kernel(self.stages[index].task, lanes)
            variants[lanes] = kernel.address  # last, since other threads may be running the program

    def _list_slots(self, names: tuple[str, ...]) -> list[tuple[int, int]]:
        """Each array's index among those that a call gives, and its slot."""
        if names not in self._slots:
            self._slots[names] = [(self._indices[name] - 1, self.get_slot(name)) for name in names]
        return self._slots[names]

    def _launch(self, call: Any) -> None:
        index, job = call[CALL.stage_index] - 1, ctypes.addressof(call) + 8 * len(CALL)
        kernel = int(self.records[index].slots[_FIRST_KERNEL + call[CALL.lanes]])
        task, sample = self.stages[index].task, ctypes.c_int64.from_address(call[JOB.problems]).value
        if call[CALL.defers_launches]:
            log = _LogFunction(lambda names, values: write_line(task, sample, zip(names.decode().split(), values)))
            call[JOB.log] = ctypes.cast(log, ctypes.c_void_p).value
        if call[CALL.is_long]:
            threads.run_interruptibly(
                kernel, job, call[CALL.thread_count], lambda: call.__setitem__(JOB.is_cancelled, 1)
            )
        else:
            threads.run_kernel(kernel, job, call[CALL.thread_count])

    def _pack(self, stage: Stage, engine: Any) -> Record:
        indices = np.array([self._indices.get(name, 0) for name in stage.array_names], np.uint32)
        assert len(indices) <= MAX_KERNEL_ARRAYS
        fields = StageRecord(
            stage.statuses,
            stage.is_for_failures,
            stage.is_initial,
            self._indices.get(stage.selector, 0),
            indices,
            len(indices),
            np.array(stage.settings, np.float64),
            stage.task.backend_index,
            **engine.describe_stage(stage.task),
        )
        return Record([*fields, *[0] * 2 * len(Lanes)])
