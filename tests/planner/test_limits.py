"""Caches are bounded, and a batch that cannot fit is refused before it is allocated."""

import gc

import numpy as np
import pytest
import torch

import glinsat
from glinsat import Constraints, GLinSAT, SizeLimitError, sets
from glinsat._planner import structures
from glinsat._planner.solver import Solver

BOX = dict(lower=-1, upper=1)
SIMPLEX, TALL = sets.simplex(100), Constraints(A_le=torch.ones(1000, 2), b_le=1, **BOX)


def count_live(kind):
    gc.collect()
    return sum(type(item) is kind for item in gc.get_objects())


@pytest.mark.parametrize("varying", ["rows", "variables"])
def test_sizes_that_change_with_each_call_keep_few_analyses(varying):
    layer, before = GLinSAT(Constraints(**BOX)), count_live(structures.Structure)
    for size in range(2, 102):
        row_count, column_count = (size, 3) if varying == "rows" else (2, size)
        layer(torch.randn(2, column_count), A_le=torch.randn(row_count, column_count), b_le=1)
    assert count_live(structures.Structure) - before <= 32


def test_an_option_that_changes_with_each_call_keeps_few_solvers():
    constraints, scores, before = sets.simplex(4), torch.randn(4), count_live(Solver)
    for max_iter in range(100, 250):
        glinsat.project(scores, constraints, b_eq=1, max_iter=max_iter)
    assert count_live(Solver) - before <= 64


def expand_zeros(*shape, dtype=torch.float32):
    return torch.zeros((), dtype=dtype).expand(shape)


WIDE, MANY = expand_zeros(10**6, 100), expand_zeros(10**5, 2)
OVERSIZED = {
    "project": lambda: glinsat.project(WIDE, SIMPLEX),
    "half precision": lambda: glinsat.project(expand_zeros(10**12, 100, dtype=torch.half), SIMPLEX),
    "numpy": lambda: glinsat.solve(np.broadcast_to(0.0, (10**12, 100)), SIMPLEX),
    "normalised": lambda: glinsat.project(expand_zeros(10**12, 100), SIMPLEX, normalize_scores=True),
    "nearest": lambda: glinsat.nearest(expand_zeros(10**12, 100), SIMPLEX, weights=torch.ones(100)),
    "auxiliary": lambda: glinsat.project(expand_zeros(10**12, 100), sets.l1_ball(100, 1)),
    "decode": lambda: glinsat.decode(WIDE, SIMPLEX),
    "loss": lambda: glinsat.fenchel_young_loss(GLinSAT(SIMPLEX), WIDE, WIDE),
    "violation": lambda: TALL.violation(MANY),
    "a call's bound": lambda: glinsat.project(MANY, TALL, upper=MANY + 1),
    "a call's right-hand side": lambda: glinsat.project(MANY, TALL, b_le=expand_zeros(10**5, 1000)),
    "a set's bound": lambda: GLinSAT(TALL & Constraints(lower=-1, upper=MANY + 1)),
    "a broadcast bound": lambda: Constraints(lower=0, upper=expand_zeros(10**5, 1, 30), shape=(30, 30)),
    "an intersection": lambda: TALL & Constraints(A_le=torch.ones(10**5, 1, 2), b_le=1, **BOX),
    "l1_ball": lambda: sets.l1_ball(1000, torch.ones(10**5)),
    "transport": lambda: sets.transport(torch.ones(1000, 300), torch.ones(1000, 300)),
}


@pytest.mark.parametrize("name", OVERSIZED)
def test_a_batch_that_cannot_fit(monkeypatch, name):
    monkeypatch.setattr("glinsat._memory.available", lambda _: 10**9)
    with pytest.raises(SizeLimitError, match=r"1\.00 GB is free"):
        OVERSIZED[name]()


def test_a_repeated_call_that_no_longer_fits(monkeypatch):
    monkeypatch.setattr("glinsat._memory._ALWAYS_FITS", 1000)
    layer, scores = GLinSAT(SIMPLEX), torch.randn(4, 100)
    layer(scores), layer(scores)
    monkeypatch.setattr("glinsat._memory.available", lambda _: 1000)
    with pytest.raises(SizeLimitError):
        layer(scores)


def test_a_large_output_has_ordinary_storage():
    """FSDP and activation offloading resize it."""
    x = glinsat.project(torch.randn(11_000, 100), SIMPLEX)
    assert x.untyped_storage().resize_(0).nbytes() == 0
