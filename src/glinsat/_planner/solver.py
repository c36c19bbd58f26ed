"""All that is decided once for a structure, its options, a dtype and a device."""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from glinsat._context import Context
from glinsat._memory import BoundedCache, require
from glinsat._options import Options
from glinsat._planner.active_set import plan_active_set
from glinsat._planner.backends import MAX_DECIDING_BATCH, choose_backend, is_matrix_free
from glinsat._planner.matrix_scaling import plan_matrix_scaling
from glinsat._planner.structures import Structure
from glinsat._runtime.cpu import engine as cpu
from glinsat._runtime.cpu.program import CpuProgram
from glinsat._runtime.program import LaunchSequence, Program
from glinsat._solver.constants import DOUBLE, LONG_ROW, SINGLE
from glinsat._solver.stages import Backend, Stage, list_temporaries
from glinsat._solver.tasks import REPORT_WIDTH, Settings
from glinsat._symbolic.blocks import BlockGroup, add_factor, build_single_block

SINGLE_TOL, DOUBLE_TOL = 1e-5, 1e-9  # the defaults
_DEFAULT_MAX_ITER = 500
_MAX_MEMOISED_BATCH_SIZES, _MAX_MEMOISED_PROGRAMS = 1024, 64


class BackendEngines:
    """The engine of one backend, and its substitute on the host."""

    def __init__(self, name: str, block_groups: Sequence[BlockGroup], column_count: int, context: Context) -> None:
        self.block_groups, self._column_count = block_groups, column_count
        self.own = build_engine(name, block_groups, column_count, context)

    @functools.cached_property
    def on_host(self) -> Any:
        """It needs a factor, so this is None where that is too large."""
        if self.own.is_native:
            return self.own
        block_groups = [add_factor(block_group) for block_group in self.block_groups]
        return (
            cpu.Engine(block_groups, self._column_count)
            if all(block_group.factor for block_group in block_groups)
            else None
        )


class Solver:
    def __init__(
        self, structure: Structure, options: Options, item_size: int, context: Context, batch: int, has_metric: bool
    ) -> None:
        pattern, is_whole = structure.pattern, is_matrix_free(options, context)
        if is_whole and pattern.coupled.size:
            raise ValueError('linear_solver="cg" cannot take a metric that couples variables; use linear_solver="auto"')
        block_groups, grouped = [build_single_block(pattern)] if is_whole else structure.block_groups, defaultdict(list)
        for block_group in block_groups:
            name = "torch-cg" if is_whole else choose_backend(block_group, options, context, batch)
            has_uneliminated = name != "torch-cg" and len(block_group.uneliminated) > 0
            has_unregularized = block_group.kinds.unregularized_end > block_group.kinds.unregularized_start
            grouped[
                Backend(
                    name, has_unregularized, has_uneliminated, has_uneliminated or block_group.has_unregularized_links
                )
            ].append(block_group)
        self.engines: dict[Backend, BackendEngines] = {}
        for backend, own in grouped.items():
            key = backend, context, is_whole, *(block_group.first_block for block_group in own)
            if key not in structure.prepared:
                structure.prepared[key] = BackendEngines(backend.name, own, pattern.shape[1], context)
            has_long_rows = any(block_group.longest_row > LONG_ROW for block_group in own)
            has_factors = all(block_group.factor is not None for block_group in own)
            self.engines[backend._replace(has_long_rows=has_long_rows, has_factors=has_factors)] = structure.prepared[
                key
            ]
        self.backends, self.pattern, self.options, self.context = list(self.engines), pattern, options, context
        self.block_count, self.has_metric = sum(block_group.block_count for block_group in block_groups), has_metric
        self.precision = SINGLE if item_size == 4 else DOUBLE
        tol = options.tol or (SINGLE_TOL if self.precision is SINGLE else DOUBLE_TOL)
        self.settings = Settings(tol, options.max_iter or _DEFAULT_MAX_ITER, has_single_output=item_size == 4)
        self.is_on_host = context.device_type == "cpu" and options.engine != "cuda"
        self.links_rows = any((np.diff(block_group.column_start) > 1).any() for block_group in block_groups)
        is_double = self.precision is DOUBLE or any(backend.needs_double for backend in self.backends)
        # At most one method goes ahead of the others, since each has its own regulariser.
        self.leading = plan_active_set(structure, options, context, batch, is_double) or plan_matrix_scaling(
            pattern, options, context, self.precision
        )
        self._programs = BoundedCache(_MAX_MEMOISED_PROGRAMS)
        self._batches_that_fit = BoundedCache(_MAX_MEMOISED_BATCH_SIZES)

    def uses_only(self, name: str) -> bool:
        return all(backend.name == name for backend in self.backends)

    def get_program(self, key: Any, names: Sequence[str], list_stages: Callable[[], Sequence[Stage]]) -> Program:
        """`key` must tell these stages from all others. `names` are those of the arrays that a call gives."""
        if (program := self._programs.get(key)) is None:
            stages, temporaries = list_stages(), list_temporaries(*self.pattern.shape, self.block_count * REPORT_WIDTH)
            is_native = self.context.device_type == "cpu" and self.uses_only("numba-cholesky")
            # A reference to the solver would be a cycle, and delay freeing it.
            get_engine = functools.partial(_get_engine, self.engines, self.leading and self.leading.engine)
            program = (CpuProgram if is_native else LaunchSequence)(stages, get_engine, names, temporaries)
            self._programs[key] = program
        return program

    def require_memory(self, batch: int, has_own_values: bool) -> None:
        """Refuses a call that would not fit, before anything of its size is allocated."""
        if (batch, has_own_values) not in self._batches_that_fit:
            (row_count, column_count), entry_count = self.pattern.shape, self.pattern.entries.shape[1] * has_own_values
            size = batch * (32 * column_count + 16 * row_count + 16 * self.block_count + 8 * entry_count)
            thread_count = self.context.get_thread_count()
            size += max(engines.own.scratch_bytes(batch, thread_count) for engines in self.engines.values())
            work = f"A batch of {batch} with {row_count} rows and {column_count} columns"
            if not require(size, self.context.device, work, "Use a smaller batch, or split the constraints."):
                self._batches_that_fit[batch, has_own_values] = True


def find_solver(
    structure: Structure, options: Options, context: Context, leader: Any, values: Any, has_metric: bool = False
) -> Solver:
    """The `leader` has the call's batch and dtype."""
    batch = math.prod(leader.shape[:-1])
    key = options, leader.dtype.itemsize, context, min(batch, MAX_DECIDING_BATCH), has_metric
    if (solver := structure.prepared.get(key)) is None:
        solver = structure.prepared[key] = Solver(structure, *key)
    solver.require_memory(batch, values.ndim > 1)
    return solver


def build_engine(name: str, block_groups: Sequence[BlockGroup], column_count: int, context: Any) -> Any:
    if name.startswith("numba"):
        return cpu.Engine(block_groups, column_count)
    return context.build_engine(name, block_groups, column_count)


def _get_engine(engines: dict[Backend, BackendEngines], leading: Any, stage: Stage) -> Any:
    if stage.backend not in engines:
        return leading
    return engines[stage.backend].on_host if stage.is_on_host else engines[stage.backend].own
