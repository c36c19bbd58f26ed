"""Input that broke other layers: each gets the right value or a true status, by every route."""

import logging

import hypothesis
import numpy as np
import pytest
import torch
from torch.testing import assert_close

import glinsat
from benchmarks import families
from glinsat import Constraints, Status, sets
from tests import hard_cases, references

SIMPLEX = dict(A_eq=np.ones(6), b_eq=1.0, lower=0.0, upper=1.0)


def expected(case, scores, theta=2.0):
    return torch.tensor(np.array([references.by_continuation(case, c, theta) for c in scores.detach()])).to(
        scores.dtype
    )


def assert_near(x, truth, route):
    assert_close(x, truth, atol=1e-3 if "method" in route else 5e-5, rtol=0)


@pytest.mark.parametrize("total", [9.0, 8.001, -0.001])
def test_one_infeasible_sample(route, total):
    layer, scores = glinsat.GLinSAT(sets.top_k(8, 3), 2.0, **route), torch.randn(5, 8, requires_grad=True)
    totals = torch.tensor([[3.0], [3], [total], [3], [3]], requires_grad=True)
    solution = layer.solve(scores, b_eq=totals)
    solution.x.square().sum().backward()
    assert solution.status.tolist() == [0, 0, Status.INFEASIBLE, 0, 0]
    assert ((solution.x >= 0) & (solution.x <= 1)).all()
    assert not scores.grad[2].any() and totals.grad[2] == 0 and scores.grad[solution.ok].any(1).all()
    assert_near(solution.x[solution.ok], layer(scores)[solution.ok], route)
    with pytest.raises(glinsat.InfeasibleError, match=r"sample 2 .*A_eq row 0"):
        layer(scores, b_eq=totals)


def test_the_error_names_only_the_rows_in_conflict(route):
    rows = dict(A_le=[[1, 1, 0, 0], [0, 0, 1, 1]], b_le=[1, 0.5], A_ge=[[1, 0, 0, 0], [0, 0, 1, 1]], b_ge=[0.1, 0.8])
    with pytest.raises(glinsat.InfeasibleError, match=r"meets A_le row 1, A_ge row 1\.") as caught:
        glinsat.project(torch.randn(1, 2, 4), Constraints(**rows, lower=0, upper=1), **route)
    assert "(0, 1)" in str(caught.value) and caught.value.samples == [0, 1]


@pytest.mark.parametrize("regularizer", ["shannon", "euclidean"])
def test_infeasibility_with_infinite_bounds(engine, regularizer):
    constraints = sets.transport([0.5, 0.5], torch.tensor([[0.25, 0.75], [0.25, 0.8]]))
    lower = -np.inf if regularizer == "euclidean" else 0.0
    options = dict(regularizer=regularizer, engine=engine, lower=lower, upper=np.inf)
    assert glinsat.solve(torch.randn(2, 4), constraints, **options).status.tolist() == [0, Status.INFEASIBLE]


@pytest.mark.parametrize("dtype, excess", [(torch.float32, 2e-5), (torch.float64, 2e-9)])
def test_feasible_to_within_tol_is_solved(engine, dtype, excess):
    x = glinsat.project(torch.randn(4, 8, dtype=dtype), sets.top_k(8, 8 + excess), engine=engine)
    assert_close(x, torch.ones_like(x), atol=10 * excess, rtol=0)


@pytest.mark.parametrize("name", ["scores", "theta", "A_eq", "b_eq", "lower", "upper"])
def test_nan_harms_one_sample_only(route, name):
    layer = glinsat.GLinSAT(sets.simplex(6) & sets.knapsack(torch.rand(6), 0.6), 2.0, **route)
    shapes = dict(theta=(5,), A_eq=(5, 1, 6), b_eq=(5, 1), upper=(5, 6))
    clean = {key: torch.ones(shape) for key, shape in shapes.items()} | dict(
        scores=torch.randn(5, 6), lower=torch.zeros(5, 6)
    )
    spoilt = clean | {name: clean[name].clone()}
    spoilt[name].view(5, -1)[3, 0] = torch.nan
    capacity = torch.tensor(0.6, requires_grad=True)
    spoilt["scores"] = spoilt["scores"].clone().requires_grad_()
    solution = layer.solve(**spoilt, b_le=capacity)
    solution.x.square().sum().backward()
    assert solution.status.tolist() == [0, 0, 0, Status.INVALID_INPUT, 0]
    assert solution.x.isfinite().all() and capacity.grad.isfinite() and not spoilt["scores"].grad[3].any()
    exact = dict(atol=0, rtol=0) if route.get("engine") == "numba" else dict(atol=1e-3, rtol=0)
    assert_close(solution.x[solution.ok], layer(**clean, b_le=capacity)[solution.ok], **exact)
    with pytest.raises(glinsat.InvalidInputError, match=f"sample 3 .*{name}"):
        layer(**spoilt)


def test_crossed_bounds_in_one_sample(route):
    solution = glinsat.solve(torch.randn(2, 3), sets.simplex(3), upper=torch.tensor([[1.0], [-1]]), **route)
    assert solution.status.tolist() == [0, Status.INVALID_INPUT]


@pytest.mark.parametrize(
    "rows",
    [
        dict(A_eq=[[1] * 6, [0] * 6], b_eq=[1, 0]),
        dict(A_le=[[0] * 6, [0] * 6], b_le=[0, 3]),
        dict(A_eq=[[1] * 6, [1] * 6, [-4] * 6], b_eq=[1, 1, -4]),
        dict(A_le=np.zeros((0, 6)), b_le=np.zeros(0)),
        dict(A_le=[[1, -1, 0, 0, 0, 0]], b_le=np.inf, A_ge=[[1, 2, 3, 0, 0, 0]], b_ge=-np.inf),
    ],
    ids=["zero equality", "zero inequalities", "repeated", "empty block", "absent"],
)
def test_rows_that_say_nothing(route, rows):
    scores, upstream = torch.randn(2, 3, 6)
    x = glinsat.project(scores.requires_grad_(), Constraints(**SIMPLEX | rows), 2.0, **route)
    truth = [references.by_continuation(SIMPLEX, c, 2.0, g) for c, g in zip(scores.detach(), upstream)]
    assert_near(x, expected(SIMPLEX, scores), route)
    np.testing.assert_allclose(torch.autograd.grad(x, scores, upstream)[0], [g for _, g in truth], atol=3e-3)


@pytest.mark.parametrize("rows", [dict(A_le=np.zeros(6), b_le=-1), dict(A_le=np.ones(6), b_le=-np.inf)])
def test_rows_that_nothing_meets(route, rows):
    assert (glinsat.solve(torch.randn(2, 6), Constraints(**SIMPLEX | rows), **route).status == Status.INFEASIBLE).all()


@pytest.mark.parametrize("upper", [None, 1.0])
def test_transport_with_a_zero_marginal(route, upper):
    supply = torch.tensor([0.5, 0.0, 0.5], requires_grad=True)
    scores = torch.randn(3, 6, requires_grad=True)
    x = glinsat.project(scores, sets.transport(supply, [0.25, 0.75]), 2.0, upper=upper, **route)
    x.square().sum().backward()
    assert x[:, 2:4].max() <= route.get("tol", 1e-7) and scores.grad.isfinite().all() and supply.grad.isfinite().all()


def test_marginals_whose_totals_differ(route):
    solution = glinsat.solve(torch.randn(2, 6), sets.transport([0.5, 0.2, 0.3], [0.25, 0.76]), **route)
    assert (solution.status == Status.INFEASIBLE).all()


@pytest.mark.parametrize(
    "dtype, mask",
    [(torch.float16, -1e4)]
    + [(kind, mask) for kind in (torch.float32, torch.float64) for mask in (-1e9, torch.finfo(kind).min, -np.inf)],
)
def test_masked_scores(route, dtype, mask):
    scores = torch.randn(4, 9).to(dtype).index_fill(1, torch.arange(6, 9), mask).requires_grad_()
    x = glinsat.project(scores, sets.simplex(9), 2.0, **route)
    x.square().sum().backward()
    assert_near(x[:, :6], expected(SIMPLEX, scores[:, :6].to(x.dtype)), route)
    assert x[:, 6:].max() < 1e-20 and scores.grad.isfinite().all() and scores.grad[:, 6:].double().abs().max() < 1e-20


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("mask", [-1e9, -1e13, "min"])
def test_a_finite_mask_that_the_rows_force_into_use(route, dtype, mask):
    scores = torch.randn(3, 16, dtype=dtype).index_fill(1, torch.arange(4), 0.0)
    masked = scores.index_fill(1, torch.arange(4), torch.finfo(dtype).min if mask == "min" else mask)
    truth = glinsat.project(scores, sets.assignment(4), 2.0)  # a constant on one row of an assignment changes nothing
    assert_near(glinsat.project(masked, sets.assignment(4), 2.0, **route), truth, route)


def test_unequal_masks_keep_their_order(route):
    x = glinsat.project(torch.tensor([-3e9, -1e9, 0.0, -2e9]), sets.top_k(4, 2), **route)
    assert_near(x, torch.tensor([0.0, 1, 1, 0]), route)


def test_infinite_scores_hold_bounds_or_fail(route):
    inf = torch.inf
    scores = torch.tensor([[-inf, -inf, -inf], [inf, inf, 0], [inf, 1, 0], [-inf, -inf, 0]])
    solution = glinsat.solve(scores, sets.simplex(3), **route)
    assert solution.status.tolist() == [Status.INFEASIBLE, Status.INFEASIBLE, 0, 0] and solution.x.isfinite().all()
    assert solution.x[2, 0] == 1 and not solution.x[3, :2].any()
    assert_near(solution.x[2:], torch.tensor([[1.0, 0, 0], [0, 0, 1]]), route)


@pytest.mark.parametrize("dtype, offset", [(torch.float32, 1e3), (torch.float32, -1e6), (torch.float64, 1e10)])
def test_a_constant_added_to_every_score(route, dtype, offset):
    scores = (8 * torch.randn(4, 6)).round().to(dtype) / 8  # so that adding it rounds nothing
    assert_near(glinsat.project(scores + offset, sets.simplex(6), 2.0, **route), expected(SIMPLEX, scores), route)


def test_a_ragged_batch(route):
    mask = torch.arange(6) < torch.tensor([[6], [4], [2]])
    scores = torch.randn(3, 6).masked_fill(~mask, torch.nan).requires_grad_()
    rows = dict(A_le=[1, 1, 0, 0, 1, 1], b_le=1.25)
    x = glinsat.project(scores, Constraints(**SIMPLEX | rows), 2.0, upper=mask, **route)
    x.backward(torch.randn(3, 6).masked_fill(~mask, torch.nan))
    assert not x[~mask].any() and not scores.grad[~mask].any() and scores.grad.isfinite().all()
    for sample, size in enumerate(mask.sum(1)):
        alone = SIMPLEX | dict(A_eq=np.ones(size), A_le=rows["A_le"][:size], b_le=1.25)
        assert_near(x[sample, :size], expected(alone, scores[sample, None, :size])[0], route)


@pytest.mark.parametrize("lower", [0.0, -5e5])
def test_a_row_holds_in_a_wide_box(route, lower):
    scores = torch.randn(3, 6) * 1e-6 * (1 if lower == 0 else 1e-6)
    case = SIMPLEX | dict(lower=lower, upper=lower + 1e6)
    x = glinsat.project(scores, Constraints(**case), 2.0, **route)
    assert (x.double().sum(1) - 1).abs().max() < 1e-4
    assert_close(x, expected(case, scores), atol=1e-3, rtol=0)


def test_a_row_of_100000_terms(route):
    x = glinsat.project(torch.randn(1, 100_000), sets.simplex(100_000), 2.0, **route)
    assert abs(x.double().sum() - 1) < 1e-4


@pytest.mark.parametrize("options", [dict(engine="numba"), dict(engine="torch"), dict(linear_solver="cg")], ids=str)
def test_widths_and_rows_over_six_decades(options):
    case = families.dense(24, 6, decades=6)
    widths = torch.tensor(case["upper"] - case["lower"]).float()
    scores = torch.randn(4, 24) / widths
    x = glinsat.project(scores, Constraints(**case), 2.0, **options)
    assert references.violation(case, x) < 2e-5
    assert_close(x / widths, expected(case, scores) / widths, atol=5e-4, rtol=0)


@pytest.mark.parametrize(
    "rows",
    [dict(A_eq=np.full(6, size), b_eq=size) for size in (1e-50, 1e40)]
    + [dict(A_le=[1, 1, 0, 0, 0, 0], b_le=limit) for limit in (1e30, 1e300)],
    ids=["tiny row", "huge row", "1e30 for infinity", "1e300 for infinity"],
)
def test_data_beyond_the_range_of_float32(engine, rows):
    scores, upstream = torch.randn(2, 6)
    x = glinsat.project(scores.requires_grad_(), Constraints(**SIMPLEX | rows), 2.0, engine=engine)
    truth = references.by_continuation(SIMPLEX, scores.detach(), 2.0, upstream)
    np.testing.assert_allclose([x.detach(), *torch.autograd.grad(x, scores, upstream)], truth, atol=5e-5)


@pytest.mark.parametrize("difference", [1e-3, 1e-4])
def test_nearly_dependent_rows_are_not_taken_for_redundant(engine, difference):
    rows = np.ones((2, 6))
    rows[1, 0] += difference  # together they fix x[0] at 0.2
    constraints = Constraints(A_eq=rows, b_eq=[1, 1 + 0.2 * difference], lower=0, upper=1)
    x = glinsat.project(torch.randn(64, 6), constraints, 0.3, engine=engine)
    assert_close(x[:, 0], torch.full((64,), 0.2), atol=1e-6 / difference, rtol=0)


def test_a_projection_does_not_cycle_between_bounds(engine):
    upper = 10 ** (4 * torch.rand(2000, 1) - 1)
    scores = upper * (1.4 * torch.rand(2000, 1) - 0.2)
    solution = glinsat.solve(scores, Constraints(lower=0, upper=upper), 1.0, regularizer="euclidean", engine=engine)
    assert_close(solution.x, scores.clamp_min(0).minimum(upper), atol=0, rtol=2e-5)
    assert solution.ok.all() and solution.iterations.float().quantile(0.99) <= 20


def test_marginals_normalised_in_float32_need_no_retry(engine):
    constraints = sets.transport(torch.randn(64, 12).softmax(1), torch.randn(64, 15).softmax(1))
    for regularizer in ("binary", "shannon"):
        solution = glinsat.solve(torch.randn(64, 180), constraints, regularizer=regularizer, engine=engine)
        assert solution.ok.all() and solution.iterations.max() <= 20


def test_running_out_of_iterations_is_reported(route):
    layer, scores = glinsat.GLinSAT(sets.assignment(4), max_iter=2, **route), torch.randn(3, 16)
    solution = layer.solve(scores)
    assert (solution.status == Status.MAX_ITER).all() and (solution.iterations == 2).all()
    with pytest.raises(glinsat.ConvergenceError, match=r"samples 0, 1, 2 .*A_eq row.*max_iter"):
        layer(scores)


def test_one_failed_block_fails_its_whole_sample(engine):
    constraints = Constraints(A_eq=np.kron(np.eye(3), np.ones(2)), b_eq=[[1, 1, 1], [1, 3, 1]], lower=0, upper=1)
    scores = torch.randn(2, 6, requires_grad=True)
    solution = glinsat.solve(scores, constraints, 1.0, engine=engine)
    solution.x[:, ::2].sum().backward()
    assert solution.ok.tolist() == [True, False] and scores.grad[0].all() and not scores.grad[1].any()


HARD_KINDS = {
    "nearly singular": (196, 7, 7, 8, False, 0, 0, 0.0, 0.0, False, None, False, 10.0, True, torch.float32, "binary"),
    "faint variable": (6, 6, 6, 9, False, 6, 0, 0.5, 0.0, False, None, False, 0.1, False, torch.float32, "binary"),
    "tight vertex": (2562, 2, 6, 8, True, 2, 6, 1.0, 1.0, True, None, False, 1e5, False, torch.float64, "binary"),
    "far duals": (1358, 23, 1, 8, False, 6, 0, 0.5, 0.0, False, -3, False, 0.01, False, torch.float32, "euclidean"),
    "redundant": (5484, 1, 4, 10, False, 6, 0, 0.0, 1.0, False, -1, False, 100.0, False, torch.float32, "euclidean"),
    "faint limit": (94, 4, 2, 2, True, 6, 6, 0.0, 0.5, False, None, True, 0.001, True, torch.float32, "binary"),
    "sharp square": (715418, 7, 7, 0, True, 6, 0, 0.0, 0.0, False, None, True, 1e5, False, torch.float32, "binary"),
    "narrow box": (120, 14, 0, 9, True, 6, 0, 0.0, 0.0, True, None, False, 100.0, True, torch.float32, "euclidean"),
    "thin slab": (35287, 18, 2, 8, True, 0, 0, 0.0, 0.0, True, -4, False, 1000.0, True, torch.float32, "binary"),
    "small row": (27758, 2, 0, 2, False, 0, 6, 1.0, 0.5, False, None, True, 100.0, False, torch.float32, "binary"),
    "sliver at zero": (989332, 1, 0, 0, False, 2, 6, 0.5, 0.5, False, -9, False, 0.001, False, torch.float64, "binary"),
}


@pytest.mark.parametrize("kind", HARD_KINDS)
def test_hard_kinds_of_set(engine, kind):
    counts = hard_cases.judge(hard_cases.Recipe(*HARD_KINDS[kind]), engine=engine)
    assert counts["feasible", "SOLVED"] == hard_cases.SAMPLES and not counts.keys() & set(hard_cases.FAULTS)


def test_the_rows_of_a_feasible_set_never_give(engine):
    nearly_singular = (8902, 3, 3, 0, False, 6, 0, 0.0, 1.0, False, -1, False, 100.0, True, torch.float32, "binary")
    assert not hard_cases.judge(hard_cases.Recipe(*nearly_singular), engine=engine).keys() & set(hard_cases.FAULTS)


def test_rows_whose_terms_all_vanish_at_a_degenerate_point():
    case, scores = families.commitment(1, 96, seed=11), torch.randn(128, 288)
    x = glinsat.project(scores, Constraints(**case), 100.0, regularizer="shannon")
    best = torch.tensor([-references.highs_vertex(case, c).fun for c in scores[:8]])
    assert references.violation(case, x) < 1e-4
    assert_close((scores * x).sum(1)[:8], best.float(), atol=0.2, rtol=0)


def test_rounding_in_a_large_singular_factor_does_not_force_a_retry():
    scores = torch.randn(16, 100 * 100)
    solution = glinsat.solve(scores, sets.assignment(100), 100.0, engine="numba")
    assert solution.ok.all() and solution.iterations.max() <= 20


def test_a_seeded_campaign(without_active_set):
    outcomes = []

    @hypothesis.settings(
        max_examples=500,
        derandomize=True,
        deadline=None,
        database=None,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(hard_cases.recipes)
    def run(recipe):
        outcomes.append(hard_cases.judge(recipe, engine="torch" if recipe.seed % 16 == 5 else "numba"))
        assert not outcomes[-1].keys() & set(hard_cases.FAULTS)

    run()
    solved, *unsolved = (sum(each["feasible", name] for each in outcomes) for name in ("SOLVED", "MAX_ITER", "STALLED"))
    assert solved > 2500 and sum(unsolved) <= 1e-3 * solved


def test_the_log_follows_the_sample_that_fails(engine, caplog):
    with caplog.at_level(logging.DEBUG, "glinsat.iterations"):
        glinsat.solve(torch.randn(3, 8), sets.top_k(8, torch.tensor([3, 9, 3])), method="interior-point", engine=engine)
    lines = [record.getMessage() for record in caplog.records if record.name == "glinsat.iterations"]
    assert lines[0].startswith("sample 0, interior point in float32: iteration 0, residual")
    assert lines[-1].startswith("sample 1, interior point in float64: violation")


def test_a_stall_is_not_called_running_out_of_iterations(engine):
    solution = glinsat.solve(torch.randn(4, 16).double(), sets.assignment(4), tol=1e-30, max_iter=10**4, engine=engine)
    assert (solution.status == Status.STALLED).all() and solution.iterations.max() < 500
