"""Times the layer across families, batches, sizes, thetas and interfaces, beside the paper's solver and its peers.

    python -m benchmarks.wide [--only SECTION ...] [--skip SECTION ...] [--baseline CHECKOUT] [--mps PATH ...]

Writes wide.md, wide.csv and wide.png.
"""

import time
from pathlib import Path

from benchmarks.harness import report
from benchmarks.harness.cells import Bench
from benchmarks.netlib import model_rows
from benchmarks.wide.plot import plot
from benchmarks.wide.sections import SECTIONS
from benchmarks.wide.startup import startup_rows
from benchmarks.wide.targets import target_table
from benchmarks.wide.training import training_rows

NAMES = [*SECTIONS, "netlib", "training", "startup"]
QUICK_BATCH = 2


def measured(arguments, seconds):
    """Yields every row, and notes in `seconds` how long each section took."""
    with Bench(arguments.baseline) as bench:
        for name in (name for name in dict.fromkeys(arguments.only) if name not in arguments.skip):
            start = time.perf_counter()
            if name == "startup":
                yield from startup_rows(arguments.quick, arguments.baseline)
            elif name == "training":
                yield from training_rows(arguments.quick)
            elif name == "netlib":
                yield from model_rows(arguments.mps)
            else:
                cells = SECTIONS[name]()
                yield from bench.rows(
                    name, [cells[0]._replace(task=cells[0].task.first(QUICK_BATCH))] if arguments.quick else cells
                )
            seconds[name] = time.perf_counter() - start


def main():
    parser = report.argument_parser(__doc__, out=True)
    parser.add_argument("--only", nargs="+", choices=NAMES, default=NAMES, metavar="SECTION", help=", ".join(NAMES))
    parser.add_argument("--skip", nargs="+", choices=NAMES, default=[], metavar="SECTION")
    parser.add_argument("--baseline", type=Path, metavar="CHECKOUT", help="also time the source in CHECKOUT/src")
    parser.add_argument(
        "--mps", nargs="+", type=Path, default=[], metavar="PATH", help="models, or directories of them"
    )
    arguments, seconds = parser.parse_args(), {}
    for path in arguments.mps:
        if not path.exists():
            parser.error(f"--mps: {path} does not exist")
    if arguments.baseline and not (arguments.baseline / "src/glinsat").is_dir():
        parser.error(f"--baseline: {arguments.baseline} has no src/glinsat; give the root of a checkout")
    rows = report.printed(measured(arguments, seconds))
    targets = "A quick run: the targets do not apply." if arguments.quick else target_table(rows)
    report.save_table(rows, arguments.out / "wide", targets)
    plot(rows, arguments.out / "wide.png")
    print(f"\n{targets}\n\nSeconds: {', '.join(f'{name} {spent:.0f}' for name, spent in seconds.items())}")
    print(f"Wrote wide.md, wide.csv and wide.png to {arguments.out}")


if __name__ == "__main__":
    main()
