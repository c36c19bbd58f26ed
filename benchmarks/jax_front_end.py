"""Times `glinsat.jax` beside the torch layer, Pinet and OTT: forward plus backward, under `jax.jit`, on one core.

    python -m benchmarks.jax_front_end [--quick]

The contenders of a cell take turns in one process. Each time is the median of the process's CPU time for one step.
"""

import contextlib
import functools
import itertools
import os
import statistics
import time

if hasattr(os, "sched_setaffinity"):  # before XLA and torch size their thread pools
    os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])

import jax
import numpy as np
import torch

import glinsat.jax
from benchmarks import families
from benchmarks.harness import report
from benchmarks.harness.accuracy import CHECKED_SAMPLES, errors
from benchmarks.harness.tasks import family_task
from benchmarks.wide.solvers import ERROR, PINET

SAMPLING_SECONDS, MIN_ROUND_COUNT = 2.0, 5
OTT_THRESHOLDS = 1e-1, 1e-2, 1e-3, 3e-4, 1e-4, 3e-5
OTT_MAX_ITERATIONS, OTT_GRADIENT_ERROR = 5000, 1e-2


def compile_step(forward, task, fields=()):
    """A function that returns `x`, and the gradients by the scores and the `fields` that `forward` reads."""

    def run(scores, upstream, *arrays):
        x, pull_back = jax.vjp(forward, scores, *arrays)
        return x, *pull_back(upstream)

    arrays = [jax.numpy.asarray(np.asarray(array)) for array in (task.scores(), task.upstream(), *fields)]
    compiled = jax.jit(run).lower(*arrays).compile()
    return lambda: jax.block_until_ready(compiled(*arrays))


def build_jax(task, names, is_learned):
    rows = glinsat.Constraints(**task.case)

    def forward(scores, *arrays):
        fields = dict(zip(names, arrays if is_learned else map(jax.lax.stop_gradient, arrays)))
        return glinsat.jax.project(scores, rows, task.theta, regularizer=task.regularizer, **fields)

    return compile_step(forward, task, get_fields(task, names))


def build_torch(task, names, is_learned):
    layer = glinsat.GLinSAT(glinsat.Constraints(**task.case), task.theta, regularizer=task.regularizer)
    fields = {name: torch.tensor(a, requires_grad=is_learned) for name, a in zip(names, get_fields(task, names))}
    scores, upstream = task.scores().requires_grad_(), task.upstream()

    def step():
        x = layer(scores, **fields)
        return x.detach(), *torch.autograd.grad(x, [scores, *fields.values()] if is_learned else scores, upstream)

    return step


def get_fields(task, names):
    return [np.asarray(task.case[name], np.float32) for name in names]


def build_pinet(task):
    step = PINET.build(task)
    jax.config.update("jax_enable_x64", False)  # it turns that on
    return jax.enable_x64(True)(functools.partial(step, task.scores(), task.upstream())), step.settings


def build_ott(task):
    """The fastest of its kernel and log modes, and of its implicit and unrolled gradients, that is accurate enough."""
    from ott.geometry.geometry import Geometry
    from ott.solvers.linear import solve

    side = int(families.size(task.case) ** 0.5)

    def forward(scores, **settings):
        def solve_one(own):  # it expects costs that are not negative
            geometry, ones = Geometry(cost_matrix=own.max() - own, epsilon=1 / task.theta), jax.numpy.ones(side)
            return solve(geometry, ones, ones, max_iterations=OTT_MAX_ITERATIONS, **settings).matrix

        return jax.vmap(solve_one)(scores.reshape(-1, side, side)).reshape(scores.shape)

    def is_accurate(function):
        return errors(task, np.asarray(function(task.scores()[:CHECKED_SAMPLES].numpy())), None)[0] <= ERROR

    candidates = []
    for lse_mode in (False, True):
        choices = (functools.partial(forward, lse_mode=lse_mode, threshold=own) for own in OTT_THRESHOLDS)
        chosen = next(filter(is_accurate, choices), None)
        for name, settings in dict(implicit={}, unrolled=dict(implicit_diff=None)).items() if chosen else ():
            step = compile_step(functools.partial(chosen, **settings), task)
            with contextlib.suppress(jax.errors.JaxRuntimeError):  # its linear solve can raise on sharp scores
                if measure_errors(task, step)[1] <= OTT_GRADIENT_ERROR:
                    text = f"{'log' if lse_mode else 'kernel'}, {name}, threshold {chosen.keywords['threshold']}"
                    candidates.append((min(measure_seconds(step) for _ in range(MIN_ROUND_COUNT)), step, text))
    return min(candidates, key=lambda candidate: candidate[0])[1:]


def measure_errors(task, step):
    return errors(task, *(np.asarray(array[:CHECKED_SAMPLES], float) for array in step()[:2]))[:2]


def measure_seconds(step):
    start = time.process_time()
    step()
    return time.process_time() - start


def list_cells():
    """Each is a task, the fields that come with the call, whether they get gradients, and a peer."""
    yield family_task("simplex", 4, batch=1), [], False, None
    for family in ("tour", "matching", "portfolio", "commitment"):
        yield family_task(family), [], False, None
    for is_learned in (False, True):
        yield family_task("matching"), ["b_eq"], is_learned, None
    for n, theta in ((100, 1.0), (100, 10.0), (1000, 1.0)):
        task = family_task("dc3", n, 128, theta=theta, regularizer="euclidean")
        yield task, ["b_eq"], False, ("Pinet", build_pinet)
    for side, theta in ((20, 1.0), (20, 10.0), (100, 1.0)):
        yield family_task("assignment", side, theta=theta, regularizer="shannon"), [], False, ("OTT", build_ott)


def main():
    parser = report.argument_parser(__doc__)
    parser.add_argument("--only", default="", metavar="TEXT", help="the cells whose names contain TEXT")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    print(f"{report.machine()}, JAX {jax.__version__}\n")
    print(report.markdown_line(["Cell", "Contender", "Time", "Ratio", "x error", "Gradient error"]))
    print(report.markdown_line(["---"] * 6))
    for task, names, is_learned, peer in itertools.islice(list_cells(), 2 if arguments.quick else None):
        cell = ", ".join([str(task), *(f"{'learned' if is_learned else 'per-call'} {name}" for name in names)])
        if arguments.only not in cell:
            continue
        steps = {"glinsat.jax": build_jax(task, names, is_learned), "torch": build_torch(task, names, is_learned)}
        if peer:
            step, settings = peer[1](task)
            steps[f"{peer[0]} ({settings})"] = step
        found, times = {name: measure_errors(task, step) for name, step in steps.items()}, []
        while len(times) < MIN_ROUND_COUNT or sum(map(sum, times)) < SAMPLING_SECONDS:
            times.append([min(measure_seconds(step), measure_seconds(step)) for step in steps.values()])
        medians = [statistics.median(own) for own in zip(*times)]
        for name, seconds in zip(steps, medians):
            timing = report.duration(seconds), report.times(seconds / medians[0])
            print(report.markdown_line([cell, name, *timing, *(f"{error:.0e}" for error in found[name])]), flush=True)


if __name__ == "__main__":
    main()
