"""Each problem solved on its own by SciPy's SLSQP. On the non-convex problems that is a local optimum."""

import numpy as np
import scipy.linalg
import scipy.optimize

from ..common import InputError
from .data import Data


def optimal_values(data: Data, inputs: np.ndarray, convex: bool) -> np.ndarray:
    """It searches the null space of `A`, from the shortest point that meets the equalities."""
    basis = scipy.linalg.null_space(data.A)
    slopes = -data.G @ basis

    def solve(start: np.ndarray) -> float:
        def value_and_gradient(step):
            y = start + basis @ step
            term, slope = (y, 1.0) if convex else (np.sin(y), np.cos(y))
            return data.q @ y**2 / 2 + data.p @ term, (data.q * y + data.p * slope) @ basis

        room = data.h - data.G @ start
        rows = dict(type="ineq", fun=lambda step: room + slopes @ step, jac=lambda _: slopes)
        options = dict(ftol=1e-8, maxiter=1000)
        found = scipy.optimize.minimize(
            value_and_gradient, np.zeros(basis.shape[1]), jac=True, constraints=rows, options=options
        )
        if not found.success:
            raise InputError(f"SLSQP found no optimum for a test problem, which may be infeasible: {found.message}")
        return found.fun

    return np.array([solve(start) for start in inputs @ np.linalg.pinv(data.A).T])
