"""The Fenchel-Young loss against closed forms."""

import pytest
import torch
from torch.testing import assert_close

from glinsat import Constraints, GLinSAT, decode, fenchel_young_loss, sets


def test_the_loss_is_cross_entropy_on_a_simplex_and_on_a_box():
    scores, labels = torch.randn(5, 4, dtype=torch.float64), torch.randint(4, (5,))
    target, functional = torch.eye(4, dtype=torch.float64)[labels], torch.nn.functional
    on_simplex = fenchel_young_loss(GLinSAT(sets.simplex(4), 2.0, regularizer="shannon"), scores, target)
    assert_close(on_simplex, functional.cross_entropy(2 * scores, labels, reduction="none") / 2)
    on_box = fenchel_young_loss(GLinSAT(Constraints(lower=0, upper=1), 2.0), scores, target)
    assert_close(on_box, functional.binary_cross_entropy_with_logits(2 * scores, target, reduction="none").sum(1) / 2)


@pytest.mark.parametrize("regularizer", ["binary", "shannon", "euclidean"])
def test_the_loss_and_its_derivatives(mixed, regularizer):
    layer = GLinSAT(Constraints(**mixed), 1.0, regularizer=regularizer, tol=1e-12)
    scores = torch.randn(3, 6, dtype=torch.float64, requires_grad=True)
    target = decode(torch.randn(3, 6, dtype=torch.float64), layer.constraints, integer=False)
    loss, x = fenchel_young_loss(layer, scores, target), layer(scores).detach()
    assert (loss > 0).all() and 0 <= fenchel_young_loss(layer, scores, x).max() < 1e-9
    assert_close(torch.autograd.grad(loss.sum(), scores)[0], x - target)
    assert torch.autograd.gradgradcheck(lambda c: fenchel_young_loss(layer, c, target), scores, fast_mode=True)
    assert_close(torch.func.grad(lambda c: fenchel_young_loss(layer, c, target).sum())(scores), x - target)
    compiled = torch.compile(fenchel_young_loss, fullgraph=True, backend="eager")
    assert_close(compiled(layer, scores, target), loss)
    theta = torch.tensor(1.5, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda c, t: fenchel_young_loss(layer, c, target, theta=t), (scores, theta))


def test_the_loss_needs_no_backward_solve(monkeypatch):
    monkeypatch.setattr("glinsat._planner.calls.NormalProblem", None)
    layer, target = GLinSAT(sets.top_k(4, 2)), torch.tensor([1.0, 0, 1, 0])
    scores = torch.tensor([0.1, -torch.inf, 0.3, 0.2], requires_grad=True)
    fenchel_young_loss(layer, scores, target).backward()
    assert_close(scores.grad, layer(scores) - target)


def test_the_loss_refuses_a_target_outside_the_set():
    with pytest.raises(ValueError, match=r"target breaks the constraints in samples \[1\]"):
        fenchel_young_loss(GLinSAT(sets.simplex(2)), torch.randn(2, 2), torch.tensor([[1.0, 0], [1, 1]]))
