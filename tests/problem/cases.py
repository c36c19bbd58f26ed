"""Calls that reach every part of the problem's code. This module imports no torch."""

import pickle

import numpy as np
import scipy.sparse as sp

import glinsat
from glinsat import Constraints, nearest, project, sets, solve

RANDOM = np.random.default_rng(0)
SCORES, MATRIX = RANDOM.normal(size=(3, 6)), RANDOM.uniform(0.2, 1, size=(3, 2, 6))
METRIC = np.eye(6) + 0.3 * np.eye(6, k=1) + 0.3 * np.eye(6, k=-1)


def list_arrays(solution):
    names = "x", "dual_le", "dual_ge", "dual_eq", "auxiliary", "excess_le", "excess_ge", "excess_eq", "status", "ok"
    return [getattr(solution, name) for name in names]


def build_soft_set():
    rows = dict(A_le=MATRIX[0], b_le=[0.1, 2], soft_le=[0.5, np.inf], A_eq=np.ones(6), b_eq=7, soft_eq=0.2)
    return Constraints(**rows, A_ge=MATRIX[1], b_ge=[0.5, -np.inf], lower=0, upper=1)


def solve_from_cvxpy(convert):
    import cvxpy as cp

    w, cap, center = cp.Variable(6, nonneg=True), cp.Parameter(name="cap"), cp.Parameter(6, name="center")
    rows = Constraints.from_cvxpy(w, [cp.sum(w) == 1, w <= cap, cp.norm1(w - center) <= 0.5])
    parameters = dict(cap=convert(np.float32([0.3, 0.4, 0.5])), center=convert(np.full(6, 1 / 6)))
    return [project(convert(SCORES), rows, 2.0, parameters=parameters)]


def solve_repeatedly(convert):
    rows, scores = sets.assignment(2, 3), convert(SCORES.reshape(3, 2, 3))
    first = solve(scores, rows, 2.0)
    warm = solve(scores, pickle.loads(pickle.dumps(rows)), 2.0, warm_start=pickle.loads(pickle.dumps(first)))
    return [first.x, warm.x, solve(-scores, rows, 2.0).x, project(scores, rows), project(-scores, rows)]


# Each takes a function that converts a NumPy array to the framework under test, and returns a list of arrays.
CASES = {
    "builders": lambda convert: [
        project(convert(SCORES), rows, 1.0)
        for rows in (
            sets.top_k(6, convert(np.array([1.0, 2, 3]))) & sets.monotone(6, 0, 0.9),
            sets.transport(convert(np.float32([0.3, 0.7])), [0.2, 0.3, 0.5]),
            sets.flow([0, 0, 1, 1, 2, 2], [1, 2, 2, 3, 3, 2], [1, 0, 0, -1], 0.8),
            sets.l1_ball(6, 1) & sets.knapsack(sp.csc_array(MATRIX[0]), 0.1),
        )
    ],
    "soft rows": lambda convert: list_arrays(solve(convert(SCORES), build_soft_set(), 2.0)),
    "prices in the call": lambda convert: list_arrays(
        solve(convert(SCORES), build_soft_set(), 2.0, soft_le=convert(np.array([[np.inf], [1], [2]])))
    ),
    "fields in the call": lambda convert: list_arrays(
        solve(
            convert(SCORES),
            sets.top_k(6, 2),
            convert(np.array([1.0, 2, 3])),
            A_ge=convert(MATRIX),
            b_ge=convert(np.array([[1.0], [1.1], [9.0]])),
            lower=convert(np.array([0.1 + 0.2, 0, 0, 0, 0, -1])),
            upper=convert(np.array([0.3, 1, 1, 1, 1, 2])),
            normalize_scores=True,
        )
    ),
    "tied bounds": lambda convert: [project(convert(SCORES), sets.l1_ball(6, 1), 1.0, b_le=convert(np.array([2.0])))],
    "metrics": lambda convert: [
        nearest(convert(SCORES), sets.simplex(6), **metric)
        for metric in (
            dict(weights=convert(np.arange(1.0, 7))),
            dict(metric=convert(METRIC * np.array([1, 2, 3])[:, None, None])),
            dict(metric=sp.csr_array(METRIC)),
        )
    ],
    "violation": lambda convert: [
        build_soft_set().violation(convert(SCORES)),
        sets.l1_ball(6, 1).violation(convert(SCORES)),
    ],
    "repeats": solve_repeatedly,
    "cvxpy": solve_from_cvxpy,
    "decode": lambda convert: [
        glinsat.decode(convert(SCORES), rows) for rows in (sets.knapsack(MATRIX[0], 1.5), sets.top_k(6, 2))
    ],
    "vertices": lambda convert: [glinsat.sample_vertex(convert(np.full(6, 0.5)), sets.top_k(6, 3), (2,)).sum(1)],
}
