"""Which stage finishes a problem, read from the iteration log. The answers are checked against references too."""

import logging

import numpy as np
import pytest
import torch

import glinsat
from benchmarks import families
from glinsat import Constraints, sets
from glinsat._solver.constants import MAX_FAILED_CHECKS
from tests.campaign.judge import assert_right

SIMPLEX = dict(A_eq=np.ones((1, 30)), b_eq=np.ones(1), lower=np.zeros(30), upper=np.ones(30))
CAPPED = SIMPLEX | dict(upper=np.full(30, 0.1))
PLANES = dict(A_eq=np.random.default_rng(0).standard_normal((5, 30)), b_eq=np.ones(5))
UNBOUNDED = dict(lower=np.full(30, -np.inf), upper=np.full(30, np.inf))


@pytest.fixture
def logged(caplog):
    """The lines that one sample logs, in a call on a set that has been used before."""

    def lines(scores, constraints, theta, **options):
        glinsat.project(scores, constraints, theta, engine="torch", **options)
        caplog.clear()
        with caplog.at_level(logging.DEBUG, "glinsat.iterations"):
            glinsat.project(scores, constraints, theta, engine="torch", **options)
        return caplog.messages

    return lines


def list_stages(lines):
    return list(dict.fromkeys(line.split(": ")[0].split(", ")[1] for line in lines))


@pytest.mark.parametrize("theta", [1.0, 10.0, 100.0])
@pytest.mark.parametrize("case", [families.tour(8), families.matching(6, 8, 4), families.flow()], ids=range(3))
def test_newton_alone_solves_ordinary_sets(logged, case, theta):
    scores = torch.randn(families.size(case))
    assert list_stages(logged(scores, Constraints(**case), theta)) == ["newton in float32"]


@pytest.mark.parametrize(
    "case, regularizer, first",
    [
        (SIMPLEX, "shannon", "newton"),
        (SIMPLEX, "euclidean", "newton"),
        (PLANES | UNBOUNDED, "euclidean", "newton"),
        (CAPPED, "binary", "newton"),
        (CAPPED, "shannon", "newton"),
    ],
)
def test_the_initial_stage_suits_the_bounds(logged, case, regularizer, first):
    scores = torch.randn(8, 30)
    assert list_stages(logged(scores[0], Constraints(**case), 2.0, regularizer=regularizer)) == [f"{first} in float32"]
    assert_right(case, scores, 2.0, regularizer)


def test_sharp_scores_on_shannon_caps_skip_newton(logged):
    assert list_stages(logged(torch.randn(30), Constraints(**CAPPED), 100.0, regularizer="shannon")) == [
        "interior point in float32"
    ]


@pytest.mark.parametrize("theta", [1.0, 8.0])
@pytest.mark.parametrize("case", [CAPPED, families.assignment(8) | dict(upper=0.3), families.flow()], ids=range(3))
def test_newton_alone_finds_the_shannon_caps_that_bind(initial_stage_only, case, theta):
    x = assert_right(case, torch.randn(16, families.size(case)), theta, "shannon").solution.x
    assert (x == torch.tensor(case["upper"]).float()).any()


@pytest.mark.parametrize(("count", "rows"), [(24, 8), (400, 60)])
def test_newton_starts_from_the_centre_of_a_constant_set(logged, count, rows):
    lines = logged(torch.zeros(count), Constraints(**families.dense(count, rows)), 1.0)
    assert sum("iteration" in line for line in lines) == 1


def test_what_newton_leaves_goes_to_the_interior_point_method(logged):
    scores = torch.randn(16).index_fill(0, torch.arange(4), -1e9)  # the rows force one of these masks into use
    assert list_stages(logged(scores, sets.assignment(4), 2.0)) == ["newton in float32", "interior point in float64"]


@pytest.fixture
def initial_stage_only(monkeypatch, new_programs):
    monkeypatch.setattr("glinsat._solver.stages._list_recovery_stages", lambda *_: [])


def test_damping_does_not_keep_newton_from_repairing_dense_rows(initial_stage_only):
    """Rounding leaves about 1 sample in 200, and which one depends on the BLAS. Undiminished damping leaves 1 in 4."""
    case = families.dense()
    solution = glinsat.solve(torch.randn(256, families.size(case)), Constraints(**case), 100.0, engine="torch")
    assert solution.ok.sum() >= 250


@pytest.mark.parametrize(
    "case, theta, dtype",
    [
        (families.commitment(3, 24, 1), 1.0, torch.float32),
        (families.commitment(3, 24, 1), 100.0, torch.float64),
        (families.dense(200, 100), 100.0, torch.float32),
        (families.facilities(8, 20), 100.0, torch.float32),
    ],
    ids=["forced variables", "saturated", "faint entries", "float64 at a loose tol"],
)
def test_newton_leaves_few_problems(initial_stage_only, case, theta, dtype):
    solution = glinsat.solve(torch.randn(64, families.size(case), dtype=dtype), Constraints(**case), theta)
    assert solution.ok.sum() >= (61 if theta == 1 else 54)


@pytest.mark.parametrize("rows", ["dense", "long"])
def test_newton_alone_solves_a_million_entries(initial_stage_only, rows):
    """Dense rows then have very faint terms by chance, and a float32 sum over a long row drops its tiny ones."""
    marginals = torch.rand(2, 1000, dtype=torch.float64) + 0.5
    marginals /= marginals.mean(1, keepdim=True)
    constraints = sets.transport(*marginals) if rows == "long" else Constraints(**families.dense(1000, 500))
    assert glinsat.solve(torch.randn(2, constraints.n), constraints).ok.all()


def test_float32_gives_up_on_tests_that_do_not_improve(logged):
    """At these vertices the bounds' rounding leaves a residual that no variable can repair."""
    constraints, counts = Constraints(**families.long_short(120, 6, 3, 1)), []
    for scores in torch.randn(6, 120):
        lines = logged(scores, constraints, 100.0, regularizer="shannon")
        counts.append(sum("float32: violation" in line for line in lines))
    assert MAX_FAILED_CHECKS < max(counts) <= 10


def test_a_later_stage_follows_a_launch_that_is_long_enough_to_interrupt():
    scores = torch.randn(300, 300)
    masked = scores.index_fill(0, torch.tensor(0), -1e9)  # a constant on one row of an assignment changes nothing
    expected, actual = (
        glinsat.project(c, sets.assignment(300)) for c in (scores.index_fill(0, torch.tensor(0), 0), masked)
    )
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-5)
