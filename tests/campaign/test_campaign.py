"""A short run of the wide campaign. `python -m benchmarks.campaign` runs a long one."""

import collections

import numpy as np
import pytest

from tests import hard_cases
from tests.campaign import wide


@pytest.mark.parametrize("regularizer", ["binary", "shannon", "euclidean"])
@pytest.mark.parametrize("shape", wide.SHAPES)
def test_wide_sets(shape, regularizer):
    rng, totals, unsolved, samples = np.random.default_rng(0), collections.Counter(), 0, 0
    for index in range(40):
        recipe = wide.draw(rng)._replace(shape=shape, regularizer=regularizer)
        recipe = recipe._replace(linear_solver="cg" if index == 0 else "auto")
        verdict = hard_cases.replay(recipe, 16, engine="torch" if index == 1 else "auto")
        assert not verdict.faults, recipe
        totals.update(verdict.counts)
        unsolved, samples = unsolved + verdict.unsolved, samples + len(verdict.solution.x)
    assert unsolved <= 0.05 * samples  # over 24 decades some sets are beyond float64, and the layer must say so
    assert totals["values compared"] >= 0.7 * samples and totals["gradients compared"] >= 0.65 * samples
    assert totals["solved, with no reference"] <= 0.05 * samples and totals["infeasible", "INFEASIBLE"] > 0
