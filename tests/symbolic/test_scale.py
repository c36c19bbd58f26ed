"""Blocks, fill-in, and the limits of size."""

import numpy as np
import pytest
import scipy.sparse as sp
import torch
from torch.testing import assert_close

import glinsat
from benchmarks import families
from glinsat import Constraints, sets
from glinsat._runtime.cpu import engine as cpu_engine
from tests import references


def expander(rows):
    """One connected system with a few random entries in each column: its factor is nearly dense."""
    rng, count = np.random.default_rng(0), 2 * rows
    places = rng.integers(rows, size=4 * count), np.repeat(np.arange(count), 4)
    A = sp.csr_array((rng.standard_normal(4 * count), places), (rows, count))
    return dict(A_eq=A, b_eq=A @ rng.uniform(0.2, 0.8, count), lower=0.0, upper=1.0)


def test_shuffled_blocks_act_as_each_block_alone(engine):
    rng = np.random.default_rng(0)
    blocks = [rng.uniform(0.5, 2, shape) for shape in [(2, 4)] * 19 + [(1, 3), (3, 5), (1, 3)]]
    A = sp.block_diag([sp.coo_array(block) for block in blocks]).toarray()
    A = A[rng.permutation(len(A))][:, rng.permutation(A.shape[1])]
    case = dict(A_le=A, b_le=0.4 * A.sum(1), lower=0.0, upper=rng.uniform(1, 2, A.shape[1]))
    scores, upstream = torch.randn(2, 3, A.shape[1], dtype=torch.float64)
    x = glinsat.project(scores.requires_grad_(), Constraints(**case), 3.0, engine=engine)
    truth = references.by_continuation(case, scores[2].detach(), 3.0, upstream[2])
    np.testing.assert_allclose([x[2].detach(), torch.autograd.grad(x, scores, upstream)[0][2]], truth, atol=1e-7)


@pytest.mark.parametrize(("limit", "batch"), [("_MAX_SCRATCH_BYTES", 5), ("_MIN_SINGLE_LANE_WORK", 1)])
def test_one_problem_at_a_time_where_lanes_would_be_wasted(monkeypatch, new_programs, limit, batch):
    monkeypatch.setattr(cpu_engine, limit, 0)
    case, (scores, upstream) = families.dense(30, 7), torch.randn(2, batch, 30)
    x = glinsat.project(scores.requires_grad_(), Constraints(**case), 3.0, engine="numba")
    found = torch.stack([x.detach(), torch.autograd.grad(x, scores, upstream)[0]], 1)
    truth = [references.by_continuation(case, c, 3.0, g) for c, g in zip(scores.detach(), upstream)]
    np.testing.assert_allclose(found, truth, atol=1e-4)


def test_auto_goes_matrix_free_where_the_factor_fills_in():
    case = expander(9000)
    constraints, scores = Constraints(**case), torch.randn(1, 18000, requires_grad=True)
    solution = glinsat.solve(scores, constraints, 1.0)
    (gradient,) = torch.autograd.grad(solution.x, scores, torch.randn(1, 18000))
    assert solution.engine == "torch-cg" and solution.ok.all()
    optimal = torch.sigmoid(scores - torch.tensor(solution.dual_eq.detach().numpy() @ case["A_eq"]))
    assert_close(solution.x.double(), optimal, atol=1e-5, rtol=0)
    assert constraints.violation(solution.x) < 1e-4 and np.abs(case["A_eq"] @ gradient[0].numpy()).max() < 1e-4
    for forced in (dict(linear_solver="cholesky"), dict(engine="numba")):
        with pytest.raises(glinsat.SizeLimitError, match=r"\d+ rows.*GB.*matrix-free"):
            glinsat.project(scores, constraints, **forced)


@pytest.mark.parametrize(("threads", "engine"), [(1, "numba-cholesky"), (64, "torch-cholesky")])
def test_a_lone_dense_block_goes_to_blas_where_that_has_many_threads(monkeypatch, threads, engine):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    case = families.dense(600 + threads, 250)
    solution = glinsat.solve(torch.randn(600 + threads), Constraints(**case), 1.0)
    assert solution.engine == engine and references.violation(case, solution.x) < 2e-5


@pytest.mark.parametrize(
    "build",
    [
        lambda: sets.assignment(10**6),
        lambda: Constraints(A_eq=np.broadcast_to(1.0, (10**6, 10**6)), b_eq=1, lower=0, upper=1),
        lambda: Constraints(A_eq=torch.ones(1, requires_grad=True).expand(10**6, 10**6), b_eq=1, lower=0, upper=1),
    ],
)
def test_a_set_beyond_memory_is_refused(build):
    with pytest.raises(glinsat.SizeLimitError, match=r"needs about .* GB"):
        build()


def test_a_batch_beyond_memory_is_refused():
    with pytest.raises(glinsat.SizeLimitError, match=r"needs about .* GB.*smaller batch"):
        glinsat.project(torch.zeros(1).expand(10**8, 10**4), sets.simplex(10**4))


def test_results_on_huge_pages_are_ordinary_tensors():
    scores, upstream = torch.randn(2, 1100, 1000)
    x = glinsat.project(scores.requires_grad_(), glinsat.sets.simplex(1000), regularizer="shannon").mul_(2)
    expected = 2 * scores.softmax(-1)
    torch.testing.assert_close(x, expected)
    torch.testing.assert_close(*(torch.autograd.grad(y, scores, upstream)[0] for y in (x, expected)))
