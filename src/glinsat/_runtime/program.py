"""Runs a list of stages that are not all in the CPU kernels: Python launches each in turn."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from glinsat._arrays import get_namespace, to_device, to_numpy
from glinsat._context import Context
from glinsat._runtime.cpu.program import CpuProgram, allocate_temporary
from glinsat._solver.stages import MERGE, SOLVE_ARRAYS, Stage
from glinsat._solver.tasks import BACKEND, REPORT_WIDTH, STATUS, NormalResult, Result, merge_statuses
from glinsat._status import Status

Run = Callable[[Sequence[Any]], Any]


class Program(Protocol):
    stages: Sequence[Stage]

    def bind(self, arrays: Sequence[Any], batch: int, changing: tuple[str, ...], context: Context) -> Run:
        """A function of arrays like these, of which only the `changing` ones may have other addresses.

        It returns whether every problem is known to be solved. If not, the report tells.
        """


class LaunchSequence:
    """As `CpuProgram`. It waits for the device once, after the initial stages. A CUDA graph gets all of its own."""

    def __init__(
        self, stages: Sequence[Stage], get_engine: Any, names: Sequence[str], temporaries: Mapping[str, int]
    ) -> None:
        self.stages, self._get_engine, self._names, self._temporaries = stages, get_engine, names, temporaries
        self._native_programs: dict[int, CpuProgram] = {}
        kernels = [(index, stage) for index, stage in enumerate(stages) if stage is not MERGE]
        self._unconditional = [index for index, stage in kernels if not stage.is_for_failures]
        self._initial_count = sum(not stage.statuses for _, stage in kernels)
        self._has_several_backends = len({stage.backend.name for _, stage in kernels}) > 1
        self._names_by_stage = {index: _list_names(stage) for index, stage in kernels}

    def bind(self, arrays: Sequence[Any], batch: int, changing: tuple[str, ...], context: Context) -> Run:
        given = dict(zip(self._names, arrays))
        launches = {index: self._bind_stage(index, given, batch, changing, context) for index in self._unconditional}

        def run(arrays: Sequence[Any]) -> bool:
            named, outcome, is_capturing = dict(zip(self._names, arrays)), True, context.is_capturing()
            for index in range(self._initial_count):
                outcome &= launches[index]([*map(named.get, self._names_by_stage[index])])
            is_solved, found = not is_capturing and bool(outcome), dict[str, int]()
            for index in range(self._initial_count, len(self.stages)):
                if (stage := self.stages[index]) is MERGE:
                    _merge_reports(named["report"], named["sample_report"], is_solved, self._has_several_backends)
                elif index in launches:
                    launches[index]([*map(named.get, self._names_by_stage[index])])
                elif not is_solved and (
                    not stage.is_on_host if is_capturing else self._selects_any(stage, named, found)
                ):
                    self._run_later_stage(index, named, batch, context)
                    found.clear()
            return is_solved

        return run

    def _selects_any(self, stage: Stage, named: dict[str, Any], found: dict[str, int]) -> bool:
        """`found` memoises the statuses in each report."""
        if stage.selector not in found and stage.selector in named:
            statuses = to_numpy(named[stage.selector])[..., STATUS::REPORT_WIDTH]
            found[stage.selector] = int(np.bitwise_or.reduce(1 << statuses.astype(int), None))
        return bool(found.get(stage.selector, 0) & stage.statuses)

    def _run_later_stage(self, index: int, named: dict[str, Any], batch: int, context: Context) -> None:
        names = self._names_by_stage[index]
        for name in names:
            if name in self._temporaries and name not in named:
                named[name] = allocate_temporary(context, name, (batch, self._temporaries[name]))
        self._bind_stage(index, named, batch, (), context)([*map(named.get, names)])

    def _bind_stage(self, index: int, named: dict[str, Any], batch: int, changing: Any, context: Context) -> Run:
        """The function takes the arrays of `_list_names`."""
        stage, names = self.stages[index], self._names_by_stage[index]
        if (engine := self._get_engine(stage)) is None:
            return lambda _: False
        arrays, changing = [*map(named.get, names)], tuple(name for name in changing if name in names)
        if not engine.is_native:
            return engine.bind(stage, arrays, batch, [names.index(name) for name in changing])
        if index not in self._native_programs:
            self._native_programs[index] = CpuProgram([stage], self._get_engine, names, {})
        program = self._native_programs[index]
        if context.device_type == "cpu":
            return program.bind(arrays, batch, changing, context)

        results = (Result if stage.task.array_names == SOLVE_ARRAYS else NormalResult)._fields

        def run_on_host(arrays: Sequence[Any]) -> bool:
            copies = [array if array is None else to_numpy(array) for array in arrays]
            is_solved = program.bind(copies, batch, (), context)(copies)
            for name, array, copy in zip(stage.task.array_names, arrays, copies):
                if name in results and array is not None:
                    array[...] = to_device(copy, context.device)
            return is_solved

        return run_on_host


def _list_names(stage: Stage) -> list[str]:
    """The task's arrays, and the selector if it is not the last of them."""
    names = stage.array_names
    return names if names[-1] == stage.selector else [*names, stage.selector]


def _merge_reports(report: Any, merged: Any, is_solved: bool, has_several_backends: bool) -> None:
    """As the CPU driver does, in as few launches as it takes."""
    xp, blocks = get_namespace(report), report.reshape(*merged.shape[:-1], -1, REPORT_WIDTH)
    xp.max(blocks, axis=-2, out=merged)
    if has_several_backends:
        merged[..., BACKEND] = xp.min(blocks[..., BACKEND], axis=-1)
    if not is_solved:  # the maximum hides the statuses below STALLED
        statuses = xp.where(blocks[..., STATUS] >= int(Status.STALLED), 0.0, blocks[..., STATUS])
        is_infeasible = xp.any(statuses == int(Status.INFEASIBLE), axis=-1)
        hidden = merge_statuses(xp.max(statuses, axis=-1), is_infeasible * float(Status.INFEASIBLE))
        merged[..., STATUS] = merge_statuses(merged[..., STATUS], hidden)
