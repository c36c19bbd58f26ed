"""A repeated call takes a shorter path than the first, and than a call with a keyword. All must agree."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import glinsat
from glinsat import Constraints, sets


def value_and_gradient(function, scores, upstream):
    scores = scores.detach().requires_grad_()
    x = function(scores)
    return x.detach(), torch.autograd.grad(x, scores, upstream)[0]


def softmax_layer(count):
    return glinsat.GLinSAT(sets.simplex(count), regularizer="shannon")


@pytest.mark.parametrize("shape", [(5,), (3, 5), (2, 3, 5)])
def test_each_repeat_has_its_own_answer(shape):
    layer, draws = softmax_layer(5), torch.randn(4, 2, *shape[::-1])
    draws = [[tensor.permute(*range(len(shape))[::-1]) for tensor in pair] for pair in draws]  # not contiguous
    results = [value_and_gradient(layer, *pair) for pair in draws]
    assert_close(results, [value_and_gradient(lambda c: c.softmax(-1), *pair) for pair in draws], atol=1e-4, rtol=0)


def test_a_repeat_that_needs_a_careful_attempt_or_fails():
    layer, scores = glinsat.GLinSAT(sets.assignment(4)), torch.randn(2, 16)
    layer(scores), layer(scores)
    assert_close(layer(1e6 * scores), layer(1e6 * scores, theta=10.0))
    with pytest.raises(glinsat.InvalidInputError):
        layer(scores * torch.nan)
    assert_close(layer(scores), layer(scores, theta=10.0))


@pytest.mark.parametrize("regularizer", ["binary", "shannon", "euclidean"])
def test_derivatives_of_repeats(mixed, regularizer):
    metric = dict(metric=torch.eye(6) + 0.2) if regularizer == "euclidean" else {}
    layer = glinsat.GLinSAT(Constraints(**mixed), 1.5, regularizer=regularizer, tol=1e-12, **metric)
    scores = torch.randn(2, 6, dtype=torch.float64, requires_grad=True)
    assert gradcheck(layer, scores, check_forward_ad=True, check_batched_grad=True)
    assert gradgradcheck(layer, scores, check_fwd_over_rev=True)


def test_checkpointing_a_first_call():
    layer, (scores, upstream) = softmax_layer(5), torch.randn(2, 3, 5)
    got = value_and_gradient(lambda c: checkpoint(layer, c, use_reentrant=False), scores, upstream)
    assert_close(got, value_and_gradient(layer, scores, upstream))


def test_threads_share_a_layer():
    layer, draws = softmax_layer(40), torch.randn(200, 2, 8, 40)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda pair: value_and_gradient(layer, *pair), draws))
    assert_close(results, [value_and_gradient(lambda c: c.softmax(-1), *pair) for pair in draws], atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "rows, shape", [(sets.assignment(3), (2, 3, 3)), (sets.l1_ball(4, 1), (2, 4)), (sets.top_k(4, [2, 5]), (2, 4))]
)
def test_repeats_of_solve_and_of_sets_with_a_shape_or_auxiliary_variables(rows, shape):
    def results(scores, **keywords):
        solution = layer.solve(own := scores.clone().requires_grad_(), **keywords)
        grad_x = torch.autograd.grad(solution.x.square().sum(), own, retain_graph=True)
        grad_duals = torch.autograd.grad(solution.dual_eq.sum() + solution.dual_le.sum(), own)
        return solution.x, solution.dual_eq, solution.dual_le, solution.auxiliary, solution.status, grad_x, grad_duals

    layer = glinsat.GLinSAT(rows, 2.0)
    for scores in torch.randn(3, *shape):
        assert_close(results(scores), results(scores, theta=2.0))
        if layer.solve(scores).ok.all():
            assert_close(layer(scores), layer(scores, theta=2.0))


@pytest.mark.parametrize("layout", [torch.Tensor.to_dense, torch.Tensor.to_sparse])
def test_a_call_that_moves_its_matrix_s_zeros(layout):
    layer, scores = glinsat.GLinSAT(Constraints(A_le=torch.ones(2, 4), b_le=1, lower=0, upper=1)), torch.randn(3, 4)
    for shift in (0, 1, 1, 0):
        A = torch.tensor([[1.0, -2, 0, 0], [0, 0, 1, 3]]).roll(shift, 1)
        expected = glinsat.project(scores, Constraints(A_le=A, b_le=1, lower=0, upper=1))
        assert_close(layer(scores, A_le=layout(A)), expected, atol=1e-4, rtol=0)
