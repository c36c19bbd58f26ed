"""Times one contender on one task."""

import itertools
import statistics
import time
from typing import NamedTuple

import numpy as np

import glinsat
from benchmarks import families
from benchmarks.harness.accuracy import CHECKED_SAMPLES
from benchmarks.harness.memory import with_peak_growth
from benchmarks.harness.worker import COMPILE_TIMEOUT

DRAWS = 4
SET_UP_SECONDS = 20.0  # beyond the cap, for imports and the search for a peer's settings
SLOW_SECONDS = 0.5
SAMPLING_SECONDS = 0.2


class Timing(NamedTuple):
    seconds: float
    peak_bytes: int | None
    note: str
    violation: float | None = None
    x: np.ndarray | None = None  # of the checked samples
    gradient: np.ndarray | None = None


def clocked(call, *arguments, **keywords):
    """The call's result, and the seconds that it took."""
    start = time.perf_counter()
    result = call(*arguments, **keywords)
    return result, time.perf_counter() - start


def violation_of(case, x):
    """The batch's largest excess over a row or bound, as a share of its largest entry if that is over 1."""
    return float(glinsat.Constraints(**case).violation(x).max() / x.abs().max().clamp_min(1))


def time_steps(task, contender, cap):
    """A worker's job. A slow call is timed once; otherwise the time is a median over changing scores."""
    cap, batch = cap if contender.capped or not contender.ours else COMPILE_TIMEOUT, task.batch
    yield cap + SET_UP_SECONDS
    if contender.fewest_samples and batch > contender.fewest_samples and _is_large(task):
        task = task.first(contender.fewest_samples)
    step, upstream, draws = contender.build(task), task.upstream(), [task.scores(draw) for draw in range(DRAWS)]
    notes = getattr(step, "settings", ""), f"scaled up from {task.batch} samples" * (task.batch < batch)

    def watched():
        return with_peak_growth(lambda: clocked(step, draws[0], upstream))

    yield cap
    (answer, seconds), peak = watched()
    yield COMPILE_TIMEOUT
    if contender.ours or seconds < 4 * SLOW_SECONDS:  # the first call may have compiled or loaded something
        (answer, seconds), peak = watched()
    if seconds < SLOW_SECONDS:
        seconds = _median_seconds(step, draws, upstream, at_least=3 if contender.ours else 1)
    (x, gradient), measures = answer, (seconds * batch / task.batch, peak, "; ".join(filter(None, notes)))
    if x is None:
        return Timing(*measures)
    checked = (None if table is None else table[:CHECKED_SAMPLES].double().numpy() for table in (x, gradient))
    return Timing(*measures, violation_of(task.case, x), *checked)


def _is_large(task):
    return task.batch * families.row_count(task.case) * families.size(task.case) > 5e6


def _median_seconds(step, draws, upstream, at_least):
    times, end = [], time.perf_counter() + SAMPLING_SECONDS
    for scores in itertools.cycle(draws[1:] + draws[:1]):  # a peer may start from its last answer
        times.append(clocked(step, scores, upstream)[1])
        if len(times) >= at_least and time.perf_counter() > end:
            return statistics.median(times)
