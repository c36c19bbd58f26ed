"""Describes a matrix with row and column sums to the CPU driver, and compiles the kernels of Sinkhorn's method."""

from typing import Any

from glinsat._codegen.cpu.driver import Lanes
from glinsat._codegen.cpu.target import CACHE_LINE
from glinsat._codegen.cpu.vector_engine import trace_vector_method
from glinsat._runtime.cpu.records import Record
from glinsat._runtime.cpu.whole_samples import describe_whole_sample_stage
from glinsat._runtime.host import Kernel, load_kernel
from glinsat._solver.sweep import Grid, Vectors
from glinsat._solver.tasks import Task

_PADDING = CACHE_LINE // 4  # elements
_GROUP_WORK = 4096  # a thread claims this many matrix entries at once
# Newton's method takes as long as this many iterations, and one more for each row or column on the shorter side.
_BASE_ITERATIONS = 16


class Engine:
    is_native = True

    def __init__(self, row_count: int, column_count: int, has_column_sums: bool, has_rows_first: bool) -> None:
        stride, vector_stride = (
            -(-count // _PADDING) * _PADDING for count in (column_count, max(row_count, column_count))
        )
        offsets = (0, row_count) if has_rows_first else (column_count, 0)
        limit = _BASE_ITERATIONS + min(row_count, column_count)
        self.grid = Grid(
            row_count, column_count, column_count * has_column_sums, *offsets, stride, vector_stride, limit
        )

    def describe_stage(self, task: Task) -> dict[str, Any]:
        """As for the other CPU kernels."""
        size = self.grid.row_count * self.grid.column_count
        group_size = max(_GROUP_WORK // size, 1)
        return describe_whole_sample_stage(Record(self.grid), group_size, group_size * size)

    def load_kernel(self, task: Task, lanes: Lanes) -> tuple[Kernel, int]:
        grid, description = self.grid, task.traits.describe(task.method)
        kernel = load_kernel(description, description, lambda: self.trace_portable(task))
        return kernel, 8 * (len(Vectors._fields) * grid.vector_stride + grid.row_count * grid.stride)

    def trace_portable(self, task: Task, is_x86: bool = False) -> Any:
        return trace_vector_method(task.method, task.array_names, Grid, task.traits.precision)
