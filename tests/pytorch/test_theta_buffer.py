"""`theta` behaves as a registered buffer. Under "shannon", the layer on a simplex is `softmax(theta * scores)`."""

import copy

import pytest
import torch
from torch.func import functional_call, stack_module_state
from torch.nn import Parameter
from torch.optim import swa_utils
from torch.testing import assert_close

from glinsat import GLinSAT, sets
from glinsat._call import run_call

SCORES = torch.tensor([[0.3, -0.2, 0.1, 0.2], [0.0, 0.5, -0.4, 0.1]], dtype=torch.float64)


def build_layer(theta=2.0):
    layer = GLinSAT(sets.simplex(4), theta, regularizer="shannon")
    layer(SCORES), layer(SCORES)  # so that later calls take the fast path
    return layer


def assert_theta(function, theta):
    assert_close(function(SCORES), (torch.as_tensor(theta, dtype=torch.float64).reshape(-1, 1) * SCORES).softmax(-1))


EDITS = {
    "fill_": lambda layer: layer.theta.fill_(3),
    "data": lambda layer: layer.theta.data.add_(1),
    "numpy": lambda layer: layer.theta.numpy().fill(3),
    "new data": lambda layer: setattr(layer.theta, "data", torch.tensor(3.0)),
    "state_dict": lambda layer: layer.state_dict()["theta"].mul_(1.5),
    "register_buffer": lambda layer: layer.register_buffer("theta", torch.tensor(3.0)),
    "assignment": lambda layer: setattr(layer, "theta", layer.theta + 1),
    "load": lambda layer: layer.load_state_dict(build_layer(3.0).state_dict()),
    "load with assign": lambda layer: layer.load_state_dict(build_layer(3.0).state_dict(), assign=True),
}


@pytest.mark.parametrize("name", EDITS)
def test_every_edit_takes_effect(name):
    layer = build_layer()
    EDITS[name](layer)
    assert_theta(layer, 3)
    assert layer.theta == layer.state_dict()["theta"] == 3


def test_a_bad_value_is_refused_however_it_arrives():
    layer = build_layer()
    with pytest.raises(ValueError, match="theta must be positive"):
        layer.load_state_dict({"theta": torch.tensor(-1.0)})
    assert_theta(layer, 2)
    layer.theta.zero_()
    with pytest.raises(ValueError, match="theta must be positive"):
        layer(SCORES)


def test_loading_keeps_the_buffer_unless_it_cannot_hold_the_value():
    layer = build_layer()
    buffer = layer.theta
    layer.load_state_dict({"theta": torch.tensor(3.0)})
    assert layer.theta is buffer
    layer.load_state_dict({"theta": torch.tensor([1.0, 4.0])})
    assert_theta(layer, [1, 4])
    narrow = build_layer(torch.tensor(2.0, dtype=torch.bfloat16))
    narrow.load_state_dict(build_layer(1.001).state_dict())
    assert_theta(narrow, 1.001)


@pytest.mark.parametrize(("use_buffers", "expected"), [(False, 6.0), (True, 4.0)])
def test_an_averaged_model(use_buffers, expected):
    model = torch.nn.Sequential(build_layer())
    model.unused = Parameter(torch.ones(1))
    averaged = swa_utils.AveragedModel(model, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.5), use_buffers=use_buffers)
    averaged.update_parameters(model)
    assert_theta(averaged, 2)
    model[0].theta = 6.0
    averaged.update_parameters(model)
    assert_theta(averaged, expected)


def test_functional_call_and_ensembles():
    layer, theta = build_layer(), torch.tensor(3.0, dtype=torch.float64, requires_grad=True)
    assert_theta(lambda scores: functional_call(layer, layer.state_dict(), scores, strict=True), 2)
    actual = functional_call(layer, {"theta": theta}, SCORES)
    expected = (theta * SCORES).softmax(-1)
    assert_close(*[(x, torch.autograd.grad(x[0, 0], theta)) for x in (actual, expected)])
    assert_theta(layer, 2)
    _, buffers = stack_module_state([layer, build_layer(5.0)])
    assert_theta(lambda scores: torch.vmap(lambda own, row: functional_call(layer, own, row))(buffers, scores), [2, 5])


def test_casts_and_moves_keep_its_value():
    layer = build_layer(1.001)
    assert_theta(layer.bfloat16().type(torch.float16), 1.001)
    assert_theta(copy.deepcopy(layer).to("meta").to_empty(device="cpu"), 1.001)
    assert layer.share_memory().theta.is_shared()


@pytest.mark.parametrize("theta", [2.0, torch.tensor([2.0, 2.0], dtype=torch.float64)], ids=["scalar", "per sample"])
def test_an_edit_before_the_backward_pass_changes_no_gradient(theta):
    layer, scores = build_layer(copy.copy(theta)), SCORES.clone().requires_grad_()
    x = layer(scores)
    layer.theta *= 2
    actual, expected = (torch.autograd.grad(y[0, 0], scores, create_graph=True) for y in (x, (2 * scores).softmax(-1)))
    assert_close(actual, expected)


def test_a_fast_path_that_shares_the_buffer_reads_it_on_each_call():
    """A layer on a GPU takes this path, since it may not read the value."""
    layer, cache, scores = build_layer(), {}, SCORES.clone().requires_grad_()

    def run(scores):
        return run_call(scores, lambda: layer._prepare(scores, None, None, {}), True, cache, "key", layer.theta)

    x = run(scores)
    layer.theta.add_(1)
    assert_theta(run, 3)
    assert len(cache) == 1
    expected = torch.autograd.grad((2 * scores).softmax(-1)[0, 0], scores)
    assert_close(torch.autograd.grad(x[0, 0], scores, retain_graph=True), expected)
    with pytest.raises(RuntimeError, match="theta was modified in place"):
        torch.autograd.grad(x[0, 0], scores, create_graph=True)


def test_it_changes_between_a_buffer_and_a_parameter():
    layer = build_layer()
    layer.theta = Parameter(torch.tensor(3.0))
    assert_theta(layer, 3)
    assert not list(layer.buffers())
    layer.theta = 4
    assert_theta(layer, 4)
    assert not list(layer.parameters()) and list(layer.state_dict()) == ["theta"]
