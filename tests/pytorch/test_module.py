"""`GLinSAT` as an `nn.Module`."""

import copy
import io
import pickle

import pytest
import torch
from torch.testing import assert_close

from glinsat import Constraints, GLinSAT, sets


def learnable():
    k = torch.nn.Parameter(torch.tensor(2.1))
    return GLinSAT(
        sets.top_k(5, k) & sets.knapsack([0.1, 0.2, 0.3, 0.4, 0.5], 0.7), torch.nn.Parameter(torch.tensor(2.0))
    )


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda layer: pickle.loads(pickle.dumps(layer))])
def test_copies_are_equal_and_independent(duplicate):
    layer, scores = learnable(), torch.randn(3, 5)
    x = layer(scores)
    duplicated = duplicate(layer)
    assert_close(duplicated(scores), x)
    with torch.no_grad():
        duplicated.b_eq.fill_(1.0)
    assert_close(duplicated(scores).sum(1), torch.ones(3))
    assert_close(layer(scores), x)


def test_parameters_train_over_many_steps():
    layer = learnable()
    assert set(dict(layer.named_parameters())) == {"theta", "b_eq"}
    optimiser = torch.optim.SGD([layer.b_eq], 0.25)
    for _ in range(20):
        optimiser.zero_grad()
        (layer(torch.randn(5)).sum() - 1.5).square().backward()
        optimiser.step()
    assert_close(layer.b_eq.detach(), torch.tensor(1.5), atol=1e-4, rtol=0)


def test_theta_is_assigned_checked_and_saved():
    model, other = (torch.nn.Sequential(GLinSAT(sets.simplex(3))) for _ in range(2))
    model[0].theta = 0.3
    with pytest.raises(ValueError, match="theta"):
        model[0].theta = -1
    stored = io.BytesIO()
    torch.save(model.state_dict(), stored)
    other.load_state_dict(torch.load(io.BytesIO(stored.getvalue()), weights_only=True))
    assert other[0].theta == 0.3
    with pytest.raises(RuntimeError, match=r"Missing key.*0\.theta"):
        other.load_state_dict({})


def test_the_stored_format_opens():
    plain, trained = GLinSAT(sets.simplex(3)), learnable()
    plain.load_state_dict({"theta": torch.tensor(4.0, dtype=torch.float64)})
    trained.load_state_dict({"theta": torch.tensor(3.0), "b_eq": torch.tensor(1.25)})
    assert plain.theta == 4.0 and trained.theta == 3.0
    assert_close(trained(torch.randn(5)).sum(), torch.tensor(1.25))


@pytest.mark.parametrize("cast", ["half", "bfloat16", "float", "double"])
def test_casting_never_rounds_the_data(cast):
    total = torch.nn.Parameter(torch.tensor(1 / 3, dtype=torch.float64))
    layer = GLinSAT(Constraints(A_eq=[0.1, 0.7, 0.3], b_eq=total, lower=0.01, upper=0.9), 1 / 7)
    scores = torch.randn(3, dtype=torch.float64)
    before = layer(scores)
    assert torch.equal(getattr(layer, cast)()(scores), before)


def test_its_constant_data_is_no_buffer_for_distributed_training_to_overwrite():
    assert not list(learnable().buffers())
    assert list(dict(GLinSAT(sets.simplex(3)).named_buffers())) == ["theta"]


def test_shapes_on_the_meta_device():
    assert GLinSAT(sets.assignment(2, 3)).to("meta")(torch.empty(4, 6, device="meta")).shape == (4, 6)


def test_it_prints_a_summary():
    assert repr(GLinSAT(sets.partial_matching(2, 3, torch.ones(4)), 5, tol=1e-4)) == (
        "GLinSAT(Constraints(2 by 3 variables in [0, 1]; 5 <= rows (12 entries); 1 = row (6 entries); "
        "per sample: b_eq), theta=5.0, tol=0.0001)"
    )
