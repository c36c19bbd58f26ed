"""The cheapest dispatch for each load, by HiGHS, with overloads at the same price as in training."""

import cvxpy as cp
import numpy as np
from tqdm import tqdm

from ..common import InputError
from .grid import Grid


def optimal_dispatch(grid: Grid, loads: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each sample, the dispatch, the rated lines' flows and the cost."""
    dispatch, angles = cp.Variable(len(grid.most), bounds=[grid.least, grid.most]), cp.Variable(len(grid.load))
    load, flows = cp.Parameter(len(grid.load)), grid.flow @ angles + grid.shifted
    cost = grid.costs[:, 0].sum() + grid.costs[:, 1] @ dispatch
    if grid.costs[:, 2].any():
        cost += grid.costs[:, 2] @ dispatch**2
    overload = cp.Variable(len(grid.rating), nonneg=True)
    rules = [grid.placement @ dispatch - grid.susceptance @ angles == load, angles[grid.is_reference] == 0]
    rules += [flows <= grid.rating + overload, -flows <= grid.rating + overload]
    problem = cp.Problem(cp.Minimize((cost + grid.overload_price * cp.sum(overload)) / grid.base), rules)
    results = []
    for load.value in tqdm(loads, "HiGHS"):
        problem.solve(cp.HIGHS, warm_start=False)  # from the last answer it is slower, and sometimes fails
        if problem.status != cp.OPTIMAL:
            raise InputError(f"HiGHS finds {grid.name} {problem.status}; each island's generators must cover its load")
        results.append((dispatch.value, flows.value, problem.value * grid.base))
    return tuple(np.array(part) for part in zip(*results))
