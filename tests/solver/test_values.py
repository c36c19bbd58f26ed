"""The layer's output against references that share no code with it."""

import cvxpy as cp
import numpy as np
import pytest
import torch
from torch.testing import assert_close

import glinsat
from benchmarks import families
from glinsat import Constraints, sets
from tests import references

FAMILIES = {
    "tour": families.tour(7),
    "matching": families.matching(14, 15, 9),
    "commitment": families.commitment(3, 10),
    "dense": families.dense(40, 14),
    "flow": families.flow(14, 50),
    "storage": families.storage(12),
    "ranking": families.ranking(6),
    "routing": families.routing(14, 4),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_box_alone_is_a_sigmoid(route, dtype):
    scores, lower, upper = torch.randn(5, 3, dtype=dtype), torch.tensor([-1.0, 0, 2]), torch.tensor([1.0, 0.5, 6])
    x = glinsat.project(scores, Constraints(lower=lower, upper=upper), 0.7, **route)
    assert_close(x, lower + (upper - lower) * torch.sigmoid(0.7 * (upper - lower) * scores))


def test_one_variable_under_one_inequality(engine):
    # x <= 1/2 on [0, 1]: the slack is 1/2 - x of 1/2, so theta c = logit(x) + 2 logit(2 x).
    x = torch.linspace(0.01, 0.49, 9, dtype=torch.float64)[:, None]
    constraints = Constraints(A_le=[[1]], b_le=0.5, lower=0, upper=1)
    assert_close(glinsat.project((x.logit() + 2 * (2 * x).logit()) / 3, constraints, 3.0, engine=engine), x)


@pytest.mark.parametrize("regularizer", ["binary", "shannon", "euclidean"])
def test_matches_a_general_solver_on_the_primal(engine, mixed, regularizer):
    scores = torch.randn(4, 6, dtype=torch.float64)
    x = glinsat.project(scores, Constraints(**mixed), 1.0, engine=engine, regularizer=regularizer)
    expected = [references.by_primal_solver(mixed, c, 1.0, regularizer) for c in scores.numpy()]
    np.testing.assert_allclose(x, expected, atol=1e-6)


@pytest.mark.parametrize("theta", [1.0, 10.0, 100.0])
@pytest.mark.parametrize("name", FAMILIES)
def test_values_and_gradients_on_each_family(name, theta):
    case = FAMILIES[name]
    scores, upstream = torch.randn(2, 3, families.size(case))
    pairs = [references.by_continuation(case, c, theta, g) for c, g in zip(scores, upstream)]
    true_x, true_gradient = map(np.array, zip(*pairs))
    for engine in ("numba", "torch"):
        for dtype, x_error, gradient_error in ((torch.float32, 2e-4, 2e-3), (torch.float64, 1e-6, 1e-4)):
            leaf = scores.to(dtype).clone().requires_grad_()
            solution = glinsat.solve(leaf, Constraints(**case), theta, engine=engine)
            (gradient,) = torch.autograd.grad(solution.x, leaf, upstream.to(dtype))
            assert solution.ok.all() and engine in solution.engine and solution.x.dtype == dtype
            assert np.abs((solution.x.detach().numpy() - true_x) / (case["upper"] - case["lower"])).max() < x_error
            assert np.linalg.norm(gradient.numpy() - true_gradient) < gradient_error * np.linalg.norm(true_gradient)


def test_a_large_theta_gives_the_vertex(engine, mixed):
    scores = torch.randn(6, 6, dtype=torch.float64)
    x = glinsat.project(scores, Constraints(**mixed), 1e5, engine=engine)
    np.testing.assert_allclose(x, [references.highs_vertex(mixed, c).x for c in scores], atol=1e-6)


@pytest.mark.parametrize("name", ["A_le", "b_le", "A_ge", "b_ge", "A_eq", "b_eq", "lower", "upper", "theta"])
def test_per_sample_data_acts_as_each_sample_alone(engine, mixed, name):
    shared = mixed | dict(theta=np.array(2.0))
    own = shared[name] * np.random.default_rng(0).uniform(0.97, 1.03, (19, *shared[name].shape))
    scores = torch.randn(19, 6, dtype=torch.float64)
    x = glinsat.GLinSAT(Constraints(**mixed), 2.0, engine=engine)(scores, **{name: torch.tensor(own)})
    for sample in (0, 9, 18):
        case = shared | {name: own[sample]}
        np.testing.assert_allclose(
            x[sample], references.by_continuation(case, scores[sample], case["theta"]), atol=1e-7
        )


def test_duals_are_the_optimal_values_sensitivities(engine, mixed):
    scores, theta = torch.randn(6, dtype=torch.float64), 2.0
    A, b, width, _ = references.with_slacks(mixed)

    def value(b):
        case = dict(A_eq=A, b_eq=b, lower=0.0, upper=width)
        t = references.by_continuation(case, np.pad(scores, (0, 4)), theta)
        p = t / width
        return scores.numpy() @ t[:6] - (p * np.log(p) + (1 - p) * np.log1p(-p)).sum() / theta

    slopes = np.array([(value(b + 1e-5 * step) - value(b - 1e-5 * step)) / 2e-5 for step in np.eye(6)])
    solution = glinsat.solve(scores, Constraints(**mixed), theta, engine=engine)
    np.testing.assert_allclose(torch.cat([solution.dual_le, -solution.dual_ge, solution.dual_eq]), slopes, atol=1e-6)


def test_small_entries_keep_their_digits(engine):
    scores = torch.tensor([[0.0, 0.1, -3.0, -5.0]], dtype=torch.float64)
    x = glinsat.project(scores.float(), sets.simplex(4), 10.0, regularizer="shannon", engine=engine)
    assert_close(x.double().log(), (10 * scores).log_softmax(1), atol=1e-3, rtol=0)


@pytest.mark.parametrize("theta", [1.0, 30.0])
def test_shannon_is_softmax(engine, theta):
    scores = torch.randn(20, 30, dtype=torch.float64)
    x = glinsat.project(scores, sets.simplex(30), theta, regularizer="shannon", engine=engine)
    assert_close(x, (theta * scores).softmax(1), atol=1e-7, rtol=0)


@pytest.mark.parametrize("create_graph", [False, True])
def test_shannon_trains_like_softmax_even_when_confident(engine, create_graph):
    scores = (3 * torch.randn(30, 5)).clamp(-3, 3).requires_grad_()
    x = glinsat.project(scores, sets.simplex(5), 10.0, regularizer="shannon", engine=engine)
    ours, truth = x[:, 0].log(), (10 * scores).log_softmax(1)[:, 0]
    assert_close(ours, truth, atol=1e-3, rtol=0)
    gradients = (torch.autograd.grad(log.sum(), scores, create_graph=create_graph)[0] for log in (ours, truth))
    assert_close(*gradients, atol=2e-3, rtol=0)


def test_shannon_is_sinkhorns_limit(engine):
    scores = torch.randn(3, 5, 7, dtype=torch.float64)
    supply, demand = (torch.randn(3, size, dtype=torch.float64).softmax(1) for size in (5, 7))
    plan = (2 * scores).exp()
    for _ in range(3000):
        plan = plan * (supply / plan.sum(2))[:, :, None]
        plan = plan * (demand / plan.sum(1))[:, None, :]
    for upper in (None, np.inf):
        options = dict(regularizer="shannon", engine=engine, upper=upper)
        x = glinsat.project(scores.flatten(1), sets.transport(supply, demand), 2.0, **options)
        assert_close(x, plan.flatten(1), atol=1e-7, rtol=0)


@pytest.mark.parametrize("dtype, error", [(torch.float32, 5e-5), (torch.float64, 1e-6)])
def test_euclidean_is_sparsemax_with_exact_zeros(engine, dtype, error):
    scores = torch.randn(40, 25, dtype=dtype)
    ordered = scores.sort(1, descending=True).values
    threshold = ((ordered.cumsum(1) - 1) / torch.arange(1, 26)).amax(1, keepdim=True)
    x = glinsat.project(scores, sets.simplex(25), 1.0, regularizer="euclidean", engine=engine)
    assert_close(x, (scores - threshold).clamp_min(0), atol=error, rtol=0)
    assert (x[scores < threshold - 1e-3] == 0).all()


@pytest.mark.parametrize("bound", [np.inf, 1e9])
def test_euclidean_projects_onto_a_plane(engine, bound):
    A, b, scores = (torch.randn(*shape, dtype=torch.float64) for shape in ((3, 8), (3,), (5, 8)))
    constraints = Constraints(A_eq=A, b_eq=b, lower=-bound, upper=bound)
    x = glinsat.project(scores, constraints, 2.0, regularizer="euclidean", engine=engine)
    assert_close(x, 2 * scores - (2 * scores @ A.T - b) @ A.pinverse().T, atol=1e-8, rtol=0)


@pytest.mark.parametrize("regularizer", ["shannon", "euclidean"])
def test_a_loose_row_changes_nothing_without_slack_entropy(engine, regularizer):
    scores, options = torch.randn(5, 6, dtype=torch.float64), dict(regularizer=regularizer, engine=engine)
    loose = Constraints(A_le=torch.randn(2, 6), b_le=[50.0, 1e7], lower=0, upper=1)
    with_row = glinsat.project(scores, sets.simplex(6) & loose, 1.0, **options)
    assert_close(with_row, glinsat.project(scores, sets.simplex(6), 1.0, **options))


def test_normalize_scores_divides_by_the_widths(mixed):
    scores, widths = torch.randn(4, 6, dtype=torch.float64), torch.tensor(mixed["upper"] - mixed["lower"])
    x = glinsat.project(scores, Constraints(**mixed), normalize_scores=True)
    assert_close(x, glinsat.project(scores / widths, Constraints(**mixed)))


@pytest.mark.parametrize("regularizer", ["binary", "shannon", "euclidean"])
@pytest.mark.parametrize("name", ["tour", "matching", "commitment", "flow"])
def test_a_warm_start_gives_the_same_answer_sooner(engine, name, regularizer):
    layer = glinsat.GLinSAT(Constraints(**FAMILIES[name]), regularizer=regularizer, engine=engine)
    scores = torch.randn(16, layer.constraints.n)
    moved = scores + 0.01 * torch.randn_like(scores)
    warm, cold = layer.solve(moved, warm_start=layer.solve(scores)), layer.solve(moved)
    assert_close(warm.x, cold.x, atol=3e-4, rtol=0)
    assert warm.iterations.sum() <= 0.6 * cold.iterations.sum()


@pytest.mark.parametrize("case", [families.assignment(12), families.matching(), families.routing(16)])
def test_mild_scores_take_a_shortcut_to_the_same_answer(engine, case):
    scores = torch.randn(4, references.size(case)) * torch.tensor([[0.3], [10], [0.3], [10]])
    solution = glinsat.solve(scores, glinsat.Constraints(**case), 1.0, engine=engine)
    np.testing.assert_allclose(solution.x, [references.by_continuation(case, c, 1.0) for c in scores], atol=5e-5)
    assert solution.iterations[::2].max() <= 3


def test_a_softmax_needs_no_search(engine):
    scores, kept = torch.randn(4, 300), torch.rand(4, 300) < 0.7
    solution = glinsat.solve(scores, sets.simplex(300), 10.0, regularizer="shannon", upper=kept, engine=engine)
    assert_close(solution.x, (10 * scores).masked_fill(~kept, -torch.inf).softmax(1), atol=3e-5, rtol=0)
    assert solution.iterations.max() <= 2


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("scale", [0.0, -1.0])
def test_a_projection_onto_the_origin_takes_few_iterations(engine, dtype, scale):
    torch.manual_seed(0)
    constraints, scores = sets.knapsack(torch.rand(3, 30), torch.full((3,), 4.0)), scale * torch.rand(30, dtype=dtype)
    solution = glinsat.solve(scores, constraints, regularizer="euclidean", method="interior-point", engine=engine)
    assert solution.ok and solution.x.abs().max() < 1e-16 and solution.iterations <= 3


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_projection_is_the_identity_at_an_interior_origin(engine, dtype):
    torch.manual_seed(0)
    speeds = cp.Variable(7)
    tool_speed = cp.norm_inf(np.random.default_rng(1).normal(0, 0.4, (3, 7)) @ speeds)
    constraints = Constraints.from_cvxpy(
        speeds, [tool_speed <= 0.25, cp.abs(speeds) <= 0.15, speeds >= -2, speeds <= 2]
    )
    scores, upstream = torch.zeros(7, dtype=dtype, requires_grad=True), torch.randn(7, dtype=dtype)
    x = glinsat.project(scores, constraints, regularizer="euclidean", engine=engine)
    assert_close(torch.autograd.grad(x, scores, upstream)[0], upstream)


def test_a_useless_warm_start_does_no_harm(route):
    layer, scores = glinsat.GLinSAT(sets.assignment(3), 2.0, **route), torch.randn(4, 9)
    other = glinsat.solve(torch.randn(4, 9).index_fill(0, torch.tensor(0), torch.nan) * 5, sets.assignment(3))
    assert_close(layer(scores, warm_start=other), layer(scores), atol=2e-3, rtol=0)
