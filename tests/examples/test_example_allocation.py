"""The allocation example's task files and baseline heads."""

import numpy as np
import pytest
import torch

import glinsat
from examples.allocation.environment import build_default_task, read_task
from examples.allocation.heads import THETA, BoxHead
from examples.common import InputError


@pytest.mark.parametrize(
    "changes, message",
    [({}, None), (dict(capacity=[1]), "capacity"), (dict(usage=-np.ones((5, 8))), "usage"), (dict(weight="a"), "npz")],
)
def test_a_task_file_is_checked(tmp_path, changes, message):
    np.savez(path := tmp_path / "task.npz", **build_default_task()._asdict() | changes)
    if message is None:
        assert all(map(np.array_equal, read_task(path), build_default_task()))
    else:
        with pytest.raises(InputError, match=message):
            read_task(path)


def test_the_baselines_use_the_density_of_the_layer_on_a_box():
    loc, scale = torch.randn(4, 3), torch.full((4, 3), 0.5)
    action, log_prob = BoxHead()(loc, scale, None)
    policy = glinsat.distributions.PolytopeNormal(
        glinsat.GLinSAT(glinsat.Constraints(lower=0, upper=1), THETA), loc, scale
    )
    torch.testing.assert_close(log_prob, policy.log_prob(action), rtol=0, atol=1e-3)
