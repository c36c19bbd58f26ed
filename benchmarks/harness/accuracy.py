"""Errors against a float64 reference, on the first samples of a batch."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

import glinsat
from benchmarks import families
from benchmarks.harness.tasks import differentiated
from tests import references

CHECKED_SAMPLES = 4
MAX_INDEPENDENT_ENTRIES = 3e6  # rows times variables: the independent references are dense
MAX_INDEPENDENT_WORK = 1e7  # rows squared times variables, for the binary one
MAX_CHECKED_VARIABLES = 500_000
DAQP_EQUALITY = 5
_known = {}


class Reference(NamedTuple):
    x: np.ndarray
    gradient: np.ndarray
    source: str


def errors(task, x, gradient):
    """The largest error in `x` as a share of its box, the gradient's relative error, and the reference's source.

    Where the box is infinite, the size of the answer stands for it.
    """
    task = replace(task.first(CHECKED_SAMPLES), dtype=torch.float64)
    if str(task) not in _known:
        _known[str(task)] = _reference(task)
    truth = _known[str(task)]
    width = np.asarray(task.case["upper"] - task.case["lower"])
    width = np.where(np.isfinite(width), width, np.abs(truth.x).max())
    x_error = (np.abs(x[:CHECKED_SAMPLES] - truth.x) / np.where(width > 0, width, 1)).max()
    if gradient is None:
        return x_error, None, truth.source
    scale = max(np.linalg.norm(truth.gradient), 1e-3 * np.linalg.norm(width * task.upstream().numpy()))  # 0 at a vertex
    return x_error, np.linalg.norm(gradient - truth.gradient) / scale, truth.source


def _reference(task):
    rows, n = families.row_count(task.case), families.size(task.case)
    if n > MAX_CHECKED_VARIABLES:
        return Reference(np.nan, np.nan, "none")
    scores, upstream = task.scores(), task.upstream()
    if rows * n <= MAX_INDEPENDENT_ENTRIES and (task.regularizer != "binary" or rows**2 * n <= MAX_INDEPENDENT_WORK):
        solve = dict(binary=references.by_continuation, shannon=_shannon, euclidean=_euclidean)[task.regularizer]
        try:
            answers = [
                solve(families.of_sample(task.case, sample), own.numpy(), task.theta, cotangent.numpy())
                for sample, (own, cotangent) in enumerate(zip(scores, upstream))
            ]
            return Reference(*map(np.array, zip(*answers)), "independent")
        except (RuntimeError, np.linalg.LinAlgError):
            pass
    layer = glinsat.GLinSAT(glinsat.Constraints(**task.case), task.theta, regularizer=task.regularizer)
    try:
        return Reference(*(table.numpy() for table in differentiated(layer)(scores, upstream)), "own float64")
    except glinsat.SolveError:
        return Reference(np.nan, np.nan, "none")


def _shannon(case, scores, theta, upstream):
    """Damped Newton steps on the dual as theta doubles. For equalities that imply the bounds 0 and 1."""
    _, _, A, b, *_ = references.blocks(case)
    stages = int(np.log2(max(theta * np.abs(scores).max(), 1))) + 1
    logs = theta * scores / 2.0 ** (stages + 1)
    for _ in range(stages + 1):
        logs = 2 * logs
        for _ in range(100):
            x = np.exp(logs)
            if np.abs(b - A @ x).max() < 1e-11:
                break
            change = A.T @ np.linalg.solve((A * x) @ A.T + 1e-12 * np.eye(len(A)), b - A @ x)
            logs = logs + change / max(1, np.abs(change).max())
        else:
            raise RuntimeError("the reference did not converge")
    return x, _gradient(A, theta * x, upstream)


def _euclidean(case, scores, theta, upstream):
    """DAQP's projection, at a tight tolerance. The gradient holds the rows and bounds that are active there."""
    import daqp

    A, low, high = (np.array(part) for part in families.two_sided(case, dense=True))
    n, sense = len(scores), np.where(low == high, DAQP_EQUALITY, 0).astype(np.intc)
    x, _, flag, info = daqp.solve(np.eye(n), -theta * scores, A, high, low, sense, primal_tol=1e-10)
    if flag < 1:
        raise RuntimeError("the reference did not converge")
    active = (info["lam"] != 0) | (low == high)
    return x, _gradient(A[active[n:]], theta * ~active[:n], upstream)


def _gradient(A, curvature, upstream):
    """`D (g - A'v)`, where `A D A' v = A D g`."""
    root = np.sqrt(curvature)
    return curvature * (upstream - A.T @ np.linalg.lstsq((A * root).T, root * upstream, rcond=1e-10)[0])
