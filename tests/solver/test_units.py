"""The answer does not depend on units, large numbers mean what they say, and lopsided feasible sets are solved."""

import numpy as np
import pytest
import scipy.sparse
import scipy.special
import torch

import glinsat
from benchmarks import families
from glinsat import Constraints, Status, sets
from tests import references
from tests.campaign.judge import TOL, assert_right, judge

INF = np.inf
dtypes = pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=["float32", "float64"])
regularizers = pytest.mark.parametrize("regularizer", ["binary", "shannon", "euclidean"])
unbounded = pytest.mark.parametrize("regularizer", ["shannon", "euclidean"])


def random_case(rng, regularizer):
    """Every kind of row, around a point well inside the box. Some bounds are absent where they may be."""
    n = rng.integers(4, 12)
    lower, upper = -rng.random(n) * rng.integers(2, size=n), rng.uniform(0.5, 2, n)
    inside = lower + (upper - lower) * rng.uniform(0.2, 0.8, n)
    A_le, A_ge, A_eq = rng.standard_normal((3, 2, n)) * (rng.random((3, 2, n)) < 0.8)
    if regularizer != "binary":
        upper[rng.random(n) < 0.3] = INF
    if regularizer == "euclidean":
        lower[rng.random(n) < 0.3] = -INF
    rows = dict(A_le=A_le, b_le=A_le @ inside + 0.2, A_ge=A_ge, b_ge=A_ge @ inside - 0.2, A_eq=A_eq, b_eq=A_eq @ inside)
    return rows | dict(lower=lower, upper=upper)


def value_and_gradient(case, scores, theta, upstream, regularizer):
    scores = scores.detach().requires_grad_()
    x = glinsat.project(scores, Constraints(**case), theta, regularizer=regularizer)
    return x.detach().double().numpy(), torch.autograd.grad(x, scores, upstream.to(x))[0].double().numpy()


@dtypes
@regularizers
@pytest.mark.parametrize("changed", ["rows", "variables", "scores", "rows, variables and scores"])
def test_units_do_not_matter(regularizer, dtype, changed):
    """Each problem is restated in other units. Its answer and gradient are then converted back."""
    rng, tol = np.random.default_rng(0), TOL[dtype]
    for power in range(-15, 16, 3):
        case = random_case(rng, regularizer)
        n = references.size(case)
        scores, upstream = torch.randn(2, 8, n, dtype=torch.float64)
        unit = 10.0 ** (power * ("variables" in changed))
        if "variables" in changed and regularizer == "binary":  # there each variable may have a unit of its own
            unit = np.where(rng.random(n) < 0.5, unit, 10 ** rng.uniform(-15, 15, n))
        restated = dict(lower=case["lower"] * unit, upper=case["upper"] * unit)
        for kind in ("le", "ge", "eq"):
            row_unit = 10 ** (rng.uniform(-15, 15, 2) * ("rows" in changed))
            restated |= {
                f"A_{kind}": row_unit[:, None] * case[f"A_{kind}"] / unit,
                f"b_{kind}": row_unit * case[f"b_{kind}"],
            }
        theta = 10.0 ** (-power * ("scores" in changed) * (1 if changed == "scores" else 0.2))
        slope = dict(binary=1 / unit, euclidean=unit, shannon=1.0)[regularizer] / theta
        shift = np.log(unit) / theta if regularizer == "shannon" else 0.0
        given = torch.tensor(scores.numpy() * slope + shift).to(dtype)
        plain = torch.tensor((given.double().numpy() - shift) / slope)  # the scores as that dtype rounded them

        truth = assert_right(case, plain, 1.0, regularizer).reference
        x, gradient = value_and_gradient(restated, given, theta, upstream / upstream.new_tensor(unit), regularizer)
        reach = 10 * tol * truth.scale
        middle, radius, size = truth.gradient(upstream.numpy(), reach)
        assert (np.abs(x / unit - truth.x) <= reach).all(), power
        assert (np.abs(gradient * slope - middle) <= radius + 10 * tol * size).all(), power


@dtypes
@pytest.mark.parametrize("cost", [1e7, 1e9, 1e13, 1e16])
def test_a_large_cost_is_weighed_against_the_others(dtype, cost):
    """Demand is met by one plant, or by small units that cost in all a fifth, or five times, as much."""
    units = 1e5
    case = dict(A_ge=[units, 1], b_ge=units / 2, lower=0, upper=[1, units])
    scores = torch.tensor([[-cost, -0.2 * cost / units], [-cost, -5 * cost / units]], dtype=dtype)
    x = assert_right(case, scores, 10.0, "binary").solution.x
    np.testing.assert_allclose(x.detach() / torch.tensor([1, units]), [[0, 0.5], [0.5, 0]], atol=1e-4)


@dtypes
@pytest.mark.parametrize("size", [1e9, 1e13, 1e20])
def test_a_large_point_that_is_feasible_stays(dtype, size):
    points = size * (1 + torch.rand(8, 5, dtype=dtype))
    case = dict(A_le=np.ones(5), b_le=100 * size, lower=0, upper=50 * size)
    torch.testing.assert_close(assert_right(case, points, 1.0, "euclidean").solution.x, points, rtol=1e-4, atol=0)


@dtypes
@pytest.mark.parametrize("size", [1e9, 1e13, 1e20])
def test_a_large_dual_is_the_marginal_score(dtype, size):
    solution = glinsat.solve(size * torch.tensor([4.0, -1, 7, 2, 3], dtype=dtype), sets.top_k(5, 2.25))
    assert solution.ok and solution.dual_eq.item() == pytest.approx(3 * size, rel=1e-4)
    np.testing.assert_allclose(solution.x, [1, 0, 1, 0, 0.25], atol=1e-4)


@dtypes
@pytest.mark.parametrize("unit", [1e-15, 1e15])
def test_a_cone_has_no_unit(dtype, unit):
    convex = dict(A_ge=np.diff(np.eye(14), 2, axis=0), b_ge=0, lower=-INF, upper=INF)
    assert_right(convex, unit * torch.randn(8, 14, dtype=dtype), 1.0, "euclidean")


@dtypes
@unbounded
@pytest.mark.parametrize("ratio, links", [(1e9, 1), (1e14, 1), (1e3, 5)])
def test_a_far_point_is_not_called_infeasible(dtype, regularizer, ratio, links):
    A = ratio * np.eye(links, links + 1) - np.eye(links, links + 1, 1)
    case = dict(A_eq=A, b_eq=0, lower=np.eye(links + 1)[0], upper=np.r_[2, [INF] * links])
    x = assert_right(case, torch.zeros(1, links + 1, dtype=dtype), 1.0, regularizer).solution.x
    np.testing.assert_allclose(x[0].detach(), ratio ** np.arange(links + 1), rtol=1e-3)


@dtypes
@unbounded
@pytest.mark.parametrize("length, growth", [(200, 1.1), (40, 2.0)])
def test_each_row_of_a_growing_chain_holds(dtype, regularizer, length, growth):
    A = np.eye(length - 1, length, 1) - growth * np.eye(length - 1, length)
    case = dict(A_ge=A, b_ge=0, lower=np.eye(length)[0], upper=INF)
    x = assert_right(case, 0.1 * torch.randn(4, length, dtype=dtype), 1.0, regularizer).solution.x
    assert (x[:, 1:] >= 0.9999 * growth * x[:, :-1]).all()


@dtypes
@pytest.mark.parametrize("create_graph", [False, True])
def test_a_derivative_that_no_precision_resolves_raises(dtype, create_graph):
    """Every row is active, with a condition number of 4e15. Taking one for redundant would give a gradient."""
    A = np.eye(15, 16, 1) - 11 * np.eye(15, 16)
    scores = torch.linspace(-0.1, 0.1, 16, dtype=dtype, requires_grad=True)
    x = glinsat.project(scores, Constraints(A_ge=A, b_ge=0, lower=np.eye(16)[0], upper=INF), regularizer="euclidean")
    with pytest.raises(glinsat.ConvergenceError):
        torch.autograd.grad(x.sum(), scores, create_graph=create_graph)


@dtypes
@regularizers
@pytest.mark.parametrize("huge", [1e9, 1e12, 1e15])
def test_a_huge_bound_does_not_blur_its_row(dtype, regularizer, huge):
    """The last variable follows from the others, and its box is huge."""
    below = 0 if regularizer == "shannon" else -huge
    case = dict(A_eq=[1, 2, 3, -1], b_eq=0, lower=[0, 0, 0, below], upper=[1, 1, 1, huge])
    x = assert_right(case, torch.randn(16, 4, dtype=dtype), 2.0, regularizer).solution.x.detach().double()
    assert (x @ torch.tensor([1.0, 2, 3, -1]).double()).abs().max() <= 6 * TOL[dtype]


@dtypes
@regularizers
@pytest.mark.parametrize("huge", [1e12, 1e20, 1e30])
def test_a_huge_limit_does_not_blur_the_other_rows(dtype, regularizer, huge):
    case = families.simplex(5) | dict(A_le=[3, 0, 1, 0, 0], b_le=huge, A_ge=[0, 1, 1, 0, 0], b_ge=-huge)
    assert_right(case, torch.randn(16, 5, dtype=dtype), 5.0, regularizer)


@dtypes
@pytest.mark.parametrize("huge", [1e13, 1e14, 1e15])
def test_a_limit_that_leaves_its_terms_a_few_digits_stalls_no_sample(dtype, huge):
    case = families.simplex(5) | dict(A_le=[3, 0, 1, 0, 0], b_le=huge, A_ge=[0, 1, 1, 0, 0], b_ge=-huge)
    verdict = judge(case, torch.randn(512, 5, dtype=dtype), 5.0, "binary")
    assert verdict.solution.ok.all() and not verdict.faults
    assert verdict.counts["gradients compared"] > 500  # the reference misses one sample in a thousand


@dtypes
@regularizers
@pytest.mark.parametrize("total", [1e-8, 1e-15])
def test_a_tiny_total_in_a_unit_box(dtype, regularizer, total):
    scores = torch.randn(16, 6, dtype=dtype) * (total if regularizer == "euclidean" else 1)
    assert_right(families.simplex(6) | dict(b_eq=total), scores, 1.0, regularizer)


@dtypes
@pytest.mark.parametrize("sharpness", [10, 300])
def test_transport_between_distant_bells(dtype, sharpness):
    grid = np.linspace(0, 1, 60)
    supply, demand = (
        scipy.special.softmax(-(((grid - mean) / width) ** 2) / 2) for mean, width in ((0.15, 0.05), (0.7, 0.08))
    )
    logits = torch.tensor(-sharpness * np.subtract.outer(grid, grid) ** 2).to(dtype)
    plan = logits.double().numpy()
    for _ in range(500):  # Sinkhorn's iteration, on logarithms
        plan = scipy.special.log_softmax(plan, 0) + np.log(demand)
        plan = scipy.special.log_softmax(plan, 1) + np.log(supply)[:, None]
    np.testing.assert_allclose(np.exp(plan).sum(0), demand, rtol=1e-10)
    x = (
        glinsat.project(logits.flatten(), sets.transport(supply, demand), 1.0, regularizer="shannon")
        .reshape(60, 60)
        .double()
    )
    np.testing.assert_allclose(x, np.exp(plan), atol=10 * TOL[dtype] * np.exp(plan).max(), rtol=0)
    for sums, marginal in ((x.sum(1), supply), (x.sum(0), demand)):
        np.testing.assert_allclose(sums, marginal, rtol=2 * TOL[dtype], atol=torch.finfo(dtype).tiny * 60)


@dtypes
@regularizers
@pytest.mark.parametrize("peak", [5, 10])
def test_transport_between_peaked_marginals(dtype, regularizer, peak):
    marginals = (peak * torch.randn(24, 2, 7).double()).softmax(-1).flatten(1).numpy()
    case = families.assignment(7) | dict(b_eq=marginals)
    verdict = judge(case, -torch.rand(24, 49, dtype=dtype), 10.0, regularizer, implied=[13])
    assert verdict.solution.ok.all() and not verdict.faults
    assert verdict.counts["gradients compared"] >= 16  # the reference, too, fails on a few of these


@dtypes
@pytest.mark.parametrize("penalty", [1e4, 1e6, 1e8])
def test_a_tank_whose_overflow_is_heavily_penalised(dtype, penalty):
    """The unknowns are the levels, the bounded outflows, and the overflows times the root of their penalty."""
    eye, none = np.eye(12), np.zeros((12, 12))
    rows = dict(A_eq=np.c_[eye - 1.05 * np.eye(12, k=-1), eye, none], b_eq=(8 * torch.randn(32, 12).double()).numpy())
    rows |= dict(A_le=np.block([[sign * eye, none, -eye / penalty**0.5] for sign in (1, -1)]), b_le=3.0)
    box = dict(lower=np.repeat([-INF, -1, 0], 12), upper=np.repeat([INF, 1, INF], 12))
    assert_right(rows | box, torch.zeros(32, 36, dtype=dtype), 1.0, "euclidean")


@dtypes
@unbounded
@pytest.mark.parametrize("unit", [1e-12, 1.0, 1e12])
def test_a_conflict_among_unbounded_variables_is_proved(dtype, regularizer, unit):
    """Around a ring, each variable must exceed the last; and a chain whose end is capped below where it must reach."""
    box = dict(lower=0 if regularizer == "shannon" else -INF, upper=INF)
    ring = dict(A_ge=np.roll(np.eye(9), 1, 1) - np.eye(9), b_ge=unit * np.linspace(0.1, 1, 9))
    chain = dict(A_ge=np.eye(9) - 10 * np.eye(9, k=-1), b_ge=unit * np.eye(9)[0], A_le=np.eye(9)[-1], b_le=0.9e8 * unit)
    scores = torch.randn(4, 9, dtype=dtype)
    scores = unit * scores if regularizer == "euclidean" else scores + np.log(unit)
    for rows in (ring, chain):
        verdict = judge(rows | box, scores, 1.0, regularizer, "infeasible")
        assert not verdict.faults and (verdict.solution.status == Status.INFEASIBLE).all()


@dtypes
@pytest.mark.parametrize("is_constant", [True, False], ids=["constant", "given with the call"])
@pytest.mark.parametrize("length, order", [(300, 2), (1000, 3), (150, 5)])
def test_a_smooth_curve_is_not_taken_for_a_polynomial(dtype, is_constant, length, order):
    """Its high differences are below rounding, though it is far from every polynomial of lower degree."""
    A, t = scipy.sparse.eye_array(length, format="csr"), torch.linspace(-1, 1, length, dtype=torch.float64)
    for _ in range(order):
        A = A[1:] - A[:-1]
    basis = torch.linalg.qr(t[:, None] ** torch.arange(order))[0]
    curve, upstream = (3 * t + 1).sin().to(dtype).requires_grad_(), (4 * t).cos().to(dtype)
    rows = Constraints(A_eq=A, b_eq=0, lower=-INF, upper=INF)
    x = glinsat.nearest(curve, rows, **{} if is_constant else dict(A_eq=A))
    for found, given in ((x, curve), (torch.autograd.grad(x, curve, upstream)[0], upstream)):
        torch.testing.assert_close(found.double(), basis @ (basis.T @ given.double()), rtol=0, atol=10 * TOL[dtype])


@dtypes
def test_a_projection_on_marginals_over_thirty_decades(dtype):
    marginals = (20 * torch.randn(2, 16, 12).double()).softmax(-1).clamp_min(1e-30)
    plans = (
        glinsat.nearest(-10 * torch.rand(16, 144, dtype=dtype), sets.transport(*marginals)).view(16, 12, 12).double()
    )
    torch.testing.assert_close(torch.stack([plans.sum(2), plans.sum(1)]), marginals, rtol=2 * TOL[dtype], atol=0)


@pytest.mark.parametrize("unit", [1e-25, 1e25])
def test_the_weight_of_a_slack_fits_float32(unit):
    case = dict(A_le=unit * np.array([[1, 2, 3, 0.5]]), b_le=2 * unit, lower=0, upper=1)
    assert_right(case, torch.randn(8, 4), 1.0, "binary")


@dtypes
def test_a_small_value_in_a_box_with_no_rows(dtype):
    scores = torch.randn(32, 1, dtype=dtype)
    x = glinsat.project(scores, Constraints(lower=-1, upper=1), 1e-6)
    torch.testing.assert_close(x, (1e-6 * scores).tanh(), rtol=10 * TOL[dtype], atol=0)
