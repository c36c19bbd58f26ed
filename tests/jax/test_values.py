"""`glinsat.jax` gives the torch layer's values and gradients."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import glinsat
import glinsat.jax
from benchmarks import families
from glinsat import Constraints, Status, sets
from tests.problem.cases import CASES

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning")
regularizers = pytest.mark.parametrize("regularizer", ["binary", "shannon", "euclidean"])


def draw(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32).astype(np.float64)


def assert_matches_torch(function, arrays, tol):
    """`function(module, **arrays)` returns one array. Compares it, and its VJP by each of `arrays`."""
    tensors = {name: torch.tensor(array, dtype=torch.float64, requires_grad=True) for name, array in arrays.items()}
    expected = function(glinsat, **tensors)
    upstream = draw(*expected.shape, seed=1)
    expected_gradients = torch.autograd.grad(expected, list(tensors.values()), torch.tensor(upstream))

    @jax.jit
    def run(given):
        result, pull_back = jax.vjp(lambda own: function(glinsat.jax, **own), given)
        return result, pull_back(jnp.asarray(upstream))[0]

    result, gradients = run({name: jnp.asarray(array) for name, array in arrays.items()})
    assert result.dtype == jnp.zeros(0).dtype
    assert_allclose(result, expected.detach(), atol=tol)
    for name, own in zip(arrays, expected_gradients):
        assert_allclose(gradients[name], own, atol=tol * (1 + own.abs().max().item()), err_msg=name)


@regularizers
@pytest.mark.parametrize("case", [families.tour(6), families.commitment(2, 6)], ids=["tour", "blocks"])
def test_a_constant_set(tol, regularizer, case):
    rows, scores = Constraints(**case), draw(2, 9, families.size(case))
    assert_matches_torch(lambda m, c: m.project(c, rows, 2.0, regularizer=regularizer), dict(c=scores), tol)


@regularizers
@pytest.mark.parametrize("batch", [(), (5,)], ids=["shared", "per-sample"])
def test_every_field(tol, mixed, regularizer, batch):
    fields = {name: np.broadcast_to(field, (*batch, *np.shape(field))) for name, field in mixed.items()}
    arrays = fields | dict(scores=draw(5, 6), theta=np.full(batch, 2.0))

    def project(module, scores, **given):
        return module.project(scores, Constraints(lower=0, upper=1), regularizer=regularizer, **given)

    assert_matches_torch(project, arrays, tol)


def test_a_loss_on_the_duals_and_excesses(tol, mixed):
    def solve(module, scores, **given):
        solution = module.solve(scores, Constraints(**mixed), 2.0, **given)
        return solution.dual_le + 2 * solution.dual_ge + solution.excess_eq + solution.x[:, :2]

    assert_matches_torch(solve, dict(scores=draw(4, 6), b_le=mixed["b_le"], soft_eq=np.array([0.3, 0.5])), tol)


@pytest.mark.parametrize("name, metric", [("weights", 1 + np.arange(6.0)), ("metric", np.eye(6) + 0.25)])
@pytest.mark.parametrize("is_learned", [False, True], ids=["constant", "learned"])
def test_nearest_in_a_metric(tol, mixed, name, metric, is_learned):
    learned, constant = ({name: metric}, {})[:: 1 if is_learned else -1]

    def project(module, y, **given):
        return module.nearest(y, Constraints(**mixed), **constant, **given)

    assert_matches_torch(project, dict(y=draw(4, 6)) | learned, tol)


@pytest.mark.parametrize(
    "build, argument, shape",
    [
        (lambda k: sets.top_k(5, k), np.array([1.0, 2.5, 3.0]), (3, 5)),
        (lambda radius: sets.l1_ball(4, radius), np.array(0.75), (3, 4)),
        (lambda capacity: sets.knapsack([1, 2, 1, 3], capacity), np.array([2.0]), (3, 4)),
    ],
    ids=["top-k", "l1-ball", "knapsack"],
)
def test_a_set_that_is_built_from_traced_arrays(tol, build, argument, shape):
    assert_matches_torch(lambda m, c, a: m.project(c, build(a), 2.0), dict(c=draw(*shape), a=argument), tol)


def test_parameters_of_a_set_from_cvxpy(tol):
    import cvxpy

    w, limit = cvxpy.Variable(4), cvxpy.Parameter(name="limit")
    rows = Constraints.from_cvxpy(w, [cvxpy.sum(w) == 1, w >= 0, cvxpy.norm1(w - 0.25) <= limit])
    arrays = dict(y=draw(3, 4), value=np.array(0.5))
    assert_matches_torch(lambda m, y, value: m.nearest(y, rows, parameters={limit: value}), arrays, tol)


@pytest.mark.parametrize("name", CASES)
def test_every_part_of_the_problem_gives_the_results_of_numpy_arrays(x64, name):
    expected, runs = CASES[name](np.asarray), [lambda: CASES[name](jnp.asarray)]
    if name not in ("repeats", "decode", "vertices", "violation"):  # these pickle or read their arrays
        runs.append(jax.jit(lambda: CASES[name](lambda array: jax.lax.optimization_barrier(jnp.asarray(array)))))
    for run in runs:
        for found, own in zip(run(), expected, strict=True):
            assert_allclose(found, own, atol=1e-7)


def test_shannon_on_a_simplex_is_softmax(tol):
    def project(scores):
        return glinsat.jax.project(scores, sets.simplex(5), regularizer="shannon")

    scores = jnp.asarray(draw(5)).at[2].set(-jnp.inf)
    for transform in (jax.jit, jax.jacrev, jax.jacfwd, jax.hessian):
        assert_allclose(transform(project)(scores), transform(jax.nn.softmax)(scores), atol=tol)


def test_redundant_constant_rows_beside_a_traced_one(tol):
    """Without x64 the constant rows are rounded to float32, and their totals then differ."""
    case = families.transport(5) | dict(A_le=np.eye(25)[:1], b_le=1.0)
    solution = jax.jit(lambda limit: glinsat.jax.solve(jnp.zeros(25), Constraints(**case), b_le=limit))(jnp.ones(1))
    assert solution.ok
    assert_allclose(case["A_eq"] @ np.asarray(solution.x), case["b_eq"], atol=tol)


@pytest.mark.parametrize("mode", [jax.jacrev, jax.jacfwd])
@pytest.mark.parametrize("regularizer, theta", [("euclidean", 1.0), ("binary", 100.0)])
def test_the_total_follows_k_at_a_vertex(tol, mode, regularizer, theta):
    def total(k):
        return glinsat.jax.project(jnp.array([9.0, 2, -1, -8]), sets.top_k(4, k), theta, regularizer=regularizer).sum()

    assert_allclose(jax.jit(mode(total))(2.0), 1, atol=1e-4)


def test_a_failed_sample_is_nan_and_harms_no_other(tol):
    scores, k = jnp.asarray(draw(3, 4)).at[2, 0].set(jnp.nan), jnp.array([[2.0], [5.0], [2.0]])

    def project(scores, k, upper):
        return glinsat.jax.project(scores, sets.top_k(4, 2), 2.0, b_eq=k, upper=upper)

    def compute_loss(*given):
        return jnp.square(project(*given)).sum()

    x, gradients = (jax.jit(f)(scores, k, jnp.ones(4)) for f in (project, jax.grad(compute_loss, (0, 1, 2))))
    expected = jax.grad(compute_loss, (0, 1, 2))(scores[:1], k[:1], jnp.ones(4))
    assert np.isnan(x[1:]).all()
    assert_allclose(x[:1], project(scores[:1], k[:1], jnp.ones(4)), atol=tol)
    for found, own in zip(gradients[:2], expected):
        assert_allclose(found, jnp.pad(own, ((0, 2), (0, 0))), atol=tol)
    assert_allclose(gradients[2], expected[2], atol=tol)
    solution = jax.jit(lambda c, k: glinsat.jax.solve(c, sets.top_k(4, 2), b_eq=k))(scores, k)
    assert solution.status.tolist() == [Status.SOLVED, Status.INFEASIBLE, Status.INVALID_INPUT]
    assert np.isfinite(solution.x).all()


def test_repeats_of_one_executable_that_need_later_stages_or_fail():
    rows, scores = sets.assignment(4), draw(20, 4, 4).astype(np.float32)
    project = jax.jit(lambda c: glinsat.jax.project(c, rows))
    for factor in (1, 1, 1e6, 1, 1e6):
        assert_allclose(project(factor * scores), glinsat.project(factor * scores, rows), atol=1e-4)
    scores[3, 0, 0] = np.nan
    assert np.isnan(project(scores)).all((1, 2)).nonzero()[0].tolist() == [3]


def test_an_eager_call_raises():
    with pytest.raises(glinsat.InfeasibleError):
        glinsat.jax.project(jnp.zeros((2, 4)), sets.top_k(4, [2, 5]))


@pytest.mark.parametrize(
    "options", [dict(engine="torch"), dict(engine="cuda"), dict(linear_solver="cg"), dict(method="apdagd")]
)
def test_an_option_that_needs_torch_raises_when_traced(options):
    ((name, value),) = options.items()
    with pytest.raises(ValueError, match=f'{name}="{value}"'):
        jax.eval_shape(lambda c: glinsat.jax.project(c, sets.simplex(3), **options), jnp.zeros(3))


def test_a_batch_of_graphs_is_refused():
    with pytest.raises(ValueError, match="batch= needs"):
        glinsat.jax.solve(jnp.zeros(3), sets.simplex(3), batch=jnp.zeros(3, int))


@pytest.mark.parametrize("scores", [[0.0, 1.0, 2.0], jnp.arange(3), torch.zeros(3)], ids=["list", "integer", "tensor"])
def test_scores_of_another_type(scores):
    with pytest.raises(TypeError, match="scores must be"):
        glinsat.jax.project(scores, sets.simplex(3))


def test_half_precision_and_an_empty_batch():
    project = jax.jit(lambda c: glinsat.jax.project(c, sets.simplex(3)))
    assert_allclose(project(jnp.zeros(3, jnp.bfloat16)), np.full(3, 1 / 3), atol=1e-5)
    assert jax.grad(lambda c: project(c).sum())(jnp.zeros((0, 3))).shape == (0, 3)
