"""Times the layer beside the paper's solver on the paper's four kinds of set.

    python -m benchmarks.headline [--quick]

Forward plus backward at batch 128, theta 10 and float32, with default options.
"""

from benchmarks.harness import report
from benchmarks.harness.cells import run_cells
from benchmarks.harness.contenders import APDAGD, GLINSAT, PAPER
from benchmarks.harness.tasks import Cell, family_task

FAMILIES = "tour", "matching", "portfolio", "commitment"


def main():
    arguments = report.argument_parser(__doc__).parse_args()
    tasks = [family_task(family, batch=2 if arguments.quick else 128) for family in FAMILIES]
    rows = report.printed(run_cells("headline", [Cell(task, [GLINSAT, PAPER, APDAGD], cap=60.0) for task in tasks]))
    default, paper, apdagd = rows[0::3], rows[1::3], rows[2::3]
    print(f"\nSpeed-up over the paper's solver, geometric mean: {report.mean_ratio(paper)[1]}")
    if not any(row.failure for row in default):
        x_error, gradient_error = (max(getattr(row, name) for row in default) for name in ("x_error", "gradient_error"))
        print(f"Worst errors: x {x_error:.0e}, gradient {gradient_error:.0e}")
    gains = [
        f"{family} {report.times(theirs.ratio / ours.ratio) if theirs.ratio and ours.ratio else 'failed'}"
        for family, theirs, ours in zip(FAMILIES, paper, apdagd)
    ]
    print(f"Speed-up of {APDAGD.name} at the same tolerance: {', '.join(gains)}")


if __name__ == "__main__":
    main()
