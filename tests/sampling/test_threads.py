"""The results do not depend on the number of threads."""

import pytest
import torch

import glinsat
from glinsat.distributions import PolytopeNormal


@pytest.mark.parametrize("has_openmp", [True, False])
def test_three_threads_give_the_bits_of_one(monkeypatch, has_openmp):
    rows, scores, results = glinsat.sets.routing(16, 4, 2, 9), torch.randn(250, 64), []
    layer, x = glinsat.GLinSAT(rows, 60.0), glinsat.project(scores, rows)
    if not has_openmp:
        monkeypatch.setattr("glinsat._runtime.cpu.chunks.find_openmp_entry", lambda: 0)
    for thread_count in (1, 3):
        monkeypatch.setattr("glinsat._runtime.cpu.chunks.get_thread_count", lambda count=thread_count: count)
        vertices = glinsat.sample_vertex(x, rows, (3,), torch.Generator().manual_seed(0))
        log_prob = PolytopeNormal(layer, 0 * scores, 1.0).log_prob_from_scores(scores)
        results.append([vertices, log_prob, glinsat.decode(scores, rows)])
    assert all(map(torch.equal, *results))
