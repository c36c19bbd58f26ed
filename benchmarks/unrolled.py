"""Time and peak memory of the paper's method, with the unrolled and the implicit backward pass, as theta grows.

python -m benchmarks.unrolled [--out DIRECTORY] [--quick]
"""

import math

from matplotlib.figure import Figure

from benchmarks.harness import report
from benchmarks.harness.cells import run_cells
from benchmarks.harness.contenders import module
from benchmarks.harness.tasks import Cell, family_task

PASSES = [module(backward, method="apdagd", backward=backward) for backward in ("implicit", "unrolled")]


def plot(rows, path):
    figure = Figure((8, 3.4), layout="constrained")
    measures = ("seconds", 1.0, "Forward plus backward (s)"), ("peak_bytes", 1e6, "Peak memory (MB)")
    for axes, (measure, unit, label) in zip(figure.subplots(1, 2), measures):
        for contender in PASSES:
            own = [row for row in rows if row.contender == contender.name]
            values = [(getattr(row, measure) or math.nan) / unit for row in own]
            axes.loglog([row.task.theta for row in own], values, "o-", label=contender.name)
        axes.set(xlabel="theta", ylabel=label)
        axes.legend()
    figure.suptitle(f'method="apdagd" on {rows[0].task.family}, batch {rows[0].task.batch}')
    figure.savefig(path, dpi=130)


def main():
    arguments = report.argument_parser(__doc__, out=True).parse_args()
    thetas, batch = ((1.0, 3.0), 2) if arguments.quick else ((1.0, 3.0, 10.0, 30.0, 100.0), 32)
    cells = [Cell(family_task("matching", theta=theta, batch=batch), PASSES) for theta in thetas]
    rows = report.printed(run_cells("unrolled", cells))
    report.save_table(rows, arguments.out / "unrolled")
    plot(rows, arguments.out / "unrolled.png")


if __name__ == "__main__":
    main()
