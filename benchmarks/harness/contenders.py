"""The layer through each of its interfaces, and the baseline, as contenders."""

import itertools
import math
from dataclasses import replace
from functools import partial

import numpy as np
import scipy.sparse as sp
import torch

import glinsat
from benchmarks.harness.tasks import Contender, differentiated
from benchmarks.paper import paper_solver
from tests.references import dense

LIMIT_FIELDS = "b_le", "b_ge", "b_eq", "lower", "upper"
UNSEEN_SETS = 100


def layer_for(task, **options):
    return glinsat.GLinSAT(glinsat.Constraints(**task.case), task.theta, regularizer=task.regularizer, **options)


def module(name="glinsat", **options):
    return Contender(name, partial(_module, **options), ours=True)


def _module(task, **options):
    return differentiated(layer_for(task, **options))


def _project(task):
    return differentiated(partial(glinsat.project, constraints=glinsat.Constraints(**task.case), theta=task.theta))


def _solve(task):
    layer = layer_for(task)
    return differentiated(lambda scores: layer.solve(scores).x)


def _limits(task):
    return {key: torch.tensor(task.case[key], dtype=task.dtype) for key in LIMIT_FIELDS if key in task.case}


def _per_call_data(task):
    return differentiated(partial(layer_for(task), **_limits(task)))


def _data_gradients(task, with_matrices):
    layer, data = layer_for(task), _limits(task) | dict(theta=torch.tensor(task.theta))
    if with_matrices:
        data |= {key: torch.tensor(dense(task.case[key])).to_sparse() for key in task.case if key.startswith("A_")}
    leaves = [field.requires_grad_() for field in data.values()]

    def step(scores, upstream):
        scores = scores.detach().requires_grad_()
        x = layer(scores, **data)
        return x.detach(), torch.autograd.grad(x, [scores, *leaves], upstream)[0]

    return step


def _masked(task):
    layer, size = layer_for(task), task.scores().shape[1]
    mask = torch.zeros(size).masked_fill(torch.eye(math.isqrt(size), dtype=torch.bool).flatten(), -torch.inf)
    return differentiated(lambda scores: layer(scores + mask))


def _transformed(transform, task):
    return differentiated(transform(layer_for(task)))


def _forward_only(task):
    layer = layer_for(task)
    return lambda scores, _: (layer(scores), None)


def _rebuilt(task):
    return lambda scores, upstream: _module(task)(scores, upstream)


def _unseen(task, **changes):
    """Each call builds a layer, on a set of a new shape so that no analysis is cached, and solves it."""
    A, b = sp.csr_array(task.case["A_le"]), task.case["b_le"]
    repeats = (np.r_[: len(b), np.zeros(count, int)] for count in range(1, UNSEEN_SETS))
    tasks = itertools.cycle(
        [replace(task, case=task.case | dict(A_le=A[rows], b_le=b[rows]), **changes) for rows in repeats]
    )
    return lambda scores, _: (layer_for(next(tasks))(scores), None)


class _Empty(torch.autograd.Function):
    @staticmethod
    def forward(context, scores):
        return scores.clone()

    @staticmethod
    def backward(context, upstream):
        return upstream


def _empty(task):
    step = differentiated(_Empty.apply)
    return lambda scores, upstream: (None, step(scores, upstream))


def _decode(task):
    constraints = glinsat.Constraints(**task.case)
    return lambda scores, _: (glinsat.decode(scores, constraints), None)


def _paper(task):
    def step(scores, upstream):
        result = paper_solver(task.case, scores, task.theta, upstream, max_iter=100_000)
        if not result.converged:
            raise RuntimeError(f"no convergence in {result.iterations} iterations")
        return result.x, result.gradient

    return step


GLINSAT = module()
APDAGD = module('method="apdagd"', method="apdagd")
PAPER = Contender("paper's solver", _paper)
PROJECT = Contender("project", _project, ours=True)
COMPILED = Contender("torch.compile", partial(_transformed, partial(torch.compile, fullgraph=True)), ours=True)
DECODE = Contender("decode", _decode, ours=True, same_function=False)
EMPTY = Contender("an empty autograd.Function", _empty, same_function=False)
FORWARD = Contender("forward only", _forward_only, ours=True)
UNSEEN = Contender("analysis and forward", _unseen, ours=True)
UNSEEN_BINARY = Contender('the same, "binary"', partial(_unseen, regularizer="binary"), ours=True, same_function=False)
DATA_GRADIENTS = Contender("gradients to A too", partial(_data_gradients, with_matrices=True), ours=True)
MASKED = Contender("with a masked diagonal", _masked, ours=True, same_function=False)
INTERIOR_POINT = module('method="interior-point"', method="interior-point")
ACTIVE_SET = module('method="active-set"', method="active-set")
ROUTES = [
    INTERIOR_POINT,
    module('engine="numba"', engine="numba"),
    module('engine="torch"', engine="torch")._replace(capped=True),
]
CG = module('linear_solver="cg"', linear_solver="cg")._replace(capped=True)
INTERFACES = [
    PROJECT,
    Contender("solve", _solve, ours=True),
    FORWARD,
    Contender("per-call b and bounds", _per_call_data, ours=True),
    Contender("gradients to b, bounds, theta", partial(_data_gradients, with_matrices=False), ours=True),
    DATA_GRADIENTS,
    Contender("vmap", partial(_transformed, torch.vmap), ours=True),
    Contender("a new layer for each call", _rebuilt, ours=True),
    APDAGD,
]
