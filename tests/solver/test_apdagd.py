"""The paper's method."""

import numpy as np
import pytest
import scipy.sparse as sp
import torch
from torch.testing import assert_close

import glinsat
from benchmarks import families
from glinsat import Constraints, Status, sets
from tests import references


def by_the_book(case, scores, theta, tol):
    """The paper's iteration for one sample, line by line."""
    A, b, u, lower = references.with_slacks(case)
    c = np.pad(scores, (0, len(u) - len(lower)))

    def terms(y):
        return np.logaddexp(0, theta * u * (c + y @ A)) / theta

    def primal(y):
        return u / (1 + np.exp(-theta * u * (c + y @ A)))

    eta = zeta = np.zeros(len(b))
    beta, M, mean, before, count = 0.0, theta, primal(eta), False, 0
    while np.linalg.norm(A @ mean - b) > tol:
        alpha = (1 + np.sqrt(1 + 4 * M * beta)) / (2 * M)
        tau = alpha / (beta + alpha)
        middle = (1 - tau) * eta + tau * zeta
        g = A @ primal(middle) - b
        new_eta = (1 - tau) * eta + tau * (zeta - alpha * g)
        accept = (terms(new_eta) - terms(middle)).sum() - b @ (new_eta - middle) <= -g @ g / (2 * M) + 10 * 2.0**-52
        if accept:
            beta, eta, zeta, mean = beta + alpha, new_eta, zeta - alpha * g, (1 - tau) * mean + tau * primal(middle)
        M, before, count = 2 * M if not accept else M / 2 if before else M, accept, count + 1
    return lower + mean[: len(lower)], count


def test_each_sample_follows_the_papers_iteration(engine, mixed):
    scores = torch.randn(5, 6, dtype=torch.float64)
    solution = glinsat.solve(scores, Constraints(**mixed), 2.0, method="apdagd", tol=1e-2, engine=engine)
    assert solution.engine == f"{engine}-apdagd"
    points, counts = zip(*(by_the_book(mixed, c, 2.0, 1e-2) for c in scores.numpy()))
    assert solution.iterations.tolist() == list(counts) and len(set(counts)) > 1
    np.testing.assert_allclose(solution.x, points, atol=1e-7)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_engines_agree_on_hard_input(dtype):
    """One batch with each kind of sample that `test_hard_input.py` gives to the numba engine."""
    scores, upstream = torch.randn(2, 9, 6, dtype=dtype)
    totals, upper, limits = torch.full((9, 1), 2.0), torch.ones(9, 6), torch.tensor([3.0, 1.0]).repeat(9, 1)
    scores[1, 0], scores[2, :2], scores[3, 0], scores[4] = torch.nan, -torch.inf, -1e9, scores[4] + 1e3
    totals[5], upper[6, 3:], upper[7, 0], limits[8] = 7.0, 0.0, -1.0, torch.inf
    rows = dict(A_eq=[[1] * 6, [1] * 6], A_le=[[3, 2, 1, 0, 0, 0], [0] * 6], lower=0)
    constraints, results = Constraints(**rows, b_eq=totals, b_le=limits, upper=upper), []
    for engine in ("numba", "torch"):
        solution = glinsat.solve(scores.requires_grad_(), constraints, 2.0, method="apdagd", engine=engine)
        results.append((solution.status, solution.x[solution.ok], torch.autograd.grad(solution.x, scores, upstream)))
    assert solution.status.tolist() == [0, Status.INVALID_INPUT, 0, 0, 0, Status.INFEASIBLE, 0, Status.INVALID_INPUT, 0]
    assert_close(*results, atol=1e-3, rtol=0)


def test_iterations_grow_no_faster_than_the_root_of_theta_over_tol():
    scores = torch.randn(8, 25, dtype=torch.float64)

    def iterations(theta, tol):
        return glinsat.solve(scores, sets.assignment(5), theta, method="apdagd", tol=tol).iterations.double().mean()

    base = iterations(10.0, 1e-2)
    assert iterations(160.0, 1e-2) <= 4 * 1.2 * base
    assert iterations(10.0, 1e-2 / 16) <= 4 * 1.2 * base


@pytest.mark.parametrize(
    "options",
    [
        dict(linear_solver="cg"),
        dict(method="apdagd", tol=2e-6),
        dict(method="apdagd", tol=2e-6, linear_solver="cg"),
        dict(method="apdagd", tol=2e-5, backward="unrolled"),
    ],
    ids=str,
)
def test_methods_and_backward_passes_agree(mixed, options):
    def run(**options):
        torch.manual_seed(0)
        data = {
            name: torch.tensor(value, requires_grad=True) for name, value in (mixed | dict(theta=np.array(1.0))).items()
        }
        scores = torch.randn(3, 6, dtype=torch.float64, requires_grad=True)
        solution = glinsat.solve(scores, Constraints(**mixed), **data, **options)
        loss = (solution.x * torch.randn(3, 6)).mean() + solution.dual_eq.mean() + solution.dual_le.square().mean()
        return solution.x, *torch.autograd.grad(loss, [scores, *data.values()])

    assert_close(run(**options), run(), atol=2e-3, rtol=2e-3)


def test_the_matrix_free_gradient_is_safe_on_redundant_rows():
    case = families.tour(6)
    scores, upstream = torch.randn(2, 4, 36)
    x = glinsat.project(scores.requires_grad_(), Constraints(**case), 2.0, method="apdagd", linear_solver="cg")
    (gradient,) = torch.autograd.grad((x * upstream).mean(), scores)
    expected = np.array([references.by_continuation(case, c, 2.0, g)[1] for c, g in zip(scores.detach(), upstream)])
    assert np.linalg.norm(gradient.numpy() * x.numel() - expected) < 2e-2 * np.linalg.norm(expected)


@pytest.mark.parametrize("options", [dict(method="apdagd", tol=0.1, engine="torch"), dict(linear_solver="cg")], ids=str)
def test_never_densifies(options):
    rows = 60_000  # dense, the matrix would take 58 GB
    constraints = Constraints(A_eq=sp.kron(sp.eye(rows), np.ones((1, 2))), b_eq=1, lower=0, upper=1)
    scores = torch.randn(1, 2 * rows, requires_grad=True)
    x = glinsat.project(scores, constraints, 1.0, **options)
    x[:, ::2].sum().backward()
    share = torch.sigmoid((scores[:, ::2] - scores[:, 1::2]).detach() / 2)
    assert_close(x[:, ::2], share, atol=5e-3, rtol=0)
    assert_close(scores.grad[:, ::2], share * (1 - share) / 2, atol=5e-3, rtol=0)


def test_per_sample_sparse_matrices():
    matrices = torch.rand(3, 4, 30) * (torch.rand(3, 4, 30) < 0.15)
    constraints = Constraints(A_le=matrices.to_sparse(), b_le=0.4, lower=0, upper=1)
    scores = torch.randn(3, 30)
    x = glinsat.project(scores, constraints, 1.0, method="apdagd", tol=1e-4)
    assert_close(x, glinsat.project(scores, constraints, 1.0, A_le=matrices), atol=2e-3, rtol=0)


def test_unrolling_gives_a_failed_sample_no_gradient():
    scores = torch.randn(3, 4).index_fill(0, torch.tensor(2), torch.nan).requires_grad_()
    theta = torch.tensor(1.0, requires_grad=True)
    options = dict(method="apdagd", backward="unrolled")
    solution = glinsat.solve(scores, sets.top_k(4, torch.tensor([1.0, 5, 1])), theta, **options)
    solution.x.square().sum().backward()
    assert solution.status.tolist() == [Status.SOLVED, Status.INFEASIBLE, Status.INVALID_INPUT]
    assert scores.grad[0].any() and not scores.grad[1:].any() and theta.grad.isfinite()


def test_unrolling_refuses_transforms():
    layer = glinsat.GLinSAT(sets.simplex(3), method="apdagd", backward="unrolled")
    with pytest.raises(ValueError, match="unrolled"):
        torch.vmap(layer)(torch.randn(2, 3))
