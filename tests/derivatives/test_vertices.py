"""Derivatives by the set's data satisfy the differentiated rows at a vertex, and that costs no other derivative."""

import functools

import numpy as np
import pytest
import torch
from torch import func
from torch.testing import assert_close

import glinsat
from glinsat import Constraints, sets

dtypes = pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=["float32", "float64"])
modes = pytest.mark.parametrize("mode", [func.jacrev, func.jacfwd], ids=["reverse", "forward"])
sharp = pytest.mark.parametrize(
    "regularizer, theta",
    [("euclidean", 3.0), ("euclidean", 100.0), ("binary", 50.0), ("binary", 1e3), ("shannon", 200.0)],
)
TOL = 1e-4  # a Jacobian's lines each choose whether the floor counts, and may differ by as much


def margins(p, q):
    """The rows of a transport, less the one that the others imply."""
    return torch.tensor(np.r_[np.kron(np.eye(p), np.ones(q)), np.kron(np.ones(p), np.eye(q))][:-1])


def gradient(loss, at):
    at = at.clone().requires_grad_()
    return torch.autograd.grad(loss(at), at)[0]


@dtypes
@modes
@sharp
def test_the_rows_hold_at_a_degenerate_vertex(dtype, mode, regularizer, theta):
    """By `b`, by a factor on each row of `A`, and by the bounds."""
    A, scores = margins(6, 6), torch.randn(16, 36, dtype=dtype)
    layer = glinsat.GLinSAT(Constraints(A_eq=A, b_eq=1, lower=0, upper=1), theta, regularizer=regularizer)

    def sums(b, factor, lower, upper):
        return layer(scores, A_eq=factor[:, None] * A, b_eq=b, lower=lower, upper=upper).double() @ A.T

    ones, eye = torch.ones(11).double(), torch.eye(11).double().expand(16, -1, -1)
    grad_b, grad_factor, *grad_bounds = mode(sums, (0, 1, 2, 3))(
        ones, ones, torch.zeros(36).double(), torch.ones(36).double()
    )
    assert_close(grad_b, eye, atol=TOL, rtol=0)
    assert_close(grad_factor, -eye, atol=TOL, rtol=0)
    assert max(part.abs().max() for part in grad_bounds) < TOL * (theta if regularizer == "binary" else 1)


@modes
@sharp
@pytest.mark.parametrize("unit", [1e-15, 1.0, 1e15])
def test_each_entry_of_a_plan_follows_redundant_marginals(mode, regularizer, theta, unit):
    supply, demand = torch.tensor([[1.0, 2, 3, 4], [3, 1, 4, 2]]).double()  # subsets balance, so there are clusters
    scores = torch.randn(16, 16).double()
    scores = dict(binary=scores / unit, euclidean=scores * unit, shannon=scores + np.log(unit) / theta)[regularizer]

    def plan(logits):
        rows = sets.transport(10 * unit * logits[:4].softmax(0), 10 * unit * logits[4:].softmax(0))
        return glinsat.project(scores, rows, theta, regularizer=regularizer).reshape(16, 4, 4) / unit

    logits = torch.cat([supply, demand]).log()
    got, expected = mode(plan)(logits), mode(lambda z: 10 * z.reshape(2, 4).softmax(1))(logits)
    assert_close(torch.stack([got.sum(2), got.sum(1)], 1), expected.expand(16, -1, -1, -1), atol=TOL, rtol=0)


@modes
@pytest.mark.parametrize("regularizer", ["binary", "shannon", "euclidean"])
def test_a_change_in_k_goes_to_the_variables_at_the_cut(mode, regularizer):
    scores = torch.tensor([9.0, 6, 1, -1, -6, -9, -torch.inf, -1e9]).double()

    def choose(k):
        return glinsat.project(scores, sets.top_k(8, k), 1e3, regularizer=regularizer)

    grad_k = mode(choose)(torch.tensor(3.0).double())
    assert grad_k[2:4].sum() > 0.99 and grad_k[6] == 0 and abs(grad_k[7]) < 1e-3
    assert_close(grad_k.sum().item(), 1.0)


@pytest.mark.parametrize("regularizer", ["shannon", "euclidean"])
def test_the_scores_of_held_variables_get_no_gradient(regularizer):
    scores, k = torch.tensor([9.0, 6, -6, -torch.inf], requires_grad=True), torch.tensor(2.0, requires_grad=True)
    x = glinsat.project(scores, sets.top_k(4, k), 100.0, regularizer=regularizer)
    grad_scores, grad_k = torch.autograd.grad(x, (scores, k), torch.tensor([1.0, 2, 3, torch.nan]))
    assert not grad_scores.any() and 1 <= grad_k <= 3


@modes
@pytest.mark.parametrize("gap", [25.0, 60.0, 200.0])
def test_a_log_loss_on_a_tiny_entry(mode, gap):
    """`x` is `total * softmax(scores)`."""
    scores, total = torch.tensor([0.0, -1, -2, -gap]).double(), torch.tensor([2.0]).double()
    layer = glinsat.GLinSAT(Constraints(A_eq=np.ones(4), b_eq=1, lower=0, upper=np.inf), regularizer="shannon")
    grad_scores, grad_total = mode(lambda c, b: layer(c, b_eq=b)[3].log(), (0, 1))(scores, total)
    assert_close(grad_scores, torch.eye(4)[3] - scores.softmax(0))
    assert_close(grad_total, 1 / total)


@modes
@pytest.mark.parametrize("regularizer", ["binary", "shannon"])
def test_tiny_marginals_are_not_saturation(mode, regularizer):
    """Against differences of the logarithm, so that each entry counts."""
    A, scores = margins(3, 3), torch.randn(9).double()
    b = torch.tensor([0.9, 1e-10, 1e-20, 1e-15, 0.4]).double()
    layer = glinsat.GLinSAT(Constraints(A_eq=A, b_eq=b, lower=0, upper=1), 1.0, regularizer=regularizer, tol=1e-12)

    def logs(change):
        return layer(scores, b_eq=b * change.exp()).log()

    expected = torch.stack([(logs(step) - logs(-step)) / 2e-4 for step in 1e-4 * torch.eye(5).double()], 1)
    assert_close(mode(logs)(torch.zeros(5).double()), expected, atol=1e-5, rtol=0)


@modes
@pytest.mark.parametrize("regularizer", ["binary", "shannon", "euclidean"])
@pytest.mark.parametrize("coefficient, width", [(1e8, 1.0), (1.0, 1e15)])
def test_a_held_variable_in_large_units_stays_held(mode, regularizer, coefficient, width):
    rows = Constraints(A_eq=[1, 1, coefficient], b_eq=1, lower=0, upper=[1, 1, width])
    scores = torch.tensor([0.0, 0, -1e3 * coefficient]).double()
    grad_b = mode(lambda b: glinsat.project(scores, rows, 1.0, regularizer=regularizer, b_eq=b))(torch.ones(1).double())
    assert_close(grad_b[:, 0] * torch.tensor([1, 1, coefficient]), torch.tensor([0.5, 0.5, 0]).double())


@dtypes
@modes
@pytest.mark.parametrize("size", [1e-6, 1e-12, 1e-20])
def test_the_gradient_by_a_faint_row(dtype, mode, size):
    """So faint a row leaves the variables all but independent, and one step of its fixed point is exact."""
    (scores, upstream), row = torch.randn(2, 4, 8, dtype=dtype), size * torch.randn(8).double()

    def reference(row):
        distance = (2 * scores).sigmoid().double() @ row - row.clamp_max(0).sum()
        return ((2 * scores + distance.log()[:, None] * -row).sigmoid() * upstream).sum()

    got = mode(lambda row: (glinsat.project(scores, sets.knapsack(row, 1.0), 2.0) * upstream).sum())(row)
    assert_close(got.double(), gradient(reference, row), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("regularizer", ["binary", "shannon", "euclidean"])
@pytest.mark.parametrize("kind", ["inequality", "soft", "auxiliary", "beside an absent row"])
def test_the_total_follows_a_tight_row(regularizer, kind):
    ones, box = np.ones(200), dict(lower=0, upper=1)
    rows = {
        "inequality": lambda k: Constraints(A_le=ones, b_le=k, **box),
        "soft": lambda k: Constraints(A_eq=ones, b_eq=k, soft_eq=1e3, **box),
        "auxiliary": lambda k: Constraints(
            A_eq=[[*ones, -1], [*0 * ones, 1]], b_eq=[0 * k, k], lower=0, upper=[*ones, 500], auxiliary=1
        ),
        "beside an absent row": lambda k: Constraints(A_eq=ones, b_eq=k, A_le=ones, b_le=np.inf, **box),
    }[kind]
    scores, k = torch.randperm(200).double() + 5, torch.tensor(100.0).double()
    for theta in (1.0, 1e3):
        total = functools.partial(
            lambda theta, k: glinsat.project(scores, rows(k), theta, regularizer=regularizer), theta
        )
        assert_close(torch.autograd.functional.vjp(total, k, torch.ones(200))[1].item(), 1.0)
        assert_close(func.jacfwd(total)(k).sum().item(), 1.0)
