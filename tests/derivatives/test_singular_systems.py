"""Gradients where the normal equations are nearly singular, at vertices, and where the true ones are unbounded."""

import numpy as np
import pytest
import scipy.sparse as sp
import torch
from torch.testing import assert_close

import glinsat
from glinsat import Constraints, sets
from tests.campaign.judge import TOL, assert_right

dtypes = pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=["float32", "float64"])
regularizers = pytest.mark.parametrize("regularizer", ["binary", "shannon", "euclidean"])
sharp = pytest.mark.parametrize(
    "regularizer, theta", [("euclidean", 30.0), ("binary", 1e3), ("binary", 1e5), ("shannon", 1e3)]
)


def gradient(function, at, upstream):
    at = at.clone().requires_grad_()
    return torch.autograd.grad(function(at), at, upstream.to(at))[0]


def groups_with_a_shared_variable(groups, coefficient):
    return np.c_[np.kron(np.eye(groups), np.ones(3)), np.full(groups, coefficient)]


@dtypes
@pytest.mark.parametrize("kind", ["eq", "le"])
@pytest.mark.parametrize("groups, width", [(2, 1e3), (2, 1e5), (5, 1e4), (3, 1e8)])
def test_a_wide_variable_in_several_rows(engine, dtype, kind, groups, width):
    rows = {f"A_{kind}": groups_with_a_shared_variable(groups, 1.0), f"b_{kind}": np.linspace(1, 1.5, groups)}
    box = dict(lower=np.r_[np.zeros(3 * groups), -width], upper=np.r_[np.ones(3 * groups), width])
    assert_right(rows | box, torch.randn(32, 3 * groups + 1, dtype=dtype), 5.0, "binary", engine=engine)


@dtypes
@regularizers
@pytest.mark.parametrize("coefficient", [1e3, 1e5, 1e6])
def test_a_large_coefficient_in_several_rows(dtype, regularizer, coefficient):
    case = dict(A_eq=groups_with_a_shared_variable(3, coefficient), b_eq=coefficient / 2 + np.array([1, 1.3, 1.7]))
    scores = 0.5 + 0.1 * torch.randn(16, 10, dtype=dtype) - float(regularizer == "shannon")
    assert_right(case | dict(lower=0, upper=1), scores, 1.0, regularizer)


@dtypes
@pytest.mark.parametrize("length, order", [(2000, 2), (600, 3), (150, 4)])
def test_projection_on_polynomials(dtype, length, order):
    """High differences vanish on polynomials alone. The rows' condition is about `length ** order`."""
    A = sp.eye_array(length, format="csr")
    for _ in range(order):
        A = A[1:] - A[:-1]
    layer = glinsat.GLinSAT(Constraints(A_eq=A, b_eq=0, lower=-np.inf, upper=np.inf), 1.0, regularizer="euclidean")
    grid = torch.linspace(-1, 1, length, dtype=torch.float64)
    basis = torch.linalg.qr(torch.vander(grid, order))[0]
    point, upstream = (2 * grid).exp().to(dtype), (3 * grid + 1).cos().to(dtype)
    for got, given in ((layer(point), point), (gradient(layer, point, upstream), upstream)):
        expected = basis @ (basis.T @ given.double())
        assert (got - expected).abs().max() <= max(10 * TOL[dtype], 1e-15 * length**order) * expected.abs().max()


@dtypes
@sharp
def test_the_total_follows_k_at_a_vertex(engine, dtype, regularizer, theta):
    scores, k = torch.randn(64, 12, dtype=dtype), torch.full((64, 1), 4.0, dtype=dtype)

    def total(k):
        return glinsat.project(scores, sets.top_k(12, k), theta, regularizer=regularizer, engine=engine).sum(1, True)

    np.testing.assert_allclose(gradient(total, k, torch.ones_like(k)), 1, atol=10 * TOL[dtype], rtol=0)


@dtypes
@sharp
def test_each_row_follows_its_own_b_at_a_vertex(dtype, regularizer, theta):
    """A flow through layers. Its rows are independent and `A x = b`, so the gradient of `v . A x` by `b` is `v`."""
    A = torch.tensor(np.kron(np.eye(4) - np.eye(4, k=-1), np.ones(5)) * [[1], [1e3], [1e-3], [1]])
    scores, b = torch.randn(32, 20, dtype=dtype), torch.tensor([2.0, 0, 0, 0], dtype=torch.float64).repeat(32, 1)
    layer = glinsat.GLinSAT(Constraints(A_eq=A, b_eq=b[0], lower=0, upper=1), theta, regularizer=regularizer)
    weights, units = torch.randn(32, 4).double(), A.abs().amax(1)
    got = gradient(lambda b: layer(scores, b_eq=b).double() @ A.T, b, weights / units)
    np.testing.assert_allclose(got * units, weights, atol=10 * TOL[dtype] * weights.abs().max(), rtol=0)


@dtypes
@regularizers
def test_a_sharp_gradient_by_the_scores_leaves_the_rows_alone(dtype, regularizer):
    scores, upstream = torch.randn(2, 64, 36, dtype=dtype)
    layer = glinsat.GLinSAT(sets.assignment(6), 100.0, regularizer=regularizer)
    got = gradient(layer, scores, upstream).double().reshape(64, 6, 6)
    assert got.abs().max() > 1
    for side in (1, 2):
        assert got.sum(side).abs().max() <= 10 * TOL[dtype] * got.abs().max()


@dtypes
@pytest.mark.parametrize("size", [1e-8, 1e-12, 1e-20, 0.0])
@pytest.mark.parametrize("kind, limit", [("le", 1.0), ("ge", -2.0)])
def test_a_learned_row_can_start_from_zeros(dtype, size, kind, limit):
    """The true gradient grows only as the logarithm of `1 / size`, and is unbounded at 0."""
    scores, upstream = torch.randn(2, 8, 10, dtype=dtype)

    def layer(row):
        return glinsat.project(scores, Constraints(**{f"A_{kind}": row, f"b_{kind}": limit}, lower=0, upper=1))

    assert gradient(layer, size * torch.randn(10, dtype=dtype), upstream).abs().max() < 100


@dtypes
@pytest.mark.parametrize("unit", [1e-6, 1.0, 1e4])
def test_a_loose_row_in_any_units_leaves_the_gradient_alone(dtype, unit):
    """The row is so far from binding that each variable is a sigmoid of its score and the row's faint price."""
    scores, upstream = torch.randn(2, 10, dtype=dtype)
    layer = glinsat.GLinSAT(Constraints(A_le=unit * np.ones(10), b_le=1e6 * unit, lower=0, upper=1), 1.0)
    x = layer(scores)
    pull, weight = (x * (1 - x) * upstream).sum(), x * (1 - x)
    expected = weight * (upstream - pull / (weight.sum() + 1e6 * x.sum()))
    assert_close(gradient(layer, scores, upstream), expected, atol=1e-5, rtol=0)
