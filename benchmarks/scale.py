"""Times the largest problems, each in a fresh process.

    python -m benchmarks.scale [--quick]

Unit commitment at the paper's largest size and at a tenth of its units, then one connected sparse system whose factor
fills in. Default options, theta 10 and float32.
"""

import statistics
from typing import NamedTuple

from benchmarks import families
from benchmarks.harness import report
from benchmarks.harness.contenders import layer_for
from benchmarks.harness.memory import process_peak
from benchmarks.harness.tasks import differentiated, family_task
from benchmarks.harness.timing import clocked, violation_of
from benchmarks.harness.worker import COMPILE_TIMEOUT, JobFailed, Worker

HEADINGS = "Set", "Rows", "Variables", "Construction", "First call", "Later calls", "Process peak MB", "Route"
HEADINGS += "Iterations", "Violation"


class Outcome(NamedTuple):
    construction: float
    first_call: float
    later_call: float
    peak_bytes: int | None
    route: str
    iterations: int
    violation: float


def measure(task, later_calls):
    """A worker's job. Every call is forward plus backward, on new scores."""
    layer, construction = clocked(layer_for, task)
    solutions, seconds, upstream = [], [], task.upstream()

    def forward(scores):
        solutions.append(layer.solve(scores))
        return solutions[0].x

    for draw in range(1 + later_calls):
        yield COMPILE_TIMEOUT
        solutions.clear()
        seconds.append(clocked(differentiated(forward), task.scores(draw), upstream)[1])
        if not solutions[0].ok.all():
            raise RuntimeError(f"statuses {solutions[0].status.tolist()}")
    (last,), peak = solutions, process_peak()
    checks = last.engine, int(last.iterations.max()), violation_of(task.case, last.x.detach())
    return Outcome(construction, seconds[0], statistics.median(seconds[1:]), peak, *checks)


def run(task, later_calls):
    """Prints the task's line. Returns its outcome, or None if it failed."""
    texts = [str(task), f"{families.row_count(task.case):,}", f"{families.size(task.case):,}"]
    try:
        with Worker() as worker:
            outcome = worker.run(measure, task, later_calls)
    except JobFailed as failure:
        print(report.markdown_line([*texts, f"failed: {failure}"]), flush=True)
        return None
    texts += [*map(report.duration, outcome[:3]), report.megabytes(outcome.peak_bytes), outcome.route]
    print(report.markdown_line([*texts, str(outcome.iterations), f"{outcome.violation:.0e}"]), flush=True)
    return outcome


def main():
    units, periods, rows = (20, 24, 3000) if report.argument_parser(__doc__).parse_args().quick else (360, 96, 100_000)
    print(report.machine(), report.markdown(HEADINGS, []), sep="\n\n", flush=True)
    tenth, whole = (run(family_task("commitment", count, periods, batch=16), 3) for count in (units // 10, units))
    run(family_task("tangled", rows, batch=1), 1)
    if tenth and whole:
        print(f"\nTen times the units takes {report.times(whole.later_call / tenth.later_call)} the time.")


if __name__ == "__main__":
    main()
