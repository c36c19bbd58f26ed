"""`sample_vertex`: its samples are vertices, and their mean is the point."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import glinsat
from benchmarks import families
from benchmarks.sampling import build_flow, build_masked_assignment
from glinsat import Constraints, InvalidInputError, sample_vertex, sets
from tests import references

DRAW_COUNT = 4000


def assert_mean_is(vertices, x):
    """To five standard errors. An outcome that is too rare to be drawn adds to the error, but not to its estimate."""
    error = vertices.std(0) / len(vertices) ** 0.5 + 2 * (vertices.max() - vertices.min()) / len(vertices)
    assert ((vertices.mean(0) - x).abs() <= 5 * error).all()


@pytest.mark.parametrize("theta", [1.0, 30.0])
@pytest.mark.parametrize(
    "constraints",
    [
        sets.top_k(9, 4),
        sets.assignment(5),
        sets.assignment(3, 5),
        build_masked_assignment(4),
        sets.partial_matching(4, 5, 3),
        sets.routing(6, 3, 2, 4),
        build_flow(6, 15),
        Constraints(A_eq=np.full(6, 0.1), b_eq=0.3, lower=0, upper=1),
    ],
    ids=["top-k", "assignment", "rectangle", "masked", "matching", "routing", "flow", "scaled row"],
)
def test_integral_sets_give_integers_with_the_right_mean(constraints, theta):
    x = glinsat.project(torch.randn(2, constraints.n), constraints, theta)
    vertices = sample_vertex(x, constraints, (DRAW_COUNT,))
    assert vertices.shape == (DRAW_COUNT, *x.shape) and torch.equal(vertices, vertices.round())
    assert constraints.violation(vertices).max() < 1e-15
    assert_mean_is(vertices, x)


@pytest.mark.parametrize(
    "case", [families.dense(8, 2), families.dense(8, 2, 1, 4.0), families.tour(5)], ids=lambda _: ""
)
def test_any_polytope_gives_vertices_with_the_right_mean(case):
    constraints = Constraints(**case)
    x = glinsat.project(torch.randn(constraints.n).double(), constraints, 1.0)
    vertices = sample_vertex(x, constraints, (DRAW_COUNT,))
    assert constraints.violation(vertices).max() < 1e-12 * abs(case["A_eq"]).max() * vertices.abs().max()
    assert_mean_is(vertices, x)
    A_ub, b_ub, A_eq, _, lower, upper = references.blocks(case)
    for vertex in vertices[:20].numpy():
        active = np.r_[A_eq, A_ub[A_ub @ vertex > b_ub - 1e-10], np.eye(len(x))[(vertex == lower) | (vertex == upper)]]
        assert np.linalg.matrix_rank(active) == len(x)


def test_each_sample_has_its_own_data():
    constraints = Constraints(A_eq=np.ones(6), b_eq=1, A_le=[1, 1, 1, 0, 0, 0], b_le=1, lower=0, upper=1)
    fields = dict(b_eq=torch.tensor([[0.0], [2.0], [5.0]]), b_le=torch.tensor([[1.0], [1.0], [torch.inf]]))
    x = glinsat.project(torch.randn(3, 6), constraints, 1.0, **fields)
    vertices = sample_vertex(x, constraints, (DRAW_COUNT,), **fields)
    assert constraints.violation(vertices, **fields).max() == 0
    assert_mean_is(vertices, x)


def test_a_generator_makes_it_reproducible():
    constraints, x = sets.assignment(4), torch.full((3, 4, 4), 0.25)
    state = torch.get_rng_state()
    first, again, other = (sample_vertex(x, constraints, (2, 5), torch.Generator().manual_seed(i)) for i in (0, 0, 1))
    assert first.shape == (2, 5, 3, 4, 4) and torch.equal(first, again) and not torch.equal(first, other)
    assert torch.equal(state, torch.get_rng_state())
    arrays = [sample_vertex(x.numpy(), constraints, generator=seed) for seed in (3, np.random.default_rng(3))]
    assert arrays[0].dtype == np.float32 and np.array_equal(*arrays)


def test_the_gradient_is_the_identity_under_every_transform():
    constraints, x, weights = sets.top_k(4, 2), torch.full((3, 4), 0.5, requires_grad=True), torch.randn(3, 4)

    def compute_loss(x, weights):
        vertices = sample_vertex(x, constraints, (2,))
        return (vertices * weights).sum(), vertices

    mapped = torch.func.vmap(torch.func.grad(compute_loss, has_aux=True), randomness="different")(x, weights)
    compiled = torch.compile(compute_loss, backend="aot_eager", fullgraph=True)
    results = [function(x, weights) for function in (compute_loss, compiled)]
    for gradient, vertices in [mapped, *((torch.autograd.grad(loss, x)[0], own) for loss, own in results)]:
        assert_close(gradient, 2 * weights)
        assert torch.equal(vertices, vertices.round()) and (vertices.sum(-1) == 2).all()


@pytest.mark.parametrize(
    "x, constraints, keywords, error, message",
    [
        ([[0.5, 0.5], [0.5, 0.6]], sets.simplex(2), {}, InvalidInputError, r"samples \[1\], x is not a point"),
        ([1.5, -0.5], sets.simplex(2), {}, InvalidInputError, "not a point"),
        ([torch.nan, 0.5], sets.simplex(2), {}, InvalidInputError, "not a point"),
        ([0.9, 0.9], sets.knapsack([1, 1], 1), {}, InvalidInputError, "not a point"),
        ([1.0, 1.0], Constraints(A_eq=[1, -1], b_eq=0, lower=0, upper=torch.inf), {}, InvalidInputError, "unbounded"),
        ([0.0, 0.0], sets.l1_ball(2, 1), {}, ValueError, "auxiliary"),
        ([0.5, 0.5], sets.simplex(3), {}, ValueError, "x has shape"),
        ([0.5, 0.5], sets.simplex(2), dict(sample_shape=(-1,)), ValueError, "sample_shape"),
        ([0.5, 0.5], sets.simplex(2), dict(generator=0), TypeError, "torch.Generator"),
        ([0.5, 0.5], sets.simplex(2), dict(sample_shape=(10**7, 10**7)), glinsat.SizeLimitError, "Draw fewer"),
    ],
)
def test_bad_arguments_are_named(x, constraints, keywords, error, message):
    with pytest.raises(error, match=message):
        sample_vertex(torch.tensor(x), constraints, **keywords)
