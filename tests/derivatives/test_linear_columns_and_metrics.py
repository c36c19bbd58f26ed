"""Derivatives with auxiliary variables, soft rows and a metric, against finite differences and plain autograd."""

import numpy as np
import pytest
import torch
from torch import func
from torch.autograd import gradcheck, gradgradcheck
from torch.testing import assert_close

import glinsat
from glinsat import Constraints

CASES = ["binary", "shannon", "euclidean", "weights", "metric"]


def lifted(case):
    """Four variables, one free auxiliary variable and one that a bound holds, and soft rows that are met and missed."""
    rng = np.random.default_rng(0)
    data = dict(
        A_eq=np.array([[1, -1, 0.5, 0, -1, 0], [1, 1, 1, 1, 0.3, 1], [0, 1, 2, 0, 0, 0]]),
        b_eq=np.array([0.1, 1.9, 4.0]),
        A_le=np.array([[1, 0, 0, 1, 1, 0], [-1, 0, -1, -2, 0, 0], [1, 2.0, 0, 1, 0, 0]]),
        b_le=np.array([0.5, -3.6, 3.0]),
        lower=np.array([0, -0.1, 0, 0.1, -50, 0]),
        upper=np.array([1, 0.9, 0.6, 1.2, 50, 0.05]),
        soft_eq=np.array([50, 50, 0.7]),
        soft_le=np.array([50, 0.4, 50]),
    )
    for name in ("A_eq", "A_le"):  # a slack's width has a kink where an entry is 0
        data[name][:, :4] += 0.05 * rng.standard_normal((3, 4))
    regularizer = case if case in CASES[:2] else "euclidean"
    layer = glinsat.GLinSAT(Constraints(**data, auxiliary=2), regularizer=regularizer, tol=1e-12)
    data["theta"] = np.array(1.5)
    if case in ("weights", "metric"):
        data[case] = rng.uniform(0.5, 2, 4) if case == "weights" else rng.standard_normal((4, 4))
    return layer, {name: torch.tensor(value) for name, value in data.items()}


class Everything(torch.nn.Module):
    """Every differentiable output, as a function of the scores and all the data."""

    def __init__(self, case):
        super().__init__()
        self.layer, data = lifted(case)
        self.names, self.inputs = list(data), (torch.randn(2, 4).double(), *data.values())

    def forward(self, scores, *values):
        data = dict(zip(self.names, values))
        data["A_le"] = data["A_le"] * torch.tensor([[1.0] * 6, [1.0] * 4 + [0.0] * 2, [1.0] * 4 + [0.0] * 2])
        if "metric" in data:
            data["metric"] = data["metric"] @ data["metric"].mT / 4 + torch.eye(4)
        s = self.layer.solve(scores, **data)
        return torch.cat([s.x, s.auxiliary, s.excess_le, s.excess_eq, s.dual_le, s.dual_eq], -1)


def gradients(model, inputs):
    inputs = [tensor.clone().requires_grad_() for tensor in inputs]
    return torch.autograd.grad(model(*inputs).sin().sum(), inputs)


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("batch", [(), (2,)], ids=["shared", "per-sample"])
def test_first_and_second_derivatives(case, batch):
    model = Everything(case)
    scores, *data = model.inputs
    inputs = [tensor.clone().requires_grad_() for tensor in (scores, *(t.expand((*batch, *t.shape)) for t in data))]
    output = model(*inputs)
    assert output[:, 6:12].abs().amax(1).min() > 0.1 and output[:, 12:].abs().amax(1).min() > 0  # solved, with excess
    checks = dict(check_forward_ad=True, check_batched_grad=True, check_batched_forward_grad=True)
    assert gradcheck(model, inputs, atol=1e-5, fast_mode=True, **checks)
    assert gradgradcheck(model, inputs, atol=1e-4, fast_mode=True, check_fwd_over_rev=True)


@pytest.mark.parametrize("case", ["binary", "metric"])
def test_third_derivatives_in_every_mode(case):
    model = Everything(case)
    directions = [0.1 * torch.randn(2, *tensor.shape).double() for tensor in model.inputs]

    def loss(step):
        moved = (tensor + step[0] * way[0] + step[1] * way[1] for tensor, way in zip(model.inputs, directions))
        return model(*moved).sin().sum()

    zero, step = torch.zeros(2).double(), 1e-5 * torch.randn(2).double()
    change = (func.hessian(loss)(step) - func.hessian(loss)(-step)) / 2
    for mode in (func.jacfwd, func.jacrev):
        assert_close(mode(mode(mode(loss)))(zero) @ step, change, atol=1e-8, rtol=1e-4)


@pytest.mark.parametrize("case", ["shannon", "metric"])
def test_a_gradient_by_the_scores_alone_is_the_same(case):
    model = Everything(case)
    scores = model.inputs[0].clone().requires_grad_()
    data = dict(zip(model.names, model.inputs[1:]))
    if case == "metric":
        data["metric"] = data["metric"] @ data["metric"].mT + torch.eye(4)
    assert gradcheck(lambda scores: model.layer(scores, **data), scores, atol=1e-6)


def test_a_failed_sample_leaves_the_shared_gradients_alone():
    model = Everything("metric")
    scores, *data = model.inputs
    with_failure = gradients(model, (torch.cat([scores, torch.full((1, 4), torch.nan)]), *data))
    assert_close(with_failure[1:], gradients(model, model.inputs)[1:])
    assert not with_failure[0][2].any()


def test_vmap_over_metrics():
    model = Everything("metric")
    roots = torch.randn(3, 4, 4).double()
    grad_metric = func.grad(lambda root: model(*model.inputs[:-1], root).sin().sum())
    assert_close(
        torch.vmap(grad_metric)(roots), torch.stack([gradients(model, (*model.inputs[:-1], r))[-1] for r in roots])
    )


@pytest.mark.parametrize("case", ["binary", "metric"])
def test_compiled_and_exported_gradients(case, tmp_path):
    model = Everything(case)
    torch.export.save(torch.export.export(model, model.inputs), tmp_path / "model.pt2")
    expected = gradients(model, model.inputs)
    assert_close(gradients(torch.export.load(tmp_path / "model.pt2").module(), model.inputs), expected)
    assert_close(gradients(torch.compile(model, fullgraph=True, backend="aot_eager"), model.inputs), expected)
