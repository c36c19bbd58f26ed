"""JAX's transforms against finite differences and against each other."""

import gc
import itertools
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads
from numpy.testing import assert_allclose

import glinsat.jax
from glinsat import Constraints, sets
from glinsat._jax.host_call import HostCall
from tests.jax.test_values import draw, regularizers

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning")


def project_top_k(scores, k=2.0):
    return glinsat.jax.project(scores, sets.top_k(4, k), 2.0)


def compute_loss(scores, k=2.0):
    return jnp.sin(3 * project_top_k(scores, k)).sum()


@regularizers
def test_derivatives_against_finite_differences(x64, mixed, regularizer):
    @jax.jit
    def solve(scores, theta, fields):
        solution = glinsat.jax.solve(scores, Constraints(**mixed), theta, regularizer=regularizer, tol=1e-12, **fields)
        return solution.x, solution.dual_eq

    fields = {name: jnp.asarray(mixed[name]) for name in ("A_eq", "b_le", "upper")}
    order = 2 if regularizer == "euclidean" else 1  # the tests below take an entropy further
    check_grads(solve, (jnp.asarray(draw(2, 6)), jnp.array(1.5), fields), order, eps=1e-6, atol=1e-4, rtol=1e-4)


def test_every_way_to_a_hessian(tol):
    def compute(vector):
        return compute_loss(vector[:4], vector[4])

    point, step = np.r_[draw(4), 2.0], 1e-5
    with jax.enable_x64(True):
        gradient = jax.jit(jax.grad(compute))
        expected = np.array([(gradient(point + d) - gradient(point - d)) / (2 * step) for d in step * np.eye(5)])
    for outer, inner in itertools.product((jax.jacrev, jax.jacfwd), repeat=2):
        assert_allclose(jax.jit(outer(inner(compute)))(jnp.asarray(point)), expected, atol=100 * tol)


def test_vmap_is_a_batch(tol):
    scores, k = jnp.asarray(draw(2, 3, 4)), jnp.array([1.0, 2.5])
    expected = np.stack([project_top_k(own, count) for own, count in zip(scores, k)])
    assert_allclose(jax.vmap(project_top_k)(scores, k), expected, atol=tol)
    nested = jax.vmap(jax.vmap(project_top_k), (1, None), 1)
    assert_allclose(jax.jit(nested)(scores, k), expected, atol=tol)
    assert_allclose(jax.jit(jax.vmap(project_top_k, (None, 0)))(scores[0], k)[0], expected[0], atol=tol)


def test_per_example_gradients_sum_to_the_gradient(tol):
    scores, gradient = jnp.asarray(draw(5, 4)), jax.grad(compute_loss, (0, 1))
    grad_scores, grad_k = jax.jit(jax.vmap(gradient, (0, None)))(scores, 2.0)
    mapped = jax.grad(lambda *given: jax.vmap(compute_loss, (0, None))(*given).sum(), (0, 1))
    for expected in (gradient(scores, 2.0), jax.jit(mapped)(scores, 2.0)):
        assert_allclose(grad_scores, expected[0], atol=tol)
        assert_allclose(grad_k.sum(), expected[1], atol=10 * tol)


def test_scan_with_a_warm_start_and_checkpointing(tol):
    rows, scores = sets.top_k(4, 2), jnp.asarray(draw(3, 2, 4))

    def step(previous, own):
        solution = glinsat.jax.solve(own + previous.x, rows, 2.0, warm_start=previous)
        return solution, solution.x

    def scan(scores, step=step):
        return jnp.sin(jax.lax.scan(step, glinsat.jax.solve(scores[0], rows, 2.0), scores)[1]).sum()

    def loop(scores):
        points = itertools.accumulate(scores, lambda x, own: project_top_k(own + x), initial=project_top_k(scores[0]))
        return jnp.sin(jnp.stack(list(points)[1:])).sum()

    expected = jax.grad(loop)(scores)
    assert_allclose(jax.jit(jax.grad(scan))(scores), expected, atol=tol)
    assert_allclose(jax.grad(scan)(scores, jax.checkpoint(step)), expected, atol=tol)


def test_linearize_and_its_transpose(tol):
    scores, tangent = jnp.asarray(draw(2, 3, 4))
    push = jax.linearize(project_top_k, scores)[1]
    assert_allclose(push(tangent), jax.linear_transpose(push, scores)(tangent)[0], atol=tol)  # it is symmetric


def test_a_solution_is_a_pytree():
    solution = jax.vmap(lambda c: glinsat.jax.solve(c, sets.l1_ball(4, 1)))(jnp.asarray(draw(3, 4)))
    first = jax.tree.map(lambda array: array[0], solution)
    assert first.x.shape == first.auxiliary.shape == (4,)
    assert first.ok and first.iterations > 0 and first.engine == "numba-cholesky"


def test_an_executable_keeps_its_set_and_serves_several_threads():
    limits = np.array([2.0])
    project = jax.jit(lambda c: glinsat.jax.project(c, sets.top_k(40, 1), b_eq=limits))
    draws = jnp.asarray(draw(100, 8, 40))
    compiled = project.lower(draws[0]).compile()
    limits[0] = 3.0
    del project
    jax.clear_caches()
    gc.collect()
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda own: np.asarray(compiled(own)), draws))
    assert_allclose(results, glinsat.project(np.asarray(draws), sets.top_k(40, 2)), atol=1e-4)


def test_a_result_outlives_its_executable():
    scores, rows = jnp.asarray(draw(64, 20, 20)), sets.assignment(20)
    results = [jax.jit(lambda c: glinsat.jax.project(glinsat.jax.project(c, rows), rows))(scores) for _ in range(3)]
    jax.clear_caches()
    gc.collect()
    assert_allclose(np.sum(results, -1), 1, atol=1e-4)


def test_an_error_on_the_host_reaches_the_caller(monkeypatch):
    def fail(*_):
        raise glinsat.ConvergenceError("The derivative did not converge", [0])

    monkeypatch.setattr("glinsat._jax.gradients._NUMPY_RULE", SimpleNamespace(compute_vjp=fail))
    with pytest.raises(jax.errors.JaxRuntimeError, match="ConvergenceError: The derivative"):
        jax.jit(jax.grad(lambda k: compute_loss(jnp.zeros(4), k)))(2.0).block_until_ready()


def test_the_path_of_other_devices(tol, monkeypatch):
    scores, gradient = jnp.asarray(draw(3, 4)), jax.grad(compute_loss, (0, 1))
    expected = gradient(scores, 2.0)
    monkeypatch.setattr(HostCall, "call_through_ffi", HostCall.call_through_callback)
    for found, own in zip(jax.jit(lambda *given: gradient(*given))(scores, 2.0), expected):
        assert_allclose(found, own, atol=tol)


SCRIPT = """
import sys
import jax, jax.numpy as jnp, numpy as np
jax.config.update("jax_num_cpu_devices", 2)
import glinsat.jax

def compute_loss(scores, k):
    return jnp.square(glinsat.jax.project(scores, glinsat.sets.top_k(4, k), 2.0)).sum()

def compute_curvature(scores, k):
    return jnp.square(jax.grad(compute_loss)(scores, k)).sum()

scores, batch = jnp.sin(jnp.arange(24.0)).reshape(6, 4), jax.P("batch")
for kind, loss in zip((jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit), (compute_curvature, compute_loss)):
    gradient, mesh = jax.grad(loss, (0, 1)), jax.make_mesh((2,), ("batch",), (kind,))
    mapped = jax.shard_map(gradient, mesh=mesh, in_specs=(batch, jax.P()), out_specs=(batch, jax.P()))
    sharded, expected = jax.device_put(scores, jax.NamedSharding(mesh, batch)), jax.jit(gradient)(scores, 2.0)
    for function in (gradient, mapped):
        with jax.set_mesh(mesh):
            results = jax.jit(function)(sharded, 2.0)
        for found, own in zip(results, expected):
            np.testing.assert_allclose(found, own, atol=1e-4)
assert "torch" not in sys.modules
"""


def test_sharded_batches_in_a_process_without_torch():
    subprocess.run([sys.executable, "-c", SCRIPT], check=True)
