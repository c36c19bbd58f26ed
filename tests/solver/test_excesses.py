"""Soft rows whose price is 0, or too small to resolve."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import glinsat
from glinsat import Constraints


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
@pytest.mark.parametrize("price", [0.0, 1e-30, 1e-12, 1e-7])
@pytest.mark.parametrize("kind, signs", [("le", [1.0, 0, 0]), ("ge", [0.0, 0, -1]), ("eq", [1.0, 0, -1])])
def test_gradient_by_a_vanishing_price_is_one_sided(kind, signs, price, dtype, engine):
    """A price moves each variable towards its limit, if it violates that. The middle one is exactly at its limit."""
    y = torch.tensor([0.75, 0.5, 0.25], dtype=dtype, requires_grad=True)
    prices = torch.full((3,), price, dtype=dtype, requires_grad=True)
    rows = Constraints(**{f"A_{kind}": np.eye(3), f"b_{kind}": 0.5, f"soft_{kind}": prices}, lower=0, upper=1)
    x = glinsat.nearest(y, rows, engine=engine)
    x.sum().backward()
    assert_close(x, y, atol=1e-6, rtol=0)
    checked = slice(None, None, 2 if price else 1)  # a tiny price puts a kink next to the middle one
    assert_close(prices.grad[checked], -torch.tensor(signs, dtype=dtype)[checked], atol=1e-5, rtol=0)
    assert_close(y.grad[checked], torch.ones_like(y)[checked], atol=1e-5, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
@pytest.mark.parametrize("regularizer", ["binary", "shannon", "euclidean"])
@pytest.mark.parametrize("seed", range(3))
def test_zero_prices_are_the_limit_of_small_ones(seed, regularizer, dtype):
    rng = np.random.default_rng(seed)
    matrices, sides = rng.normal(size=(2, 4, 6)), rng.normal(size=(2, 4))
    rows = Constraints(A_le=matrices[0], b_le=sides[0], A_eq=matrices[1], b_eq=sides[1], lower=0, upper=1)
    scores, cotangent = torch.tensor(rng.normal(size=(2, 8, 6))).float().double()
    prices = torch.tensor(rng.random((8, 8)) * (rng.random((8, 8)) < 0.5) / 4).float().double().requires_grad_()

    def compute_losses(prices, dtype):
        soft = dict(soft_le=prices[:, :4], soft_eq=prices[:, 4:])
        return (glinsat.project(scores.to(dtype), rows, 1.0, regularizer=regularizer, **soft) * cotangent).sum(-1)

    direction, step = torch.tensor(1 + rng.random((8, 8))), 1e-5
    slopes = (compute_losses(prices + step * direction, torch.float64) - compute_losses(prices, torch.float64)) / step
    compute_losses(prices, dtype).sum().backward()
    assert_close((prices.grad * direction).sum(-1), slopes.detach(), atol=2e-3, rtol=2e-3)
