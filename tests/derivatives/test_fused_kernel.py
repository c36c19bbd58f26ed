"""A last-order backward pass on the CPU runs in kernels. It must agree with the rule that autograd can follow."""

import numpy as np
import pytest
import scipy.sparse as sp
import torch
from torch.testing import assert_close

import glinsat
from benchmarks import families
from glinsat._derivatives.solve import SolveLinearization
from tests.references import dense

regularizers = pytest.mark.parametrize("regularizer", ["binary", "shannon", "euclidean"])


def learned(case, batch=(), dtype=torch.float64):
    fields = {name: torch.tensor(dense(field) if sp.issparse(field) else field) for name, field in case.items()}
    return {name: field.to(dtype).expand((*batch, *field.shape)).clone() for name, field in fields.items()}


def assert_both_agree(monkeypatch, scores, fields, tol, **options):
    leaves = [leaf.requires_grad_() for leaf in (scores, *fields.values())]
    keywords = {name: field for name, field in fields.items() if name != "theta"}
    x = glinsat.project(scores, glinsat.Constraints(lower=0, upper=1), fields.get("theta"), **keywords, **options)
    upstream = torch.randn_like(x)
    expected = torch.autograd.grad(x, leaves, upstream, create_graph=True)
    monkeypatch.setattr(SolveLinearization, "__init__", None)
    for found, own in zip(torch.autograd.grad(x, leaves, upstream), expected):
        assert_close(found, own.detach(), rtol=0, atol=tol * (1 + own.detach().abs().max().item()), check_stride=False)


@regularizers
@pytest.mark.parametrize("dtype, tol", [(torch.float32, 1e-3), (torch.float64, 1e-7)], ids=["float32", "float64"])
@pytest.mark.parametrize("batch, is_shared", [((), True), ((37,), True), ((3, 7), True), ((19,), False)])
def test_every_field(monkeypatch, mixed, regularizer, dtype, tol, batch, is_shared):
    fields = learned(mixed | dict(theta=2.0), () if is_shared else batch, dtype)
    assert_both_agree(monkeypatch, torch.randn(*batch, 6, dtype=dtype), fields, tol, regularizer=regularizer)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=["float32", "float64"])
@pytest.mark.parametrize("batch", [8, 9, 17, 23, 32])
def test_groups_that_span_several_blocks_or_have_spare_lanes(monkeypatch, dtype, batch):
    matrix = torch.block_diag(*torch.rand(5, 1, 3) + 0.5, torch.ones(1, 2)).to_sparse()
    fields = dict(A_eq=matrix, b_eq=torch.rand(batch, 6) / 2 + 0.5, lower=torch.zeros(17), upper=torch.ones(17))
    leaves = [field.requires_grad_() for field in fields.values()]
    x = glinsat.project(torch.randn(batch, 17, dtype=dtype), glinsat.Constraints(**fields), 2.0)
    expected = torch.autograd.grad(x.square().sum(), leaves, create_graph=True)
    monkeypatch.setattr(SolveLinearization, "__init__", None)
    for found, own in zip(torch.autograd.grad(x.square().sum(), leaves), expected):
        assert_close(found.to_dense(), own.detach().to_dense(), rtol=1e-4, atol=1e-4)


def test_samples_that_run_one_at_a_time(monkeypatch, new_programs, mixed):
    monkeypatch.setattr("glinsat._runtime.cpu.engine._MAX_SCRATCH_BYTES", 0)
    assert_both_agree(monkeypatch, torch.randn(43, 6).double(), learned(mixed | dict(theta=2.0)), 1e-7)


@regularizers
def test_soft_rows_and_an_absent_one(monkeypatch, mixed, regularizer):
    fields = learned(mixed | dict(soft_eq=0.5, b_ge=np.array([mixed["b_ge"][0], -np.inf]), theta=2.0))
    assert_both_agree(monkeypatch, torch.randn(20, 6).double(), fields, 1e-7, regularizer=regularizer)


@pytest.mark.parametrize("method", ["active-set", "interior-point"])
@pytest.mark.parametrize(
    "metric", [dict(weights=1 + torch.arange(6.0)), dict(metric=torch.eye(6) + 0.2)], ids=["weights", "full"]
)
def test_a_constant_metric(monkeypatch, mixed, method, metric):
    fields, options = learned(mixed | dict(theta=2.0)), dict(regularizer="euclidean", method=method) | metric
    assert_both_agree(monkeypatch, torch.randn(20, 6).double(), fields, 1e-7, **options)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=["float32", "float64"])
@pytest.mark.parametrize(
    "options",
    [
        dict(theta=10.0),
        dict(theta=50.0),
        dict(theta=200.0, regularizer="shannon"),
        dict(theta=3.0, regularizer="euclidean", method="interior-point"),
        dict(theta=3.0, regularizer="euclidean", method="active-set"),
    ],
    ids=["mild", "binary", "shannon", "interior-point", "active-set"],
)
@pytest.mark.parametrize("case", [families.assignment(6), families.tour(8)], ids=["assignment", "tour"])
@pytest.mark.parametrize("is_fused", [True, False], ids=["fused", "eager"])
def test_the_rows_follow_b_at_a_degenerate_vertex(monkeypatch, dtype, options, case, is_fused):
    """The loss `u . A x` is `u . b`, so its gradient is `u`, up to combinations of the rows that vanish."""
    if not is_fused:
        monkeypatch.setattr("glinsat._torch.derivatives.fused_gradients", lambda *_: None)
    A = torch.tensor(dense(case["A_eq"]))
    b, u = torch.ones(24, len(A), dtype=torch.float64, requires_grad=True), torch.randn(24, len(A)).double()
    x = glinsat.project(torch.randn(24, A.shape[1], dtype=dtype), glinsat.Constraints(**case), b_eq=b, **options)
    (grad_b,) = torch.autograd.grad(x, b, (u @ A).to(dtype))
    assert_close(grad_b @ A, u @ A, rtol=0, atol=1e-3 if dtype == torch.float32 else 1e-4)


def test_rows_that_need_extended_precision():
    """With no bound in reach, `x` is the projection on the rows, and `u . A x` is `u . b`."""
    A, u = torch.eye(150, dtype=torch.float64).diff(n=5, dim=0), torch.randint(-3, 4, (145,)).double()
    b = torch.zeros(145, dtype=torch.float64, requires_grad=True)
    rows = glinsat.Constraints(A_eq=A, b_eq=b, lower=-np.inf, upper=np.inf)
    x = glinsat.project(torch.randn(150).double(), rows, regularizer="euclidean", method="interior-point")
    assert_close(torch.autograd.grad(x, b, u @ A)[0], u, rtol=0, atol=1e-6)


def test_float64_decides_what_float32_cannot_with_a_loss_on_the_duals_too():
    """The tour's pins force variables to their bounds, and leave them weights below float32's rounding."""
    case = families.tour()
    A, b = torch.tensor(dense(case["A_eq"])), torch.ones(8, 43, dtype=torch.float64, requires_grad=True)
    solution = glinsat.solve(torch.randn(8, 400), glinsat.Constraints(**case), 3.0, b_eq=b)
    loss = (solution.x * torch.randn(8, 400)).sum()
    (expected,) = torch.autograd.grad(loss, b, create_graph=True)
    for own in (loss, loss + 0 * solution.dual_eq.sum()):
        assert_close(torch.autograd.grad(own, b, retain_graph=True)[0] @ A, expected.detach() @ A, rtol=0, atol=1e-3)


def test_a_pullback_that_outlives_its_transform():
    layer, scores, k = glinsat.GLinSAT(glinsat.sets.top_k(4, 2), 1.0), torch.randn(3, 4), torch.tensor([2.0])
    _, pull_back = torch.func.vjp(lambda k: layer(scores, b_eq=k), k)
    with torch.no_grad():
        assert_close(pull_back(torch.ones(3, 4))[0], torch.tensor([3.0]))
