"""Writes a solve into the exported function: its program as constant data, and a call of the driver."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from llvmlite import ir

from glinsat._codegen.cpu.driver import (
    DESCRIPTOR_SLOTS,
    Lanes,
    StageRecord,
    trace_driver,
)
from glinsat._codegen.cpu.records import GROUP_BYTES, PROBLEM_BYTES
from glinsat._codegen.cpu.target import CACHE_LINE
from glinsat._codegen.descriptors import Placeholder, describe_arrays
from glinsat._codegen.tracer import INDEX, INTEGER, SINGLE, VOID, Array, Traced
from glinsat._context import NUMPY
from glinsat._export.arrays import ELEMENTS, TracedArray
from glinsat._export.function import Function
from glinsat._options import Options
from glinsat._planner.backends import find_need_for_torch
from glinsat._planner.calls import split_metric
from glinsat._planner.plans import SolvePlan
from glinsat._planner.solver import find_solver
from glinsat._planner.structures import find_structure
from glinsat._runtime.cpu.program import CALL, CpuProgram
from glinsat._solver.stages import MERGE
from glinsat._solver.tasks import REPORT_WIDTH, STATUS, Problem

_SINGLE, _DOUBLE = np.dtype(np.float32), np.dtype(np.float64)


class ExportedSolve:
    """`modules` has the code that the function calls. Each module defines `kernel`, for the name that is its key."""

    def __init__(self, code: Function, is_x86: bool) -> None:
        self._code, self._is_x86 = code, is_x86
        self.modules: dict[str, ir.Module] = {"driver": trace_driver()}
        self._kernels: dict[Any, tuple[ir.Function, int]] = {}

    def trace(self, arguments: Sequence[Any], options: Options) -> tuple[Array, Traced]:
        """The solver's `x`, and the status. The `arguments` are those of `run_solve`."""
        code, (program, arrays) = self._code, self._plan(arguments, options)
        call = code.allocate(slot_count := program.call_type._length_, INTEGER)
        placeholders = [Placeholder(own.shape, own.dtype) if isinstance(own, TracedArray) else own for own in arrays]
        slots: Any = np.frombuffer(program.pack_call(placeholders, 1), np.int64).tolist()
        named, memory = dict(zip(program.names, arrays)), {}
        for name, length in program.temporaries.items():
            named[name] = Placeholder((length,), _SINGLE if name.endswith("report") else _DOUBLE)
            slots[(slot := program.get_slot(name)) : slot + DESCRIPTOR_SLOTS] = describe_arrays([named[name]])
        for name, array in named.items():
            if isinstance(array, np.ndarray):
                slots[program.get_slot(name)] = array
            elif isinstance(array, Placeholder):
                memory[name] = code.allocate(array.shape[0], ELEMENTS[array.dtype])
            elif array is not None:
                memory[name] = array.store()
        slots[CALL.stages], scratch_bytes = self._link_stages(program, named["report"].shape[0] // REPORT_WIDTH)
        slots[CALL.max_threads], slots[CALL.scratch_size] = 1, scratch_bytes
        template = code.array(code.locate_constant(slots), INTEGER)
        for index in code.range(0, slot_count):
            call[index] = template[index]
        for name, own in memory.items():
            call[program.get_slot(name)] = own.address
            for index in code.range(0, named[name].shape[0]) if name.endswith("_report") else ():
                own[index] = 0.0
        call[CALL.scratch] = code.allocate(scratch_bytes // 4, SINGLE).address
        code.call("driver", VOID, call.address.raw)
        status = memory.get("sample_report", memory["report"])[STATUS]
        return memory["x"], Traced(code, code.builder.fptosi(status.raw, INDEX))

    def _plan(self, arguments: Sequence[Any], options: Options) -> tuple[Any, tuple[Any, ...]]:
        """The program, and its arrays. Those of the results are placeholders."""
        scores, *data, pattern, _, _, linear, metric, metric_pattern, rounding, row_rounding, null = arguments
        structure = find_structure(pattern, metric_pattern, data[2], data[3], scores.shape[-1], linear, options)
        if reason := find_need_for_torch(structure, options):
            raise ValueError(f"{reason} cannot be exported, since it needs torch. Use the default options")
        given = Problem(*[scores, *data, *split_metric(metric, structure.pattern), row_rounding, null])
        problem = Problem(*map(_to_argument, given))
        solver = find_solver(structure, options, NUMPY, problem.scores, problem.values, metric is not None)
        plan = SolvePlan(solver, problem, rounding, has_fallback=True)
        (row_count, column_count), block_count = structure.pattern.shape, solver.block_count
        inputs = [
            own if isinstance(own, TracedArray) else planned for own, planned in zip((*given[1:], None), plan.data)
        ]
        lengths = scores.shape[-1], row_count, column_count, column_count, block_count * REPORT_WIDTH
        results = [Placeholder((length,), _DOUBLE if index == 1 else _SINGLE) for index, length in enumerate(lengths)]
        merged = Placeholder((REPORT_WIDTH,), _SINGLE) if block_count > 1 else None
        return plan.get_program(plan.prefers_newton(problem.scores)), (scores, *inputs, *results, merged)

    def _link_stages(self, program: CpuProgram, block_count: int) -> tuple[list[Any], int]:
        """The list of stages, with kernels of one lane; and the scratch bytes that any of them needs."""
        records: list[Any] = []
        for stage, engine, record in zip(program.stages, program.engines, program.records):
            if stage is MERGE:
                records.append(0)
                continue
            if (key := (id(engine), stage.task)) not in self._kernels:
                scratch_bytes = engine.load_kernel(stage.task, Lanes.SINGLE)[1]
                self._kernels[key] = self._declare_kernel(engine, stage.task), scratch_bytes
            fields = StageRecord(*record.fields[: len(StageRecord._fields)])
            fields = fields._replace(lane_count=1, min_long_work=np.iinfo(np.int64).max)
            records.append([*fields, *(field for field in self._kernels[key] for _ in Lanes)])
        size = block_count * (GROUP_BYTES + PROBLEM_BYTES) + max(size for _, size in self._kernels.values())
        return records, (size // CACHE_LINE + 2) * CACHE_LINE

    def _declare_kernel(self, engine: Any, task: Any) -> ir.Function:
        """Backends may share a kernel."""
        name = f"{task.method.__name__} {task.traits.describe(task.method)} {task.traits[2:]}"
        if name not in self.modules:
            self.modules[name] = engine.trace_portable(task, self._is_x86)
            ir.Function(self._code.module, ir.FunctionType(VOID, [INTEGER]), name)
        return self._code.module.globals[name]


def _to_argument(array: Any) -> Any:
    if isinstance(array, TracedArray):
        return Placeholder(array.shape, array.dtype)
    return array if array is None else NUMPY.make_contiguous(array)
