"""The closed form of a softmax of each row, against torch's in float64, and what it must leave to the next stage."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import glinsat
from glinsat import Constraints, Status, sets

ENGINE, TOL = "numba-sinkhorn", {torch.float32: 1e-5, torch.float64: 1e-9}


def build_row_sums(row_count, column_count, totals):
    return Constraints(A_eq=np.kron(np.eye(row_count), np.ones(column_count)), b_eq=totals, lower=0, upper=np.inf)


@pytest.mark.parametrize("dtype", TOL, ids=str)
@pytest.mark.parametrize("shape", [(1, 16), (1, 1001), (5, 37), (40, 17)], ids=str)
@pytest.mark.parametrize("theta", [0.3, 5.0])
def test_values_gradients_and_duals(shape, theta, dtype):
    totals = (0.5 + torch.rand(5, shape[0], dtype=torch.float64)).requires_grad_()
    scores, cotangent = torch.randn(2, 5, *shape, dtype=dtype)
    scores[1] += 100
    scores[2, :, ::3] = -torch.inf
    scores.requires_grad_()
    expected = totals[..., None] * (theta * scores.double()).softmax(-1)
    expected_gradients = torch.autograd.grad(expected, (scores, totals), cotangent.double())
    for given, inputs in ((totals.detach(), (scores,)), (totals, (scores, totals))):
        solution = glinsat.solve(scores.flatten(1), build_row_sums(*shape, given), theta, regularizer="shannon")
        assert solution.engine == ENGINE and solution.ok.all() and solution.violation.max() <= TOL[dtype]
        x = solution.x.unflatten(1, shape)
        assert_close(x.double(), expected, rtol=TOL[dtype], atol=0)
        for actual, reference in zip(torch.autograd.grad(x, inputs, cotangent), expected_gradients):
            assert_close(actual, reference, rtol=0, atol=TOL[dtype] * float(reference.abs().max()))
    assert_close(
        (theta * (scores - solution.dual_eq[..., None])).exp().double(), expected, rtol=100 * TOL[dtype], atol=0
    )


@pytest.mark.parametrize("dtype", TOL, ids=str)
def test_a_confident_softmax_keeps_the_digits_of_its_gradient(dtype):
    scores, cotangent = torch.randn(2, 4, 20, dtype=dtype)
    scores[:, 17] = 50.0
    x = glinsat.project(scores.requires_grad_(), sets.simplex(20), regularizer="shannon")
    p, g = scores.detach().double().softmax(-1), cotangent.double()
    expected = p * (p[:, None, :] * (g[:, :, None] - g[:, None, :])).sum(-1)
    assert_close(torch.autograd.grad(x, scores, cotangent)[0].double(), expected, rtol=TOL[dtype], atol=1e-30)


def test_a_long_row_of_equal_entries_keeps_its_sum():
    scores = torch.full((1, 300_000), -0.3).index_fill(1, torch.tensor([0]), 0.0)
    solution = glinsat.solve(scores, sets.simplex(300_000), regularizer="shannon")
    assert solution.engine == ENGINE
    assert_close(solution.x.double(), scores.double().softmax(-1), rtol=1e-6, atol=0)


def test_the_next_stage_takes_only_the_samples_that_have_no_closed_form():
    scores, upper, totals = torch.randn(7, 20), torch.ones(7, 20), torch.ones(7, 1)
    upper[1], scores[2, 3], scores[3, 3], scores[4], totals[5] = 0.06, torch.inf, torch.nan, -torch.inf, -1.0
    call = dict(regularizer="shannon", upper=upper, b_eq=totals)
    solution = glinsat.solve(scores.requires_grad_(), sets.simplex(20), **call)
    expected = glinsat.solve(scores, sets.simplex(20), method="interior-point", **call)
    assert solution.status.tolist() == [Status.SOLVED] * 3 + [Status.INVALID_INPUT] + [Status.INFEASIBLE] * 2 + [
        Status.SOLVED
    ]
    assert_close(solution.x[solution.ok], expected.x[solution.ok], rtol=0, atol=2e-5)
    gradients = (torch.autograd.grad(own.x[:, 0].sum(), scores)[0] for own in (solution, expected))
    assert_close(*gradients, rtol=0, atol=2e-5)
