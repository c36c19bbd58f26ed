"""The ready-made sets, and `&`."""

import math

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import glinsat
from glinsat import Constraints, sets


def same_layer(constraints, n, **fields):
    scores = torch.randn(2, n, dtype=torch.float64)
    by_hand = Constraints(**dict(lower=0, upper=1) | fields)
    assert_close(glinsat.project(scores, constraints, 2.0), glinsat.project(scores, by_hand, 2.0))


ROWS, COLUMNS = np.kron(np.eye(2), np.ones(3)), np.kron(np.ones(2), np.eye(3))
BOTH = np.r_[ROWS, COLUMNS]


def test_each_set_is_its_definition():
    same_layer(sets.simplex(4), 4, A_eq=np.ones(4), b_eq=1)
    for k in ([1, 3], [[1], [3]]):
        same_layer(sets.top_k(4, k), 4, A_eq=np.ones(4), b_eq=[[1], [3]])
    same_layer(sets.assignment(2, 3), 6, A_eq=ROWS, b_eq=1, A_le=COLUMNS, b_le=1)
    same_layer(
        sets.assignment(3, 2), 6, A_le=np.kron(np.eye(3), np.ones(2)), b_le=1, A_eq=np.tile(np.eye(2), 3), b_eq=1
    )
    same_layer(sets.partial_matching(2, 3, 1), 6, A_le=BOTH, b_le=1, A_eq=np.ones(6), b_eq=1)
    same_layer(sets.transport([2, 4], [1, 2, 3]), 6, A_eq=BOTH, b_eq=[2, 4, 1, 2, 3], upper=[1, 2, 2, 1, 2, 3])
    same_layer(sets.knapsack([3, 1, 2], [2, 4]), 3, A_le=[3, 1, 2], b_le=[[2], [4]])
    same_layer(sets.knapsack(ROWS, [1, 2]), 6, A_le=ROWS, b_le=[1, 2])
    same_layer(sets.routing(2, 3, [1, 2], 1.5), 6, A_eq=ROWS, b_eq=[1, 2], A_le=COLUMNS, b_le=1.5)
    same_layer(sets.monotone(3, -1, 2), 3, A_le=[[1, -1, 0], [0, 1, -1]], b_le=0, lower=-1, upper=2)
    incidence = [[1, 1, 0, 0], [-1, 0, 1, 0], [0, -1, -1, 0]]
    same_layer(sets.flow([0, 0, 1, 2], [1, 2, 2, 2], [3, 0, -3], 2), 4, A_eq=incidence, b_eq=[3, 0, -3], upper=2)


def test_intersection_keeps_every_row_and_the_tighter_bounds():
    pin = Constraints(A_eq=np.eye(6)[0], b_eq=[[0.5], [0.25]], A_ge=np.eye(6)[1], b_ge=0.1, lower=-1, upper=0.9)
    rows = dict(A_eq=np.r_[ROWS, np.eye(6)[:1]], b_eq=[[1, 1, 0.5], [1, 1, 0.25]], A_le=COLUMNS, b_le=1)
    same_layer(sets.assignment(2, 3) & pin, 6, **rows, A_ge=np.eye(6)[1], b_ge=0.1, upper=0.9)
    with pytest.raises(ValueError, match="same variables"):
        sets.simplex(2) & sets.simplex(3)


def test_arguments_are_differentiable():
    scores = torch.randn(2, 3, dtype=torch.float64)

    def layer(k, weights, capacity):
        return glinsat.project(scores, sets.top_k(3, k) & sets.knapsack(weights, capacity), 1.0, tol=1e-12)

    values = [1.2, 1.4], [0.3, 0.6, 0.9], 0.8
    assert torch.autograd.gradcheck(layer, [torch.tensor(v, dtype=torch.float64, requires_grad=True) for v in values])


def test_violation_of_any_point():
    constraints = Constraints(A_eq=[1, 1], b_eq=1, A_ge=[2, 0], b_ge=0.5, lower=0, upper=0.75)
    points = torch.tensor([[0.5, 0.5], [0.125, 0.75], [1.0, 0.0], [0.25, 0.25]])
    assert constraints.violation(points).tolist() == [0, 0.25, 0.25, 0.5]


@pytest.mark.parametrize(
    "build, name",
    [
        (lambda: sets.simplex(0), "n"),
        (lambda: sets.assignment(2, 2.5), "q"),
        (lambda: sets.routing(2, 3, 1, [1, 1]), "capacity"),
        (lambda: sets.transport(1.0, [1.0]), "supply"),
        (lambda: sets.flow([0, 3], [1, 0], [1, -1], 1), "tail"),
        (lambda: sets.flow([0, 1], [1, 0], [1, -1], [1, 1, 1]), "capacity"),
    ],
)
def test_bad_arguments_are_named(build, name):
    with pytest.raises((ValueError, TypeError), match=f"^{name} "):
        build()


def test_violation_finds_the_best_auxiliary_values():
    """With `t = |x| - e` on each of the n entries, the ball's row is missed by `e` too."""
    ball, x = sets.l1_ball(3, 1), torch.tensor([[0.5, -0.25, 0.0], [0.9, -0.9, 0.4], [math.nan, 0, 0]]).double()
    violation = ball.violation(x.requires_grad_())
    torch.testing.assert_close(violation, torch.tensor([0, 1.2 / 4, math.nan]).double(), equal_nan=True)
    assert torch.autograd.grad(violation[:2].sum(), x)[0][:2].tolist() == [[0, 0, 0], [0.25, -0.25, 0.25]]
    per_sample = ball.violation(x[1].detach().expand(2, 3).numpy(), b_le=[[2.2], [1.8]])
    assert per_sample == pytest.approx([0, 0.1], abs=1e-7)
