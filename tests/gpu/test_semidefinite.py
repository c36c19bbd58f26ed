import numpy as np
import torch
from torch.testing import assert_close

import glinsat
from glinsat import Constraints, Status


def test_semidefinite_samples_match_the_cpu_kernels(device):
    """They have a unique optimum, an optimal face, and no optimum."""
    rows = Constraints(A_eq=np.ones(4), b_eq=1, lower=[0, 0, 0, -np.inf], upper=np.inf)
    factors = torch.tensor([[[1.0, 2, -1, 0]], [[1, 1, 2, 0]], [[1, -1, 0, 0]]], dtype=torch.float64)
    scores, results = torch.tensor([[1.0, 0, -2, 0], [1, 1, 0, 0], [1, 1, 1, 0]]), []
    for engine, own_device in ("cuda", device), ("numba", "cpu"):
        given, own_factors = scores.to(own_device).clone().requires_grad_(), factors.to(own_device)
        solution = glinsat.solve(
            given, rows, regularizer="euclidean", metric=own_factors.mT @ own_factors, engine=engine
        )
        assert solution.status.tolist() == [Status.SOLVED, Status.SOLVED, Status.UNBOUNDED]
        fit = (own_factors[:2, 0] * solution.x[:2]).sum(-1)
        results.append((fit, torch.autograd.grad(fit.sum(), given)[0]))
    assert_close(*results, atol=1e-5, rtol=0, check_device=False)
