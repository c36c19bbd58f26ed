"""Trains networks through models from applications, checks every value and gradient, and counts the outcomes.

python -m benchmarks.training --seed 1 --samples 1000000
python -m benchmarks.training --models cvar turnover --regularizers euclidean --precisions bfloat16
"""

import argparse
import collections
import itertools
import math
import sys
import time

import numpy as np

from benchmarks.training.loop import FAULTS, PRECISIONS, REGULARIZERS, Run, list_failures, train
from benchmarks.training.models import MODELS


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--samples", type=int, default=100_000, help="in all, shared evenly among the runs")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--engine", default="auto")
    for name, choices in (("models", MODELS), ("regularizers", REGULARIZERS), ("precisions", PRECISIONS)):
        parser.add_argument(f"--{name}", nargs="+", choices=list(choices), default=list(choices), metavar="NAME")
    arguments = parser.parse_args()
    kinds = list(itertools.product(arguments.models, arguments.regularizers, arguments.precisions))
    step_count = max(math.ceil(arguments.samples / len(kinds) / arguments.batch_size), 2)
    rng, totals, start = np.random.default_rng(arguments.seed), collections.Counter(), time.process_time()
    for kind in kinds:
        seed = int(rng.integers(2**31))
        run = Run(*kind, seed, step_count, arguments.batch_size, is_zero_initialized=seed % 4 == 0)
        totals += (counts := train(run, engine=arguments.engine))
        if failures := list_failures(counts):
            print(f"{run}  # {failures}", flush=True)
    sample_count = len(kinds) * step_count * arguments.batch_size
    print(
        f"\n{sample_count:,} samples of {len(kinds)} runs, in {time.process_time() - start:.0f} s of processor time\n"
    )
    for outcome in sorted({*totals, *FAULTS}):
        print(f"{totals[outcome]:9,}  {outcome}")
    sys.exit(bool(list_failures(totals)))


if __name__ == "__main__":
    main()
