"""Other layers as contenders. Each is imported in the worker, so a missing one fails only its own cells."""

import itertools
import math
import warnings
from functools import partial

import numpy as np
import scipy.sparse as sp
import torch

from benchmarks import families
from benchmarks.harness.tasks import Contender, differentiated
from benchmarks.harness.timing import violation_of
from benchmarks.wide.solvers import ERROR, jitted
from tests import references

TOL = 1e-3  # for POT: three digits, an easier job than the layer's five


def _squares(scores):
    return scores.unflatten(1, (math.isqrt(scores.shape[1]), -1))


def _with_fewest_iterations(forward, task, tol):
    """For a peer with no termination criterion. The search is part of the untimed set-up."""
    counts = (2 * math.ceil(1.25**power) for power in itertools.count())
    fewest = next(count for count in counts if violation_of(task.case, forward(task.scores(), count)) <= tol)
    return differentiated(partial(forward, count=fewest))


def _pot(task):
    import ot

    def forward(scores):
        costs = -_squares(scores)
        ones = torch.ones_like(costs[:, 0])
        options = dict(max_iter=100_000, tol=TOL, method="sinkhorn", grad="autodiff")
        return ot.solve_batch(costs, 1 / task.theta, ones, ones, **options).plan.flatten(1)

    return differentiated(forward)


def _jitted_sinkhorn(task):
    """Plain scaling of rows and columns, with the fewest iterations that bring the marginals within `ERROR`."""
    import jax

    def forward(scores, count, library):
        kernel = library.exp(task.theta * scores).reshape(len(scores), math.isqrt(scores.shape[1]), -1)
        columns = library.ones_like(kernel[:, 0])
        for _ in range(count):  # unrolled products beat both a scan and sums, by up to 8 times
            rows = 1 / library.einsum("bij,bj->bi", kernel, columns)
            columns = 1 / library.einsum("bij,bi->bj", kernel, rows)
        return (rows[:, :, None] * kernel * columns[:, None]).reshape(scores.shape)

    count = next(
        count for count in itertools.count(1) if violation_of(task.case, forward(task.scores(), count, torch)) <= ERROR
    )
    return jitted(partial(forward, count=count, library=jax.numpy), task, f"{count} iterations")


def _linsat(task):
    from LinSATNet import init_constraints, linsat_layer

    names = dict(A_le="A", b_le="b", A_ge="C", b_ge="d", A_eq="E", b_eq="f")
    rows = {theirs: references.dense(task.case[key]) for key, theirs in names.items() if key in task.case}
    rows = {name: torch.tensor(table if name.isupper() else table[0]).float() for name, table in rows.items()}
    prepared = init_constraints(families.size(task.case), **rows)

    def forward(scores, count):
        return linsat_layer(scores, constr_dict=prepared, tau=1 / task.theta, max_iter=count, no_warning=True)

    return _with_fewest_iterations(forward, task, 1e-2)  # on some sets it gets no closer


def _qpth(task):
    """In float32, or with a looser `eps`, its gradients are too far off to count."""
    from qpth.qp import QPFunction

    A_ub, b_ub, A_eq, b_eq, lower, upper = references.blocks(task.case)
    eye = np.eye(len(lower))
    Q, *rows = map(torch.tensor, (eye, np.r_[A_ub, eye, -eye], np.r_[b_ub, upper, -lower], A_eq, b_eq))
    solve = QPFunction(eps=1e-9, verbose=-1, maxIter=50, check_Q_spd=False)
    return differentiated(lambda scores: solve(Q, -task.theta * scores.double(), *rows))


def _cvxpylayers(task):
    import cvxpy
    from cvxpylayers.torch import CvxpyLayer

    warnings.filterwarnings("ignore", "solver=.auto. resolved")
    n = families.size(task.case)
    scaled_scores = cvxpy.Parameter(n)
    if task.regularizer == "binary":
        A, b, width, lower = references.with_slacks(task.case)
        variable = cvxpy.Variable(len(width))  # each share of its width
        gain = scaled_scores @ cvxpy.multiply(width[:n], variable[:n])
        gain += cvxpy.sum(cvxpy.entr(variable) + cvxpy.entr(1 - variable))
        rows, shift, stretch = [sp.csr_array(A * width) @ variable == b], torch.tensor(lower), torch.tensor(width[:n])
    else:
        A_ub, b_ub, A_eq, b_eq, lower, upper = references.blocks(task.case)
        variable, shift, stretch = cvxpy.Variable(n), 0.0, 1.0
        gain = scaled_scores @ variable - cvxpy.sum_squares(variable) / 2
        rows = [sp.csr_array(A_ub) @ variable <= b_ub, sp.csr_array(A_eq) @ variable == b_eq]
        rows += [variable >= lower, variable <= upper]
    problem = cvxpy.Problem(cvxpy.Maximize(gain), rows)
    layer = CvxpyLayer(problem, [scaled_scores], [variable], solver="MOREAU")
    return differentiated(lambda scores: shift + stretch * layer(task.theta * scores.double())[0][:, :n])


def _sparsemax(task):
    from entmax import sparsemax

    return differentiated(lambda scores: sparsemax(task.theta * scores, dim=-1, k=8))  # a partial sort; still exact


def _softmax(task):
    return differentiated(lambda scores: torch.softmax(task.theta * scores, -1))


POT = Contender("POT", _pot)
SINKHORN = Contender("Sinkhorn under jax.jit", _jitted_sinkhorn)
LINSAT = Contender("LinSATNet", _linsat, same_function=False)
SOFTMAX = Contender("torch.softmax", _softmax)
SPARSEMAX = Contender("entmax", _sparsemax)
QPTH = Contender("qpth", _qpth)
CVXPYLAYERS = Contender("cvxpylayers", _cvxpylayers)
