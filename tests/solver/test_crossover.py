"""At a degenerate vertex, a slack or an excess absorbs a change in `b` wherever the variables need not move."""

import cvxpy as cp
import numpy as np
import pytest
import torch
from torch import func
from torch.testing import assert_close

import glinsat
from glinsat import Constraints

modes = pytest.mark.parametrize("mode", [func.jacrev, func.jacfwd], ids=["reverse", "forward"])
regularizers = pytest.mark.parametrize("regularizer", ["binary", "shannon", "euclidean"])


def assert_zero(jacobian):
    assert_close(jacobian, torch.zeros_like(jacobian), rtol=0, atol=1e-4)


@modes
@regularizers
@pytest.mark.parametrize("kind", ["eq", "le", "ge"])
def test_a_tight_soft_row_moves_variables_only_if_its_price_is_high(mode, regularizer, kind):
    """The row's dual can range over its prices without freeing a variable, until a price exceeds the scores."""
    scores = torch.cat([1 + torch.rand(8, 20), -1 - torch.rand(8, 30)], 1).double()

    def project(limit, price):
        fields = {f"A_{kind}": np.ones(50), f"b_{kind}": limit, f"soft_{kind}": price}
        return glinsat.project(scores, Constraints(**fields, lower=0, upper=1), 1e3, regularizer=regularizer)

    limit = torch.tensor(20.0).double()
    assert_zero(mode(project)(limit, 0.9))
    if kind == "eq":
        assert_close(mode(project)(limit, 1.5).sum(1), torch.ones(8).double(), rtol=0, atol=1e-4)


@modes
@pytest.mark.parametrize(
    ("regularizer", "theta", "stock", "expected"),
    [
        ("euclidean", 100.0, 0.0, [0.0, 1]),
        ("shannon", 100.0, 1e-6, [0.0, 1]),
        ("shannon", 1.0, 0.0, [1.0, 1]),
        ("shannon", 100.0, 0.0, [1.0, 1]),
    ],
)
@pytest.mark.parametrize("unit", [1e-6, 1.0, 1e6])
def test_more_stock_raises_sales_only_below_the_demand(mode, regularizer, theta, stock, expected, unit):
    """Sales are `min(stock, demand)`. Under "shannon" the demand is a sum of exponentials, so it is never 0."""
    scores = torch.tensor([[-1.0, -2, -3], [-1, 2, -3]]).double()

    def sell(stock):
        rows = Constraints(A_le=np.full(3, unit), b_le=unit * stock, lower=0, upper=1)
        return glinsat.project(scores, rows, theta, regularizer=regularizer, method="interior-point")

    slopes = mode(sell)(torch.tensor(stock).double()).sum(1)
    assert_close(slopes, torch.tensor(expected).double(), rtol=0, atol=1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=["float32", "float64"])
@pytest.mark.parametrize("holding", [0.05, 0.25])
@pytest.mark.parametrize("metric", [None, np.eye(6) + 0.1], ids=["identity", "coupled"])
def test_a_soft_turnover_limit_that_a_vertex_meets_exactly(engine, dtype, holding, metric):
    weights, previous = cp.Variable(6), cp.Parameter(6)
    turnover = cp.norm1(weights - previous) <= 2 * holding
    rows = Constraints.from_cvxpy(weights, [cp.sum(weights) == 1, weights >= 0, turnover], soft={turnover: 0.4})
    scores = torch.cat([torch.full((16, 1), 3.2), torch.rand(16, 5)], 1).to(dtype)
    held = torch.tensor([1 - holding, holding, 0, 0, 0, 0], dtype=dtype).repeat(16, 1).requires_grad_()
    x = glinsat.project(
        scores, rows, regularizer="euclidean", metric=metric, engine=engine, parameters={previous: held}
    )
    assert_zero(torch.autograd.grad(x, held, torch.randn_like(x))[0])


@modes
def test_two_slacks_whose_multipliers_differ_slightly_are_not_both_released(mode):
    """The third asset is sold and the fourth stays at 0. The first two keep their holdings, which sum to 1."""
    weights, previous = cp.Variable(4), cp.Parameter(4)
    turnover = cp.norm1(weights - previous) <= 0.01
    rows = Constraints.from_cvxpy(weights, [cp.sum(weights) == 1, weights >= 0, turnover], soft={turnover: 1.0})
    held, tangent = torch.tensor([[0.625, 0.375, 0.125, 0], [1, -1, 0, 0]]).double()
    scores = torch.tensor([0.625, 0.375, -9, -9]).double().repeat(16, 1)
    scores[:, 0] += torch.logspace(-4, -1, 16)

    def project(held):
        return glinsat.project(scores, rows, regularizer="euclidean", parameters={previous: held})

    assert_close(mode(project)(held) @ tangent, tangent.expand(16, -1), rtol=0, atol=1e-4)
