"""`PolytopeNormal` against volumes, closed forms, finite differences and a reference with hundreds of digits."""

import math

import mpmath
import numpy as np
import pytest
import scipy.linalg
import scipy.stats
import torch
from torch import distributions
from torch.testing import assert_close

from benchmarks import families
from glinsat import Constraints, GLinSAT, InfeasibleError, sets
from glinsat._sampling.sparse_terms import evaluate_sparse
from glinsat.distributions import PolytopeNormal
from tests import references

UNIT_BOX = dict(lower=0.0, upper=1.0)
CORNER = dict(A_le=np.ones((1, 3)), b_le=np.ones(1), **UNIT_BOX)
TRIANGLE_AREA = math.sqrt(3) / 2


def draw_parameters(*shape):
    return torch.randn(*shape).double().requires_grad_(), (0.5 + torch.rand(*shape).double()).requires_grad_()


@pytest.mark.parametrize(
    "constraints, regularizer, volume",
    [
        (sets.assignment(3), "binary", 9 / 8),
        (Constraints(**CORNER), "binary", 1 / 6),
        (Constraints(A_ge=[[-7, -7, -7], [-1, 0, 0]], b_ge=[-7, -1e20], **UNIT_BOX), "binary", 1 / 6),
        (sets.simplex(3), "shannon", TRIANGLE_AREA),
        (sets.simplex(4) & Constraints(lower=0, upper=[1, 0, 1, 1]), "binary", TRIANGLE_AREA),
        (Constraints(A_eq=[[1, 1, 1, 1, 1], [0, 0, 0, 1, 2]], b_eq=[1, 0], **UNIT_BOX), "binary", TRIANGLE_AREA),
        (Constraints(A_le=[1, 1, 1], b_le=1, A_ge=[1, 1, 1], b_ge=1, **UNIT_BOX), "binary", TRIANGLE_AREA),
        (sets.partial_matching(2, 2, 2), "binary", 2.0),
        (sets.transport([0.5, 0.5], [0.25, 0.75]), "shannon", 0.5),
    ],
    ids=["Birkhoff", "corner", "inactive row", "softmax", "fixed", "forced", "two sides", "forced slacks", "Sinkhorn"],
)
def test_the_density_integrates_to_the_volume(constraints, regularizer, volume):
    layer = GLinSAT(constraints, 1.0, regularizer=regularizer)
    policy = PolytopeNormal(layer, 0.3 * torch.randn(constraints.n), 2.5 + torch.rand(constraints.n))
    x = policy.sample((20_000,))
    assert (-policy.log_prob(x)).exp().mean() == pytest.approx(volume, rel=0.05)


@pytest.mark.parametrize("theta", [0.5, 10.0, 1e4])
@pytest.mark.parametrize("normalize_scores", [False, True])
def test_on_a_box_it_is_the_squashed_gaussian(theta, normalize_scores):
    lower, width = torch.tensor([-1.0, 0.0, 2.0]).double(), torch.tensor([2.0, 0.5, 3.0]).double()
    layer = GLinSAT(Constraints(lower=lower, upper=lower + width), theta, normalize_scores=normalize_scores)
    (loc, scale), gain = draw_parameters(5, 3), theta if normalize_scores else theta * width
    torch.manual_seed(1)
    policy = PolytopeNormal(layer, loc, scale)
    x = policy.rsample()
    squash = [distributions.AffineTransform(0, gain / 2), distributions.TanhTransform()]
    squash = [part.with_cache() for part in (*squash, distributions.AffineTransform(lower + width / 2, width / 2))]
    gaussian = distributions.TransformedDistribution(distributions.Normal(loc, scale), squash, validate_args=False)
    torch.manual_seed(1)
    expected = gaussian.rsample()
    assert_close(x, expected)
    totals = policy.log_prob(x), gaussian.log_prob(expected).sum(-1)
    assert_close(*totals)
    assert_close(*(torch.autograd.grad(total.sum(), (loc, scale)) for total in totals))


def compute_exact_log_prob(case, scores, scale, theta):
    """For a `loc` of 0, from a basis of the hull. It follows the duals as `theta` doubles from near 0."""
    A, b, width, lower = references.with_slacks(case)
    independent = np.sort(scipy.linalg.qr(A.T, pivoting=True)[2][: np.linalg.matrix_rank(A)])
    basis, n = scipy.linalg.null_space(references.blocks(case)[2]), len(lower)
    normal = scipy.stats.multivariate_normal(cov=basis.T @ (basis * scale[:, None] ** 2)).logpdf(scores @ basis)
    E, A = references.blocks(case)[2], A[independent]
    E = E[np.sort(scipy.linalg.qr(E.T, pivoting=True)[2][: np.linalg.matrix_rank(E)])]
    with mpmath.workdps(30 + int(1.5 * theta)):
        A, b, y = mpmath.matrix(A), mpmath.matrix(b[independent]), mpmath.zeros(len(A), 1)
        c = mpmath.matrix(np.r_[scores, np.zeros(len(width) - n)])
        for current in theta * 2.0 ** np.arange(-math.ceil(math.log2(theta)) - 2, 1):
            for _ in range(100):
                p = [1 / (1 + mpmath.exp(-current * u * s)) for u, s in zip(width.tolist(), c + A.T * y)]
                weights = [current * u * u * own * (1 - own) for u, own in zip(width.tolist(), p)]
                gram = A * mpmath.diag(weights) * A.T
                step = gram**-1 * (b - A * mpmath.matrix([u * own for u, own in zip(width.tolist(), p)]))
                y += step / max(1, size := current * mpmath.norm(A.T * step, mpmath.inf))
                if size < (1e-12 if current == theta else 0.1):
                    break
        log_det = mpmath.fsum(mpmath.log(pivot) for pivot in np.diag(mpmath.cholesky(gram, 0).tolist())) * 2
        return normal + float(log_det - mpmath.fsum(map(mpmath.log, weights))) - np.linalg.slogdet(E @ E.T)[1]


@pytest.mark.parametrize("theta", [2.0, 200.0])
@pytest.mark.parametrize(
    "case",
    [families.assignment(3), families.matching(2, 2, 1), dict(A_eq=np.ones((1, 5)), b_eq=[2], **UNIT_BOX), CORNER],
    ids=["assignment", "matching", "top-k", "corner"],
)
def test_float32_matches_a_reference_with_enough_digits(case, theta):
    n = references.size(case)
    scores, scale = 0.4 * torch.randn(n), 10 ** (2 * torch.rand(n) - 1)
    policy = PolytopeNormal(GLinSAT(Constraints(**case), theta), torch.zeros(n), scale)
    expected = compute_exact_log_prob(case, scores.double().numpy(), scale.double().numpy(), theta)
    assert policy.log_prob_from_scores(scores).item() == pytest.approx(expected, rel=1e-5, abs=1e-5)


@pytest.mark.parametrize("theta", [1e-3, 1.0, 1e2, 1e5, 1e12])
@pytest.mark.parametrize(
    "case", [families.tour(5), families.routing(8, 4), families.flow(6, 14), families.simplex(5)], ids=lambda _: ""
)
def test_own_samples_are_accurate_in_float32_at_any_theta(case, theta):
    layer, (loc, scale) = GLinSAT(Constraints(**case), theta), draw_parameters(20, references.size(case))
    torch.manual_seed(1)
    noise = torch.empty(loc.shape).normal_()
    torch.manual_seed(1)
    policy = PolytopeNormal(layer, loc.float(), scale.float())
    log_prob = policy.log_prob(policy.rsample())
    expected = PolytopeNormal(layer, loc, scale).log_prob_from_scores(loc + scale * noise)
    assert_close(log_prob.double(), expected, rtol=2e-5, atol=1e-4)
    for own, exact in zip(*(torch.autograd.grad(total.sum(), (loc, scale)) for total in (log_prob, expected))):
        assert (own - exact).norm() <= 1e-3 * exact.norm()


@pytest.mark.parametrize("source", ["rsample", "sample", "stored"])
def test_gradients_by_everything_match_finite_differences(mixed, source):
    names = "A_le", "b_le", "A_ge", "b_ge", "lower", "upper", *("A_eq", "b_eq") * (source == "rsample")
    layer, theta = GLinSAT(Constraints(**mixed), 0.7, tol=1e-12), torch.tensor([0.5, 0.8]).double()
    inputs = [
        *draw_parameters(2, 6),
        *(torch.as_tensor(item).requires_grad_() for item in (theta, *map(mixed.get, names))),
    ]

    def build_policy(loc, scale, theta, *fields):
        torch.manual_seed(1)
        return PolytopeNormal(layer, loc, scale, theta=theta, **dict(zip(names, fields)))

    stored = (policy := build_policy(*inputs)).sample()

    def compute_log_prob(*arguments):
        policy = build_policy(*arguments)
        return policy.log_prob(policy.rsample() if source == "rsample" else stored)

    if source == "sample":
        assert_close(
            *(torch.autograd.grad(own.sum(), inputs) for own in (policy.log_prob(stored), compute_log_prob(*inputs)))
        )
    else:
        assert torch.autograd.gradcheck(compute_log_prob, inputs, fast_mode=True, atol=1e-6, rtol=1e-4)


@pytest.mark.parametrize("regularizer, theta", [("shannon", 1.0), ("shannon", 300.0), ("binary", 300.0)])
def test_gradients_near_a_vertex_and_with_uneven_scales_match_finite_differences(regularizer, theta):
    layer, (loc, scale) = GLinSAT(sets.assignment(3), regularizer=regularizer), draw_parameters(4, 9)
    unit = 10 ** (-9 * torch.rand(9).double())

    def compute_log_prob(loc, scale, log_theta):
        torch.manual_seed(1)
        policy = PolytopeNormal(layer, loc, scale * unit, theta=theta * log_theta.exp())
        return policy.log_prob(policy.rsample())

    assert torch.autograd.gradcheck(
        compute_log_prob, (loc, scale, torch.zeros(()).double().requires_grad_()), fast_mode=True
    )


@pytest.mark.parametrize("regularizer", ["binary", "shannon"])
@pytest.mark.parametrize("uses_basis", [False, True])
def test_both_evaluators_give_the_gradients_by_the_data(monkeypatch, regularizer, uses_basis):
    def evaluate_inaccurately(*arguments):
        evaluate_sparse(*arguments)
        arguments[5].is_accurate[:] = False

    if uses_basis:
        monkeypatch.setattr("glinsat._sampling.density.evaluate_sparse", evaluate_inaccurately)
    matrix, lower = 1 + torch.rand(2, 5).double(), 0.1 * torch.rand(5).double()
    rows = Constraints(A_eq=matrix, b_eq=matrix.mean(1) * 2, lower=lower, upper=4)
    layer = GLinSAT(rows, 0.3, regularizer=regularizer, tol=1e-12)

    def compute_log_prob(loc, scale, A_eq, b_eq, lower, upper):
        torch.manual_seed(1)
        policy = PolytopeNormal(layer, loc, scale, A_eq=A_eq, b_eq=b_eq, lower=lower, upper=upper)
        return policy.log_prob(policy.rsample())

    fields = [field.clone().requires_grad_() for field in (matrix, rows.b_eq, lower, 4 + lower)]
    assert torch.autograd.gradcheck(compute_log_prob, (*draw_parameters(2, 5), *fields), fast_mode=True, rtol=1e-5)


def test_the_gradient_by_a_point_follows_the_hull():
    policy, x = PolytopeNormal(GLinSAT(Constraints(**CORNER) & sets.top_k(3, 0.5)), *draw_parameters(3)), 0.1
    free = torch.tensor([x, 2 * x], dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda x: policy.log_prob(torch.cat([x, 0.5 - x.sum()[None]])), free)


@pytest.mark.parametrize("case", [families.tour(5), families.matching(3, 4, 2), families.dense(8, 2)], ids=lambda _: "")
def test_stored_actions_have_the_density_that_they_were_drawn_with(case):
    layer, loc = GLinSAT(Constraints(**case), 1.0), torch.randn(50, references.size(case))
    policy = PolytopeNormal(layer, loc, 0.7)
    action = policy.sample()
    assert_close(PolytopeNormal(layer, loc, 0.7).log_prob(action), policy.log_prob(action), rtol=0, atol=2e-3)


def test_each_sample_has_its_own_hull():
    layer, k, loc = GLinSAT(sets.top_k(3, 1), 1.0), torch.tensor([[1.0], [0.0], [2.0], [3.0]]), torch.randn(4, 3)
    upper = torch.tensor([[1.0, 1, 0], [1, 1, 1], [1, 1, 1], [1, 1, 1]])
    policy = PolytopeNormal(layer, loc, 1.0, b_eq=k, upper=upper)
    x = policy.sample((2,))
    alone = [PolytopeNormal(layer, loc[i], 1.0, b_eq=k[i], upper=upper[i]).log_prob(x[:, i]) for i in range(4)]
    assert_close(policy.log_prob(x), torch.stack(alone, 1), rtol=0, atol=1e-4)
    assert_close(policy.log_prob(x)[:, 1::2], torch.zeros(2, 2))  # a single point


def test_an_infinite_loc_masks_its_variable():
    loc = torch.tensor([0.3, -math.inf, -0.2, 0.1], requires_grad=True)
    policy, kept = PolytopeNormal(GLinSAT(sets.simplex(4), 1.0), loc, 1.0), [0, 2, 3]
    x = policy.rsample((5,))
    expected = PolytopeNormal(GLinSAT(sets.simplex(3), 1.0), loc[kept], 1.0).log_prob(x[:, kept])
    assert_close(policy.log_prob(x), expected)
    assert_close(*(torch.autograd.grad(own.sum(), loc, retain_graph=True) for own in (policy.log_prob(x), expected)))
    assert policy.log_prob(torch.full((4,), 0.25)) == -math.inf


def test_the_support_reaches_tol_beyond_the_set():
    loc = torch.zeros(3, requires_grad=True)
    policy = PolytopeNormal(GLinSAT(sets.simplex(3) & Constraints(A_le=[1, 0, 0], b_le=0.5, **UNIT_BOX)), loc, 1.0)
    inside = torch.tensor([[0.2, 0.3, 0.500005], [-5e-6, 0.5, 0.5], [0.500003, 0.25, 0.25], [0, 0, 1], [0.5, 0.5, 0]])
    outside = torch.tensor([[0.2, 0.3, 0.5001], [-1e-4, 0.5, 0.5001], [0.5001, 0.25, 0.2499], [math.nan, 0, 1]])
    x = torch.cat([inside, outside])
    assert policy.support.check(x).tolist() == policy.log_prob(x).isfinite().tolist() == [True] * 5 + [False] * 4
    assert (policy.log_prob(outside) == -math.inf).all()
    assert_close(*(torch.autograd.grad(policy.log_prob(points).sum(), loc) for points in (x, inside)))


def test_the_support_has_the_tolerance_of_the_papers_method():
    policy = PolytopeNormal(GLinSAT(sets.assignment(3), 1.0, method="apdagd"), torch.randn(8, 9), 1.0)
    assert policy.support.check(policy.sample()).all()


def test_a_memoised_call_follows_theta_and_leaves_inference_mode():
    layer, loc = GLinSAT(sets.top_k(5, 2), 1.0), torch.randn(4, 5, requires_grad=True)
    for theta in (1.0, 2.0):
        layer.theta.fill_(theta)
        with torch.inference_mode():
            x = PolytopeNormal(layer, loc, 1.0).sample()
        totals = [PolytopeNormal(layer, loc, 1.0, theta=own).log_prob(x.clone()).sum() for own in (None, theta)]
        assert_close(*(torch.autograd.grad(total, loc) for total in totals))
        PolytopeNormal(layer, loc, 1.0).rsample().sum().backward()


def test_shapes_follow_torch_distributions():
    policy = PolytopeNormal(GLinSAT(sets.assignment(2, 3), 1.0), torch.randn(4, 2, 3), torch.ones(3))
    expanded = policy.expand((5, 4))
    x = expanded.sample((7,))
    assert (expanded.batch_shape, expanded.event_shape, x.shape) == ((5, 4), (2, 3), (7, 5, 4, 2, 3))
    assert policy.support.event_dim == 2 and policy.support.check(x).all()
    assert_close(expanded.log_prob(x), policy.log_prob(x), rtol=0, atol=1e-3)
    assert expanded.log_prob(x[0, 0, 0]).shape == (5, 4) and policy.log_prob(policy.sample((0,))).shape == (0, 4)
    assert distributions.Independent(policy, 1).log_prob(x).shape == (7, 5)


def test_an_edited_sample_is_not_taken_for_the_draw():
    policy = PolytopeNormal(GLinSAT(sets.simplex(3), 1.0), torch.zeros(3, requires_grad=True), 1.0)
    for x in (policy.sample(), policy.rsample()):
        assert policy.log_prob(x.mul_(2)) == -math.inf


def test_torch_func_and_the_compiler_give_the_same_gradient():
    layer, loc = GLinSAT(sets.top_k(4, 2), 1.0), torch.randn(3, 4, requires_grad=True)
    stored = PolytopeNormal(layer, loc, 1.0).sample()

    def compute_loss(loc):
        return PolytopeNormal(layer, loc, 0.5).log_prob(stored).sum()

    (expected,) = torch.autograd.grad(compute_loss(loc), loc, create_graph=True)
    assert_close(torch.func.grad(compute_loss)(loc), expected)
    assert_close(torch.autograd.grad(torch.compile(compute_loss, backend="aot_eager")(loc), loc)[0], expected)
    with pytest.raises(NotImplementedError, match="first derivatives"):
        expected.sum().backward()


def test_shannon_needs_limits_that_cannot_bind():
    paths = sets.flow([0, 0, 1, 1, 2], [1, 2, 2, 3, 3], [1, 0, 0, -1], 1)  # no single row bounds the arc from 1 to 2
    policy = PolytopeNormal(GLinSAT(paths, regularizer="shannon"), torch.zeros(5), 1.0)
    assert policy.log_prob(policy.sample()).isfinite()
    for constraints, message in ((sets.top_k(3, 2), "upper bound of variable 0"), (Constraints(**CORNER), "can bind")):
        with pytest.raises(ValueError, match=message):
            PolytopeNormal(GLinSAT(constraints, regularizer="shannon"), torch.zeros(3), 1.0)


@pytest.mark.parametrize(
    "layer, loc, scale, error, message",
    [
        (sets.simplex(3), torch.zeros(3), 1.0, TypeError, "layer must be"),
        (GLinSAT(sets.simplex(3), regularizer="euclidean"), torch.zeros(3), 1.0, ValueError, "no density"),
        (GLinSAT(sets.l1_ball(3, 1)), torch.zeros(3), 1.0, ValueError, "auxiliary"),
        (GLinSAT(sets.simplex(3)), [0, 0, 0], 1.0, TypeError, "loc must be"),
        (GLinSAT(sets.simplex(3)), torch.zeros(4), 1.0, ValueError, "3 variables"),
        (GLinSAT(sets.simplex(3)), torch.zeros(3), torch.ones(2), ValueError, "scale has shape"),
        (GLinSAT(sets.simplex(3)), torch.zeros(3), 0.0, ValueError, "scale must be positive"),
        (GLinSAT(sets.simplex(3)), torch.full((3,), math.nan), 1.0, ValueError, "NaN"),
        (GLinSAT(sets.top_k(3, 4)), torch.zeros(3), 1.0, InfeasibleError, "A_eq"),
    ],
)
def test_bad_arguments_are_named(layer, loc, scale, error, message):
    with pytest.raises(error, match=message):
        PolytopeNormal(layer, loc, scale).sample()
