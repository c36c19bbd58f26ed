"""The cells of each section. A section moves one thing away from batch 128, theta 10, float32 and shared data."""

from dataclasses import replace

import torch

from benchmarks import families, headline
from benchmarks.harness import contenders
from benchmarks.harness.contenders import EMPTY, FORWARD, GLINSAT, PAPER
from benchmarks.harness.tasks import Cell, Task, family_task
from benchmarks.wide import peers
from benchmarks.wide.solvers import CLARABEL, CLARABEL_UNSEEN, DAQP, PINET, PIQP

FURTHER_FAMILIES = "dense", "flow", "storage", "ranking", "routing", "long_short"
VARIED_FAMILIES = "tour", "flow", "long_short"
SAFETY_SHAPES = (2, 20), (3, 700), (4, 40), (10, 200), (12, 1000)


def _alone(tasks, **settings):
    return [Cell(task, [GLINSAT], **settings) for task in tasks]


def _on_one_thread(task, *rivals, **settings):
    return Cell(task, [rival._replace(threads=1) for rival in rivals], **settings)


def _projection(family, *sizes, theta=1.0, **settings):
    return family_task(family, *sizes, theta=theta, regularizer="euclidean", **settings)


def _varied(setting, values):
    return [family_task(family, **{setting: value}) for family in VARIED_FAMILIES for value in values]


def _data():
    changes = {"b and bounds": families.with_own_limits, "A": families.with_own_matrices}
    return _alone(
        replace(task, family=f"{task.family}, per-sample {label}", case=change(task.case, task.batch))
        for label, change in changes.items()
        for task in map(family_task, VARIED_FAMILIES)
    )


def _interfaces():
    regularizers = [family_task("assignment", regularizer=name) for name in ("binary", "shannon", "euclidean")]
    return [
        Cell(family_task("tour"), [GLINSAT, *contenders.INTERFACES, contenders.COMPILED]),
        Cell(family_task("matching", batch=7), [GLINSAT, contenders.PROJECT, contenders.DECODE]),
        *_alone(regularizers),
    ]


def _score_scales():
    """Both sets have 100 dense rows and 400 variables. The larger the scores, the more bounds bind."""
    methods = contenders.INTERIOR_POINT, contenders.ACTIVE_SET
    return [
        _on_one_thread(_projection(*described, theta=theta), GLINSAT, *methods, with_baseline=False)
        for described in (("safety", 400, 100), ("dense", 400, 50))
        for theta in (0.1, 1.0, 3.0, 100.0)
    ]


def _growth():
    """In pairs, of which the second has ten times the batch, the blocks or the rows."""
    batches = [family_task("flow", batch=batch) for batch in (400, 4000)]
    rows = [family_task("safety", 10, count, batch=16) for count in (100, 1000)]
    return _alone([*batches, family_task("commitment", 12), family_task("commitment", 120), *rows], with_baseline=False)


def _threads():
    tasks = [*_varied("batch", [1024]), family_task("commitment"), _projection("dc3", 100, 1024, batch=1024)]
    return [Cell(task, [GLINSAT._replace(threads=count) for count in (2, 1)], with_baseline=False) for task in tasks]


def _sparse():
    sets = (
        ("epigraph", 20_000),
        ("peak_shaving", 8760),
        ("safety", 10, 1000),
        ("cvar", 30, 2000),
        ("facilities", 20, 300),
    )
    rivals = contenders.UNSEEN, contenders.UNSEEN_BINARY, CLARABEL_UNSEEN
    return [_on_one_thread(_projection(*described, batch=1), *rivals, with_baseline=False) for described in sets]


def _huge():
    tasks = family_task("assignment", 1000, batch=1), family_task("transport", 1000, batch=1, regularizer="shannon")
    return _alone(tasks, with_baseline=False)


def _sinkhorn():
    small, large = (family_task("assignment", side, theta=1.0, regularizer="shannon") for side in (20, 100))
    mild = [_on_one_thread(task, GLINSAT, peers.SINKHORN, peers.POT) for task in (small, large)]
    return [*mild, _on_one_thread(replace(small, theta=10.0), GLINSAT, peers.POT)]


def _on_a_simplex(regularizer, peer):
    return [
        Cell(family_task("simplex", theta=theta, regularizer=regularizer), [GLINSAT, peer]) for theta in (1.0, 10.0)
    ]


def _dc3():
    """Scores of size 10 are the same as `theta` 10. PIQP takes a third of a second for each large sample."""
    return [
        _on_one_thread(
            _projection("dc3", n, batch, batch=batch, theta=theta),
            *(GLINSAT, DAQP, PINET, PIQP)[: 4 if (n, batch) == (100, 128) else 3],
            cap=10.0,
            with_baseline=n == 100,
        )
        for n in (100, 1000)
        for batch, theta in ((128, 1.0), (128, 10.0), (1024, 1.0), (1024, 10.0))
    ]


def _safety():
    def task(n, rows, own):
        case = families.safety(n, rows, 128 if own else None)
        return Task(f"safety({n}, {rows})" + ", per-sample rows" * own, case, 1.0, regularizer="euclidean")

    cells = [(task(n, rows, own), rows) for n, rows in SAFETY_SHAPES for own in (False, True)]
    return [_on_one_thread(task, GLINSAT, DAQP, with_baseline=rows <= 200) for task, rows in cells]


def _single():
    return [
        _on_one_thread(_projection("safety", *shape, batch=1), FORWARD, CLARABEL, PIQP, EMPTY)
        for shape in SAFETY_SHAPES
    ]


def _dense():
    return _alone(family_task("dense", n, n // 2, batch=batch) for n, batch in ((100, 128), (300, 16), (1000, 2)))


def _routes():
    tasks = family_task("tour"), family_task("flow", 600, 2400, batch=1), family_task("dense", 400, 200, batch=4)
    tasks += family_task("dense"), _projection("dc3"), _projection("safety", 10, 200)
    rivals = [GLINSAT, *contenders.ROUTES]
    return [
        Cell(task, rivals + [contenders.CG] * (place < 2), 2.0, with_baseline=False) for place, task in enumerate(tasks)
    ]


SECTIONS = {
    "headline": lambda: [Cell(task, [GLINSAT, PAPER], 30.0) for task in map(family_task, headline.FAMILIES)],
    "families": lambda: [
        Cell(family_task(name), [GLINSAT, PAPER][: 1 if name in ("dense", "storage") else 2], 8.0)
        for name in FURTHER_FAMILIES
    ],
    "batch": lambda: _alone(_varied("batch", (1, 7, 4096))),
    "size": lambda: _alone(
        family_task(*sizes, batch=32) for sizes in (("tour", 64), ("flow", 600, 2400), ("long_short", 2000))
    ),
    "theta": lambda: _alone(_varied("theta", (1.0, 100.0, 1000.0))),
    "dtype": lambda: _alone(_varied("dtype", [torch.float64])),
    "data": _data,
    "overhead": lambda: [Cell(family_task("simplex", 4, batch=1), [GLINSAT, EMPTY])],
    "interfaces": _interfaces,
    "gradients": lambda: [
        Cell(family_task(family), [GLINSAT, contenders.DATA_GRADIENTS]) for family in VARIED_FAMILIES
    ],
    "masks": lambda: [
        Cell(family_task("assignment", theta=theta), [GLINSAT, contenders.MASKED]) for theta in (10.0, 1000.0)
    ],
    "scales": _score_scales,
    "growth": _growth,
    "threads": _threads,
    "routes": _routes,
    "sparse": _sparse,
    "huge": _huge,
    "birkhoff": lambda: _alone(
        family_task("assignment", 4, batch=131_072, theta=1.0, regularizer=name) for name in ("shannon", "binary")
    ),
    "sinkhorn": _sinkhorn,
    "softmax": lambda: _on_a_simplex("shannon", peers.SOFTMAX),
    "sparsemax": lambda: _on_a_simplex("euclidean", peers.SPARSEMAX),
    "dc3": _dc3,
    "safety": _safety,
    "single": _single,
    "power": lambda: [_on_one_thread(_projection("power_flow"), GLINSAT, DAQP, PIQP, PINET, with_baseline=False)],
    "dense": _dense,
    "layers": lambda: [
        Cell(family_task("long_short"), [GLINSAT, peers.CVXPYLAYERS]),
        Cell(family_task("portfolio"), [GLINSAT, peers.LINSAT]),
        Cell(_projection("routing", 16), [GLINSAT, peers.QPTH, peers.CVXPYLAYERS], 10.0),
    ],
}
