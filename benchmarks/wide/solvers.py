"""Solvers of quadratic programs as contenders for `"euclidean"`. All but Pinet run only the forward pass."""

import functools

import numpy as np
import scipy.sparse as sp
import torch

from benchmarks import families
from benchmarks.harness.accuracy import CHECKED_SAMPLES, DAQP_EQUALITY, errors
from benchmarks.harness.tasks import Contender

ERROR = 1e-4  # a solver gets its cheapest settings that reach this on the checked samples
PINET_SIGMAS = 0.1, 0.03, 0.3, 1.0
PINET_STRIDE, PINET_MOST_ITERATIONS, PINET_BACKWARD_ITERATIONS = 10, 1000, 25


def _samples(task):
    """Each sample's `A, low, high`, and whether the matrices and the limits differ between samples."""
    varying = {key[0] for key, field in task.case.items() if np.ndim(field) > 1 + key.startswith("A_")}
    cases = [families.of_sample(task.case, sample) for sample in range(task.batch if varying else 1)]
    samples = [families.two_sided(case, dense=True) for case in cases]
    if "A" not in varying:
        samples = [(samples[0][0], low, high) for _, low, high in samples]
    return samples * (1 if varying else task.batch), "A" in varying, bool(varying)


def _looped(solve, task, settings=""):
    """The step that calls `solve(sample, linear term)` for each sample."""

    def step(scores, _):
        linear = -task.theta * scores.numpy().astype(float)
        return torch.from_numpy(np.array([solve(sample, term) for sample, term in enumerate(linear)])), None

    step.settings = settings
    return step


def _daqp(task):
    import daqp

    (samples, own_matrices, own_limits), model = _samples(task), daqp.Model()
    (A, low, high), n = samples[0], families.size(task.case)
    model.setup(np.eye(n), np.zeros(n), A, high, low, np.where(low == high, DAQP_EQUALITY, 0).astype(np.intc))
    changes = [dict(blower=low, bupper=high) if own_limits else {} for _, low, high in samples]
    changes = [change | dict(A=sample[0]) if own_matrices else change for change, sample in zip(changes, samples)]

    def solve(sample, linear):
        model.update(f=linear, **changes[sample])
        return model.solve()[0]

    return _looped(solve, task)


def _piqp(task):
    import piqp

    (samples, own_matrices, own_limits), solver, n = _samples(task), piqp.DenseSolver(), families.size(task.case)
    equal = (samples[0][1] == samples[0][2])[n:]

    def matrices(A):
        return dict(A=np.asfortranarray(A[equal]), G=np.asfortranarray(A[~equal]))

    def limits(low, high):
        return dict(b=low[n:][equal], h_l=low[n:][~equal], h_u=high[n:][~equal], x_l=low[:n], x_u=high[:n])

    solver.setup(np.eye(n, order="F"), np.zeros(n), **matrices(samples[0][0]), **limits(*samples[0][1:]))
    changes = [(matrices(A) if own_matrices else {}) | (limits(*rest) if own_limits else {}) for A, *rest in samples]

    def solve(sample, linear):
        solver.update(c=linear, **changes[sample])
        solver.solve()
        return solver.result.x.copy()

    for tol in (1e-3, 1e-4, 1e-5, 1e-6, 1e-8):
        solver.settings.eps_abs = solver.settings.eps_duality_gap_abs = tol
        step = _looped(solve, task, f"eps {tol:g}")
        if errors(task, step(task.scores()[:CHECKED_SAMPLES], None)[0].numpy(), None)[0] <= ERROR:
            break
    return step


def _clarabel(task, set_up_once):
    """At its default tolerance, for data that all samples share."""
    import clarabel

    (A, low, high), n = families.two_sided(task.case), families.size(task.case)
    rows, equal = sp.vstack([sp.eye_array(n), A], format="csr"), low == high
    above, below = np.isfinite(high) & ~equal, np.isfinite(low) & ~equal
    matrix, b = (
        sp.vstack([rows[equal], rows[above], -rows[below]], format="csc"),
        np.r_[low[equal], high[above], -low[below]],
    )
    cones = [clarabel.ZeroConeT(equal.sum()), clarabel.NonnegativeConeT(above.sum() + below.sum())]
    settings, eye = clarabel.DefaultSettings(), sp.eye_array(n, format="csc")
    settings.verbose = settings.presolve_enable = False
    kept = clarabel.DefaultSolver(eye, np.zeros(n), matrix, b, cones, settings) if set_up_once else None

    def solve(_, linear):
        if not set_up_once:
            return clarabel.DefaultSolver(eye, linear, matrix, b, cones, settings).solve().x
        kept.update(q=linear)
        return kept.solve().x

    return _looped(solve, task)


def jitted(forward, task, settings):
    """The step that runs a JAX function and its gradient, compiled as one program before the clock starts."""
    import jax

    def both(scores, upstream):
        x, pull_back = jax.vjp(forward, scores)
        return x, pull_back(upstream.astype(x.dtype))[0]

    converted = functools.cache(lambda tensor: jax.numpy.asarray(tensor.numpy()))  # a JAX user would not pay for this
    compiled = jax.jit(both).lower(*[converted(task.upstream())] * 2).compile()

    def step(scores, upstream):
        return tuple(map(torch.from_dlpack, jax.block_until_ready(compiled(converted(scores), converted(upstream)))))

    step.settings = settings
    return step


def pinet_projection(A, low, high):
    """Pinet's projector in float64, and a function from points and the equalities' `b` to what it takes.

    `low` and `high` are as in `families.two_sided`, with a first axis for samples or of length 1.
    """
    import jax

    jax.config.update("jax_enable_x64", True)
    import pinet

    n, column = A.shape[1], lambda rows: jax.numpy.asarray(rows, float)[..., None]
    equal = (low == high)[0, n:]
    limits = [column(side[:, n:][:, ~equal]) for side in (low, high)]
    box = pinet.BoxConstraintSpecification(lb=column(low[:1, :n]), ub=column(high[:1, :n]))
    equalities = jax.numpy.asarray(A[None, equal]), column(low[:, n:][:, equal])
    projector = pinet.Project(
        pinet.EqualityConstraint(*equalities, None, var_b=True) if equal.any() else None,
        pinet.AffineInequalityConstraint(jax.numpy.asarray(A[None, ~equal]), *limits),
        pinet.BoxConstraint(box) if np.isfinite(np.r_[low[0, :n], high[0, :n]]).any() else None,
        equilibration_params=pinet.EquilibrationParams(max_iter=25, ord=2.0),
    )
    return projector, lambda x, b: pinet.ProjectionInstance(
        x=column(x), eq=pinet.EqualityConstraintsSpecification(b=column(b)) if equal.any() else None
    )


def _pinet(task):
    def prepared(task):
        samples = _samples(task)[0]
        low, high = (np.array([sample[side] for sample in samples]) for side in (1, 2))
        projector, instance = pinet_projection(samples[0][0], low, high)
        return lambda scores, **settings: projector.call(
            y_raw=instance(task.theta * scores, task.case.get("b_eq")), **settings
        )

    # The search resumes from its last state, so that it compiles one program and not one for each count.
    few = task.first(CHECKED_SAMPLES)
    project, best = prepared(few), (PINET_MOST_ITERATIONS, PINET_SIGMAS[0])
    for sigma in PINET_SIGMAS:
        state = None
        for count in range(PINET_STRIDE, best[0], PINET_STRIDE):
            point, state = project(few.scores().numpy(), s0=state, sigma=sigma, n_iter=PINET_STRIDE)
            if errors(few, np.asarray(point.x[..., 0]), None)[0] <= ERROR:
                best = count, sigma
                break
    project, settings = prepared(task), dict(n_iter=best[0], sigma=best[1], n_iter_bwd=PINET_BACKWARD_ITERATIONS)
    return jitted(
        lambda scores: project(scores, **settings)[0].x[..., 0], task, "{} iterations, sigma {}".format(*best)
    )


DAQP = Contender("DAQP, forward only", _daqp, fewest_samples=8)
PIQP = Contender("PIQP, forward only", _piqp, fewest_samples=4)
PINET = Contender("Pinet", _pinet, fewest_samples=128)
CLARABEL = Contender("Clarabel, forward only", functools.partial(_clarabel, set_up_once=True))
CLARABEL_UNSEEN = Contender("Clarabel, set-up and forward", functools.partial(_clarabel, set_up_once=False))
