"""A problem to time, and the contenders that are timed on it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch

from benchmarks import families


@dataclass(frozen=True)
class Task:
    family: str  # names the case: references are cached under it
    case: dict
    theta: float = 10.0
    batch: int = 128
    dtype: torch.dtype = torch.float32
    regularizer: str = "binary"

    def __str__(self):
        unusual = [self.regularizer] * (self.regularizer != "binary") + ["float64"] * (self.dtype == torch.float64)
        return ", ".join([self.family, f"batch {self.batch}", f"theta {self.theta:.4g}", *unusual])

    def scores(self, draw=0):
        """Standard normal. The first samples are the same at every batch size and dtype, so they share a reference."""
        shape = self.batch, families.size(self.case)
        return torch.from_numpy(np.random.default_rng(draw + 1).standard_normal(shape, np.float32)).to(self.dtype)

    def first(self, count):
        """The task on at most `count` samples."""
        return replace(self, batch=min(self.batch, count), case=families.of_sample(self.case, slice(count)))

    def upstream(self):
        return self.scores(draw=-1)


def family_task(family, *sizes, **settings):
    """A task on `families.<family>(*sizes)`."""
    name = f"{family}({', '.join(map(str, sizes))})" if sizes else family
    return Task(name, getattr(families, family)(*sizes), **settings)


class Contender(NamedTuple):
    """`build(task)` does the untimed set-up and returns `step(scores, upstream) -> (x, gradient or None)`.

    It must pickle, since it runs in a worker process.
    """

    name: str
    build: Callable
    ours: bool = False
    same_function: bool = True  # if not, the reference does not apply and only its violation is checked
    threads: int | None = None  # by default, as many as torch takes
    fewest_samples: int | None = None  # a slow batch may be cut to this many, and its time scaled up
    capped: bool = False  # one of ours that is stopped at the cell's cap, as a peer is
    baseline: bool = False  # runs on the source that `--baseline` names


class Cell(NamedTuple):
    """Contenders on one task. The others' times are compared with the first's."""

    task: Task
    contenders: list[Contender]
    cap: float = 5.0  # seconds for each call of a contender that is not ours
    with_baseline: bool = True  # off where an older source may take minutes


def differentiated(forward):
    """The step that runs `forward`, and autograd through it."""

    def step(scores, upstream):
        scores = scores.detach().requires_grad_()
        x = forward(scores)
        return x.detach(), torch.autograd.grad(x, scores, upstream.to(x.dtype))[0]

    return step
