import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import glinsat.jax
from glinsat import Constraints, Status, sets
from tests.solver.test_semidefinite import FREE, differentiate, solve_with_clarabel


@pytest.mark.parametrize("is_mapped", [False, True])
def test_traced_gram_matrices(is_mapped, tol):
    rng, simplex = np.random.default_rng(0), sets.simplex(5)
    (scores, cotangent), (factors, direction) = rng.normal(size=(2, 4, 5)), rng.normal(size=(2, 4, 2, 5))

    def project(scores, factors):
        return glinsat.jax.project(scores, simplex, regularizer="euclidean", metric=factors.mT @ factors)

    def solve_reference(factors):
        return np.array([solve_with_clarabel(c, F, 0, 1, np.ones(5), 1) for c, F in zip(scores, factors)])

    x, pull_back = jax.vjp(jax.jit(jax.vmap(project) if is_mapped else project), jnp.array(scores), jnp.array(factors))
    assert_allclose(x, solve_reference(factors), atol=tol)
    slope = (cotangent * differentiate(solve_reference, factors, direction)).sum()
    assert float((pull_back(jnp.array(cotangent))[1] * direction).sum()) == pytest.approx(slope, rel=1e-3)


def test_unbounded_status(tol):
    rows, factor = Constraints(**FREE), jnp.array(np.random.default_rng(0).normal(size=(2, 6)))
    solve = jax.jit(lambda c, F: glinsat.jax.solve(c, rows, regularizer="euclidean", metric=F.T @ F))
    solution = solve(jnp.stack([factor[0], jnp.ones(6)]), factor)
    assert solution.status.tolist() == [Status.SOLVED, Status.UNBOUNDED]
    assert_allclose(factor @ solution.x[0], [1, 0], atol=tol)


def test_zero_weight_and_zero_price(tol):
    """The first variable takes what the others leave of the total, and the price moves the second one down."""
    rows = Constraints(A_eq=np.ones(3), b_eq=1, A_le=[0, 1, 0], b_le=0, **FREE)

    def find_nearest(weights, price):
        return glinsat.jax.nearest(jnp.array([1.0, 2, 4]), rows, weights=weights, soft_le=price)

    arguments = jnp.array([0.0, 1, 2]), jnp.zeros(1)
    assert_allclose(jax.jit(find_nearest)(*arguments), [-5, 2, 4], atol=tol)
    by_weights, by_price = jax.jit(jax.jacrev(find_nearest, (0, 1)))(*arguments)
    assert_allclose(by_weights[:, 0], [9, -6, -3], atol=10 * tol)
    assert_allclose(by_price[:, 0], [1, -1, 0], atol=tol)
