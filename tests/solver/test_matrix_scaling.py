"""Sinkhorn's method: what it solves, against a float64 reference, and what it must leave to the next stage."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import glinsat
from benchmarks import families
from glinsat import Constraints, Status, sets

ENGINE, TOL = "numba-sinkhorn", {torch.float32: 1e-5, torch.float64: 1e-9}


def scale_in_log_domain(scores, supply, demand):
    """Autograd follows its iterations."""
    z = scores.double()
    for _ in range(300):
        z = z - z.logsumexp(-1, keepdim=True) + supply.log()[..., None]
        z = z - z.logsumexp(-2, keepdim=True) + demand.log()[..., None, :]
    return z.exp()


def draw_marginals(*shape):
    *batch, row_count, column_count = shape
    supply, demand = (0.5 + torch.rand(*batch, count, dtype=torch.float64) for count in (row_count, column_count))
    return supply / supply.sum(-1, keepdim=True), demand / demand.sum(-1, keepdim=True)


def assert_within_tol(actual, expected, dtype):
    assert_close(
        actual.double(), expected.double(), rtol=0, atol=10 * TOL[dtype] * float(expected.detach().abs().max())
    )


@pytest.mark.parametrize("dtype", TOL, ids=str)
@pytest.mark.parametrize("shape", [(16, 16), (9, 37), (70, 21)], ids=str)
def test_values_gradients_and_duals(shape, dtype):
    supply, demand = draw_marginals(*shape)
    scores, cotangent = torch.randn(2, 5, *shape, dtype=dtype)
    scores[1] += 100
    scores[2].diagonal().fill_(-torch.inf)
    scores, rows = scores.requires_grad_(), sets.transport(supply, demand)
    solution = glinsat.solve(scores, rows, 0.7, regularizer="shannon")
    expected = scale_in_log_domain(0.7 * scores.double(), supply, demand)
    assert solution.engine == ENGINE and solution.ok.all() and not solution.x[2].diagonal().any()
    assert_within_tol(solution.x, expected, dtype)
    assert_close(solution.x.double(), expected, rtol=100 * TOL[dtype], atol=0)  # small entries keep their digits
    assert_within_tol(*(torch.autograd.grad(x, scores, cotangent.to(x))[0] for x in (solution.x, expected)), dtype)
    prices = solution.dual_eq[:, : shape[0], None] + solution.dual_eq[:, None, shape[0] :]
    assert_close((0.7 * (scores - prices)).exp().double(), expected, rtol=100 * TOL[dtype], atol=0)


def test_gradients_to_each_sample_s_marginals_and_higher_orders():
    logits, scores = torch.randn(3, 34).double().requires_grad_(), torch.randn(3, 16, 18).double().requires_grad_()

    def differentiate_twice(compute_plan):
        x = compute_plan(scores, logits[:, :16].softmax(1), logits[:, 16:].softmax(1))
        first = torch.autograd.grad(x.square().sum(), (scores, logits), create_graph=True)
        return first, torch.autograd.grad(sum(part.square().sum() for part in first), (scores, logits))

    def project(scores, supply, demand):
        solution = glinsat.solve(scores, sets.transport(supply, demand), regularizer="shannon")
        assert solution.engine == ENGINE
        return solution.x

    assert_close(differentiate_twice(project), differentiate_twice(scale_in_log_domain), rtol=1e-6, atol=1e-12)


def test_the_column_sums_may_come_first():
    case = families.assignment(17) | dict(b_eq=torch.cat(draw_marginals(17, 17)).numpy())
    swapped = case | {name: case[name][np.r_[17:34, :17]] for name in ("A_eq", "b_eq")}
    scores = torch.randn(289)
    first, second = (glinsat.solve(scores, Constraints(**own), regularizer="shannon") for own in (case, swapped))
    assert first.engine == second.engine == ENGINE and torch.equal(first.x, second.x)


@pytest.mark.parametrize("bridge", [-8.0, -12.0, -16.0])
def test_an_entry_that_the_sums_force_to_zero(bridge):
    """Between two blocks it leaves each of many columns a residual within `tol`, and the iteration all but stops."""
    scores = torch.block_diag(*torch.ones(2, 60, 60)).log() + 0.01 * torch.randn(120, 120)
    scores[0, 100] = bridge + 4
    x = glinsat.project(scores, sets.assignment(120), regularizer="shannon")
    assert x[0, 100] <= 10 * TOL[torch.float32] * x.max()


def test_what_it_must_leave_is_solved_or_reported():
    scores, rows = torch.randn(8, 16, 16), sets.assignment(16)
    lower, upper, b_eq = torch.zeros(8, 256), torch.ones(8, 256), torch.ones(8, 32)
    scores[1], scores[2, 0, 0], scores[3, 0, 1] = 30 * scores[1], torch.nan, torch.inf
    upper[4], lower[5], b_eq[6, 0], b_eq[7, [0, 16]] = 0.1, 0.01, 2.0, 0.0
    fields = dict(lower=lower, upper=upper, b_eq=b_eq, regularizer="shannon")
    solution, expected = (glinsat.solve(scores, rows, method=method, **fields) for method in ("auto", "interior-point"))
    failures = {2: Status.INVALID_INPUT, 6: Status.INFEASIBLE}
    assert solution.status.tolist() == [failures.get(sample, Status.SOLVED) for sample in range(8)]
    assert_close(solution.x[solution.ok], expected.x[solution.ok], rtol=0, atol=1e-4)


def test_other_coefficients_are_not_taken_for_sums():
    case = families.assignment(16)
    solution = glinsat.solve(torch.randn(256), Constraints(**case | dict(A_eq=2 * case["A_eq"])), regularizer="shannon")
    assert solution.engine != ENGINE and abs(solution.x.sum() - 8) < 1e-3
