"""Runs one call on the CUDA engine and on the torch engine, and compares them."""

import traceback
from unittest import mock

import numpy as np
import pytest
import scipy.sparse as sp
import torch
from torch.testing import assert_close

import glinsat
from glinsat._runtime.gpu.emulator import EMULATOR
from glinsat._symbolic.blocks import ColumnKinds, Pattern, find_block_groups
from tests import references

ENGINE = "cuda-cholesky"
BOTH_THREAD_GROUPS = pytest.mark.parametrize("thread_group", ["thread block", "one thread"], indirect=True)
TOLERANCE = {torch.float32: dict(atol=1e-4, rtol=1e-3), torch.float64: dict(atol=1e-8, rtol=1e-6)}


def analyse_case(case):
    matrix = sp.coo_array(references.with_slacks(case)[0])
    kinds = ColumnKinds(*[references.size(case)] * 3)
    return find_block_groups(
        Pattern(np.array(matrix.coords, np.int64), np.zeros((2, 0), np.int64), matrix.shape, kinds)
    )


def create_cotangent(x):
    return torch.arange(x.numel(), device=x.device, dtype=x.dtype).cos().view_as(x)


def solve_and_compare(case, scores, theta=3.0, **keywords):
    """Checks statuses, values, and gradients to the scores and to each keyword that needs one.

    It runs the CUDA engine twice, with the emulator's threads in opposite orders: a race would change some bit.
    Returns that engine's solution and its gradient to the scores.
    """
    scores = scores.detach().requires_grad_()
    leaves = [leaf for leaf in (scores, theta, *keywords.values()) if getattr(leaf, "requires_grad", False)]

    def solve(engine, is_descending=False):
        with mock.patch.object(EMULATOR, "is_descending", is_descending):
            solution = glinsat.solve(scores, glinsat.Constraints(**case), theta, engine=engine, **keywords)
            return solution, torch.autograd.grad(solution.x, leaves, create_cotangent(scores))

    (ours, gradients), repeated, (theirs, expected) = solve("cuda"), solve("cuda", True), solve("torch")
    assert_close((ours.x, gradients[0]), (repeated[0].x, repeated[1][0]), atol=0, rtol=0, msg="a data race")
    assert ours.engine == ENGINE and theirs.engine.startswith("torch")
    assert ours.status.tolist() == theirs.status.tolist()
    assert ours.x.device == scores.device and ours.x.isfinite().all()
    assert_close(ours.x[ours.ok], theirs.x[ours.ok], **TOLERANCE[scores.dtype])
    assert_close(gradients, expected, **TOLERANCE[scores.dtype])
    return ours, gradients[0]


def assert_matches_reference(x, gradient, reference):
    for found, truth in zip((x, gradient), reference):
        assert_close(found.detach().cpu(), torch.tensor(truth).to(found.dtype), **TOLERANCE[found.dtype])


class HostReads(torch.overrides.TorchFunctionMode):
    NAMES = "__bool__", "__int__", "__float__", "__index__", "item", "tolist", "cpu", "numpy", "nonzero"

    def __init__(self):
        super().__init__()
        self.locations = []

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        # In the emulator, the layer's own `theta` is on the host.
        is_theta = function.__name__ in ("item", "tolist") and arguments[0].is_cpu and not arguments[0].dim()
        if function.__name__ in self.NAMES and not is_theta:
            self.locations.append(traceback.format_stack(limit=3))
        return function(*arguments, **(keywords or {}))


def run_step(layer, scores, **fields):
    solution = layer.solve(scores, **fields)
    return solution, torch.autograd.grad(solution.x.square().sum(), scores)[0]
