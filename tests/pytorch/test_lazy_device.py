"""Sparse sets on torch's lazy device as it is. `test_devices.py` repairs its `unbind` and `split`."""

import cvxpy as cp
import numpy as np
import pytest
import scipy.sparse as sp
import torch

from glinsat import Constraints, GLinSAT, sets
from tests.pytorch.test_devices import lazy


def build_cvxpy_layer():
    x, limit = cp.Variable(4, bounds=[0, 1]), cp.Parameter(value=0.5)
    return GLinSAT(Constraints.from_cvxpy(x, [x[0] + x[2] <= limit]))


LAYERS = {
    "scipy": lambda: GLinSAT(Constraints(A_eq=sp.csr_array(np.ones((1, 4))), b_eq=1, lower=0, upper=1)),
    "intersection": lambda: GLinSAT(sets.assignment(2) & sets.l1_ball(4, torch.nn.Parameter(torch.tensor(3.0)))),
    "metric": lambda: GLinSAT(sets.monotone(4, 0, 1), regularizer="euclidean", metric=sp.eye_array(4) * 2),
    "cvxpy": build_cvxpy_layer,
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_sparse_set_moves_to_the_device(name):
    results, values = [], torch.randn(2, 4)
    for device in ("cpu", lazy()):
        scores = values.to(device).requires_grad_()
        x = LAYERS[name]().to(device)(scores)
        assert x.device == scores.device
        results.append([x.cpu(), torch.autograd.grad(x.square().sum(), scores)[0].cpu()])
        values = values.detach()
    torch.testing.assert_close(*results)
