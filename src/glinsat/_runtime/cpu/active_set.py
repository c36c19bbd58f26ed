"""Describes a pattern to the CPU driver and the active-set kernel, and reduces a matrix that samples share."""

import functools
import weakref
from typing import Any

import numpy as np

from glinsat._codegen.cpu.driver import Lanes
from glinsat._codegen.cpu.vector_engine import trace_vector_method
from glinsat._context import NUMPY
from glinsat._runtime.cpu.program import CpuProgram
from glinsat._runtime.cpu.records import Record
from glinsat._runtime.cpu.scratch import allocate_aligned
from glinsat._runtime.cpu.whole_samples import describe_whole_sample_stage
from glinsat._runtime.host import Kernel, load_kernel
from glinsat._solver.active_set import tile
from glinsat._solver.active_set.method import active_set
from glinsat._solver.active_set.protocol import ARRAY_NAMES, LANES, Shape
from glinsat._solver.constants import DOUBLE
from glinsat._solver.protocol import Traits
from glinsat._solver.regularizers import EUCLIDEAN
from glinsat._solver.stages import ACTIVE_SET, Stage
from glinsat._solver.tasks import Settings, Task
from glinsat._symbolic.blocks import Pattern

_TILE = 8  # samples for each reading of a shared matrix
_TILED_VARIABLES = 32  # with fewer, a tile's own vectors outweigh the matrix
_SMALL_TILE, _SMALL_ROW_COUNT = 4, 64  # tiny samples wait on their own results, so the processor overlaps a few
_GRAM_DIMENSION, _GRAM_ROWS = 128, 4096  # a stored product beats a dot product this long; 128 MB at most
_CACHED_GRAM_ROWS = 192  # it beats a short one too, if the matrix stays in the cache
_DERIVATIVE_NAMES = dict(scores="direction", x="step", dual="multiplier")
_REDUCED_ARRAYS = "values", "diagonal", "coupling", "reduction"


@functools.cache
def load_active_set_kernel() -> Kernel:
    return load_kernel("active set", "active set", _trace_kernel)


@functools.lru_cache(maxsize=64)
def get_active_set_stage(settings: Settings, is_backward: bool, is_shared: bool) -> Stage:
    """If the matrix `is_shared`, the array `reduction` has its reduction."""
    names = (_DERIVATIVE_NAMES if is_backward else {}) | ({} if is_shared else dict(reduction=""))
    return Stage(ACTIVE_SET, _get_task(tuple(map(names.get, ARRAY_NAMES, ARRAY_NAMES))), settings)


def _trace_kernel() -> Any:
    return trace_vector_method(active_set, ARRAY_NAMES, Shape, DOUBLE)


def _get_task(names: tuple[str, ...]) -> Task:
    """The names tell the engine what the task is for. An empty one stands for an absent array."""
    return ACTIVE_SET.get_task(active_set, names, Traits(EUCLIDEAN, DOUBLE))


def _pad(variable_count: int) -> int:
    return -(-variable_count // LANES) * LANES


def _list_pairs(positions: np.ndarray, stride: int) -> np.ndarray:
    """Pairs of a value's index and a position for it, in an order that fills one cache line after another."""
    order = np.lexsort((positions.ravel(), positions.ravel() % stride // LANES))
    return np.c_[order % max(positions.shape[1], 1), positions.ravel()[order]].astype(np.uint32)


class Engine:
    """For a pattern whose only columns are the scored variables and one slack for each of the first rows."""

    is_native = True

    def __init__(self, pattern: Pattern) -> None:
        variable_count, slacks = pattern.kinds.scored, pattern.shape[1] - pattern.kinds.scored
        equalities, (row, column) = pattern.shape[0] - slacks, pattern.entries[:, : pattern.entries.shape[1] - slacks]
        unequal, equal, end = np.cumsum([_pad(variable_count), _pad(slacks), _pad(equalities)]).tolist()
        stride = (end + unequal + LANES) | LANES  # an odd number of cache lines, so that columns fall in different sets
        positions = column * stride + row + np.where(row < slacks, unequal, equal - slacks)
        both_ways = pattern.coupled * stride + end + pattern.coupled[::-1]
        self._lists = _list_pairs(positions[None], stride), _list_pairs(both_ways, stride)
        lists = [number for listed in self._lists for number in (len(listed), listed)]
        self._starts = np.searchsorted(self._lists[0][:, 1] % stride // LANES, np.arange(stride // LANES + 1))
        stacked_count, row_stride = end + unequal * bool(pattern.coupled.size), (unequal + LANES) | LANES
        has_gram = equal <= (_GRAM_ROWS if variable_count - equalities >= _GRAM_DIMENSION else _CACHED_GRAM_ROWS)
        sizes = (
            variable_count,
            slacks,
            equalities,
            unequal,
            equal,
            end,
            stacked_count,
            stride,
            row_stride,
            variable_count + 1,
        )
        self.shape = Shape._make([*sizes, has_gram, *lists, self._starts, False, False])
        self._reducer: CpuProgram | None = None
        self._own_bytes = 8 * ((4 + 2 * variable_count) * stride + variable_count * (end - equal) + equal * row_stride)
        self.shared_bytes = self._own_bytes + 8 * has_gram * equal * equal
        self._tile = _TILE if variable_count >= _TILED_VARIABLES else _SMALL_TILE if end <= _SMALL_ROW_COUNT else 1

    def thread_bytes(self, is_shared: bool) -> int:
        shape, vectors = self.shape, tile.THREAD_VECTORS + tile.SAMPLE_VECTORS * (self._tile if is_shared else 1)
        return 8 * (vectors * shape.stride + shape.max_member_count * shape.row_stride) + self._own_bytes * (
            not is_shared
        )

    def describe_stage(self, task: Task) -> dict[str, Any]:
        """As for the other CPU kernels. A problem is a whole sample."""
        shape, is_shared = self.shape, "reduction" in task.array_names
        roles = dict(is_backward="direction" in task.array_names, is_reducing="report" not in task.array_names)
        plan = Record(shape._replace(has_gram=shape.has_gram and is_shared, **roles))
        tile_size = self._tile if is_shared else 1
        work = (
            shape.variable_count * shape.stacked_count * (tile_size if is_shared else 1 + shape.variable_count // LANES)
        )
        return describe_whole_sample_stage(plan, tile_size, work)

    def load_kernel(self, task: Task, lanes: Lanes) -> tuple[Kernel, int]:
        return load_active_set_kernel(), self.thread_bytes("reduction" in task.array_names)

    def trace_portable(self, task: Task, is_x86: bool) -> Any:
        return _trace_kernel()

    def reduce(self, values: np.ndarray, diagonal: Any, coupling: Any) -> np.ndarray:
        arrays = values, diagonal, coupling, allocate_aligned(self.shared_bytes)
        if self._reducer is None:
            stage = Stage(ACTIVE_SET, _get_task(tuple(name if name in _REDUCED_ARRAYS else "" for name in ARRAY_NAMES)))
            self._reducer = CpuProgram([stage], lambda _: weakref.proxy(self), _REDUCED_ARRAYS, {})
        self._reducer.bind(arrays, 1, (), NUMPY)(arrays)
        return arrays[-1]
