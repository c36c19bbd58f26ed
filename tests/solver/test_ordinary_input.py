"""Models in their natural units, with dependent auxiliary variables, tiny entries, or rounding errors in their data."""

import math

import cvxpy as cp
import numpy as np
import pytest
import scipy.optimize
import torch
from torch.testing import assert_close

import glinsat
from benchmarks import families
from glinsat import Constraints, Status, sets

dtypes = pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=["float32", "float64"])
ROUNDING_ERROR = 0.3 - 0.1 - 0.2
BOX = dict(lower=0, upper=1)


def project_with_clarabel(variable, rows, point):
    problem = cp.Problem(cp.Minimize(cp.sum_squares(variable - np.asarray(point, float))), rows)
    problem.solve("CLARABEL", tol_gap_abs=1e-12, tol_gap_rel=1e-12, tol_feas=1e-12)
    return variable.value.copy()


@dtypes
@pytest.mark.parametrize("risk", [lambda r: cp.norm1(r) / 80 <= 0.007, lambda r: cp.sum_largest(-r, 8) / 8 <= 0.016])
def test_the_gradient_under_a_risk_limit_matches_clarabel(dtype, risk):
    rng, weights = np.random.default_rng(1), cp.Variable(10)
    rows = [cp.sum(weights) == 1, weights >= 0, risk(rng.normal(0.001, 0.02, (80, 10)) @ weights)]
    points, cotangent, direction = torch.randn(3, 6, 10).to(dtype)
    x = glinsat.nearest(points.requires_grad_(), Constraints.from_cvxpy(weights, rows))
    for point, gradient, weight, change in zip(
        points.detach(), torch.autograd.grad(x, points, cotangent)[0], cotangent, direction
    ):
        low, high = (project_with_clarabel(weights, rows, point.double() + h * change.double()) for h in (-1e-4, 1e-4))
        assert float(gradient @ change) == pytest.approx((high - low) @ weight.numpy() / 2e-4, abs=1e-3)


def test_a_derivative_that_fails_its_check_raises():
    """It is too large for float32."""
    x = glinsat.project(torch.zeros(2, requires_grad=True), Constraints(A_eq=[1, 1], b_eq=1e25, lower=0, upper=1e25))
    with pytest.raises(glinsat.ConvergenceError, match="derivative"):
        x[0].backward()


def test_dependent_auxiliary_variables_share_their_derivative():
    """Only their sum is decided. It is `1 - sigmoid(10 * score)`."""
    rows = Constraints(
        A_eq=[1, 1, 1], b_eq=1, lower=[0, -math.inf, -math.inf], upper=[1, math.inf, math.inf], auxiliary=2
    )
    glinsat.solve(score := torch.zeros(1, requires_grad=True), rows).auxiliary[0].backward()
    assert score.grad.item() == pytest.approx(-1.25)


@dtypes
@pytest.mark.parametrize("holding", [1e-8, 1e-16, 1e-30])
def test_a_tiny_previous_holding(dtype, holding):
    weights, previous = cp.Variable(5), cp.Parameter(5, value=[0.5, 0, 0.3, 0.2, 0])
    rows = [cp.sum(weights) == 1, weights >= 0, cp.norm1(weights - previous) <= 0.3]
    points, held = torch.randn(8, 5).to(dtype), torch.tensor([0.5, holding, 0.3, 0.2, holding], dtype=torch.float64)
    actual = glinsat.nearest(points, Constraints.from_cvxpy(weights, rows), parameters={previous: held})
    np.testing.assert_allclose(actual, [project_with_clarabel(weights, rows, point) for point in points], atol=1e-5)


@pytest.mark.parametrize("regularizer", ["binary", "shannon", "euclidean"])
@pytest.mark.parametrize("data_type, score_type", [(torch.float32, torch.float64), (torch.bfloat16, torch.float32)])
def test_sharp_marginals_move_by_their_rounding(regularizer, data_type, score_type):
    supply, demand = ((8 * torch.randn(32, count)).to(data_type).softmax(-1) for count in (5, 7))
    scores = torch.randn(32, 5, 7, dtype=score_type)
    plans = glinsat.project(scores, sets.transport(supply, demand), regularizer=regularizer).double()
    expected = supply.double(), demand.double()
    assert_close((plans.sum(2), plans.sum(1)), expected, rtol=2 * torch.finfo(data_type).eps, atol=1e-30)


@pytest.mark.parametrize("source", ["call", "intersection", "parameter"])
@pytest.mark.parametrize("cap", [0.33, 0.3325])
def test_a_coarse_entry_of_b_relaxes_no_other_row(source, cap):
    """The caps sum to less than 1, but their rounding may cover that."""
    caps, scores = torch.tensor(cap).bfloat16(), torch.randn(4, 3)
    budget = Constraints(A_le=-np.ones(3), b_le=-1, **BOX)
    if source == "call":
        solution = glinsat.solve(scores, sets.simplex(3), A_le=torch.eye(3), b_le=caps)
    elif source == "intersection":
        solution = glinsat.solve(scores, budget & Constraints(A_le=torch.eye(3), b_le=caps, **BOX))
    else:
        x, limit = cp.Variable(3), cp.Parameter()
        rows = Constraints.from_cvxpy(x, [x >= 0, x <= 1, cp.sum(x) >= 1, x + x[[1, 2, 0]] <= 2 * limit])
        solution = glinsat.solve(scores, rows, parameters={limit: caps})
    assert solution.ok.all()
    assert_close(solution.x.sum(-1), torch.ones(4), rtol=0, atol=2e-5)


@dtypes
@pytest.mark.parametrize("score", [0.0, 0.3])
def test_a_shannon_answer_that_cancels_its_lower_bounds(dtype, score):
    """Equal scores give equal entries, and each sector sums to 0. So the Jacobian centres each sector."""
    scores = torch.full((4, 150), score, dtype=dtype, requires_grad=True)
    x = glinsat.project(scores, Constraints(**families.long_short(150)), 10.0, regularizer="shannon")
    assert_close(x, torch.zeros_like(x), rtol=0, atol=1e-16)
    cotangent = torch.randn(4, 15, 10, dtype=dtype)
    expected = 10.0 * 0.05 * (cotangent - cotangent.mean(1, keepdim=True))
    assert_close(torch.autograd.grad(x, scores, cotangent.flatten(1))[0], expected.flatten(1))


@dtypes
@pytest.mark.parametrize("regularizer", ["shannon", "euclidean"])
@pytest.mark.parametrize("size", [1e-12, 1e-33])
def test_a_tiny_inactive_row_has_no_gradient(engine, dtype, regularizer, size):
    """A learned row is this small after one step from zeros."""
    matrix, limits = (size * torch.randn(8, 6, 3)).double().requires_grad_(), torch.ones(6, requires_grad=True)
    rows, options = Constraints(A_le=matrix, b_le=limits, lower=-2, upper=2), dict(method="interior-point")
    x = glinsat.project(torch.randn(8, 3, dtype=dtype), rows, regularizer=regularizer, engine=engine, **options)
    grad_matrix, grad_limits = torch.autograd.grad(x, (matrix, limits), torch.randn_like(x))
    assert not grad_limits.any() and grad_matrix.abs().max() < 1e-6  # the duals are 0 only to within `tol`


@dtypes
@pytest.mark.parametrize("slope", [0.0, -1.0])
def test_a_monotone_shannon_answer_that_pools_to_zero(dtype, slope):
    scores, rows = slope * (torch.arange(12, dtype=dtype) - 5.5), sets.l1_ball(12, 3) & sets.monotone(12, -1, 1)
    assert_close(glinsat.project(scores, rows, regularizer="shannon"), torch.zeros_like(scores), rtol=0, atol=2e-15)


def test_a_shannon_answer_that_vanishes_beside_auxiliary_variables():
    signal, scores = cp.Variable(20), -1.5 - 3 * torch.rand(256, 20, dtype=torch.float64)
    rows = Constraints.from_cvxpy(signal, [cp.tv(signal) <= 50, signal >= 0, signal <= 255])
    assert_close(glinsat.project(scores, rows, 185.0, regularizer="shannon"), (185 * scores).exp(), rtol=0, atol=1e-108)


@dtypes
@pytest.mark.parametrize("kind", ["le", "eq"])
def test_a_rounding_error_in_the_b_of_a_row_of_zeros(dtype, kind):
    scores, limits = torch.randn(2, 3, dtype=dtype), torch.tensor([[ROUNDING_ERROR], [-1e-9]], dtype=torch.float64)
    rows = sets.simplex(3) & Constraints(**{f"A_{kind}": np.zeros(3), f"b_{kind}": limits}, **BOX)
    solution = glinsat.solve(scores, rows, 1.0, regularizer="shannon")
    assert solution.status.tolist() == [Status.SOLVED, Status.INFEASIBLE]
    assert_close(solution.x[0], scores[0].softmax(-1))


def test_a_feasible_block_keeps_its_tiny_b():
    """Only the second row needs its `b` to count as 0."""
    rows = Constraints(A_le=np.eye(3), b_le=[1e-18, -1e-18, 1.0], **BOX)
    x = glinsat.nearest(torch.ones(3).double(), rows)
    assert_close(x, torch.tensor([1e-18, 0.0, 1.0], dtype=torch.float64), rtol=1e-8, atol=0)


@pytest.mark.parametrize("no_limit", [1e20, 1e30, math.inf])
def test_a_value_that_stands_for_no_limit_makes_no_b_negligible(no_limit):
    beside_row = Constraints(A_eq=[1, 1, 1], b_eq=5, A_le=[1, 0, 0], b_le=no_limit, **BOX)
    beside_bound = Constraints(A_eq=[1, 1, 0], b_eq=1, A_le=[1, 1, 0], b_le=0.5, lower=0, upper=no_limit)
    for rows in (beside_row, beside_bound):
        assert glinsat.solve(torch.randn(3).double(), rows, regularizer="euclidean").status == Status.INFEASIBLE


@pytest.mark.parametrize("is_constant", [True, False])
@pytest.mark.parametrize(
    "lower, upper", [([0.1 + 0.2, 0], [0.3, 1]), ([0, 0], [ROUNDING_ERROR, 1]), (torch.tensor([0.3, 0]), [0.3, 1])]
)
def test_bounds_that_cross_by_a_rounding_are_equal(is_constant, lower, upper):
    bounds, point = dict(lower=lower, upper=upper), torch.tensor([5.0, 0.5])
    x = (
        glinsat.nearest(point, Constraints(**bounds))
        if is_constant
        else glinsat.nearest(point, Constraints(**BOX), **bounds)
    )
    assert_close(x, torch.tensor([upper[0], 0.5]))


def test_bounds_that_cross_by_more_are_refused():
    with pytest.raises(ValueError, match="lower exceeds upper"):
        Constraints(lower=[1 + 1e-9, 0], upper=[1, 1e20])


@dtypes
@pytest.mark.parametrize("start, interval", [(1.7e9, 60.0), (1.7e12, 1e3), (2.4e6, 1.0)])
def test_rows_of_ones_and_of_timestamps(dtype, start, interval):
    """Subtracting `start` times the first row from the second gives the same set."""
    offsets, points = interval * np.arange(6), torch.randn(4, 6).to(dtype)
    rows = Constraints(A_eq=[np.ones(6), start + offsets], b_eq=[1, start + 2 * interval], **BOX)
    x = cp.Variable(6, nonneg=True)
    expected = [project_with_clarabel(x, [cp.sum(x) == 1, np.arange(6) @ x == 2], point) for point in points]
    np.testing.assert_allclose(glinsat.nearest(points, rows), expected, atol=1e-4)


@pytest.mark.parametrize("start, interval", [(1.7e9, 60.0), (2.4e6, 1.0)])
def test_the_gradient_under_a_limit_on_the_mean_timestamp(start, interval):
    points, cotangent = torch.randn(2, 64, 6)

    def compute_gradient(start):
        limit = Constraints(A_le=start + interval * np.arange(6), b_le=start + 1.5 * interval, **BOX)
        x = glinsat.nearest(points.requires_grad_(), sets.simplex(6) & limit)
        return torch.autograd.grad(x, points, cotangent)[0]

    assert_close(compute_gradient(start), compute_gradient(0.0), rtol=0, atol=1e-4)


@pytest.mark.parametrize("dtype, offset", [(torch.float32, 3e3), (torch.float64, 1.7e9)])
def test_isotonic_regression_far_from_zero(dtype, offset):
    points = (offset + torch.linspace(0, 3, 60).double() + torch.randn(16, 60).double()).to(dtype).requires_grad_()
    cotangent = torch.randn(16, 60, dtype=dtype)
    x = glinsat.nearest(points, sets.monotone(60, -math.inf, math.inf), method="interior-point")
    compared_count = 0
    for point, row, gradient in zip(points.detach().double(), cotangent, torch.autograd.grad(x, points, cotangent)[0]):
        fit = scipy.optimize.isotonic_regression(point - offset)
        starts, lengths = fit.blocks[:-1], np.diff(fit.blocks)
        if np.diff(fit.x[starts]).min() > 2e-3:  # nearer blocks are tied
            np.testing.assert_allclose(
                gradient, np.repeat(np.add.reduceat(row.numpy(), starts) / lengths, lengths), atol=1e-4
            )
            compared_count += 1
    assert compared_count >= 12
