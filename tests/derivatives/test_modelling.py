"""Derivatives through auxiliary variables, soft rows and metrics."""

import numpy as np
import pytest
import torch
from torch import func
from torch.testing import assert_close

import glinsat
from glinsat import Constraints, GLinSAT, Status, fenchel_young_loss, nearest, sets
from tests.models import MIXES, N, as_leaves, by_clarabel, close, random_model, random_scores

pytestmark = pytest.mark.filterwarnings("ignore:Solution may be inaccurate")


@pytest.mark.parametrize("regularizer, seed", MIXES)
def test_derivatives_agree_with_finite_differences(regularizer, seed):
    fields, options = random_model(seed, regularizer)
    layer, data = GLinSAT(Constraints(**fields), **options, tol=1e-12), as_leaves(fields, options)
    # A zero that moved would change which rows hold an auxiliary variable.
    moving = {name: value.detach().isfinite() & (value != 0) for name, value in data.items()}

    def outputs(scores, *steps):
        solution = layer.solve(
            scores, **{name: data[name].detach() + moving[name] * step for name, step in zip(data, steps)}
        )
        parts = solution.x, solution.auxiliary, solution.excess_le, solution.excess_ge, solution.excess_eq
        return torch.cat([*parts, solution.dual_eq], -1)

    inputs = random_scores(2, N).requires_grad_(), *(torch.zeros_like(v, requires_grad=True) for v in data.values())
    assert torch.autograd.gradcheck(outputs, inputs, fast_mode=True, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(outputs, inputs, fast_mode=True)


@pytest.mark.parametrize("regularizer", ["binary", "euclidean"])
def test_every_transform(regularizer):
    fields, options = random_model(7, regularizer)
    layer, scores = GLinSAT(Constraints(**fields), **options), random_scores(3, N)
    given = dict(soft_le=0.2 + torch.rand(3, 3), A_ge=torch.tensor(fields["A_ge"]) * (1 + 0.1 * torch.rand(3, 1, 1)))
    if regularizer == "euclidean":
        given["metric"] = torch.tensor(options["metric"]) + torch.rand(3, N).diag_embed()

    class Model(torch.nn.Module):
        def forward(self, scores, given):
            solution = layer.solve(scores, **given)
            return torch.cat([layer(scores), solution.x, solution.auxiliary, solution.excess_le], -1)

    model, expected = Model(), Model()(scores, given)
    close(func.vmap(model)(scores, given), expected)
    close(torch.export.export(model, (scores, given)).module()(scores, given), expected)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    leaves = [scores.requires_grad_(), *(value.requires_grad_() for value in given.values())]
    assert_close(*(torch.autograd.grad(each(scores, given).square().sum(), leaves) for each in (compiled, model)))
    forward, reverse = (func.vmap(jacobian(model, (0, 1)))(scores, given) for jacobian in (func.jacfwd, func.jacrev))
    assert_close(forward, reverse, check_dtype=False, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("regularizer, seed", MIXES)
def test_the_loss_is_the_gap_in_the_objective(regularizer, seed):
    fields, options = random_model(seed, regularizer)
    layer, scores = GLinSAT(Constraints(**fields), **options, tol=1e-11), random_scores(2, N).requires_grad_()
    # On a face of the set, the loss has a kink in the data.
    tighter = dict(b_le=fields["b_le"] - 0.1, b_ge=fields["b_ge"] + 0.1, lower=fields["lower"] + 0.1)
    inside = glinsat.project(random_scores(2, N), layer.constraints, 0.1, **tighter)
    target, x = (inside + layer(random_scores(2, N))) / 2, layer(scores).detach()
    gaps = [
        by_clarabel(fields, c, **options)[1] - by_clarabel(fields, c, **options, fixed=t)[1]
        for c, t in zip(scores.detach().numpy(), target.numpy())
    ]
    loss = fenchel_young_loss(layer, scores, target)
    close(loss, gaps)
    close(fenchel_young_loss(layer, scores, x), [0, 0], 1e-7)
    close(torch.autograd.grad(loss.sum(), scores)[0], x - target)
    close(func.grad(lambda c: fenchel_young_loss(layer, c, target).sum())(scores), x - target)
    data = {name: value for name, value in as_leaves(fields, options).items() if not name.endswith(("eq", "er"))}
    moving = {name: value.detach().isfinite() & (value != 0) for name, value in data.items()}

    def moved(*steps):
        given = {name: data[name].detach() + moving[name] * step for name, step in zip(data, steps)}
        return fenchel_young_loss(layer, scores, target, **given)

    assert torch.autograd.gradcheck(
        moved, [torch.zeros_like(v, requires_grad=True) for v in data.values()], fast_mode=True
    )


def test_conflicting_rows_that_are_soft_have_an_answer_and_a_gradient():
    floor = torch.tensor([3.0], requires_grad=True)
    rows = Constraints(A_ge=[1, 1], b_ge=floor, soft_ge=100.0, A_le=[1, 1], b_le=1, lower=0, upper=1)
    solution = glinsat.solve(torch.tensor([0.2, 0.0]), rows, regularizer="euclidean")
    close(solution.x, [0.6, 0.4], 1e-3)
    close(
        torch.cat([solution.excess_ge, solution.excess_le, *torch.autograd.grad(solution.excess_ge, floor)]),
        [2, 0, 1],
        1e-3,
    )
    assert rows.violation(solution.x) < 1e-4 and solution.violation < 1e-4


@pytest.mark.parametrize(
    "name, good, bad",
    [
        ("soft_eq", [1.0], [-1.0]),
        ("soft_eq", [1.0], [np.nan]),
        ("weights", [1.0, 2], [1.0, -2]),
        ("metric", [[2.0, 1], [1, 2]], [[1.0, 2], [2, 1]]),
        ("metric", [[2.0, 1], [1, 2]], [[2.0, 0], [1, 2]]),
        ("metric", [[2.0, 1], [1, 2]], [[2.0, np.nan], [np.nan, 2]]),
    ],
)
def test_bad_data_fails_only_its_own_sample(name, good, bad):
    layer, scores = GLinSAT(sets.simplex(2), regularizer="euclidean"), torch.tensor([0.3, 0.1], requires_grad=True)
    data = torch.tensor([good, bad], requires_grad=True)
    solution = layer.solve(scores.expand(2, 2), **{name: data})
    assert solution.status.tolist() == [Status.SOLVED, Status.INVALID_INPUT]
    close(solution.x[0], layer(scores, **{name: good}))
    gradients = torch.autograd.grad(solution.x[:, 0].sum() + solution.excess_eq.sum(), (scores, data))
    assert all(gradient.isfinite().all() for gradient in gradients) and not gradients[1][1].any()
    with pytest.raises(glinsat.InvalidInputError, match=rf"samples \[1\].*{name}.*(negative|semidefinite)"):
        layer(scores.expand(2, 2), **{name: data})
    with pytest.raises(ValueError, match=name):
        layer(scores, **{name: bad})


def test_l1_ball_is_soft_thresholding():
    y, radii = random_scores(3, 6), torch.tensor([0.5, 2.0, 50.0], dtype=torch.float64)
    sizes = y.abs().sort(descending=True).values
    threshold = ((sizes.cumsum(-1) - radii[:, None]) / torch.arange(1, 7)).amax(-1, keepdim=True).clamp_min(0)
    expected = y.sign() * (y.abs() - threshold).clamp_min(0)
    close(nearest(y, sets.l1_ball(6, radii)), expected)
    close(nearest(y, sets.l1_ball(6, 1), b_le=radii[:, None]), expected)
    close(nearest(torch.tensor([-0.8, 0.5]), sets.l1_ball(2, 2), upper=0.3), [-0.8, 0.3], 1e-4)
    assert torch.autograd.gradcheck(
        lambda y, r: nearest(y, sets.l1_ball(6, r), tol=1e-12),
        (y.requires_grad_(), radii.requires_grad_()),
        fast_mode=True,
    )
