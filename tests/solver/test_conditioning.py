"""Errors that leave almost no residual."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import glinsat
from glinsat import Constraints

regularizers = pytest.mark.parametrize("regularizer", ["binary", "shannon", "euclidean"])
differences = pytest.mark.parametrize("difference", [2.0**-14, 2.0**-20, 2.0**-31])


def assert_same_layer(constraints, expected_constraints, scores, regularizer):
    """Compares values and gradients in float32 with those of an equal, well-conditioned set in float64."""
    cotangent = torch.randn_like(scores)
    for theta in (1.0, 30.0, 300.0):
        results = []
        for rows, given in ((constraints, scores.clone()), (expected_constraints, scores.double())):
            x = glinsat.project(given.requires_grad_(), rows, theta, regularizer=regularizer)
            results.append((x.float(), torch.autograd.grad(x, given, cotangent.to(x))[0].float() / theta))
        assert_close(*results, rtol=0, atol=1e-4)


@regularizers
@differences
@pytest.mark.parametrize("mask", ["upper", "score"])
def test_rows_that_a_mask_makes_nearly_dependent(regularizer, difference, mask):
    ones, offsets, upper, scores = np.ones(8), np.arange(8.0), np.r_[np.ones(7), 0], torch.randn(32, 8)
    row = np.where(upper > 0, ones + difference * offsets, 3.0)
    if mask == "score":
        scores[:, -1] = -torch.inf
    bounds = dict(lower=0, upper=upper if mask == "upper" else 1)
    constraints = Constraints(A_eq=[ones, row], b_eq=[1, 1 + 1.75 * difference], **bounds)
    expected = Constraints(A_eq=[ones, offsets], b_eq=[1, 1.75], lower=0, upper=upper)
    assert_same_layer(constraints, expected, scores, regularizer)


@regularizers
@differences
def test_nearly_dependent_rows_beside_redundant_rows(regularizer, difference):
    margins = np.r_[np.kron(np.eye(5), np.ones(5)), np.kron(np.ones(5), np.eye(5))]
    offsets, box = np.r_[np.arange(5.0), np.zeros(20)], dict(lower=0, upper=1)
    row, limit = margins[0] + difference * offsets, 1 + 1.75 * difference
    constraints = Constraints(A_eq=np.r_[margins, [row]], b_eq=[1] * 10 + [limit], **box)
    expected = Constraints(A_eq=np.r_[margins, [offsets]], b_eq=[1] * 10 + [1.75], **box)
    assert_same_layer(constraints, expected, torch.randn(32, 25), regularizer)


def test_a_small_projection_on_long_columns():
    """No row of this battery binds, but each update of a reduced score rounds up to 24 duals."""
    stored = np.kron([0.95, -1 / 0.95], np.tril(np.ones((12, 12))))
    constraints = Constraints(A_le=np.r_[stored, -stored], b_le=[8.2] * 12 + [5.3] * 12, lower=0, upper=5)
    points = -10 * torch.rand(2048, 24) - 1
    points.scatter_(1, torch.randint(24, (2048, 1)), 0.003 + 0.03 * torch.rand(2048, 1))
    x = glinsat.nearest(points, constraints, method="interior-point")
    assert_close(x, points.clamp_min(0), rtol=3e-5, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=["float32", "float64"])
def test_long_redundant_rows_are_not_taken_for_nearly_dependent(dtype):
    """The rounding of a row's sum grows with its length."""
    scores, cotangent = torch.randn(2, 8, 300, 300, dtype=dtype)
    solution = glinsat.solve(scores.requires_grad_(), glinsat.sets.assignment(300), 5.0, regularizer="shannon")
    (gradient,) = torch.autograd.grad(solution.x, scores, cotangent)
    assert solution.ok.all() and gradient.abs().max() > 1
    assert max(gradient.sum(axis).abs().max() for axis in (1, 2)) < 1e-4
