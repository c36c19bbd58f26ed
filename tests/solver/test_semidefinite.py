"""Semidefinite metrics and linear programs, against Clarabel."""

import cvxpy as cp
import numpy as np
import pytest
import scipy.sparse as sp
import torch
from numpy.testing import assert_allclose
from scipy.optimize import linear_sum_assignment, linprog

import glinsat
from glinsat import Constraints, GLinSAT, Status, sets

INF = np.inf
FREE = dict(lower=-INF, upper=INF)
METRIC_KINDS = "gram", "float32 gram", "sparse gram", "zero rows", "weights", "zero"
SET_KINDS = "simplex", "box", "polytope", "standard form"
STEP = 1e-5


def draw_factor(rng, kind, count):
    """A matrix `F` with dependent columns. The metric is `F'F`."""
    factor = rng.normal(size=(count // 2, count)).astype(np.float32).astype(float)
    if kind == "sparse gram":
        return factor * (rng.random(factor.shape) < 0.3)
    if kind == "weights":
        return np.diag(abs(factor[0]) * (np.arange(count) % 2))
    return factor * (np.arange(count) % 3 > 0 if kind == "zero rows" else kind != "zero")


def build_metric_keywords(kind, factor):
    if kind == "weights":
        return dict(weights=factor.diagonal() ** 2)
    factor = factor.astype(np.float32) if kind == "float32 gram" else factor
    return dict(metric=(sp.csr_array if kind == "sparse gram" else np.array)(factor.T @ factor))


def draw_fields(rng, kind, count):
    """Of a bounded set with an interior."""
    matrix, point = rng.normal(size=(2 * count, count)), rng.random(count)
    equalities = np.r_[np.ones((1, count)), matrix[: count // 3]]
    return {
        "simplex": dict(A_eq=np.ones((1, count)), b_eq=np.ones(1), lower=0, upper=1),
        "box": dict(lower=-1, upper=2),
        "polytope": dict(A_le=np.r_[matrix, -matrix], b_le=1 + rng.random(4 * count), **FREE),
        "standard form": dict(A_eq=equalities, b_eq=equalities @ point, lower=0, upper=INF),
    }[kind]


def solve_with_clarabel(scores, factor, lower, upper, A_eq=None, b_eq=None, A_le=None, b_le=None):
    x = cp.Variable(len(scores))
    rows = [x >= lower] * (lower > -INF) + [x <= upper] * (upper < INF)
    rows += ([] if A_eq is None else [A_eq @ x == b_eq]) + ([] if A_le is None else [A_le @ x <= b_le])
    problem = cp.Problem(cp.Minimize(cp.sum_squares(factor @ x) / 2 - scores @ x), rows)
    problem.solve(cp.CLARABEL, tol_gap_abs=1e-12, tol_gap_rel=1e-12, tol_feas=1e-12)
    return x.value


def project(scores, fields, **keywords):
    return glinsat.project(scores, Constraints(**fields), regularizer="euclidean", **keywords)


def solve(scores, fields, **keywords):
    return glinsat.solve(scores, Constraints(**fields), regularizer="euclidean", **keywords)


def differentiate(function, value, direction):
    return (function(value + STEP * direction) - function(value - STEP * direction)) / (2 * STEP)


@pytest.mark.parametrize("set_kind", SET_KINDS)
@pytest.mark.parametrize("metric_kind", METRIC_KINDS)
def test_unique_optimum_and_its_gradient(metric_kind, set_kind):
    rng = np.random.default_rng([METRIC_KINDS.index(metric_kind), SET_KINDS.index(set_kind)])
    factor, fields = draw_factor(rng, metric_kind, 9), draw_fields(rng, set_kind, 9)
    scores, cotangent, direction = rng.normal(size=(3, 9))
    layer = GLinSAT(Constraints(**fields), regularizer="euclidean", **build_metric_keywords(metric_kind, factor))
    slope = cotangent @ differentiate(lambda c: solve_with_clarabel(c, factor, **fields), scores, direction)
    for dtype in torch.float64, torch.float32:
        x = layer(given := torch.tensor(scores, dtype=dtype, requires_grad=True))
        x.backward(torch.tensor(cotangent, dtype=dtype))
        assert_allclose(x.detach(), solve_with_clarabel(scores, factor, **fields), atol=2e-5)
        assert given.grad.numpy() @ direction == pytest.approx(slope, rel=1e-3, abs=1e-4)


@pytest.mark.parametrize("set_kind", ["box", "polytope", "free"])
@pytest.mark.parametrize("metric_kind", METRIC_KINDS[:-1])
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
def test_least_squares_with_many_optima(metric_kind, set_kind, dtype):
    """The fit `F x` is unique. With no active bound it equals the target, so its derivative is a projection."""
    rng = np.random.default_rng(METRIC_KINDS.index(metric_kind))
    factor, fields = draw_factor(rng, metric_kind, 8), FREE if set_kind == "free" else draw_fields(rng, set_kind, 8)
    matrix = torch.tensor(factor)
    target = (matrix @ torch.tensor(0.01 * rng.normal(size=8))).requires_grad_()
    x = project((target @ matrix).to(dtype), fields, **build_metric_keywords(metric_kind, factor)).double()
    assert_allclose((matrix @ x).detach(), target.detach(), atol=1e-5)

    cotangent, pseudoinverse = torch.tensor(rng.normal(size=len(factor))), np.linalg.pinv(factor)
    (gradient,) = torch.autograd.grad(matrix @ x, target, cotangent, retain_graph=True)
    assert_allclose(gradient, factor @ pseudoinverse @ cotangent.numpy(), atol=1e-4)
    (gradient,) = torch.autograd.grad(x.sum(), target)  # it varies on the optimal face
    assert gradient.abs().max() <= 10 * abs(pseudoinverse).sum()


@pytest.mark.parametrize("seed", range(8))
def test_free_variables_do_not_drift_along_the_optimal_face(seed):
    rng = np.random.default_rng(seed)
    factor, matrix, point = rng.normal(size=(4, 24)), rng.normal(size=(8, 24)), rng.random(24)
    fields, metric = dict(A_eq=matrix, b_eq=matrix @ point, **FREE), factor.T @ factor
    x = project((metric @ point).astype(np.float32), fields, metric=metric)
    assert_allclose(factor @ x, factor @ point, atol=1e-4)
    assert abs(x).max() < 100


def test_linear_program_with_tied_scores():
    scores, total = torch.tensor([1.0, 1.0, 0.5], requires_grad=True), torch.tensor([0.7], requires_grad=True)
    x = project(scores, dict(A_eq=np.ones(3), b_eq=total, lower=0, upper=1), weights=0.0)
    assert x[:2].sum().item() == pytest.approx(0.7) and x[2] == 0
    grad_scores, grad_total = torch.autograd.grad(x[:2].sum(), (scores, total), retain_graph=True)
    assert grad_scores.abs().max() < 1e-6 and grad_total.item() == pytest.approx(1)
    assert torch.autograd.grad(x[0], scores)[0].abs().max() < 1e-6


@pytest.mark.parametrize("name", ["factor", "theta", "A_le", "b_le"])
@pytest.mark.parametrize("metric_kind", ["gram", "zero rows", "zero"])
def test_gradients_by_per_sample_data(metric_kind, name, engine):
    rng = np.random.default_rng(METRIC_KINDS.index(metric_kind))
    data = dict(factor=np.array([draw_factor(rng, metric_kind, 6) for _ in range(3)]), theta=1 + rng.random(3))
    data |= dict(A_le=rng.normal(size=(3, 5, 6)), b_le=rng.random((3, 5)))
    scores, cotangent, direction = *rng.normal(size=(2, 3, 6)), rng.normal(size=data[name].shape)

    def solve_reference(value):
        samples = zip(scores, *(data | {name: value}).values())
        return np.array([solve_with_clarabel(t * c, F, -2, 2, A_le=A, b_le=b) for c, F, t, A, b in samples])

    tensors = {key: torch.tensor(value, requires_grad=key == name) for key, value in data.items()}
    factor, theta, A_le, b_le = tensors.values()
    fields = dict(A_le=A_le, b_le=b_le, lower=-2, upper=2)
    x = project(torch.tensor(scores), fields, theta=theta, metric=factor.mT @ factor, engine=engine)
    x.backward(torch.tensor(cotangent))
    assert_allclose(x.detach(), solve_reference(data[name]), atol=1e-6)
    slope = (cotangent * differentiate(solve_reference, data[name], direction)).sum()
    assert (tensors[name].grad.numpy() * direction).sum() == pytest.approx(slope, rel=1e-3, abs=1e-4)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
@pytest.mark.parametrize("is_compiled", [False, True])
def test_weight_that_reaches_zero(dtype, is_compiled):
    """With one row, `x = y - r / (weights * sum(1 / weights))` for its residual `r`. It is smooth at 0."""
    y, rows = torch.tensor([1.0, 2, 4], dtype=dtype), Constraints(A_eq=np.ones(3), b_eq=1, **FREE)
    weights = torch.tensor([[0.5, 1, 2], [0, 1, 2]], dtype=dtype, requires_grad=True)

    def find_nearest(weights):
        return glinsat.nearest(y.expand(2, 3), rows, weights=weights)

    products = weights.roll(1, -1) * weights.roll(2, -1)
    expected = y - 6 * products / products.sum(-1, keepdim=True)
    x = (torch.compile(find_nearest, backend="aot_eager", fullgraph=True) if is_compiled else find_nearest)(weights)
    torch.testing.assert_close(x, expected)
    gradients = [torch.autograd.grad((point * y).sum(), weights)[0] for point in (x, expected)]
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("transform", [torch.vmap, lambda f: torch.compile(f, backend="aot_eager", fullgraph=True)])
def test_traced_float32_gram_matrices(transform):
    factors, scores, simplex = torch.randn(4, 2, 5), torch.randn(4, 5), sets.simplex(5)
    x = transform(lambda c, F: glinsat.project(c, simplex, regularizer="euclidean", metric=F.mT @ F))(scores, factors)
    fields = draw_fields(np.random.default_rng(0), "simplex", 5)
    expected = [solve_with_clarabel(c.numpy(), F.numpy(), **fields) for c, F in zip(scores, factors)]
    assert_allclose(x, expected, atol=1e-4)


@pytest.mark.parametrize("eigenvalue, is_valid", [(-5e-7, True), (-2e-6, False)])
@pytest.mark.parametrize("is_diagonal", [False, True])
def test_slightly_negative_eigenvalue_counts_as_zero(eigenvalue, is_valid, is_diagonal):
    rng = np.random.default_rng(0)
    basis, scores = np.eye(3) if is_diagonal else np.linalg.qr(rng.normal(size=(3, 3)))[0], 1e-3 * rng.normal(size=3)
    metric, fields = basis * [1, 1e-3, eigenvalue] @ basis.T, dict(lower=-9, upper=9)
    if is_valid:
        expected = solve_with_clarabel(1e3 * scores, (basis * np.sqrt([1e3, 1, 0])).T, **fields)
        assert_allclose(project(scores, fields, metric=metric), expected, atol=1e-6)
    else:
        with pytest.raises(ValueError, match="positive semidefinite"):
            project(scores, fields, metric=metric)


@pytest.mark.parametrize("shift", [0.0, -1e-7])
def test_large_sparse_laplacian(shift):
    differences = sp.diags_array([-1.0, 1.0], offsets=[0, 1], shape=(599, 600))
    scores, fields = np.random.default_rng(0).normal(size=600), dict(lower=0, upper=1)
    x = project(scores, fields, metric=differences.T @ differences + shift * sp.eye_array(600))
    assert_allclose(x, solve_with_clarabel(scores, differences, **fields), atol=1e-5)


@pytest.mark.parametrize("scale", [1e-9, 1.0, 1e9])
@pytest.mark.parametrize("unit", [1e-6, 1e6])
def test_linear_program_in_any_units(scale, unit):
    rng = np.random.default_rng(0)
    fields, scores = draw_fields(rng, "standard form", 12), rng.normal(size=12)
    x = project(scale * scores, fields | dict(b_eq=unit * fields["b_eq"]), weights=0.0)
    assert_allclose(x / unit, solve_with_clarabel(scores, np.zeros((1, 12)), **fields), atol=1e-8)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
@pytest.mark.parametrize("mask", [-INF, -1e30, -1e15, -1e9, -1e6])
def test_linear_assignment_with_masks(mask, dtype):
    scores = torch.randn(16, 6, 6, dtype=dtype).masked_fill(torch.rand(6, 6).fill_diagonal_(1) < 0.4, mask)
    expected = [np.eye(6)[linear_sum_assignment(-sample.clamp_min(-1e3))[1]] for sample in scores]
    assert_allclose(glinsat.project(scores, sets.assignment(6), regularizer="euclidean", weights=0.0), expected)


@pytest.mark.parametrize("factor", [0.0, 1e-12, 1e-30, 1e-200])
def test_linear_program_with_negligible_scores(factor):
    rng = np.random.default_rng(0)
    scores, fields = rng.normal(size=(16, 8)), dict(A_le=rng.random((3, 8)), b_le=np.full(3, 2.0), lower=0, upper=1)
    scores[:, :2] *= factor
    expected = [-linprog(-sample, fields["A_le"], fields["b_le"], bounds=(0, 1)).fun for sample in scores]
    assert_allclose((project(scores, fields, weights=0.0) * scores).sum(-1), expected, atol=1e-8)


@pytest.mark.parametrize("gap", [1e-6, 1e-9, 1e-12])
def test_linear_assignment_with_near_ties(gap):
    rng = np.random.default_rng(0)
    scores = 1 + np.round(rng.normal(size=(32, 5, 5)) / 2) + gap * rng.normal(size=(32, 5, 5))
    x = glinsat.project(scores, sets.assignment(5), regularizer="euclidean", weights=0.0)
    expected = [sample[linear_sum_assignment(-sample)].sum() for sample in scores]
    assert_allclose((x * scores).sum((1, 2)), expected, atol=1e-8, rtol=0)


def test_second_derivatives_with_a_singular_metric():
    shapes = (5,), (3, 5), (2, 5)
    inputs = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]

    def compute_point(scores, factor, matrix):
        return project(scores, dict(A_eq=matrix, b_eq=0.3, lower=-2, upper=2), metric=factor.T @ factor)

    assert torch.autograd.gradgradcheck(compute_point, inputs, eps=STEP, atol=1e-3, fast_mode=True)


@pytest.mark.parametrize("metric_kind", METRIC_KINDS)
def test_unbounded_sample_harms_no_other(metric_kind, engine):
    rng = np.random.default_rng(0)
    factor, matrix = draw_factor(rng, metric_kind, 8), rng.normal(size=(2, 8))
    fields, keywords = dict(A_le=matrix, b_le=np.ones(2), **FREE), build_metric_keywords(metric_kind, factor)
    scores = torch.tensor(np.array([factor.sum(0) + matrix.sum(0), rng.normal(size=8)]), requires_grad=True)
    solution = solve(scores, fields, engine=engine, **keywords)
    assert solution.status.tolist() == [Status.SOLVED, Status.UNBOUNDED] and solution.x.isfinite().all()
    assert_allclose(matrix @ solution.x[0].detach().numpy(), 1, atol=1e-6)
    solution.x.sum().backward()
    assert scores.grad.isfinite().all() and not scores.grad[1].any()

    with pytest.raises(
        glinsat.UnboundedError, match=r"unbounded for sample 1 of 2.*variable \d (rises|falls)"
    ) as caught:
        project(scores, fields, engine=engine, **keywords)
    direction = caught.value.direction
    assert abs(direction).max() == 1 and scores[1].detach().numpy() @ direction > 0.01
    assert (matrix @ direction).max() < 1e-8 and abs(factor @ direction).max() < 1e-5


@pytest.mark.parametrize("rows", [[[1.0, 0]], [[1.0, -1]]], ids=["separate", "linked"])
def test_infeasible_set_with_a_recession_direction_is_infeasible(rows):
    fields = dict(A_le=rows, b_le=1, A_ge=rows, b_ge=2, lower=0, upper=INF)
    assert solve(np.ones(2), fields, weights=0.0).status == Status.INFEASIBLE


def test_unbounded_graph_harms_no_other():
    fields = dict(A_le=[[1.0, 1, 0, 0], [0, 0, 1, -1]], b_le=1, lower=0, upper=INF)
    scores, keywords = torch.tensor([1.0, 2, 1, 1]), dict(weights=0.0, batch=torch.tensor([0, 0, 1, 1]))
    solution = solve(scores, fields, **keywords)
    assert solution.status.tolist() == [Status.SOLVED, Status.UNBOUNDED] and solution.x[:2].tolist() == [0, 1]
    with pytest.raises(glinsat.UnboundedError, match=r"Graphs \[1\]") as caught:
        project(scores, fields, **keywords)
    assert not caught.value.direction[:2].any()


@pytest.mark.parametrize("method", ["active-set", "interior-point"])
@pytest.mark.parametrize("metric_kind", ["gram", "weights", "zero"])
def test_every_method_and_a_warm_start_agree(metric_kind, method):
    rng = np.random.default_rng(1)
    factor, fields = draw_factor(rng, metric_kind, 6), draw_fields(rng, "polytope", 6)
    scores, keywords = rng.normal(size=6), build_metric_keywords(metric_kind, factor) | dict(method=method)
    solution = solve(scores + 0.01, fields, **keywords)
    x = project(scores, fields, warm_start=solution, **keywords)
    assert_allclose(x, solve_with_clarabel(scores, factor, **fields), atol=1e-7)
