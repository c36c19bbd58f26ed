"""Times the layer on one card, beside the paper's solver, Pinet and its own other engines.

    python -m benchmarks.gpu [SECTION ...]
    GLINSAT_CUDA_EMULATOR=1 python -m benchmarks.gpu --quick     # with no card; its times mean nothing

A time is the median of forward plus backward passes through the layer in float32, until the card is idle again.
"""

import importlib.util
import multiprocessing
import os
import statistics
import tempfile
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from unittest import mock

import torch

from benchmarks.harness import report
from benchmarks.harness.accuracy import CHECKED_SAMPLES, errors
from benchmarks.harness.contenders import PAPER, layer_for, module
from benchmarks.harness.tasks import differentiated, family_task
from benchmarks.harness.timing import DRAWS, SAMPLING_SECONDS, clocked
from benchmarks.headline import FAMILIES
from benchmarks.wide.solvers import PINET

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
ENGINES = "cuda", "numba", "torch"
PROJECTION = dict(theta=1.0, regularizer="euclidean")
MAX_SECONDS = 0.05  # an engine that is this slow, and loses, is not timed at larger batches


def run_to_completion(step, *arguments):
    answer = step(*arguments)
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()
    return answer


def time_step(step, task, device=DEVICE):
    """The median seconds after a first call, and that call's results."""
    upstream, draws = task.upstream().to(device), [task.scores(draw).to(device) for draw in range(DRAWS)]
    results, times = [array[:CHECKED_SAMPLES].double().cpu() for array in step(draws[0], upstream)], []
    while sum(times) < SAMPLING_SECONDS:
        times.append(clocked(run_to_completion, step, draws[(len(times) + 1) % DRAWS], upstream)[1])
    return statistics.median(times), results


def build_step(task, engine="cuda"):
    return differentiated(layer_for(task, engine=engine).to(DEVICE))


def build_replay(task):
    """The copies into the graph's inputs are left out: a network in the same graph would write them in place."""
    layer, graph = layer_for(task, engine="cuda").to(DEVICE), torch.cuda.CUDAGraph()
    step = differentiated(lambda scores: layer.solve(scores).x)
    inputs = task.scores().to(DEVICE), task.upstream().to(DEVICE)
    step(*inputs)
    with torch.cuda.graph(graph):
        results = step(*inputs)
    return lambda *_: (graph.replay(), results)[1]


def print_row(task, name, step, device=DEVICE):
    seconds, results = time_step(step, task, device)
    accuracy = (f"{error:.0e}" for error in errors(task, *(array.numpy() for array in results))[:2])
    print(report.markdown_line([str(task), name, report.duration(seconds), *accuracy]), flush=True)
    return seconds


def compare_with_paper(quick):
    for batch in (2,) if quick else (128, 1024):
        tasks = [family_task(name, batch=batch) for name in FAMILIES[: 1 if quick else None]]
        ours = [print_row(task, "glinsat", build_step(task)) for task in tasks]
        theirs = [print_row(task, PAPER.name, PAPER.build(task)) for task in tasks]
        mean = statistics.geometric_mean(paper / own for paper, own in zip(theirs, ours))
        print(f"Geometric mean at batch {batch}: {report.times(mean)}")


def time_large_sets(quick):
    task = family_task("commitment", *((2, 4) if quick else (360, 96)), batch=2 if quick else 16)
    print_row(task, "glinsat", build_step(task))


def time_graphs(quick):
    tiny = family_task("assignment", 4, batch=131_072, theta=1.0, regularizer="shannon")
    for task in (tiny, family_task("tour", batch=1024)) if DEVICE.type == "cuda" else ():
        print_row(task, "glinsat", build_step(task))
        print_row(task, "replayed from a graph", build_replay(task))


def compare_projections(quick):
    batch = 4 if quick else 1024
    for sizes in (("dc3", 100, batch), ("safety", 10, 200)):
        task = family_task(*sizes, batch=batch, **PROJECTION)
        print_row(task, "glinsat", build_step(task))
        print_row(task, 'engine="auto"', build_step(task, "auto"))
        print_row(task, "scores on the host", module().build(task), "cpu")
        if importlib.util.find_spec("pinet"):
            print_row(task, PINET.name, PINET.build(task), "cpu")


def compare_engines(quick):
    tasks = [family_task(name) for name in ("tour", "portfolio", "commitment", "storage", "dense", "flow")]
    tasks += family_task("assignment", 4), family_task("assignment", 100), family_task("dense", 600, 150)
    tasks += family_task("safety", 10, 200, **PROJECTION), family_task("peak_shaving", 1000)
    for task in tasks[: 1 if quick else None]:
        engines = ENGINES
        for batch in (1,) if quick else (1, 16, 128, 1024, 16_384, 100_000):
            sized = replace(task, batch=batch)
            times = {engine: time_step(build_step(sized, engine), sized)[0] for engine in ("auto", *engines)}
            best = min(times[engine] for engine in engines)
            cells = [f"{engine} {report.duration(seconds)}" for engine, seconds in times.items()]
            print(report.markdown_line([str(sized), *cells, report.times(times["auto"] / best)]), flush=True)
            engines = [engine for engine in engines if times[engine] < max(MAX_SECONDS, 2 * best)]
            if best > MAX_SECONDS / 2:
                break


def measure_first_call(task):
    scores, upstream = task.scores().to(DEVICE), task.upstream().to(DEVICE)
    return clocked(lambda: run_to_completion(build_step(task), scores, upstream))[1]


def time_first_call(quick):
    task = family_task("tour", batch=1 if quick else 128)
    with (
        tempfile.TemporaryDirectory() as cache,
        mock.patch.dict(os.environ, CUDA_CACHE_PATH=cache, NUMBA_CACHE_DIR=cache),
    ):
        for state in ("empty", "filled"):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                seconds = process.submit(measure_first_call, task).result()
            print(
                report.markdown_line([str(task), f"first call, caches {state}", report.duration(seconds)]), flush=True
            )


SECTIONS = dict(
    paper=compare_with_paper,
    large=time_large_sets,
    graphs=time_graphs,
    projections=compare_projections,
    first_call=time_first_call,
    engines=compare_engines,
)


def main():
    parser = report.argument_parser(__doc__)
    parser.add_argument("sections", nargs="*", choices=list(SECTIONS), help="by default, all")
    arguments = parser.parse_args()
    if DEVICE.type != "cuda" and not arguments.quick:
        parser.error("no GPU was found")
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # or JAX would take most of the card's memory
    print(f"{torch.cuda.get_device_name() if DEVICE.type == 'cuda' else 'The emulator'}; {report.machine()}")
    for name in arguments.sections or SECTIONS:
        print(f"\n## {name}", flush=True)
        SECTIONS[name](arguments.quick)


if __name__ == "__main__":
    main()
