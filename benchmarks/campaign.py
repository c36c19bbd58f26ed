"""Runs generated hard sets through the layer, judges values and gradients, and counts the outcomes.

python -m benchmarks.campaign --seed 1 --samples 100000
python -m benchmarks.campaign --replay "Wide(seed=...)"
"""

import argparse
import collections
import sys
import time

import numpy as np
import torch

from tests import hard_cases
from tests.campaign import judge, wide


def describe(verdict):
    worst = ", ".join(
        f"{name} {errors.max():.3g} (sample {errors.argmax()})" for name, errors in verdict.errors.items()
    )
    return f"{dict(verdict.counts)}\nWorst errors in units of tol: {worst}"


def run(seed, samples, where, **options):
    """Prints the recipe of each failing set, then the totals. Returns whether nothing was wrong."""
    rng, start = np.random.default_rng(seed), time.process_time()
    totals, worst, done, sets = collections.Counter(), dict.fromkeys(judge.LIMITS, 0.0), 0, 0
    while done < samples:
        recipe = hard_cases.draw(rng)
        if not all(word in repr(recipe) for word in where):
            continue
        verdict = hard_cases.replay(recipe, **options)
        totals.update(verdict.counts)
        worst = {name: max(worst[name], errors.max()) for name, errors in verdict.errors.items()}
        done, sets = done + len(verdict.solution.x), sets + 1
        failures = verdict.faults | dict(unsolved=verdict.unsolved, raised=verdict.counts["gradient raised"])
        if any(failures.values()):
            sizes = {f"wrong {name}": f" (to {errors.max():.2g} tol)" for name, errors in verdict.errors.items()}
            found = ", ".join(f"{count} {name}{sizes.get(name, '')}" for name, count in failures.items() if count)
            print(f'"{recipe}"  # {found}', flush=True)
    print(f"\n{done:,} samples of {sets:,} sets, in {time.process_time() - start:.0f} s of processor time\n")
    for outcome in sorted(totals.keys() | set(judge.FAULTS), key=str):
        print(f"{totals[outcome]:9,}  {outcome if isinstance(outcome, str) else ', '.join(outcome)}")
    print("\nWorst errors in units of tol:")
    for name, limit in judge.LIMITS.items():
        print(f"{worst[name]:9.3g}  {name} (at most {limit})")
    return totals["values compared"] > 0 and not any(totals[name] for name in judge.FAULTS)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--samples", type=int, default=100_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--engine", default="auto")
    parser.add_argument("--where", nargs="+", default=[], metavar="TEXT", help="only recipes that hold every TEXT")
    parser.add_argument("--replay", metavar="RECIPE", help="one set, as a run printed it")
    arguments = parser.parse_args()
    if arguments.replay:
        recipe = eval(arguments.replay, dict(Wide=wide.Wide, Recipe=hard_cases.Recipe, torch=torch))
        print(describe(hard_cases.replay(recipe, engine=arguments.engine)))
    elif not run(arguments.seed, arguments.samples, arguments.where, engine=arguments.engine):
        sys.exit(1)


if __name__ == "__main__":
    main()
