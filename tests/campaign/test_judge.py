"""The campaign's reference is right, and its judge notices each kind of fault."""

import dataclasses
import types

import numpy as np
import pytest
import scipy.special
import torch

import glinsat
from tests import hard_cases, references
from tests.campaign import judge, wide
from tests.campaign.reference import Reference
from tests.campaign.wide import Wide

F64 = torch.float64
regularizers = pytest.mark.parametrize("regularizer", ["binary", "shannon", "euclidean"])


@regularizers
def test_the_reference_against_a_primal_solver(mixed, regularizer):
    scores = np.random.default_rng(0).standard_normal((4, 6))
    reference = Reference(mixed, scores, 1.0, regularizer)
    assert reference.optimal.all() and reference.noise.max() < 1e-12
    np.testing.assert_allclose(
        reference.x, [references.by_primal_solver(mixed, c, 1.0, regularizer) for c in scores], atol=1e-6
    )


@pytest.mark.parametrize("total", [1e-20, 1e20])
def test_the_reference_against_softmax(total):
    scores, upstream = 3 * np.random.default_rng(0).standard_normal((2, 8, 5))
    reference = Reference(dict(A_eq=np.ones(5), b_eq=total, lower=0, upper=np.inf), scores, 2.0, "shannon")
    p = scipy.special.softmax(2 * scores, 1)
    np.testing.assert_allclose(reference.x / total, p, rtol=1e-13)
    middle, radius, _ = reference.gradient(upstream, 0 * scores)
    np.testing.assert_allclose(middle / total, 2 * p * (upstream - (p * upstream).sum(1, keepdims=True)), atol=1e-12)
    assert radius.max() < 1e-10 * total


def test_the_reference_gradient_against_differences_on_wide_sets():
    rng, compared = np.random.default_rng(0), 0
    for _ in range(150):
        recipe = wide.draw(rng)._replace(conflict=False, dtype=torch.float64)
        case, scores, theta, implied = wide.build(recipe, 4)
        here = Reference(case, scores.numpy(), theta, recipe.regularizer, implied=implied)
        upstream = here.balanced(rng.standard_normal(scores.shape))
        size = here.gradient(upstream, here.noise)[2]
        step = 1e-6 * (here.scale / size).min(
            1, keepdims=True
        )  # the Jacobian is symmetric, so a push gives the gradient
        moved = scores.numpy() + step * upstream
        there = Reference(case, moved, theta, recipe.regularizer, implied=implied)
        middle, radius, _ = here.gradient(upstream, 1e-4 * here.scale)
        rounding = (here.noise + there.noise) / step
        both = here.optimal & there.optimal & (rounding + radius < 1e-2 * size).all(1)
        assert (np.abs((there.x - here.x) / step - middle) <= radius + rounding + 1e-4 * size)[both].all(), recipe
        compared += both.sum()
    assert compared > 250


def test_the_reference_knows_what_rounding_does():
    rows = dict(A_eq=[[1, 1, 1], [1 + 1e-10, 1, 1]], b_eq=[1, 1 + 2e-11], lower=0, upper=1)
    assert 1e-7 < Reference(rows, np.zeros((1, 3)), 1.0, "binary").noise[0, 0] < 1e-3


def test_either_side_of_a_kink_counts():
    reference = Reference(dict(A_le=[1, 1], b_le=9, lower=0, upper=1), np.array([[0.0, 0.5]]), 1.0, "euclidean")
    middle, radius, _ = reference.gradient(np.ones((1, 2)), np.full((1, 2), 1e-9))
    np.testing.assert_allclose([middle - radius, middle + radius], [[[0, 1]], [[1, 1]]])


SPOILERS = {
    "wrong value": lambda solve, scores: solve(scores + 1e-5),
    "wrong gradient": lambda solve, scores: solve(scores + 1e-4 * (scores - scores.detach())),
    "wrong rows": lambda solve, scores: dataclasses.replace(solve(scores), x=solve(scores).x * (1 - 1e-7)),
    "wrong violation": lambda solve, scores: dataclasses.replace(solve(scores), x=solve(scores).x * (1 - 1e-7)),
    "out of the box": lambda solve, scores: dataclasses.replace(solve(scores), x=solve(scores).x + 9),
    "not finite": lambda solve, scores: solve(scores + (0 * scores).sqrt()),
    "false INFEASIBLE": lambda solve, scores: solve(scores, b_eq=torch.full((2,), 99.0)),
}


@pytest.mark.parametrize("fault", SPOILERS)
def test_the_judge_notices(mixed, monkeypatch, fault):
    def spoilt(scores, *arguments, **options):
        return SPOILERS[fault](lambda c, **fields: glinsat.solve(c, *arguments, **options, **fields), scores)

    scores = torch.randn(8, 6).double()
    honest = judge.judge(mixed, scores, 1.0, "binary")
    assert not honest.faults and honest.counts["gradients compared"] == 8
    monkeypatch.setattr(judge, "glinsat", types.SimpleNamespace(**vars(glinsat) | dict(solve=spoilt)))
    assert judge.judge(mixed, scores, 1.0, "binary").faults[fault] == 8


MISLEADING = {
    "outside its box by much to a row": Wide(
        2509922022, "scattered", "euclidean", F64, 0, 24, 0, 24, 4, 0.3, 0.0, True, False, "auto"
    ),
    "scores lost in huge duals": Wide(
        838663740, "scattered", "shannon", F64, 0, 24, 24, 0, 2, 0.3, 0.0, False, False, "auto"
    ),
    "slopes below the reference's damping": Wide(
        984392525, "shared", "binary", F64, 0, 24, 0, 0, 4, 0.0, 0.5, True, False, "auto"
    ),
    "a change in b below its last bit": Wide(
        895363982, "shared", "shannon", torch.float32, 0, 24, 0, 0, 0, 0.3, 0.5, False, False, "auto"
    ),
    "a rounding of b that moves many entries": Wide(
        333136500, "scattered", "euclidean", F64, 0, 24, 0, 24, 1, 0.3, 0.5, True, False, "auto"
    ),
}


@pytest.mark.parametrize("name", MISLEADING)
def test_the_reference_knows_its_own_limits(name):
    verdict = hard_cases.replay(MISLEADING[name])
    assert not verdict.faults and verdict.counts["values compared"] > 0


def test_failed_samples_are_not_compared(mixed):
    verdict = judge.judge(mixed, torch.randn(8, 6).double(), 100.0, "binary", max_iter=1)
    assert verdict.unsolved == 8 and not verdict.counts["values compared"] and not verdict.counts["gradients compared"]
