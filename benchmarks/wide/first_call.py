"""Prints, as JSON, a new process's steps up to its first gradients, with the seconds and peak memory of each.

With `--tour` it goes on to try each regulariser and precision, a batch of 1, and a sample that is infeasible.
"""

import itertools
import json
import sys
import time

from benchmarks.harness.memory import process_peak


def steps(tour):
    """Yields each step's name when it is done."""
    import torch

    yield "import torch"
    import glinsat

    yield "import glinsat"
    for side, label in ((20, ""), (21, ", a second set")):
        layer = glinsat.GLinSAT(glinsat.sets.assignment(side, side))
        yield f"construction{label}"
        layer(torch.randn(128, side * side, requires_grad=True)).square().sum().backward()
        yield f"first call{label}"
    choices = ("binary", "shannon", "euclidean"), (torch.float32, torch.float64), (128, 1), (1.0, 99.0)
    for regularizer, dtype, batch, total in itertools.product(*choices) if tour else ():
        scores, totals = torch.randn(batch, 400, dtype=dtype, requires_grad=True), torch.full((40,), total)
        glinsat.solve(
            scores, glinsat.sets.assignment(20), regularizer=regularizer, b_eq=totals
        ).x.square().sum().backward()
    yield "tour"


def main():
    records, start = {}, time.perf_counter()
    for step in steps("--tour" in sys.argv):
        records[step] = time.perf_counter() - start, process_peak()
        start = time.perf_counter()
    print(json.dumps(records))


if __name__ == "__main__":
    main()
