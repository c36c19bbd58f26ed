"""Kernel code that reads a block group's plan, and runs the phases of its schedule."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from glinsat._codegen.combiners import COMBINE, IDENTITY
from glinsat._codegen.gpu.target import GpuCode, load_adjacent
from glinsat._codegen.tracer import INDEX, Array, Traced
from glinsat._solver.primitives import minimum, where
from glinsat._symbolic.gpu_plan import FIRST_LIST, RECORD_LENGTH, Plan


class PlanReader:
    """A `Plan` in device memory. Each use loads its field again, which costs less than a register for each."""

    def __init__(self, record: Array) -> None:
        self._record, self._lists = record, Array(record.code, record.pointer, INDEX, read_only=True)
        self.phase_starts = record.offset_by(RECORD_LENGTH)

    def __getattr__(self, name: str) -> Any:
        index = Plan._fields.index(name)
        return self._record[index] if index < FIRST_LIST else self._lists.offset_by(self._record[index])


def iterate_in_parallel(code: GpuCode, start: Any, stop: Any) -> Iterator[Traced]:
    return code.range(start + code.thread, stop, code.thread_count)


def iterate_by_warps(code: GpuCode, start: Any, stop: Any) -> Iterator[tuple[Traced, Traced]]:
    """The same, but whole warps run the body, so it may shuffle. Yields a valid index, and whether it is the lane's."""
    for first in code.range(start + code.warp_start, stop, code.thread_count):
        yield minimum(first + code.lane, stop - 1), first + code.lane < stop


def combine_lanes(code: GpuCode, totals: Sequence[Array], combines: Sequence[str], size: Any, max_size: Any) -> None:
    """Each lane's variables become the totals of its aligned group of `size` lanes. `max_size` is the warp's."""
    distance = code.variable(code.convert(1, INDEX))
    for _ in code.repeat_while(lambda: distance[0] < max_size):
        others = code.shuffle([total[0] for total in totals], code.lane ^ distance[0])
        for total, combine, other in zip(totals, combines, others):
            total[0] = where(distance[0] < size, COMBINE[combine](total[0], other), total[0])
        distance[0] = distance[0] << 1


def run_phase(
    code: GpuCode,
    plan: PlanReader,
    phase: Any,
    kinds: Sequence[tuple[str, Any]],
    read_terms: Callable[[Traced], Sequence[Traced]],
) -> Iterator[tuple[Traced, list[Traced]]]:
    """Yields each target with its totals, to one thread, and ends with a barrier.

    There is a total for each `(combine, element type)` in `kinds`, and `read_terms(position)` gives a term of each.
    """
    combines, tasks = [combine for combine, _ in kinds], plan.tasks
    first, end = plan.phase_starts[phase], plan.phase_starts[phase + 1]

    def load_task(index: Traced) -> list[Traced]:
        return load_adjacent(tasks, 4 * minimum(index, end - 1), 4)

    upcoming = [code.variable(field) for field in load_task(first + code.thread)]  # a round early, to hide its latency
    for task, is_own in iterate_by_warps(code, first, end):
        start, count, target, shape = (field[0] for field in upcoming)
        for field, value in zip(upcoming, load_task(task + code.thread_count)):
            field[0] = value
        stride, group_size, max_group_size = shape & 255, (shape >> 8) & 255, shape >> 16
        totals = [code.variable(code.convert(IDENTITY[combine], element)) for combine, element in kinds]
        for step in code.range(0, where(is_own, count, 0)):
            for total, combine, term in zip(totals, combines, read_terms(start + step * stride)):
                total[0] = COMBINE[combine](total[0], term)
        combine_lanes(code, totals, combines, group_size, max_group_size)
        with code.when(is_own & ((code.lane & (group_size - 1)) == 0)):
            yield target, [total[0] for total in totals]
    code.synchronize_threads()
