"""Rows as progress lines, Markdown and CSV, and the options that every script takes."""

import argparse
import csv
import dataclasses
import math
import platform
import statistics
from pathlib import Path

import numba
import torch

from benchmarks.harness.cells import Row

HEADINGS = "Section", "Cell", "Contender", "Time", "Ratio", "Peak MB", "x error", "Gradient error", "Violation", "Note"


def argument_parser(description, out=False):
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--quick", action="store_true", help="small sizes, to check that the script runs")
    if out:
        parser.add_argument(
            "--out", type=Path, default=Path("out/benchmark"), help="the directory for tables and plots"
        )
    return parser


def machine():
    cpu_info = Path("/proc/cpuinfo")
    lines = cpu_info.read_text().splitlines() if cpu_info.exists() else []
    name = next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), platform.machine())
    versions = f"Python {platform.python_version()}, torch {torch.__version__}, Numba {numba.__version__}"
    return f"{name}; threads: {torch.get_num_threads()}; {versions}"


def duration(seconds):
    return "" if seconds is None else f"{seconds:.2f} s" if seconds >= 1 else f"{1e3 * seconds:.3g} ms"


def megabytes(count):
    return "" if count is None else f"{count / 1e6:.{int(count < 1e7)}f}"


def times(ratio):
    return "" if ratio is None else f"{ratio:.{max(0, 2 - math.floor(math.log10(ratio)))}f}x"


def markdown_line(texts):
    return "| " + " | ".join(text.replace("|", "/") for text in texts) + " |"


def markdown(headings, lines):
    return "\n".join(map(markdown_line, [headings, ["---"] * len(headings), *lines]))


def texts_of(row):
    """One text for each of `HEADINGS`."""
    errors = ("" if error is None else f"{error:.0e}" for error in (row.x_error, row.gradient_error, row.violation))
    notes = [row.failure, "" if row.same_function else "another function", row.note]
    notes.append(f"threads: {row.threads}" if row.threads else "")
    notes.append("" if row.reference in ("", "independent") else f"reference: {row.reference}")
    measures = duration(row.seconds), "failed" if row.failure else times(row.ratio), megabytes(row.peak_bytes)
    return row.section, row.cell, row.contender, *measures, *errors, "; ".join(filter(None, notes))


def printed(rows):
    """Prints rows as they come, and returns them as a list."""
    print(machine(), markdown(HEADINGS, []), sep="\n\n", flush=True)
    seen = []
    for row in rows:
        print(markdown_line(texts_of(row)), flush=True)
        seen.append(row)
    return seen


def mean_ratio(rows):
    """The geometric mean of the rows' ratios, and a text that gives it with the count of rows that have none."""
    ratios = [row.ratio for row in rows if row.ratio]
    if not ratios:
        return None, f"none of {len(rows)} cells has a ratio"
    mean = statistics.geometric_mean(ratios)
    return mean, f"{times(mean)} over {len(ratios)} of {len(rows)} cells"


def save_table(rows, stem, preface=""):
    """Writes `stem.md` and `stem.csv`."""
    stem.parent.mkdir(parents=True, exist_ok=True)
    parts = machine(), preface, markdown(HEADINGS, map(texts_of, rows))
    stem.with_suffix(".md").write_text("\n\n".join(filter(None, parts)) + "\n")
    names = [column.name for column in dataclasses.fields(Row) if column.repr]
    with stem.with_suffix(".csv").open("w", newline="") as file:
        csv.writer(file).writerows([names, *([getattr(row, name) for name in names] for row in rows)])
