"""The first iterate of Newton's method."""

import pytest
import torch
from torch.testing import assert_close

import glinsat
from glinsat import sets


@pytest.mark.parametrize("theta", [10.0, 300.0, 1e3, 1e5])
@pytest.mark.parametrize("mask_value", [-torch.inf, -1e9, -1e4])
def test_masks_add_no_iterations_at_any_theta(theta, mask_value):
    generator = torch.Generator().manual_seed(0)
    scores, rows = torch.randn(16, 144, generator=generator), sets.assignment(12)
    is_masked = (torch.rand(16, 144, generator=generator) < 0.3) & ~torch.eye(12, dtype=torch.bool).flatten()
    masked = glinsat.solve(scores.masked_fill(is_masked, mask_value), rows, theta)
    fixed = glinsat.solve(scores.double(), rows, theta, upper=(~is_masked).double(), method="interior-point")
    assert masked.iterations.sum() < 1.3 * glinsat.solve(scores, rows, theta).iterations.sum()
    assert_close(masked.x.double(), fixed.x, atol=1e-4, rtol=0)
