"""Generated sets on which a weaker termination criterion accepts a wrong result."""

import pytest
import torch

import glinsat
from benchmarks import families
from tests import hard_cases
from tests.campaign.judge import assert_right, judge
from tests.campaign.wide import Wide
from tests.hard_cases import Recipe

F32, F64 = torch.float32, torch.float64
RIGHT = {
    "tested again with its group": Recipe(
        836881528, 13, 1, 10, False, 0, 0, 1.0, 0.5, False, None, False, 100.0, False, F32, "binary"
    ),
    "box below float32's rounding": Wide(
        3725113206, "shared", "shannon", F32, 0, 24, 0, 0, 4, 0.3, 0.5, False, False, "auto"
    ),
    "derivative needs float64": Wide(
        3037933478, "chain", "euclidean", F32, 0, 12, 0, 0, 2, 0.0, 0.5, True, False, "auto"
    ),
    "derivative needs extended precision": Wide(
        105793697, "chain", "euclidean", F32, 0, 24, 24, 0, 2, 0.3, 0.0, True, False, "auto"
    ),
    "narrow box beside vanishing rows": Wide(
        3225934817, "chain", "shannon", F64, 0, 24, 0, 24, -2, 0.3, 0.0, False, False, "auto"
    ),
    "drift that the scatter misses": Wide(
        3121624110, "shared", "binary", F64, -9, 0, 24, 0, 1, 0.0, 0.0, True, False, "auto"
    ),
    "small answer beside huge scores": Wide(
        1016077492, "chain", "euclidean", F64, 1, 0, 24, 24, -2, 1.0, 0.0, True, False, "auto"
    ),
    "slack held by rounding": Wide(
        2326848063, "chain", "euclidean", F32, 0, 24, 24, 24, 1, 0.0, 0.0, False, False, "auto"
    ),
    "slack held by the barrier": Wide(
        963700183, "scattered", "binary", F32, -9, 0, 0, 24, 2, 0.3, 0.5, False, False, "auto"
    ),
    "only slacks are held": Wide(
        1061229826, "scattered", "euclidean", F32, 0, 12, 0, 24, 2, 0.0, 0.0, True, False, "auto"
    ),
    "saturated by rounding": Wide(
        2871777193, "shared", "shannon", F32, -12, 0, 24, 0, 4, 0.3, 0.0, True, False, "auto"
    ),
    "noise frees a slack": Wide(2295348338, "scattered", "shannon", F64, 0, 24, 0, 0, 4, 0.0, 0.0, True, False, "auto"),
    "drift above its estimate": Wide(
        646637793, "scattered", "binary", F32, 0, 24, 24, 0, 4, 0.0, 0.0, False, False, "auto"
    ),
    "rounding of x hides a residual": Recipe(
        1010585681, 22, 2, 0, True, 6, 0, 1.0, 0.0, True, None, False, 1000.0, False, F32, "binary"
    ),
    "rows amplify a residual": Recipe(
        1505300841, 21, 2, 3, True, 2, 6, 0.0, 0.5, False, -6, False, 1.0, False, F32, "shannon"
    ),
    "the same for Newton": Recipe(
        2136353687, 6, 0, 10, True, 0, 0, 0.5, 1.0, True, -6, False, 100.0, False, F32, "binary"
    ),
    "a sliver of a set": Recipe(
        401994592, 23, 5, 10, True, 0, 6, 1.0, 1.0, False, -6, False, 10.0, False, F32, "binary"
    ),
    "a vertex near 0 in a vast box": Wide(
        1590477842, "scattered", "binary", F32, 0, 0, 24, 0, 0, 1.0, 0.0, True, False, "auto"
    ),
    "faint term in float64": Wide(1311167342, "shared", "binary", F64, 0, 24, 24, 0, 2, 0.0, 0.5, False, False, "auto"),
    "term below its row's rounding": Wide(
        1246529897, "shared", "binary", F32, 0, 24, 0, 24, 1, 0.0, 0.5, True, False, "auto"
    ),
    "drift beside a narrow box": Wide(
        3226207089, "chain", "shannon", F32, -2, 6, 0, 24, 1, 0.0, 0.0, False, False, "auto"
    ),
    "nearly dependent rows in extended precision": Wide(
        2359840792, "shared", "binary", F64, 0, 24, 6, 24, 2, 1.0, 0.0, False, False, "auto"
    ),
    "a wide variable's noise, felt by a narrow one": Wide(
        3527619635, "chain", "euclidean", F64, 0, 24, 24, 0, -2, 0.3, 0.5, True, False, "auto"
    ),
    "drift in the middle of a wide box": Wide(
        2067287404, "scattered", "binary", F64, 0, 24, 12, 24, 1, 0.3, 0.5, False, False, "auto"
    ),
    "a bound that float32 has rounded": Wide(
        2402784652, "shared", "euclidean", F32, 0, 0, 0, 0, 0, 0.0, 0.5, False, False, "auto"
    ),
    "slow convergence under the dual regularisation": Wide(
        2613262103, "shared", "binary", F32, 0, 6, 0, 0, 1, 0.3, 0.5, False, False, "auto"
    ),
    "a slack at the top of its range": Wide(
        1243404926, "shared", "binary", F64, 0, 12, 0, 0, 2, 0.0, 0.5, False, False, "auto"
    ),
    "a slack that drift has saturated": Wide(
        1409491562, "shared", "binary", F32, 0, 0, 24, 24, 4, 0.3, 0.0, False, False, "auto"
    ),
    "a predictor that its corrector cancels": Wide(
        3395727509, "shared", "shannon", F32, 0, 6, 6, 24, 0, 0.3, 0.0, False, False, "auto"
    ),
    "a chain amplifies a vanishing row's residual": Wide(
        1852207621, "chain", "euclidean", F64, 0, 24, 6, 24, 1, 1.0, 0.5, True, False, "auto"
    ),
    "a residual that only a small column can remove": Wide(
        1943968070, "scattered", "euclidean", F64, 0, 24, 0, 24, 1, 0.0, 0.0, False, False, "auto"
    ),
}
RAISING = {
    "a slack's weight beyond float32": Wide(
        718395030, "scattered", "binary", F32, 9, 0, 24, 24, 4, 1.0, 0.0, False, False, "auto"
    ),
    "terms of 24 decades": Wide(
        400474998, "scattered", "euclidean", F32, 0, 24, 12, 24, 0, 0.0, 0.0, False, False, "auto"
    ),
    "the same, starting in extended precision": Wide(
        1618300611, "scattered", "euclidean", F64, 0, 24, 12, 24, 0, 0.3, 0.0, False, False, "auto"
    ),
    "widths of 24 decades": Wide(
        3579317439, "scattered", "binary", F32, 0, 24, 24, 0, 4, 1.0, 0.0, True, False, "auto"
    ),
    "a weight beyond float32": Wide(86133573, "shared", "binary", F32, 12, 0, 12, 24, 1, 0.3, 0.0, True, False, "auto"),
}


@pytest.mark.parametrize("name", RIGHT)
def test_no_answer_is_wrong(name):
    verdict = hard_cases.replay(RIGHT[name])
    assert not verdict.faults and verdict.counts["values compared"] > 0


@pytest.mark.parametrize("name", RAISING)
def test_a_derivative_that_cannot_be_found_raises(name):
    verdict = hard_cases.replay(RAISING[name])
    assert not verdict.faults and verdict.counts["gradient raised"] > 0


def test_a_residual_above_rounding_is_not_accepted_beside_narrow_boxes():
    recipe = Wide(1281493545, "shared", "shannon", F64, 0, 24, 0, 0, 0, 0.3, 0.5, False, False, "auto")
    assert not hard_cases.replay(recipe).faults


def test_float32_does_not_decide_a_box_below_its_rounding():
    recipe = Wide(3108408607, "shared", "shannon", F32, 0, 24, 6, 24, 1, 0.0, 0.5, True, False, "auto")
    assert not hard_cases.replay(recipe).faults


def test_a_variable_that_vanishes_in_one_row_may_be_large_in_another():
    verdict = hard_cases.replay(
        Wide(2402785351, "scattered", "euclidean", F32, 0, 24, 12, 24, -2, 1.0, 0.5, True, False, "cg")
    )
    assert not verdict.faults and verdict.counts["values compared"] + verdict.unsolved == 16


@pytest.mark.parametrize("dtype", [F32, F64])
def test_a_row_of_zeros_is_infeasible_however_small_its_negative_limit(dtype):
    constraints = glinsat.Constraints(A_le=[0.0, 0.0, 0.0], b_le=-1e-42, lower=0, upper=1)
    solution = glinsat.solve(torch.randn(4, 3, dtype=dtype), constraints, regularizer="shannon")
    assert (solution.status == glinsat.Status.INFEASIBLE).all()


@pytest.mark.parametrize("method", ["auto", "interior-point"])
def test_a_variable_in_no_row_is_the_exponential_of_a_huge_score(method):
    scores, orthant = torch.tensor([30.0, 61.0, 70.0, 88.0]), glinsat.Constraints(lower=0, upper=torch.inf)
    x = glinsat.project(scores, orthant, regularizer="shannon", method=method)
    torch.testing.assert_close(x, scores.exp())


@pytest.mark.parametrize("rows", [{}, dict(A_eq=[1.0, -1.0], b_eq=0)], ids=["no row", "a row"])
@pytest.mark.parametrize("regularizer, score, theta", [("shannon", 100.0, 1.0), ("euclidean", 1e30, 1e10)])
def test_an_answer_that_overflows_float32_is_not_solved(regularizer, score, theta, rows):
    scores, orthant = torch.tensor([[score, score], [1.0, 1.0]]), glinsat.Constraints(**rows, lower=0, upper=torch.inf)
    solution = glinsat.solve(scores, orthant, theta, regularizer=regularizer)
    assert solution.ok.tolist() == [False, True] and solution.x.isfinite().all()


def test_a_falling_residual_counts_as_progress():
    recipe = Wide(29512739, "scattered", "euclidean", F64, 0, 24, 0, 24, -2, 0.0, 0.5, False, False, "auto")
    verdict = hard_cases.replay(recipe, 16)
    assert verdict.solution.ok.all() and not verdict.faults


def test_the_last_step_leaves_a_saturated_variable_saturated():
    verdict = hard_cases.replay(
        Wide(3967913896, "chain", "binary", F64, 0, 12, 0, 24, 4, 0.0, 0.0, False, False, "auto")
    )
    assert verdict.solution.ok.sum() >= 120 and not verdict.faults


def test_rounding_cannot_move_a_variable_that_its_row_holds():
    """The smallest marginals are below the rounding of the duals, but each fixes its one entry."""
    plans = glinsat.sets.transport(*(10 * torch.randn(2, 100, 20).double()).softmax(-1))
    assert glinsat.solve(-torch.rand(100, 400), plans, 10.0, regularizer="euclidean").ok.all()


@pytest.mark.parametrize("regularizer", ["binary", "shannon"])
@pytest.mark.parametrize("case", [families.facilities(6, 20), families.epigraph(40)], ids=["facilities", "epigraph"])
def test_a_step_that_is_lost_in_the_damping_settles(case, regularizer):
    """Only a few samples have such a step. The reference is too slow for all, so it checks the smallest."""
    scores = torch.randn(256, families.size(case), requires_grad=True)
    x = glinsat.project(scores, glinsat.Constraints(**case), 1000.0, regularizer=regularizer)
    (gradient,) = torch.autograd.grad(x, scores, torch.randn_like(x))
    verdict = judge(case, scores[gradient.norm(dim=1).argsort()[:6]], 1000.0, regularizer)
    assert not verdict.faults and verdict.counts["gradients compared"] >= 4  # the reference fails on a few


def test_the_start_allows_for_scores_that_are_all_low():
    assert_right(families.safety(4, 40), -torch.rand(16, 4, dtype=F64) - 0.5, 1000.0, "shannon")
