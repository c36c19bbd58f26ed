"""Runs cells, and turns their timings into the rows of a table."""

import math
from contextlib import ExitStack
from dataclasses import dataclass, field

from benchmarks.harness.accuracy import errors
from benchmarks.harness.tasks import Task
from benchmarks.harness.timing import time_steps
from benchmarks.harness.worker import JobFailed, Worker

LIMITS = dict(violation=1e-2, x_error=1e-2, gradient_error=1e-1)  # past these, an answer counts as a failure
BASELINE = "baseline"


@dataclass
class Row:
    section: str
    cell: str
    contender: str
    seconds: float | None = None
    ratio: float | None = None  # to the time of the cell's first contender, if neither failed
    peak_bytes: int | None = None
    x_error: float | None = None
    gradient_error: float | None = None
    violation: float | None = None
    reference: str = ""
    failure: str = ""
    note: str = ""
    threads: int | None = None
    ours: bool = True
    same_function: bool = True
    task: Task | None = field(default=None, repr=False)


class Bench(ExitStack):
    """Keeps a worker for each source and thread count. Contenders that may be stopped have workers of their own."""

    def __init__(self, baseline=None):
        super().__init__()
        self._baseline, self._workers = baseline, {}

    def worker(self, contender):
        key = contender.threads, self._baseline if contender.baseline else None, contender.ours and not contender.capped
        if key not in self._workers:
            self._workers[key] = self.enter_context(Worker(*key[:2]))
        return self._workers[key]

    def rows(self, section, cells):
        """Yields each contender's row as it is measured."""
        for cell in cells:
            first, older = None, cell.contenders[0]._replace(name=BASELINE, baseline=True)
            for contender in cell.contenders + [older] * bool(self._baseline and cell.with_baseline):
                row = _measure(self.worker(contender), section, cell, contender)
                if first and not (first.failure or row.failure):
                    row.ratio = row.seconds / first.seconds
                first = first or row
                yield row


def run_cells(section, cells):
    with Bench() as bench:
        yield from bench.rows(section, cells)


def _measure(worker, section, cell, contender):
    row = Row(section, str(cell.task), contender.name, task=cell.task, threads=contender.threads)
    row.ours, row.same_function = contender.ours, contender.same_function
    try:
        row.seconds, row.peak_bytes, row.note, row.violation, x, gradient = worker.run(
            time_steps, cell.task, contender, cell.cap
        )
    except JobFailed as failure:
        row.failure = str(failure)
        return row
    if x is not None and contender.same_function:
        row.x_error, row.gradient_error, row.reference = errors(cell.task, x, gradient)
        if row.reference == "none":
            row.x_error = row.gradient_error = None
    for name, limit in LIMITS.items():
        value = getattr(row, name)
        if value is not None and (math.isnan(value) or value > limit):
            row.failure = row.failure or f"{name.replace('_', ' ')} not under {limit:g}"
    return row
