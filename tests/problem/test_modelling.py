"""Auxiliary variables, soft rows and metrics."""

import numpy as np
import pytest
import scipy.optimize
import scipy.sparse as sp
import torch
from torch import func
from torch.testing import assert_close

import glinsat
from glinsat import Constraints, GLinSAT, fenchel_young_loss, nearest, sets
from tests.models import MIXES, REGULARIZERS, SIGNS, N, as_leaves, by_clarabel, close, random_model, random_scores

pytestmark = pytest.mark.filterwarnings("ignore:Solution may be inaccurate")
FREE = dict(lower=-np.inf, upper=np.inf)


@pytest.mark.parametrize("regularizer, seed", MIXES + [(name, seed) for name in REGULARIZERS for seed in (11, 15)])
def test_values_agree_with_clarabel(regularizer, seed, engine):
    fields, options = random_model(seed, regularizer)
    layer, scores = GLinSAT(Constraints(**fields), **options, engine=engine), random_scores(2, N)
    z = np.stack([by_clarabel(fields, sample, **options)[0] for sample in scores.numpy()])
    solutions = layer.solve(scores), layer.solve(scores, **as_leaves(fields, options)), layer.solve(scores.float())
    for solution, atol in zip(solutions, (2e-5, 2e-5, 1e-3)):
        close(torch.cat([solution.x, solution.auxiliary], -1), z, atol)
        for kind, sign in SIGNS.items():
            over = sign * (z @ fields[f"A_{kind}"].T - fields[f"b_{kind}"])
            close(getattr(solution, f"excess_{kind}"), over if kind == "eq" else over.clip(0), 5 * atol)
        assert solution.ok.all() and layer.constraints.violation(solution.x, solution.auxiliary).max() < atol


def test_the_loss_refuses_a_target_that_no_auxiliary_values_fit():
    with pytest.raises(ValueError, match=r"target breaks the constraints in samples \[1\]"):
        fenchel_young_loss(GLinSAT(sets.l1_ball(2, 1)), torch.randn(2, 2), [[0.5, -0.5], [0.7, -0.7]])


@pytest.mark.parametrize("regularizer", REGULARIZERS)
def test_the_answer_does_not_depend_on_how_a_set_is_lifted(regularizer):
    eye, scores = np.eye(3), random_scores(4, 3)
    split = dict(A_eq=np.c_[eye, -eye, eye], b_eq=0, A_le=[0] * 3 + [1] * 6, b_le=0.8, auxiliary=6)
    by_parts = Constraints(**split, lower=[-0.8] * 3 + [0] * 6, upper=[0.8] * 3 + [np.inf] * 6)
    lifts = by_parts, sets.l1_ball(3, 0.8), sets.l1_ball(3, 0.8) & by_parts & sets.l1_ball(3, 2)
    first, *others = (glinsat.project(scores, rows, 2.0, regularizer=regularizer) for rows in lifts)
    for other in others:
        close(other, first)


def test_intersection_keeps_each_sides_auxiliaries_and_prices():
    fields, options = random_model(3, "binary")
    row = np.array([[1.0, 1, 0, 0, 0, -1]])
    other = Constraints(A_eq=row, b_eq=[[0.0], [0.5]], A_le=np.eye(6)[5], b_le=0.1, lower=-9, upper=9, auxiliary=1)
    scores = random_scores(2, N)
    solution = glinsat.solve(scores, other & Constraints(**fields), **options)
    for sample, b in enumerate((0.0, 0.5)):
        whole = {name: np.insert(fields[name], N, end, -1) for name, end in (("lower", -9), ("upper", 9))}
        for kind, new, side in (
            ("le", np.eye(8)[5:6], [0.1]),
            ("ge", np.zeros((0, 8)), []),
            ("eq", np.c_[row, 0, 0], [b]),
        ):
            whole[f"A_{kind}"] = np.r_[new, np.insert(fields[f"A_{kind}"], N, 0, 1)]
            whole[f"b_{kind}"] = np.r_[side, fields[f"b_{kind}"]]
            whole[f"soft_{kind}"] = np.r_[np.full(len(side), np.inf), fields[f"soft_{kind}"]]
        z = by_clarabel(whole, scores[sample].numpy(), **options)[0]
        close(torch.cat([solution.x, solution.auxiliary], -1)[sample], z, 2e-5)


def test_whether_a_row_holds_an_auxiliary_variable_is_decided_for_each_sample():
    rows, scores = torch.tensor([[[1.0, 1, 0]], [[1, 1, 1]]]), random_scores(2, 2)
    solve = lambda scores, A: glinsat.project(scores, Constraints(A_le=A, b_le=1, lower=0, upper=1, auxiliary=1), 1.0)  # noqa: E731
    close(solve(scores, rows), torch.stack([solve(*sample) for sample in zip(scores, rows)]))
    close(solve(scores, rows)[0], glinsat.project(scores[0], sets.knapsack([1, 1], 1), 1.0))


@pytest.mark.parametrize("regularizer", REGULARIZERS)
def test_a_soft_row_is_hard_until_its_dual_passes_the_price(mixed, regularizer):
    layer, scores = GLinSAT(Constraints(**mixed), 1.0, regularizer=regularizer), random_scores(4, 6)
    hard = layer.solve(scores)
    prices = {f"soft_{kind}": 1.01 * getattr(hard, f"dual_{kind}").abs() + 1e-3 for kind in SIGNS}
    close(layer(scores, **prices), hard.x)
    close(layer(scores, soft_le=torch.full((4, 1), np.inf), soft_eq=np.inf), hard.x)
    assert layer.solve(scores, soft_eq=0.5 * hard.dual_eq.abs()).excess_eq.abs().amax(-1).min() > 1e-4


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: Constraints(lower=0, upper=1, auxiliary=1), "auxiliary=1 leaves no scored variable"),
        (lambda: Constraints(lower=[0, 0], upper=1, auxiliary=-1), "auxiliary must be at least 0"),
        (lambda: Constraints(lower=[0] * 5, upper=1, shape=(2, 2)), r"lower has shape \(5,\).*shape=\(2, 2\)"),
        (lambda: Constraints(lower=0, upper=1, soft_le=1), "soft_le was given without A_le"),
        (lambda: Constraints(A_le=[1], b_le=1, lower=0, upper=1, soft_le=-1), "soft_le must not be negative"),
        (lambda: GLinSAT(sets.simplex(2))(torch.ones(2), soft_eq=[1, 2]), r"soft_eq has shape \(2,\)"),
        (lambda: GLinSAT(sets.simplex(2), weights=[1, 2]), 'weights needs regularizer="euclidean"'),
        (lambda: GLinSAT(sets.l1_ball(2, 1), method="apdagd")(torch.ones(2)), "apdagd.*auxiliary"),
        (lambda: GLinSAT(sets.simplex(2))(torch.ones(2), parameters={"k": 1}), "not a Parameter of this set"),
        (lambda: nearest(torch.ones(2), sets.simplex(2), weights=1, metric=np.eye(2)), "pass one"),
        (lambda: nearest(torch.ones(2), sets.l1_ball(2, 1), weights=[1] * 4), r"weights has shape \(4,\).*2 scored"),
        (lambda: nearest(torch.ones(2), sets.simplex(2), metric=[1, 2]), "square.*weights="),
        (lambda: nearest(torch.ones(2), sets.simplex(2), theta=10), "theta=1"),
        (lambda: nearest(torch.ones(2), sets.l1_ball(2, 1), b_ge=0.1), "b_ge cannot be replaced on an l1_ball"),
        (lambda: sets.l1_ball(2, 1).violation(torch.ones(2), torch.zeros(9)), r"auxiliary has shape \(9,\)"),
    ],
)
def test_malformed_models(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize(
    "convert", [np.array, sp.csr_array, lambda M: torch.tensor(M).to_sparse(), lambda M: torch.tensor(M)[None]]
)
def test_nearest_on_a_plane_has_its_closed_form(convert):
    metric = np.diag([2.0, 3, 4, 5]) + np.diag([1, 0, -1], 1) + np.diag([1, 0, -1], -1)
    row, y = np.array([1.0, -1, 2, 1]), random_scores(3, 4)
    normal = np.linalg.solve(metric, row)
    expected = y.numpy() - np.outer(y.numpy() @ row - 1, normal) / (row @ normal)
    close(nearest(y, Constraints(A_eq=row, b_eq=1, **FREE), metric=convert(metric)), expected, 1e-7)


def test_a_feasible_point_is_its_own_nearest_in_any_metric():
    y, basis = torch.tensor([0.8, -0.4, 0.1]), torch.randn(3, 3, dtype=torch.float64).svd().U
    steep = basis * torch.tensor([1e-3, 1, 1e3]) @ basis.T
    for keywords in ({}, dict(weights=[1e-3, 1, 1e3]), dict(metric=steep)):
        assert_close(nearest(y, sets.l1_ball(3, 1.5), **keywords), y, atol=1e-4, rtol=0)


@pytest.mark.parametrize("shift, is_definite", [(2.001, True), (1.999, False)])
def test_a_large_sparse_metric_is_checked(shift, is_definite):
    metric, y = sp.diags_array([-1.0, shift, -1.0], offsets=[-1, 0, 1], shape=(600, 600)), random_scores(600)
    if is_definite:
        close(nearest(y, Constraints(**FREE), metric=metric), y)
    else:
        with pytest.raises(ValueError, match="positive semidefinite"):
            nearest(y, Constraints(**FREE), metric=metric)


def test_weights_are_a_parameter_of_the_layer():
    weights, scores = torch.nn.Parameter(torch.ones(2, 2)), torch.ones(2, 2)
    layer = GLinSAT(Constraints(**FREE, shape=(2, 2)), regularizer="euclidean", weights=weights)
    assert list(layer.state_dict()) == ["weights", "theta"]
    weights.data *= 2
    close(layer(scores), scores / 2)
    close(func.functional_call(layer, dict(weights=4 * scores), scores), scores / 4)
    close(layer(scores, metric=5 * torch.eye(4)), scores / 5)


@pytest.mark.parametrize("n", [1, 9])
def test_monotone_is_isotonic_regression(n):
    y, weights = random_scores(n), 0.1 + torch.rand(n, dtype=torch.float64)
    expected = scipy.optimize.isotonic_regression(y.numpy(), weights=weights.numpy()).x
    close(nearest(y, sets.monotone(n, -1, np.inf), weights=weights), expected.clip(-1))


def test_the_loss_takes_a_rounded_target_on_a_face():
    # The auxiliary variable is 1000 (x0 - x1), so rounding the target would push it past its bound.
    rows = dict(A_eq=[1e3, -1e3, -1], b_eq=0, A_le=[0, 0, 1], b_le=50, soft_le=1e-3, auxiliary=1)
    layer = GLinSAT(Constraints(**rows, lower=0, upper=[1, 1, 100]), regularizer="euclidean")
    scores = torch.tensor([2.0, -1.0], dtype=torch.float64)
    close(layer(scores), [0.55, 0.45])
    close(fenchel_young_loss(layer, scores, torch.tensor([0.55, 0.45])), 0.0)


def test_an_infinite_weight_fixes_its_variable():
    rows, weights = Constraints(A_eq=[1, 1, 1], b_eq=1, lower=-5, upper=5), torch.tensor([np.inf, 1, 3]).double()
    y = torch.tensor([[0.3, 0.2, 0.9], [-5.0, 2.0, 3.0]], dtype=torch.float64)
    inputs = y.requires_grad_(), weights.requires_grad_()
    shares = torch.cat([torch.zeros(1), 1 / weights[1:]])
    expected = y + (1 - y.sum(1, keepdim=True)) * shares / shares.sum()
    actual = nearest(y, rows, weights=weights)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(x.sin().sum(), inputs) for x in (actual, expected)))
    assert np.allclose(nearest(y.detach().numpy(), rows, weights=[np.inf, 1, 3]), expected.detach())
    with pytest.raises(glinsat.InfeasibleError, match=r"samples \[1\].*outside its bounds"):
        nearest(2 * y, rows, weights=weights)
    x = nearest(torch.tensor([0.75, 1.0]), sets.l1_ball(2, 1), weights=[np.inf, 1])
    torch.testing.assert_close(x, torch.tensor([0.75, 0.25]), atol=1e-4, rtol=0)
    x = nearest(torch.tensor([[0.7, 0], [0, 0]]), sets.assignment(2), weights=[[np.inf, 1], [1, 1]])
    torch.testing.assert_close(x, torch.tensor([[0.7, 0.3], [0.3, 0.7]]), atol=1e-4, rtol=0)
